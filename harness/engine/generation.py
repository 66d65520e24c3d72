"""What a model's folder says about generating: the stops, which we apply, and the rest, which we name."""

import reprlib
from typing import Any

from harness.sources import ADAPTER_CONFIG, local_path

# These leave plain decoding's tokens as they are. Any key that is not listed here is named in a note.
HARMLESS = frozenset(
    {"eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"}
    | {"use_cache", "max_cache_len", "prefill_chunk_size", "compile_config", "disable_compile", "low_memory"}
    | {"output_attentions", "output_hidden_states", "output_scores", "output_logits"}
    | {"return_dict_in_generate", "_from_model_config"}
)
NEUTRAL_AT_ONE = frozenset(
    {"temperature", "top_p", "typical_p", "repetition_penalty", "encoder_repetition_penalty"}
    | {"length_penalty", "guidance_scale", "num_beams", "num_beam_groups", "num_return_sequences"}
)
# The sweep has settings of its own for these.
REPLACED = frozenset({"do_sample", "temperature", "top_k", "top_p", "max_length", "max_new_tokens"})


def stop_tokens(module: Any, tokenizer: Any) -> frozenset[int]:
    """The generation config's, to which `read_model` adds config.json's, and the tokenizer's."""
    declared = token_ids(module.generation_config.eos_token_id)
    return frozenset(declared + token_ids(getattr(tokenizer, "eos_token_id", None)))


def token_ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else list(value or ())


def generation_notes(module: Any, path: str) -> list[str]:
    """Names whatever came with the model, could change its output, and is used by no cell."""
    settings = {
        key: f"{key}={reprlib.repr(value)}"
        for key, value in sorted(module.generation_config.to_diff_dict().items())
        if key not in HARMLESS and not _is_neutral(key, value)
    }
    notes = []
    if unused := ", ".join(text for key, text in settings.items() if key not in REPLACED):
        notes.append(f"These generation settings of {path} are not applied, to any cell: {unused}.")
    if replaced := ", ".join(text for key, text in settings.items() if key in REPLACED):
        notes.append(f"The sweep's sampling and max_new_tokens replace these defaults of {path}: {replaced}.")
    own_code = (getattr(module.config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    if own_code and type(module).__module__.startswith("transformers."):
        notes.append(
            f"{path} comes with its own code ({own_code}), and transformers' {type(module).__name__} "
            "runs in its place. Set trust_remote_code=true to run that code."
        )
    return notes + (_unused_files(path) if path else [])


def _is_neutral(key: str, value: Any) -> bool:
    if key in NEUTRAL_AT_ONE:
        return value == 1
    return not value and not (key.endswith("_token_id") and value == 0)


def _unused_files(path: str) -> list[str]:
    folder = local_path(path)
    files = [*folder.glob(f"*/{ADAPTER_CONFIG}"), *folder.glob("custom_generate/generate.py")]
    if (folder / "model.safetensors").exists():
        files += folder.glob("model.safetensors.index.json")  # the shards of another save
    names = ", ".join(sorted(str(file.relative_to(folder)) for file in files))
    return [f"These files of {path} are not applied, to any cell: {names}."] if files else []
