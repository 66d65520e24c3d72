"""Accepted counts, trees and scores against those of the upstream EAGLE, Medusa and MTP code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.engine import load_model, shapes
from strategies.eagle import Eagle
from strategies.eagle3 import Eagle3
from strategies.medusa import Medusa
from strategies.mtp import Mtp
from tests.tiny import CONFORMANCE, EXPECTED, PROMPTS, decode

DRAFTERS = {"eagle3": Eagle3, "medusa": Medusa, "eagle": Eagle, "mtp": Mtp}
RECORDS = {  # for each method, the file with its values
    name: record
    for record in (EXPECTED, json.loads((CONFORMANCE / "expected_block.json").read_text()))
    for name, method in record["methods"].items()
    if method["drafter"] in DRAFTERS
}
METHODS = {name: record["methods"][name] for name, record in RECORDS.items()}
LAYOUTS = {
    "eagle3": ["eagle3", "eagle3-specforge", "eagle3-speculators", "eagle3-modelopt-sharded"],
    "medusa": ["medusa", "medusa-vllm", "medusa-merged"],
    "eagle": ["eagle"],
    "mtp": ["mtp", "mtp-merged"],
}


def write_shards(folder, config, shards):
    (folder / "config.json").write_text(json.dumps(config))
    names = {name: f"model-{index}.safetensors" for index, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))
    for index, shard in enumerate(shards):
        save_file(shard, folder / f"model-{index}.safetensors")
    return str(folder)


def layout_path(layout, folder):
    """The layouts that have no fixture are made from those that do."""
    if layout == "eagle3-modelopt-sharded":
        config = json.loads((CONFORMANCE / "eagle3-specforge/config.json").read_text())
        config["eagle_config"] |= {"use_last_layernorm": True, "use_mtp_layernorm": False}
        tensors = load_file(CONFORMANCE / "eagle3/model.safetensors")
        named = [(k.replace("midlayer", "layers.0"), v) for k, v in tensors.items() if k != "t2d"]
        return write_shards(folder, config, [dict(named[:5]), dict(named[5:])])
    if layout == "medusa-merged":
        shutil.copy(CONFORMANCE / "target/tokenizer.json", folder)
        config = json.loads((CONFORMANCE / "target/config.json").read_text()) | {"medusa_num_heads": 2}
        heads = torch.load(CONFORMANCE / "medusa/medusa_lm_head.pt")
        named = [*load_file(CONFORMANCE / "target/model.safetensors").items()]
        merged = dict(named[9:]) | {f"medusa_head.{k}": v for k, v in heads.items()}
        return write_shards(folder, config, [dict(named[:9]), merged])
    if layout == "mtp-merged":
        shutil.copytree(CONFORMANCE / "target", folder, dirs_exist_ok=True)
        (folder / "model.safetensors").unlink()
        shards = [load_file(CONFORMANCE / name / "model.safetensors") for name in ("target", "mtp")]
        return write_shards(folder, json.loads((CONFORMANCE / "mtp/config.json").read_text()), shards)
    return str(CONFORMANCE / layout)


def shape_of(method):
    if "paths" in method:
        return shapes.paths(paths=method["paths"])
    if method.get("top_k", 1) == 1:
        return shapes.chain(method["max_depth"])
    return shapes.dynamic(method["max_depth"], method["draft_nodes"], method["top_k"])


def build(target, name, layout, folder):
    path = layout_path(layout, folder)
    if layout == "mtp-merged":
        return Mtp(load_model(path, "float32"))
    return DRAFTERS[METHODS[name]["drafter"]](target, path)


@pytest.mark.parametrize(
    ("name", "layout"), [(n, each) for n, m in METHODS.items() for each in LAYOUTS[m["drafter"]]]
)
def test_accepted_counts_equal_upstreams(target, name, layout, tmp_path, caplog):
    drafter = build(target, name, layout, tmp_path)
    assert not [r for r in caplog.records if r.levelname == "WARNING" and "transformers" not in r.name]
    batch_size = 1 if layout in LAYOUTS else 6
    completions = decode(drafter.target, drafter, shape_of(METHODS[name]), tokens=72, batch_size=batch_size)
    for completion, prompt, row in zip(
        completions, EXPECTED["prompts"], RECORDS[name]["prompts"], strict=True
    ):
        expected = row["accepted"][name]
        assert completion.output_ids[:64] == prompt["greedy_ids"]
        assert [record.accepted for record in completion.rounds][: len(expected)] == expected


def spy(monkeypatch, drafter, method):
    results, original = [], getattr(drafter, method)

    def recording(argument):
        results.append(original(argument))
        return results[-1]

    monkeypatch.setattr(drafter, method, recording)
    return results


def token_paths(tokens, parents):
    paths = []
    for token, parent in zip(tokens, parents, strict=True):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    return sorted(paths)


@pytest.mark.parametrize("name", METHODS)
def test_first_tree_equals_upstreams(target, drafters, name, monkeypatch):
    drafter = drafters[METHODS[name]["drafter"]]
    drafts = spy(monkeypatch, drafter, "propose")
    decode(target, drafter, shape_of(METHODS[name]), PROMPTS[:1], tokens=2, graphs=False)
    found = token_paths(drafts[0].tokens[0].tolist(), drafts[0].parents[0].tolist())
    assert found == token_paths(**RECORDS[name]["first_round"]["trees"][name])


@pytest.mark.parametrize("name", [n for n, r in RECORDS.items() if n in r["first_round"]["top5"]])
def test_first_scores_equal_upstreams(target, drafters, name, monkeypatch):
    drafter = drafters[METHODS[name]["drafter"]]
    rankings = spy(monkeypatch, drafter, "rank")
    decode(target, drafter, shape_of(METHODS[name]), PROMPTS[:1], tokens=2, graphs=False)
    for (scores, ids), expected in zip(rankings, RECORDS[name]["first_round"]["top5"][name], strict=True):
        best, choice = scores[0, 0].topk(5)
        assert (choice if ids is None else ids[choice]).tolist() == expected["token_ids"]
        assert best.tolist() == pytest.approx(expected["logprobs"], abs=1e-4)
