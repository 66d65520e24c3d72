# Not yet run on real weights. 16 GB of weights: one 24 GB GPU. ngram and suffix need no drafter.
path: nvidia/Nemotron-H-8B-Reasoning-128K
dtype: auto
revision: null
trust_remote_code: false
drafters: {}
