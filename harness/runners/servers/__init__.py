"""`runner=llama_cpp`, `vllm` and `sglang`: cells that a real server runs. See docs/servers.md."""
