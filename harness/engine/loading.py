"""From a hub id or a folder to a checked `Model`."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from harness.engine.adapter import Adapter
from harness.engine.checkpoint import bundled_drafters, check_encoding, check_files, read_json
from harness.engine.fusion import fuse
from harness.engine.generation import declared_stops, generation_notes, special_tokens
from harness.engine.linear import auto_dtype, prepare
from harness.engine.mixers import UnsupportedLayerError
from harness.engine.model import Model
from harness.engine.multimodal import auto_class, keep_language_model, text_only_notes
from harness.engine.probe import Probe, cannot_roll_back
from harness.engine.quantisation import check_scheme, coverage_notes, quantised_copy
from harness.errors import IncompatibleError, UserError
from harness.sources import PROCESSOR_TEMPLATE, local_path, locate, revision_of
from spec_kernels import Backend

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    path: str,
    dtype: str = "auto",
    device: str = "auto",
    backend: str = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    adapter: str | None = None,
    quantize: str | None = None,
) -> Model:
    """Load any causal LM that transformers knows, or refuse it with the reason."""
    if dtype != "auto" and dtype not in DTYPES:
        raise UserError(f"model.dtype={dtype} is unknown. Use auto, {', '.join(DTYPES)}.")
    check_scheme(quantize, "model.quantize")
    where = choose_device(device)
    try:
        kernels = Backend(backend, where)
    except ValueError as error:
        raise UserError(str(error)) from error
    module, tokenizer, commit = read_model(
        path, DTYPES.get(dtype), where, revision, trust_remote_code, adapter, quantize
    )
    model = adopt(module, tokenizer, DTYPES.get(dtype), where, kernels, path, commit, quantize)
    model.adapter = adapter
    return model


def copy_target(target: Model, quantize: str | None) -> Model | None:
    """The target with quantised weights, made from memory. None if only its files hold enough."""
    stored = getattr(target.module.config, "quantization_config", None)
    if not quantize or stored or (target.quantize, quantize) == ("int4", "int8"):
        return None
    if quantize == target.quantize:
        return target
    placement = target.dtype, target.device, target.backend
    module = quantised_copy(target, quantize)
    return adopt(module, target.tokenizer, *placement, target.path, target.revision, quantize)


def draft_source(path: str, target: Any, with_adapter: bool) -> tuple[dict[str, Any], list[str]]:
    """Arguments for `read_model`, and notes. At the target's own path, a draft model is a copy of it.

    `target` has a `path`, a `revision` and an `adapter`.
    """
    if local_path(path).resolve() != local_path(target.path).resolve():
        return {}, []
    source = {"revision": target.revision, "adapter": target.adapter if with_adapter else None}
    if not target.adapter:
        return source, []
    if not with_adapter:
        return source, ["The draft model is the target's base model, without its adapter."]
    return source, [
        "The draft model is a copy of the target, with its adapter. "
        "Add +strategy.with_adapter=false to draft with the base model."
    ]


def adopt(
    module: Any,
    tokenizer: Any,
    dtype: torch.dtype | None,
    device: torch.device,
    backend: Backend,
    path: str = "",
    revision: str | None = None,
    quantize: str | None = None,
) -> Model:
    """Take over a transformers model: place it, switch its attention, and probe it. None picks the dtype."""
    dtype = dtype or auto_dtype(module.dtype, device)
    prepare(module.eval().requires_grad_(False), dtype, device, quantize)
    notes = coverage_notes(module, quantize, path) if quantize else []
    try:
        probe = Probe(module, module.config.get_text_config().vocab_size, device)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # Nothing of our attention has run yet.
        raise IncompatibleError(
            f"{path} fails on a few tokens in {dtype}, with its own attention ({error!r}). "
            "Check that it is a causal LM for text, or try another model.dtype."
        ) from error
    try:
        model = Model(module, tokenizer, dtype, device, backend, path, revision)
        model.quantize = quantize
        model.notes += notes + fuse(module, backend)
        probe.check(model, model.precision)
    except UnsupportedLayerError as error:
        raise cannot_roll_back(path, str(error)) from error
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise cannot_roll_back(path, f"it fails under our attention ({error!r})") from error
    model.notes += generation_notes(module, path, tokenizer)
    return model


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not gpus or name not in ["cuda", *gpus]:
        raise UserError(
            f"device={name} is not available here. Use one of: {', '.join(['auto', 'cpu', *gpus])}."
        )
    if name != "cuda":
        torch.cuda.set_device(name)  # Triton launches on the current device.
    return torch.device("cuda", torch.cuda.current_device())


def read_model(
    path: str,
    dtype: torch.dtype | None,
    device: torch.device,
    revision: str | None = None,
    trust_remote_code: bool = False,
    adapter: str | None = None,
    quantize: str | None = None,
) -> tuple[Any, Any, str | None]:
    """The module as stored, ready for `adopt` to cast to `dtype`; its tokenizer; and their hub commit.

    The module's `loading_notes` say how it differs from its files.
    """
    tuning = Adapter(adapter) if adapter else None
    folder = locate(path, revision)
    check_files(str(folder) if revision_of(folder) else path)
    check_encoding(folder)
    name = local_path(path) if local_path(path).is_dir() else path
    # By its commit, so that what transformers loads is what the run records.
    source: dict[str, Any] = {
        "revision": revision_of(folder) or revision,
        "trust_remote_code": trust_remote_code,
    }
    try:
        config = AutoConfig.from_pretrained(name, **source)
        tokenizer = read_tokenizer(path, folder, source, tuning)
        notes, auto = text_only_notes(config, path), auto_class(config, bool(tuning and tuning.is_multimodal))
        if getattr(config, "quantization_config", None):
            if quantize:
                raise IncompatibleError(
                    f"{path} is quantised already, so it can't be made {quantize}. Give the unquantised "
                    "model, or unset model.quantize and strategy.quantize."
                )
            source["device_map"] = device
        else:
            # Believe the tensors: a config that says 16 bits would round float32 ones.
            config.dtype = config.get_text_config().dtype = None
        source |= {"config": config, "attn_implementation": "eager", "output_loading_info": True}
        module, report = auto.from_pretrained(name, dtype="auto", **source)
        # Merging into 16-bit weights would round much of an adapter away.
        rounds = _has_rounded_constants(module) or (tuning and module.dtype != torch.float32)
        # Quantising rounds far more, and is meant for those who have no room for a float32 copy.
        if rounds and not quantize and (dtype or auto_dtype(module.dtype, device)) == torch.float32:
            module, report = auto.from_pretrained(name, dtype=torch.float32, **source)
        _add_stops(module.generation_config, read_json(folder / "config.json"), tokenizer)
    except (torch.OutOfMemoryError, MemoryError, UserError):
        raise
    except Exception as error:  # A wrong value in a file can raise anything.
        raise UserError(
            f"Can't load {path}: {type(error).__name__}: {error}\nIt must hold a whole transformers causal "
            "LM and its tokenizer. If a file is damaged, download it again."
        ) from error
    if tuning:
        notes += tuning.merge(module, path)
    # A bundled drafter's reader accounts for its tensors.
    unused = (*keep_language_model(module), *bundled_drafters(report["unexpected_keys"]))
    for problem, keys in (("lacks", report["missing_keys"]), ("has unknown", report["unexpected_keys"])):
        if names := [key for key in keys if not key.startswith(unused)]:
            raise UserError(
                f"{path} {problem} tensors for a {type(module).__name__}: {', '.join(sorted(names)[:5])}. "
                "Check that the path is a causal LM, and that config.json belongs to these weights."
            )
    module.loading_notes = notes
    return module, tokenizer, revision_of(folder)


def read_tokenizer(path: str, folder: Path, source: dict[str, Any], adapter: Adapter | None = None) -> Any:
    """`folder` is where `locate` finds `path`. An adapter's own tokenizer comes first."""
    if adapter and (own := adapter.tokenizer_folder):
        tokenizer = read_tokenizer(str(own), own, source | {"revision": None})
        tokenizer.chat_template = (
            tokenizer.chat_template or read_tokenizer(path, folder, source).chat_template
        )
        return tokenizer
    tokenizer = AutoTokenizer.from_pretrained(folder if local_path(path).is_dir() else path, **source)
    if len(tokenizer) <= len(special_tokens(tokenizer)):  # Many classes load without their files.
        raise UserError(f"{path} holds no tokenizer. Copy its files from the base model.")
    # Multimodal models keep their template here, where only their processor looks.
    if not tokenizer.chat_template and (file := folder / PROCESSOR_TEMPLATE).exists():
        tokenizer.chat_template = read_json(file).get("chat_template")
    return tokenizer


def _add_stops(generation: Any, config: dict[str, Any], tokenizer: Any) -> None:
    """From the file itself, because a config class fills in an EOS of its own where the file has none."""
    stops, stale = declared_stops(generation.eos_token_id, config, tokenizer)
    generation.eos_token_id = stops or None
    if stale:  # Named with the other settings that are not applied.
        setattr(generation, "config.json's eos_token_id", stale)


def _has_rounded_constants(module: Any) -> bool:
    """Gemma's embedding scale is computed in the dtype of loading, so widening it later is not float32."""
    return any(buffer.is_floating_point() and buffer.itemsize == 2 for buffer in module.buffers())
