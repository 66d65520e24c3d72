# Not yet run on real weights. About 13 GB in MXFP4: one 24 GB GPU, with transformers' MXFP4 kernels.
# Without them transformers expands it to about 42 GB. Install them: pip install -e '.[quantised]'
path: openai/gpt-oss-20b
dtype: auto
revision: null
trust_remote_code: false
drafters:
  dflash: z-lab/gpt-oss-20b-DFlash
