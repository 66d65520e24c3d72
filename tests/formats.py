"""Writes the fixtures of a format version, and takes the values that are stored beside them."""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import harness
from harness.engine import checkpoint, load_model, shapes
from strategies.eagle3 import Eagle3
from strategies.medusa import Medusa
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode

FORMATS = Path(__file__).parent / "fixtures" / "formats"
DRAFTERS = {"eagle3": Eagle3, "medusa": Medusa}
HEADS = [f"{strategy}/{copy}" for strategy in DRAFTERS for copy in ("drafter", "compact")]
SMALL = {"eagle3": "recipe.intermediate_size=16 recipe.heads=2 recipe.kv_heads=1", "medusa": "recipe.depth=2"}
SUMMARY = [
    *("cell", "strategy", "tree", "draft_length", "batch_size", "status", "lossless"),
    *("acceptance_rate", "accepted_length", "tokens_per_s", "speedup"),
]
# Relative, so that no path of the writing machine is stored.
TINY = (
    f"model.path={os.path.relpath(TARGET)} model.dtype=float32 device=cpu "
    f"dataset=file dataset.path={os.path.relpath(CONFORMANCE / 'prompts.jsonl')}"
)


def open_head(target, folder):
    return DRAFTERS[folder.parent.name](target, str(folder))


def head_values(target, folder):
    """The five best scores at each depth of the first round, and every round's accepted count."""
    drafter, scores = open_head(target, folder), []
    rank = drafter.rank

    def recording(frontier):
        ranking = rank(frontier)
        scores.extend(round(score, 5) for score in ranking.scores[0, 0].topk(5).values.tolist())
        return ranking

    with patch.object(drafter, "rank", recording):
        (done,) = decode(target, drafter, shapes.chain(2), PROMPTS[:1], graphs=False)
    return {"scores": scores[:10], "accepted": [record.accepted for record in done.rounds]}


def run_values(folder):
    return json.loads(harness.load(folder).summary[SUMMARY].to_json(orient="records"))


def write_heads(folder):
    from harness.train.__main__ import main as train

    for strategy, sizes in SMALL.items():
        with TemporaryDirectory() as scratch:
            train(
                f"{TINY} strategy={strategy} {sizes} recipe.vocabulary=64 data.temperatures=[0] "
                "data.max_new_tokens=64 data.held_out=0 optimiser.epochs=30 optimiser.learning_rate=0.03 "
                f"output_dir={scratch}/run cache_dir={scratch}/cache".split()
            )
            for copy in ("drafter", "compact"):
                card = shutil.ignore_patterns("README.md")
                shutil.copytree(Path(scratch, "run", copy), folder / strategy / copy, ignore=card)


def write_run(folder, heads):
    """Medusa's two heads can't reach a depth of three, which gives the skipped cell."""
    harness.run(
        f"{TINY} dataset.limit=3 max_new_tokens=16 keep_text=false output_dir={folder} "
        "strategy=ngram,eagle3,medusa tree=sparse draft_length=3 "
        f"model.drafters.eagle3={heads}/eagle3/drafter model.drafters.medusa={heads}/medusa/drafter"
    )
    drop_derived(folder)


def write_plan(folder):
    from harness.plan.__main__ import main as plan

    plan(
        f"{TINY} dataset.limit=4 max_new_tokens=16 keep_text=false output_dir={folder} strategy=eagle3 "
        f"model.drafters.eagle3={os.path.relpath(CONFORMANCE / 'eagle3')} draft_length=3 plan.max_nodes=4 "
        "plan.batch_sizes=[1] plan.confirm=1".split()
    )
    drop_derived(folder)


def drop_derived(folder):
    for path in folder.iterdir():
        if path.name not in ("manifest.json", "cells", "plan", "best_tree.json"):
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def write(version):
    """Heads have a version of their own, so a run may use older ones."""
    folder = Path(os.path.relpath(FORMATS / version))
    heads, values = folder.with_name(str(checkpoint.FORMAT_VERSION)) / "heads", {}
    if not heads.exists():
        write_heads(heads)
        target = load_model(TARGET, dtype="float32", device="cpu")
        values[heads] = {name: head_values(target, heads / name) for name in HEADS}
    write_run(folder / "run", heads)
    write_plan(folder / "planned")
    for path, content in (values | {folder / "run": run_values(folder / "run")}).items():
        path.with_suffix(".json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    write(sys.argv[1])
