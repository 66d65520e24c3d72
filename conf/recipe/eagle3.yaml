_target_: strategies.eagle3.training.Eagle3Trainee
depth: 3  # steps of the training-time test; the drafter can be rolled out further
discount: 0.6  # step j weighs discount^j
vocabulary: 16384  # the commonest answer tokens
loss_vocabulary: null  # a narrower one for the loss alone, which is cheaper; null is all of it
state_weight: 3.0  # of the squared error against the target's final state; 0 is EAGLE-3's own loss
taps: null  # null is 2, L // 2 and L - 3. Every server reads three different ones from 1 to L - 1
intermediate_size: null  # null follows the target, here and below
heads: null
kv_heads: null
head_size: null
rope_theta: 1.0e6
