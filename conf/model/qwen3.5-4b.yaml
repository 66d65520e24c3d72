# Not yet run on real weights. 8 GB of weights: one 16 GB GPU.
# strategy=mtp needs no drafter: its layer is in the target's files.
path: Qwen/Qwen3.5-4B
dtype: auto
revision: null
trust_remote_code: false
drafters:
  draft: Qwen/Qwen3.5-0.8B
  dflash: z-lab/Qwen3.5-4B-DFlash
