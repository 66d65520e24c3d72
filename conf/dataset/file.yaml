# Your own prompts: dataset=file dataset.path=prompts.jsonl. Every other dataset starts from these keys.
name: file                # the label in results
path: null                # a .jsonl, .json, .log, .csv, .tsv, .txt or .parquet file or URL, gzipped or not
origin: null              # the hub id or URL that a preset reads when there is no path
subset: null              # of a hub dataset
split: train              # of a hub dataset
field: null               # the field that holds the prompt; null looks for the usual names
history: auto             # recorded sends a row as one request, as logged; generated continues from the model's answers
skip_invalid: null        # leave out and name invalid rows instead of stopping; null does so for a request log

spec_bench_groups: null   # report MT-Bench's eight categories as one; null does so for Spec-Bench's files
categories: null          # keep only these
limit: null               # sample this many conversations, evenly across categories, by seed
turns: null               # keep this many turns of each

instruction: null         # text to put before each first turn
system: null              # replaces the dataset's system prompts
template: null            # replaces the model's chat template: plain, vicuna_v1.1 or a Jinja file
template_args:            # for the chat template; add others as +dataset.template_args.NAME=VALUE
  enable_thinking: null
context_tokens: null      # lengthen each first prompt to this many tokens with synthetic filler
