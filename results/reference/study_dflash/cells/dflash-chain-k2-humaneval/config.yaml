model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  dtype: auto
  revision: null
  trust_remote_code: false
  chat_template: null
  adapter: null
  quantize: null
strategy:
  name: dflash
  _target_: strategies.dflash.DFlash
  path: heads/dflash/drafter
  taps: null
  sample_from_anchor: null
  full_block: false
tree:
  name: chain
  _target_: harness.engine.shapes.chain
dataset:
  name: humaneval
  path: data/HumanEval.jsonl.gz
  origin: openai/openai_humaneval
  subset: null
  split: test
  field: prompt
  skip_invalid: null
  spec_bench_groups: null
  categories: null
  limit: 12
  turns: 1
  instruction: Complete this Python function.
  system: null
  template: null
  template_args: {}
  context_tokens: null
  history: auto
sampling:
  temperature: 0.0
  top_k: 0
  top_p: 1.0
draft_length: 2
verify: auto
max_new_tokens: 48
batch_size: 1
repeats: 1
seed: 0
ignore_eos: false
device: auto
backend: auto
cuda_graphs: true
interleave: true
keep_text: false
runner:
  name: engine
  _target_: harness.runners.engine.EngineRunner
