# Not yet run on real weights. 16 GB of weights: one 24 GB GPU. Gated: accept Meta's licence first.
path: meta-llama/Llama-3.1-8B-Instruct
dtype: auto
revision: null
trust_remote_code: false
drafters:
  draft: meta-llama/Llama-3.2-1B-Instruct
  eagle3: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
  eagle: yuhuili/EAGLE-LLaMA3.1-Instruct-8B
  dflash: z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat
