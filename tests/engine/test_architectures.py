"""Every architecture is exact, cut or refused, and a context is as long as the model makes it."""

import re
from pathlib import Path

import pytest
import transformers

from harness.engine import load_model
from harness.errors import IncompatibleError
from tests.architectures import KINDS, NOT_BUILT, outcome, small_config, small_model
from tests.tiny import decode, outputs, plain, random_model, save

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
ROWS = re.findall(r"^\| (.+) \| \d+ \| (.+) \|$", MANUAL, re.MULTILINE)
LISTED = {kind: result for result, kinds in ROWS for kind in re.findall(r"`(.+?)`", kinds)}
AS_IN_THE_MANUAL = f"transformers {transformers.__version__}" in MANUAL
# In transformers 5.17 their indexer needs a mask, which we never build.
SPARSE = "Cut by its sparse attention" if AS_IN_THE_MANUAL else ("Cut by its sparse attention", "Refused")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_is_exact_cut_or_refused(tmp_path, kind):
    result = outcome(kind, tmp_path)
    if AS_IN_THE_MANUAL:
        assert result == LISTED[kind]
    if result == NOT_BUILT:
        pytest.skip(result)


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("deepseek_v32", {}, SPARSE),
        ("glm_moe_dsa", {}, SPARSE),
        ("llama4_text", {}, "Cut by attention chunks"),
        ("llama4_text", {"attention_chunk_size": 64}, "Cut by an attention temperature"),
        ("phimoe", {}, "Cut by attention chunks or a sliding window"),
        ("llama", {"sliding_window": 16}, "Cut by a sliding window that only its own cache"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "Exact"),
        ("qwen4_text", {}, "Cut by its sparse attention (indexer_budget)"),
        ("doge", {}, "Refused"),
        ("diffllama", {}, "Refused"),
    ],
)
def test_attention_that_a_short_probe_would_pass(tmp_path, kind, changes, expected):
    if kind not in KINDS:
        pytest.skip(f"This transformers has no {kind}.")
    assert outcome(kind, tmp_path, **changes).startswith(expected)


def test_a_budget_too_short_to_probe_is_named(tmp_path):
    with pytest.raises(IncompatibleError, match="limited to 4 tokens by attention chunks"):
        load_model(save(small_model(small_config("llama4_text", attention_chunk_size=4)), tmp_path))


YARN = {"rope_type": "yarn", "factor": 4.0}
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


@pytest.mark.parametrize(
    ("positions", "rope", "limit"),
    [
        (32, YARN, 128),
        (32, YARN | {"original_max_position_embeddings": 32}, 128),
        (128, YARN | {"original_max_position_embeddings": 32}, 128),
        (40, YARN | {"original_max_position_embeddings": 32}, 128),  # as Qwen3's model card has it
        (32, {"rope_type": "linear", "factor": 2.0}, 64),
        (32, {"rope_type": "dynamic", "factor": 2.0}, 32),
        (128, {"rope_type": "longrope", "original_max_position_embeddings": 32, **FACTORS}, 32),
    ],
)
def test_scaled_rope_decodes_to_its_limit(tmp_path, positions, rope, limit):
    config = {"max_position_embeddings": positions, "rope_parameters": {"rope_theta": 1e4, **rope}}
    path, prompt = random_model(tmp_path, **config), list(range(20, 20 + limit - 8))
    model = load_model(path, dtype="float32")
    assert model.context_limit == limit
    assert any("limited to" in note for note in model.notes) == (rope["rope_type"] in ("dynamic", "longrope"))
    assert outputs(decode(model, prompts=[prompt], tokens=24)) == [plain(path, prompt, 8)]
