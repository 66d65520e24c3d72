defaults:
  - _self_
  - model: smollm2-360m
  - strategy: ngram
  - tree: chain
  - dataset: builtin
  - runner: engine

draft_length: null  # the greatest depth of any tree; null is 4, and tree=paths keeps its own
sampling:
  temperature: 0.0  # 0 is greedy
  top_k: 0
  top_p: 1.0
verify: auto  # the rule under sampling: auto, match, rejection or typical (lossy)

max_new_tokens: 128
batch_size: 1
repeats: 1
seed: 0
ignore_eos: false

device: auto
backend: auto  # auto, triton or torch
cuda_graphs: true
interleave: true  # cells take turns with their baseline; false times one after another, and drift shows
memory_share: 0.5  # of the memory that the target leaves, for the cells that take turns
report: true  # false writes tables, but no plots and no report.html
keep_text: true  # false stores no prompt and no decoded output
output_dir: null  # null is a new folder under results/runs/; an existing run is resumed
copies: {}  # a local file for each dataset preset, so that one sweep reads several: copies.gsm8k=FILE

parts: []  # for experiments: several sweeps in one, each a list of overrides
per_strategy: {}  # for experiments: overrides of one strategy's cells, as in {medusa: [tree=medusa63]}

hydra:
  output_subdir: null
  help:
    template: |
      specsweep: compare speculative decoding strategies on one engine.

      == Examples ==
      specsweep run +experiment=quickstart
      specsweep run strategy=draft tree=dynamic tree.nodes=15 draft_length=4 dataset.limit=6
      specsweep run -m strategy=draft,ngram tree=chain,dynamic draft_length=2,4,6
      specsweep run +experiment=strategies model.path=MY_MODEL model.drafters.eagle3=MY_DRAFTER
      specsweep run dataset=file dataset.path=prompts.jsonl sampling.temperature=0.7
      specsweep run -m runner=engine,transformers strategy=draft,ngram
      specsweep run --config-dir my_conf strategy=my_drafter
      specsweep check +experiment=strategies     (what would run, without running it)
      specsweep plan dataset.limit=24            (the best tree, from one recorded run)

      -m sweeps over comma-separated values. An experiment sweeps without it, and a value that you
      give replaces that axis. docs/configuration.md describes every key.
      Without the specsweep command, the first example is python -m harness +experiment=quickstart.

      == Groups: choose with group=name, or +experiment=name. recipe is for specsweep train ==
      $APP_CONFIG_GROUPS
      == Defaults: change with key=value ==
      $CONFIG
