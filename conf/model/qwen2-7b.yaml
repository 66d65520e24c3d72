# Not yet run on real weights. 15 GB of weights: one 24 GB GPU.
path: Qwen/Qwen2-7B-Instruct
dtype: auto
revision: null
trust_remote_code: false
drafters:
  draft: Qwen/Qwen2-0.5B-Instruct
  eagle: yuhuili/EAGLE-Qwen2-7B-Instruct
