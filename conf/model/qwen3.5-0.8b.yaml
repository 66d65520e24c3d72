# Not yet run on real weights. 1.6 GB of weights: a laptop.
# strategy=mtp needs no drafter: its layer is in the target's files.
path: Qwen/Qwen3.5-0.8B
dtype: auto
revision: null
trust_remote_code: false
drafters: {}
