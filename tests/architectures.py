"""A tiny model of any architecture that transformers knows, with every window and budget made short.

`python -m tests.architectures` decodes them all, and prints the table of docs/models.md.
"""

import re
import sys
import tempfile
from collections import defaultdict

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from harness.engine import FINAL, Engine, Request, Sampling, load_model, shapes
from harness.errors import IncompatibleError
from harness.experiment.lossless import witness
from strategies.draft import DraftModel
from tests.hybrids import decay_slowly
from tests.tiny import SIZES, save

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
NOT_BUILT = "Not built small"
LAYERS, BUDGET, POSITIONS = 4, 16, 64
MOST_PARAMETERS = 3_000_000
# The first pattern that matches a config's key gives its value, if the key's default is a number.
SMALL = {
    r"(decoder_|num_)?(hidden_)?layers|n_layers?|num_decoder_layers|encoder_layers|num_blocks": LAYERS,
    r"indexer_kv_heads|n_shared_experts|num_expert_group": 1,
    r".*(key_value|kv|kv_n)_heads|num_query_groups|indexer_compress_ratio": 2,
    r".*heads|n_head": 4,
    r".*(rope_head|nope_head|rotary)_dim": 8,
    r"qk_head_dim|index(er)?_head_dim": 16,
    r".*head_(dim|size)|kv_channels|d_head|dim_head": 8,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width": 32,
    r"hidden_size_global|adapter_(in|out).*_(dim|size)|.*_channels?|.*byte_group_vocab": 32,
    r".*(intermediate|ffn).*(size|dim).*|n_inner|d_inner|dff|d_ff|dim_ff": 32,
    r".*_rank|hidden_size_per_layer_input|.*d_state|.*state_size": 16,
    r".*vocab_size.*": SIZES["vocab_size"],
    r".*experts_per_tok(en)?|.*top_?k_experts|moe_(top)?k|moe_top_k": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r"num_kv_shared_layers|max_window_layers|index_topk_blocks": 2,
    r"index_block_size": BUDGET // 2,
    r".*window(_size)?": BUDGET + 4,  # Unequal, so that a cut for one can't pass for the other's.
    r".*chunk_size|index_topk|index(er)?_budget": BUDGET,
    r"floor_scale|original_max_position_embeddings": BUDGET + 8,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": POSITIONS,
}
ALWAYS = {key: SIZES[key] for key in ("initializer_range", "bos_token_id", "eos_token_id", "pad_token_id")}
ALWAYS |= {"init_std": 0.2, "is_decoder": True, "use_sliding_window": True}
# Keys that are given their small value even where their default is None.
UNSET = re.compile(
    r"sliding_window|head_dim|num_key_value_heads|num_experts_per_tok|n_\w+_experts|indexer_.*"
)
ROPE = {"original_max_position_embeddings": BUDGET + 8, "max_position_embeddings": POSITIONS, "factor": 2.0}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
LATENT = [
    "num_attention_heads",
    "num_key_value_heads",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "v_head_dim",
]
# What the patterns can't guess, and the layers of published models that a default config leaves out.
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": PLAIN_ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "dots3_note_text": {f"swa_{key}": 8 for key in LATENT} | {"swa_head_dim": 16, "use_dsa": True},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 3],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2, "index_n_heads": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [8, 8]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
TREE = [[1], [0], [1, 0], [0, 1], [0, 0], [0, 0, 0]]


