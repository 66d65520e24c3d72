# DFlash's backbone, with a Markov head on the token before. With tree=adaptive, its confidence cuts the chain.
_target_: strategies.dflash.DSpark
path: null  # null takes model.drafters.dspark
taps: null  # the target's blocks whose inputs it reads, in its order; null follows the checkpoint
sample_from_anchor: null  # whether the root's row gives the first draft token; null follows the checkpoint
full_block: false  # run every row of the block, even for a shorter draft
