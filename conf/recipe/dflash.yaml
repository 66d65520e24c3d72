_target_: strategies.dflash.training.DFlashTrainee
depth: 7  # draft tokens; the block has one more row, for the root
discount: 0.78  # depth k weighs discount^(k - 1); this is DeepSpec's e^(-1/4)
loss_vocabulary: 16384  # the commonest answer tokens, for the loss alone; null is the whole vocabulary
state_weight: 3.0  # of the squared error against the target's final state; 0 leaves the cross-entropy
taps: null  # block boundaries from 1 to L - 1; null is five, evenly from 2 to L - 2
layers: 2
intermediate_size: null  # null follows the target, here and below
heads: null
kv_heads: null
head_size: null
rope_theta: 1.0e6
