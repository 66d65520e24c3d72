# Not yet run on real weights. 13 GB of weights: one 24 GB GPU.
path: lmsys/vicuna-7b-v1.3
dtype: auto
revision: null
trust_remote_code: false
chat_template: vicuna_v1.1  # the checkpoint has none
drafters:
  draft: double7/vicuna-68m
  medusa: FasterDecoding/medusa-vicuna-7b-v1.3
  eagle: yuhuili/EAGLE-Vicuna-7B-v1.3
