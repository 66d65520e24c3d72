# A small request log with answers, all model-written: chat, code and tool requests.
defaults:
  - file
  - _self_

name: sample_log
