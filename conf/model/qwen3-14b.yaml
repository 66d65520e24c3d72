# Not yet run on real weights. 30 GB of weights: one 48 GB GPU.
path: Qwen/Qwen3-14B
dtype: auto
revision: null
trust_remote_code: false
drafters:
  draft: Qwen/Qwen3-0.6B
  eagle3: deepseek-ai/eagle3_qwen3_14b_ttt7
  dflash: deepseek-ai/dflash_qwen3_14b_block7
  dspark: deepseek-ai/dspark_qwen3_14b_block7
