# @package _global_
# The models and settings of Spec-Bench's leaderboard (github.com/hemingkx/Spec-Bench): its SpS, PLD and
# Medusa rows. Needs a GPU. Not yet run on real weights; docs/configuration.md says what to compare.
defaults:
  - override /model: vicuna-7b
  - override /dataset: spec_bench

model:
  dtype: float16
max_new_tokens: 1024

per_strategy:
  draft: [draft_length=5]  # Spec-Bench varies this from round to round
  ngram: [draft_length=10, strategy.max_match=3]
  medusa: [tree=medusa63]
  eagle3: [tree=dynamic, tree.nodes=59, tree.width=10, draft_length=6]  # for a target that has one
  eagle: [tree=dynamic, tree.nodes=59, tree.width=10, draft_length=6]  # EAGLE-2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: draft,ngram,medusa
