# Not yet run on real weights. 54 GB of weights: one 80 GB GPU.
# strategy=mtp needs no drafter: its layer is in the target's files.
path: Qwen/Qwen3.8-27B
dtype: auto
revision: null
trust_remote_code: false
drafters:
  dflash: z-lab/Qwen3.8-27B-DFlash2
