# @package _global_
# The study's chains for DFlash, which ships no weights. Train it as in docs/training.md, and give strategy.path.
# Give it an output_dir of its own: in the study's, it would supersede the other cells.
defaults:
  - study
  - _self_

parts:
  - [dataset=spec_bench, dataset.limit=24, draft_length=2]
  - ["dataset=gsm8k,humaneval", "draft_length=2,4"]

hydra:
  sweeper:
    params:
      strategy: dflash
