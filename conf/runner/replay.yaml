# The engine's rounds over answers that are already known: acceptance, and no times.
_target_: harness.runners.replay.ReplayRunner
answers: target  # target (it answers once, for every cell) or recorded (the dataset's answers)
keep_tokens: 250000  # a cell with more output keeps rounds and ids for a sample, and counts for the rest
