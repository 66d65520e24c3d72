# A block of masks, filled in one pass: DFlash or DFlash 2. With tree=dynamic, DFlash is DDTree.
_target_: strategies.dflash.DFlash
path: null  # null takes model.drafters.dflash
taps: null  # the target's blocks whose inputs it reads, in its order; null follows the checkpoint
sample_from_anchor: null  # whether the root's row gives the first draft token; null follows the checkpoint
full_block: false  # run every row of the block, even for a shorter draft
