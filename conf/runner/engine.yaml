# specsweep's own engine: every strategy, tree and batch size.
_target_: harness.runners.engine.EngineRunner
