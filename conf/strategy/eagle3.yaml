# A small decoder on three of the target's hidden states.
_target_: strategies.eagle3.Eagle3
path: null  # null takes model.drafters.eagle3
taps: null  # the target's blocks whose inputs it reads, such as [2,16,29]; null follows the checkpoint
rope_theta: null  # null follows the checkpoint
norm_output: null  # whether the state fed back is the normalised one; null follows the checkpoint
# Add +strategy.keep_untrained=true to use a stored embedding or head even where the target's drafts better.
