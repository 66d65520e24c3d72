# `specsweep plan` takes every key of config.yaml, and these.
defaults:
  - config
  - _self_

plan:
  max_nodes: 32  # the largest tree to search for
  batch_sizes: [1, 4, 16]  # to predict at, besides batch_size
  chains_only: false  # true searches only chains, which is all that most servers run
  confirm: 3  # how many of the best setups to run for real, at each batch_size
  costs: null  # a run on your server, or a CSV file of its times; null measures this device
  server: null  # which runner of that run, if it has several servers

hydra:
  help:
    template: |
      Find the best drafter and tree for each batch size, from one recorded run. See docs/planning.md.

      == Examples ==
      specsweep plan dataset.limit=24 output_dir=results/runs/plan
      specsweep plan strategy=eagle3 draft_length=5 plan.max_nodes=63 batch_size=8
      specsweep plan batch_size=1,4,16 plan.chains_only=true
      specsweep plan runner=replay plan.costs=results/runs/on_vllm
      specsweep plan plan.costs=my_server.csv

      It takes the overrides of specsweep run. Without a strategy it plans ngram and each of the model's
      drafters. draft_length is the greatest depth to search (6 if unset). A tree that you name runs
      beside the best.

      == Defaults: change with key=value ==
      $CONFIG
