# @package _global_
# Five strategies on three public workloads. It is long on a CPU, so give an output_dir to resume in.
dataset:
  limit: 12
  turns: 1
max_new_tokens: 48
keep_text: false

parts:
  - [dataset=spec_bench, dataset.limit=24, draft_length=2]
  - [dataset=spec_bench, dataset.limit=24, tree=dynamic, tree.nodes=7, draft_length=3]
  - ["dataset=gsm8k,humaneval", "draft_length=2,4"]
  # Prefill would be most of the larger model's time, so it gets fewer prompts.
  - [model=smollm2-1.7b, dataset=spec_bench, "strategy=draft,ngram", draft_length=3]
  - - model=smollm2-1.7b
    - dataset=spec_bench
    - strategy=draft
    - strategy.path=${model.path}
    - strategy.quantize=int4
    - draft_length=3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: draft,ngram,suffix,medusa,eagle3
