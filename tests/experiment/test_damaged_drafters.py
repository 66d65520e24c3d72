"""A damaged drafter is refused while the sweep is planned, before any model loads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness.errors import UserError

FOLDERS = {"eagle3": "eagle3", "medusa": "medusa-vllm", "draft": "target"}
PICKLES = {"eagle3": "pytorch_model.bin", "medusa": "medusa_lm_head.pt", "draft": "pytorch_model.bin"}


def flip(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.fixture
def pickled(plan, fixtures, tmp_path):
    def pickled(strategy, change=lambda tensors: tensors, **options):
        folder = shutil.copytree(fixtures / FOLDERS[strategy], tmp_path / strategy)
        file, original = folder / PICKLES[strategy], folder / "model.safetensors"
        torch.save(change(load_file(original)), file, **options)
        original.unlink()
        return file, lambda: plan(f"-m strategy=ngram,{strategy} model.drafters.{strategy}={folder}")

    return pickled


@pytest.mark.parametrize("strategy", FOLDERS)
@pytest.mark.parametrize("zipped", [True, False])
def test_damaged_bytes(pickled, strategy, zipped):
    file, plan = pickled(strategy, _use_new_zipfile_serialization=zipped)
    assert len(plan()) == 3
    whole = file.read_bytes()
    for content in (whole[:-999], b"", b"<html>Not found</html>", *[flip(whole)] * zipped):
        file.write_bytes(content)
        with pytest.raises(UserError, match=f"{file.name} is truncated"):
            plan()
    file.unlink()
    with pytest.raises(UserError, match="holds no"):
        plan()


@pytest.mark.parametrize("strategy", ["eagle3", "medusa"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: {n: t / 0 if t.is_floating_point() else t for n, t in tensors.items()},
            "non-finite",
        ),
        (
            lambda tensors: {n: t for n, t in tensors.items() if n != "norm.weight" and "1.layers" not in n},
            "missing",
        ),
        (lambda tensors: {"state": tensors}, "more than plain tensors"),
    ],
)
def test_damaged_tensors(pickled, strategy, change, message):
    with pytest.raises(UserError, match=message):
        pickled(strategy, change)[1]()


@pytest.mark.parametrize(
    "wrong",
    [
        {"eagle_config": "yes"},
        {"rope_scaling": 2},
        {"hidden_act": "swish2"},
        {"rms_norm_eps": "small"},
        {"hidden_size": "64"},
    ],
)
def test_a_damaged_config(pickled, wrong):
    file, plan = pickled("eagle3")
    config = file.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | wrong))
    with pytest.raises(UserError, match=r"malformed config|lacks hidden_size"):
        plan()
