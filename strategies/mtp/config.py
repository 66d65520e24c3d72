"""The config from which an MTP layer's block is built."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from harness.engine import Model
from harness.engine.checkpoint import read_config
from harness.errors import IncompatibleError, UserError
from strategies.layout import config_notes
from strategies.vocabulary import check_size

COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
# Keys that we know, with the only value that we implement.
FIXED = {"mtp_use_dedicated_embeddings": False, "mtp_per_layer_config": None, "chain_hidden_post_norm": None}
KNOWN = {
    *COUNTS,
    *FIXED,
    *("mtp_hidden_states_first", "mtp_layer_types", "mtp_mlp_layer_types"),
    *("mtp_loss_scaling_factor", "index_share_for_mtp_iteration"),  # These don't bear on our decoding.
}
OLD_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "quantization_config")


def read_settings(
    path: str, revision: str | None, target: Model, own: bool, count: int
) -> tuple[Any, list[str]]:
    """The target's config, or the layers' own if they are stored apart with one; and notes."""
    whole = read_config(path, revision)
    written = whole.get("transformer_layer_config") or whole.get("text_config") or whole
    for key, value in FIXED.items():
        if written.get(key) not in (None, value):
            raise UserError(
                f"{path} sets {key}={written[key]}, which specsweep doesn't implement. Use another strategy."
            )
    if own or "hidden_size" not in written:
        config = copy.deepcopy(target.config)
        judged = {key: value for key, value in written.items() if re.search("mtp|nextn", key)}
    else:
        config = _own_config(path, written, target)
        judged = dict(written)
    config.quantization_config = whole.get("quantization_config")
    shared = {key for key in (*target.config.to_dict(), *config.attribute_map) if "mtp" not in key}
    return config, config_notes(path, judged, {*KNOWN, *OLD_KEYS, *shared}, dict.fromkeys(COUNTS, count))


def _own_config(path: str, written: Mapping[str, Any], target: Model) -> Any:
    kind = target.config.model_type
    if written.get("model_type", kind).removesuffix("_text") != kind.removesuffix("_text"):
        raise IncompatibleError(
            f"{path} is the MTP layer of a {written['model_type']}, and {target.path} is a {kind}. "
            "Use the layer that came with this target."
        )
    config = type(target.config).from_dict({**written, "model_type": kind})
    check_size(path, target, "hidden size", config.hidden_size, target.hidden_size)
    check_size(path, target, "vocabulary size", config.vocab_size, target.config.vocab_size)
    if config.num_hidden_layers > 1:
        check_size(path, target, "target's number of layers", config.num_hidden_layers, target.layer_count)
    return config


def one_block(config: Any, attention: str | None, has_experts: bool) -> Any:
    """For a decoder of one block, like the last that attends, unless its family or its tensors differ."""
    config = copy.deepcopy(config)
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    like = max(index for index, kind in enumerate(kinds) if not re.search("linear|mamba|conv", kind or ""))
    by_layer = {
        key: [value[like]]
        for key, value in vars(config).items()
        if isinstance(value, list) and len(value) == len(kinds) and re.search("layer|types", key)
    }
    chosen = {
        "layer_types": [(getattr(config, "mtp_layer_types", None) or [attention or kinds[like]])[0]],
        "indexer_types": ["full"],  # There is no block before it whose selection it could share.
        "mlp_layer_types": ["sparse" if has_experts else "dense"],
        "mlp_only_layers": [] if has_experts else [0],
        "first_k_dense_replace": int(not has_experts),
        "decoder_sparse_step": 1,
    }
    present = {key: value for key, value in chosen.items() if getattr(config, key, None) is not None}
    # The embedding is the target's, so this decoder's own only has to carry trial passes.
    shell = {"num_hidden_layers": 1, "vocab_size": 2, "tie_word_embeddings": False, COUNTS[0]: 0}
    config.update(
        by_layer | present | shell | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    )
    del config.quantization_config
    return config
