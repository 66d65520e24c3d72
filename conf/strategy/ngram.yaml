# Continues the longest earlier match of the last tokens, in the prompt or the output.
_target_: strategies.ngram.NGram
min_match: 1
max_match: 6  # at most 128
