# EAGLE-1 and EAGLE-2: a small decoder on the target's last hidden state. Their trees are eagle25 and dynamic.
_target_: strategies.eagle.Eagle
path: null  # null takes model.drafters.eagle
rope_theta: null  # null follows the checkpoint
