"""The benchmark, which shows how near the engine is to the hardware's limit, and the GPU check."""
