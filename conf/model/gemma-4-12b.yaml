# Not yet run on real weights. 24 GB of weights: one 48 GB GPU.
path: google/gemma-4-12B-it
dtype: auto
revision: null
trust_remote_code: false
drafters:
  dflash: deepseek-ai/dflash_gemma4_12b_block7
  dspark: deepseek-ai/dspark_gemma4_12b_block7
