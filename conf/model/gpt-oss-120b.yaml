# Not yet run on real weights. About 65 GB in MXFP4: one 80 GB GPU, with transformers' MXFP4 kernels.
# Without them transformers expands it to about 235 GB. Install them: pip install -e '.[quantised]'
path: openai/gpt-oss-120b
dtype: auto
revision: null
trust_remote_code: false
drafters:
  eagle3: nvidia/gpt-oss-120b-Eagle3-long-context
  dflash: z-lab/gpt-oss-120b-DFlash