def outcome(kind, folder, **changes):
    """Exact, cut or refused, with the cause. It raises if our logits or tokens are not transformers'."""
    try:
        config = small_config(kind, **changes)
        path = save(small_model(config), folder)
        config.save_pretrained(path)  # The language model of a multimodal type saves only its own part.
        own = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").requires_grad_(False)
        own(input_ids=torch.arange(3, 3 + POSITIONS // 2)[None], use_cache=False)
    except Exception as error:  # None of our code has run yet.
        print(kind, repr(error)[:300], file=sys.stderr)
        return NOT_BUILT
    try:
        model = load_model(path, dtype="float32", device="cpu")
    except IncompatibleError as error:
        try:
            load_model(path, dtype="bfloat16", device="cpu")
        except IncompatibleError:
            return (
                "Refused: "
                + re.search(
                    r"(?:back: |The )(.+?)(?:, which| \(|\. )", str(error).replace(f" of {path}", "")
                )[1]
            )
        raise AssertionError(f"bfloat16's rounding hides why float32 is refused: {error}") from None
    _decode_to_the_limit(model, own)
    try:
        (scores,) = model.passes([5, 6, 7], 0, taps=(0, 1, model.layer_count, FINAL))
        assert scores.features.shape[:2] == (1, 3)
        taps = ""
    except IncompatibleError:
        taps = ", with no hidden states for a drafter"
    if model.context_limit >= POSITIONS:
        return f"Exact{taps}"
    return "Cut by " + re.search(r"tokens by (.+)\.$", model.notes[0])[1] + taps


def _decode_to_the_limit(model, own):
    """One request crosses every window as it decodes, and the other in its prefill."""
    limit = (
        min(model.context_limit, POSITIONS) if model.footprints else model.context_limit
    )  # Some have none.
    assert BUDGET <= limit <= POSITIONS
    prompts = [list(range(20, 26)), list(range(30, 30 + limit - 8))]
    spare = limit == model.context_limit  # Then the engine must stop there by itself.
    requests = [Request(str(len(p)), p, limit - len(p) + spare, ignore_eos=True) for p in prompts]
    drafter = DraftModel(model, model.path)
    engine = Engine(model, drafter, shapes.paths(paths=TREE), batch_size=2, max_length=limit)
    for completion in engine.generate(requests):
        ids, start = (
            [*completion.request.prompt_ids, *completion.output_ids],
            len(completion.request.prompt_ids),
        )
        assert len(ids) == limit
        expected = own(input_ids=torch.tensor([ids[:-1]]), use_cache=False).logits[0, start - 1 :]
        torch.testing.assert_close(torch.cat(list(model.logits(ids, start))), expected, atol=3e-4, rtol=1e-4)
        assert completion.output_ids == expected.argmax(1).tolist()
        assert witness(model, Sampling(), [completion]) is None


def small_config(kind, **changes):
    default = AutoConfig.for_model(kind)
    return type(default)(**_shrink(default) | EXCEPTIONS.get(kind, {}) | changes)


def small_model(config):
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("It stays large.")
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1 or not parameter.any():  # They start at values that would hide a mistake.
                parameter += 0.2 * torch.randn_like(parameter)
    decay_slowly(module)
    return module.eval()


def _shrink(config):
    """The arguments of a small config of this class."""
    values, small = vars(config), {}
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in values.items():
        size = next((size for pattern, size in SMALL.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, PreTrainedConfig):
            small[key] = _shrink(value) | {"model_type": value.model_type}
        elif key == "rope_parameters" and value:
            small[key] = _shrink_rope(value)
        elif key in ALWAYS:
            small[key] = ALWAYS[key]
        elif size and (type(value) is int or (value is None and UNSET.fullmatch(key))):
            small[key] = size
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            small[key] = [size] * LAYERS if size and type(value[0]) is int else (kinds * LAYERS)[:LAYERS]
    if "kv_lora_rank" in small:  # Latent attention has a key for every query head.
        small["num_key_value_heads"] = 4
    if isinstance(getattr(type(config), "qk_head_dim", None), property):
        small.pop("qk_head_dim", None)
    return small


def _shrink_rope(rope):
    return {k: _shrink_rope(v) if isinstance(v, dict) else ROPE.get(k, v) for k, v in rope.items()}


if __name__ == "__main__":
    found = defaultdict(list)
    for name in KINDS:
        with tempfile.TemporaryDirectory() as directory:
            found[outcome(name, directory)].append(f"`{name}`")
    print("| Outcome | Count | Model types |\n|---|---:|---|")
    for result, names in sorted(found.items()):
        print(f"| {result} | {len(names)} | {', '.join(names)} |")
