# Drafts what most often followed the last tokens, in this request and in earlier outputs.
_target_: strategies.suffix.Suffix
max_tree_depth: 24  # the longest string that is counted: a match and its draft together
max_cached_requests: 10000  # outputs in the global index; 0 for none
max_spec_factor: 1.0  # a match of m tokens drafts at most factor * m + offset
max_spec_offset: 0.0
min_token_prob: 0.1  # of a node's whole path
max_memory_mib: 1024  # of the global index
