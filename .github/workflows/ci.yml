name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: Tests, lint and the acceptance gate
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      OLDEST_TORCH: "2.11.0"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - name: Cache the models
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('conf/model/smollm2-360m.yaml') }}
      # The runner has no GPU, and torch's default build brings several GB of CUDA libraries.
      - name: Install torch's CPU build
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu --constraints constraints.txt torch
          pipx run uv venv --seed --python 3.12 .venv-oldest
          pipx run uv pip install --python .venv-oldest --torch-backend cpu "torch==$OLDEST_TORCH"
      - run: bash .ci/run
      - name: Keep the gated run and its report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: runs
          path: results/runs/
          if-no-files-found: ignore
