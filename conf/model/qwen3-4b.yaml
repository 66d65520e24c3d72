# Not yet run on real weights. 8 GB of weights: one 16 GB GPU.
path: Qwen/Qwen3-4B
dtype: auto
revision: null
trust_remote_code: false
drafters:
  draft: Qwen/Qwen3-0.6B
  eagle3: deepseek-ai/eagle3_qwen3_4b_ttt7
  dflash: z-lab/Qwen3-4B-DFlash-b16
  dspark: deepseek-ai/dspark_qwen3_4b_block7
