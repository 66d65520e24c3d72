# Not yet run on real weights. 16 GB of weights: one 24 GB GPU.
path: Qwen/Qwen3-8B
dtype: auto
revision: null
trust_remote_code: false
drafters:
  draft: Qwen/Qwen3-0.6B
  eagle3: AngelSlim/Qwen3-8B_eagle3
  dflash: z-lab/Qwen3-8B-DFlash-b16
  dspark: deepseek-ai/dspark_qwen3_8b_block7
