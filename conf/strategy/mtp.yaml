# The multi-token prediction layer that ships in the target's own checkpoint.
_target_: strategies.mtp.Mtp
path: null  # null takes model.drafters.mtp, or else the target's own files
layers: null  # where there is one for each depth: use only the first few, and repeat the last
