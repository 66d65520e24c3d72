# vLLM, started with the exported command. See docs/servers.md.
_target_: harness.runners.servers.vllm.VLLMRunner
executable: vllm
args: []  # further flags, as a list or as one string
url: null  # a server that already runs, in place of starting one
baseline_url: null  # one that decodes plainly, where the first speculates
api_key_env: VLLM_API_KEY  # the environment variable that holds its API key, if it has one
startup_s: 1200  # how long it may take to start
timeout_s: 300  # how long it may be silent during a request
blocks: 4  # the turns of each server in a repeat, where they do not fit in memory together
