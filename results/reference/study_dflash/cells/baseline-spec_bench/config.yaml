model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  dtype: auto
  revision: null
  trust_remote_code: false
  chat_template: null
  adapter: null
  quantize: null
strategy:
  name: baseline
  _target_: null
tree: null
dataset:
  name: spec_bench
  path: data/spec_bench.jsonl
  origin: https://raw.githubusercontent.com/hemingkx/Spec-Bench/fd2c1cd7d2201ef71db4c5f4e455008f017967bf/data/spec_bench/question.jsonl
  subset: null
  split: train
  field: null
  skip_invalid: null
  spec_bench_groups: true
  categories: null
  limit: 24
  turns: 1
  instruction: null
  system: null
  template: null
  template_args: {}
  context_tokens: null
  history: auto
sampling:
  temperature: 0.0
  top_k: 0
  top_p: 1.0
draft_length: null
verify: auto
max_new_tokens: 48
batch_size: 1
repeats: 1
seed: 0
ignore_eos: false
device: auto
backend: auto
cuda_graphs: true
interleave: false
keep_text: false
runner:
  name: engine
  _target_: harness.runners.engine.EngineRunner
