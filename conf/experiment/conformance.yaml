# @package _global_
# All nine strategies on the tests' tiny target, with no download. Run it from the root of a clone.
# Its drafters were trained briefly on synthetic text, so it shows that they work, and not which is best.
defaults:
  - override /dataset: file

model:
  path: tests/fixtures/conformance/target
  dtype: float32
  drafters:
    draft: tests/fixtures/conformance/target
    medusa: tests/fixtures/conformance/medusa
    eagle: tests/fixtures/conformance/eagle
    eagle3: tests/fixtures/conformance/eagle3
    mtp: tests/fixtures/conformance/mtp
    dflash: tests/fixtures/conformance/dflash
    dspark: tests/fixtures/conformance/dspark
dataset:
  path: tests/fixtures/conformance/prompts.jsonl
max_new_tokens: 72
draft_length: 4
per_strategy:
  draft: [strategy.quantize=int8]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: draft,ngram,suffix,medusa,eagle,eagle3,mtp,dflash,dspark
