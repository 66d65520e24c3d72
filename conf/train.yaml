defaults:
  - _self_
  - model: smollm2-360m
  - strategy: eagle3
  - optional recipe: ${strategy}
  - optional dataset: null  # your own conversations; without them the target writes its own

data:
  scripts: 2048  # without a dataset: how many the target answers, each giving about 150 answer tokens
  temperatures: [0.0, 0.7]  # shards take these in turn
  regenerate: false  # with a dataset: let the target answer even where the dataset has answers
  max_new_tokens: 256  # for each answer to a dataset's prompt
  max_length: 1024  # of one conversation
  batch_size: 32
  corpus: null  # a corpus folder made earlier for this target, to use as it is
  evaluation: []  # files or dataset presets that training must not overlap, beside the built-in prompts
  held_out: 64  # conversations, with those that quote them; at most a fifth of all

optimiser:
  epochs: 4
  learning_rate: 0.004
  weight_decay: 0.0
  sequence_length: 1024
  sequences_per_step: 4
  evaluate_every: 50  # steps
  save_every: 10

seed: 0
device: auto
output_dir: null  # null is results/runs/train/MODEL/STRATEGY; an existing run is resumed
cache_dir: results/runs/train/cache  # corpora and features, shared between runs

hydra:
  help:
    template: |
      Train an EAGLE-3, Medusa or DFlash drafter for a target. docs/training.md describes every key.

      == Examples ==
      specsweep train strategy=eagle3 model.path=MY_MODEL
      specsweep train strategy=medusa dataset=file dataset.path=chats.jsonl

      == Defaults: change with key=value ==
      $CONFIG
