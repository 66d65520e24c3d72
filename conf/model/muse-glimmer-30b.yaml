# Not yet run on real weights. 60 GB of weights: one 80 GB GPU.
path: meta-models/Muse-Glimmer-30B
dtype: auto
revision: null
trust_remote_code: false
drafters:
  dflash: z-lab/Muse-Glimmer-30B-DFlash2
