import json
import os
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness.analysis import load, store
from harness.analysis.stored_plan import Candidate, PlannedDrafter, StoredPlan, write_plan
from harness.export.__main__ import main
from tests.analysis import synthetic

SHARED = "model", "model_options", "dtype", "batch_size", "baseline", "runner", "runner_options"
STAND_IN = """#!/bin/sh
printf '%s\\0' "${0##*/}" "$@"
printf '\\1'
"""


def checkpoint(name, tensors=(), **config):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    save_file({tensor: np.zeros(1) for tensor in tensors}, f"{name}/model.safetensors")
    return name


class Run:
    """A stored run whose cells have exactly the speed-ups that they are given."""

    def __init__(self, folder):
        self.folder, self.prompts, self.prefill_s = folder, 4, 0.0

    def add(
        self, cell, speedup=1.0, *, batch_size=1, config=None, groups=(), noise=0.0, prefill_s=0.0, **facts
    ):
        """`speedup` is in decoding, which takes the baseline 4 s. `prefill_s` is the drafter's own."""

        def turns(seconds, noise=0.0, prefill_s=self.prefill_s):
            times = (seconds * (1 + noise * (-1) ** (prompt // 2)) for prompt in range(self.prompts))
            return [
                synthetic.plain(str(prompt), 4, seconds=s * batch_size, live=batch_size, prefill_s=prefill_s)
                for prompt, s in enumerate(times)
            ]

        baseline = "baseline" if batch_size == 1 else f"baseline-b{batch_size}"
        facts = {"model": "org/target", "batch_size": batch_size, "baseline": baseline} | facts
        shared = {key: facts[key] for key in SHARED if key in facts}
        facts["fingerprint"] = shared["fingerprint"] = "same"
        if not (self.folder / "cells" / facts["baseline"]).exists():
            synthetic.store(self.folder, facts["baseline"], turns(1.0), **shared)
        if not cell.startswith("ngram"):
            facts.setdefault("drafter", "org/drafter")
        if facts.get("status", "ok") == "ok":
            synthetic.store(
                self.folder, cell, turns(1 / speedup, noise, self.prefill_s + prefill_s), turns(1.0), **facts
            )
        else:
            synthetic.store(self.folder, cell, **facts)
        if config or groups:
            config, groups = config or {}, dict(groups)
            record = replace(
                store.read_cell(self.folder, cell), config=json.dumps({"model": config} | groups)
            )
            store.write_cell(self.folder, record)
        return self

    def chain(self, cell, speedup, depth, **facts):
        paths = [[0] * length for length in range(1, depth + 1)]
        return self.add(cell, speedup, draft_length=depth, nodes=depth, tree_paths=paths, **facts)

    def plan(self, *rows, **fields):
        """A row is (drafter, batch size, depth, nodes, predicted, cell). A plain step takes 1 s a request."""
        drafters = {
            "ours": PlannedDrafter("eagle3", "org/drafter", {}),
            "heads": PlannedDrafter("medusa", "org/drafter", {}),
            "another": PlannedDrafter("ngram", None, {}),
        }
        candidates = [
            Candidate(
                **{"drafter": name, "strategy": drafters[name].strategy, "batch_size": size, "cell": cell},
                **{
                    "depth": depth,
                    "nodes": nodes,
                    "paths": ((0,),),
                    "searched": True,
                    "exact": name == "ours",
                },
                **{f"accepted_length{half}": 2 for half in ("", "_chosen", "_held_out")},
                **{f"predicted{half}": predicted for half in ("", "_chosen", "_held_out")},
            )
            for name, size, depth, nodes, predicted, cell in rows
        ]
        defaults = {"batch_size": 1, "own_costs": False, "plain_ms": {row[1]: 1000 * row[1] for row in rows}}
        defaults |= {"best_joint": [1], "chosen": ["0"], "held_out": ["1"], "files": [], "notes": []}
        cells = dict.fromkeys(store.cell_names(self.folder), "same")
        write_plan(
            self.folder,
            StoredPlan(cells=cells, candidates=candidates, **defaults | {"drafters": drafters} | fields),
        )
        return self

    def dynamic(self, cell, speedup, **facts):
        return self.add(cell, speedup, tree="dynamic", draft_length=5, nodes=15, tree_width=3, **facts)

    def adaptive(self, cell, speedup, **facts):
        return self.add(cell, speedup, tree="adaptive", draft_length=5, nodes=5, tree_threshold=0.4, **facts)

    def fixed(self, cell, speedup, **facts):
        paths = [[0], [1], [0, 0], [0, 1], [0, 0, 0]]
        return self.add(cell, speedup, tree="paths", draft_length=3, nodes=5, tree_paths=paths, **facts)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("harness.export.__main__.load", cache(load))  # A test exports its run many times.
    return Run(tmp_path / "run")


@pytest.fixture
def export(run, tmp_path, capsys):
    """Pipes the output into sh. Returns the arguments that each stand-in server got, and the comments."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("vllm", "python", "llama-server", "trtllm-serve"):
        (programs / name).write_text(STAND_IN)
        (programs / name).chmod(0o755)
    for name in ("cat", "mkdir", "mv"):
        (programs / name).symlink_to(shutil.which(name))

    def export(server, *arguments):
        assert main([str(run.folder), "--to", server, *arguments]) == 0
        text = capsys.readouterr().out
        environment = os.environ | {"PATH": str(programs)}
        shell = subprocess.run(["/bin/sh"], input=text, env=environment, capture_output=True, text=True)
        assert (shell.returncode, shell.stderr) == (0, "")
        commands = [command.split("\0")[:-1] for command in shell.stdout.split("\1")[:-1]]
        return commands, " ".join(line[1:].strip() for line in text.splitlines() if line.startswith("#"))

    return export


@pytest.fixture
def refusal(run, capsys):
    def refusal(server, *arguments):
        assert main([str(run.folder), "--to", server, *arguments]) == 2
        out, err = capsys.readouterr()
        assert not out
        return err

    return refusal
