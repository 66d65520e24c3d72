# @package _global_
# The Qwen3-8B accepted lengths of the DSpark paper, with its checkpoints and the settings of its evaluation
# (github.com/deepseek-ai/DeepSpec). Needs a GPU. Not yet run on real weights; docs/configuration.md says
# what to compare.
defaults:
  - override /model: qwen3-8b

model:
  dtype: bfloat16
  drafters:
    eagle3: deepseek-ai/eagle3_qwen3_8b_ttt7
    dflash: deepseek-ai/dflash_qwen3_8b_block7
dataset:
  limit: 500
  turns: 1
  template_args:
    enable_thinking: false  # as the drafters were trained
draft_length: 7
sampling:
  temperature: 1.0
verify: rejection
max_new_tokens: 2048

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: eagle3,dflash,dspark
      dataset: gsm8k,humaneval,mt_bench
