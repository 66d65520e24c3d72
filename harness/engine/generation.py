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
# Adapters under other trainers' names or in a subfolder, and a decoding loop of the model's own.
UNUSED_FILES = (f"*/{ADAPTER_CONFIG}", "*adapter*.*", "*[lL]o[rR][aA]*.*", "custom_generate/generate.py")


def stop_tokens(module: Any, tokenizer: Any) -> frozenset[int]:
    """The generation config's, to which `read_model` adds config.json's, and the tokenizer's."""
    declared = token_ids(module.generation_config.eos_token_id)
    return frozenset(declared + token_ids(getattr(tokenizer, "eos_token_id", None)))


def declared_stops(generation: Any, config: dict[str, Any], tokenizer: Any) -> tuple[list[int], list[int]]:
    """The generation config's `eos_token_id` with config.json's, and those of config.json that are left out.

    config.json often keeps its class's default, which is ordinary text to the model's own tokenizer.
    """
    stops = set(token_ids(generation))
    texts = (config, config.get("text_config") or {})
    others = {token for each in texts for token in token_ids(each.get("eos_token_id"))} - stops
    stale = others - special_tokens(tokenizer) if stops else set()
    return sorted(stops | (others - stale)), sorted(stale)


def special_tokens(tokenizer: Any) -> set[int]:
    """With the added ones. The tokenizer of mistral-common, if that is installed, has no notion of those."""
    return {*tokenizer.all_special_ids, *getattr(tokenizer, "get_added_vocab", dict)().values()}


def token_ids(value: int | list[int] | None) -> list[int]:
    ids = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(each, int) for each in ids):
        raise ValueError(f"eos_token_id is {reprlib.repr(value)}, and must be a token id or a list of them")
    return list(ids)


def generation_notes(module: Any, path: str, tokenizer: Any) -> list[str]:
    """Names whatever came with the model, could change its output, and is used by no cell."""
    settings = {
        key: f"{key}={reprlib.repr(value)}"
        for key, value in sorted(module.generation_config.to_diff_dict().items())
        if key not in HARMLESS and not _is_neutral(key, value)
    }
    notes = [*getattr(module, "loading_notes", ())]  # from `read_model`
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
    if (end := _end_of_turn(tokenizer)) is not None and end not in stop_tokens(module, tokenizer):
        notes.append(
            f"The chat template of {path} ends an answer with {tokenizer.decode(end)!r} (token {end}), which "
            "no file declares an EOS, so answers run on past it. Add it to generation_config.json's "
            "eos_token_id to stop there."
        )
    return notes + (_unused_files(path) if path else [])


def _end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the chat template puts straight after a final answer, if it puts one."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    try:
        _, found, rest = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("Answer")
    except Exception:  # A template is a program. One that fails is reported if a prompt needs it.
        return None
    ids = tokenizer.encode(rest.strip(), add_special_tokens=False) if found else []
    return ids[0] if ids and getattr(tokenizer.added_tokens_decoder.get(ids[0]), "special", False) else None


def _is_neutral(key: str, value: Any) -> bool:
    if key in NEUTRAL_AT_ONE:
        return value == 1
    return not value and not (key.endswith("_token_id") and value == 0)


def _unused_files(path: str) -> list[str]:
    folder = local_path(path)
    files = {file for pattern in UNUSED_FILES for file in folder.glob(pattern)}
    if (folder / "model.safetensors").exists():
        files.update(folder.glob("model.safetensors.index.json"))  # the shards of another save
    names = ", ".join(sorted(str(file.relative_to(folder)) for file in files))
    return [f"These files of {path} are not applied, to any cell: {names}."] if files else []
