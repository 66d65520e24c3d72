# @package _global_
# The run that `specsweep gate` compares with results/reference. The gate reads no timing.
model:
  dtype: float32
dataset:
  limit: 6
  turns: 1
max_new_tokens: 32
draft_length: 4
interleave: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: draft,ngram,medusa,eagle3
