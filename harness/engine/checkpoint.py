"""Checking a checkpoint's files, and reading them whole or not at all."""

import json
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from harness.errors import UserError
from harness.sources import ADAPTER_CONFIG, local_path, locate, revision_of

FORMAT_VERSION = 1
"""Of the drafters that we write, under the config key `specsweep_format`."""

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHTS = ("*.safetensors", "*.bin", "*.pt")
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
# transformers takes a generation config that it can't parse for an absent one.
SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json")
OLD_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.json", "vocab.json")
# A checkpoint may hold a drafter in the target's shards: under a prefix of its own, or as one more block.
BUNDLED = re.compile(
    r"medusa_head\.|(model\.)?(language_model\.)?mtp(_layers)?\.|.*\.layers\.\d+\.(?=eh_proj\.)"
)
# Drafters beside a target's weights, and in no index. Quantising tools leave an MTP layer so.
SIDE_FILES = ("*mtp*.safetensors", "medusa_lm_head.pt", "medusa_lm_head.safetensors")
MAX_CHECKSUMMED = 2**32  # bytes: more than any drafter's head, and less than a large model's shard
MAX_NESTING = 50  # Published files use about six levels. Copying a config overflows the stack at hundreds.


def check_files(path: str, revision: str | None = None) -> None:
    """Refuses a checkpoint whose files are visibly damaged, or hold an adapter.

    Of a hub id, only the files that have been downloaded are looked at.
    """
    if local_path(path).is_file():  # a plug-in's own format
        return _check_weights(local_path(path))
    folder = locate(path, revision)
    if adapter := [name for name in ADAPTER_FILES if (folder / name).exists()]:
        raise UserError(
            f"{path} holds a LoRA or other adapter ({adapter[0]}), and no whole model alone. Give "
            "it as model.adapter, with a folder without it as model.path, or save the result of peft's "
            "merge_and_unload() and give that."
        )
    check_json(folder)
    for file in _weight_files(folder):
        if file.exists():
            _check_weights(file)
        elif not revision_of(folder):
            raise UserError(f"{path} lacks {file.name}, one of its files of weights. Download it again.")
    return None


def check_json(folder: Path) -> None:
    for name in (*SETTINGS, *OLD_SETTINGS):
        if (folder / name).exists():
            read_json(folder / name)


def check_encoding(folder: Path) -> None:
    """For transformers, which reads UTF-8 with no BOM. Our own readers take any JSON."""
    for file in (folder / name for name in SETTINGS):
        if file.exists() and json.detect_encoding(file.read_bytes()) != "utf-8":
            raise UserError(
                f"transformers can't read {file}. Save it as UTF-8, with no byte order mark (BOM)."
            )


def read_config(path: str, revision: str | None = None) -> dict[str, Any]:
    config = read_json(locate(path, revision) / "config.json")
    if (version := config.get("specsweep_format", FORMAT_VERSION)) not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has specsweep_format {version!r}, and this release reads up to {FORMAT_VERSION}. "
            "It needs a newer specsweep. Upgrade to read it."
        )
    return config


def read_tensors(path: str, names: Sequence[str] = MODEL_FILES, prefix: str = "") -> dict[str, Tensor]:
    """The tensors of the first of `names` that exists, whole or sharded.

    Where some names start with `prefix`, the rest belong to a bundled target, and are left out.
    """
    for name in names:
        folder = locate(path, files=[name, f"{name}.index.json"])
        if (folder / name).exists():
            return _select(_read_file(folder / name), prefix)
        if (index := folder / f"{name}.index.json").exists():
            shards = sorted(set(_select(_weight_map(index), prefix).values()))
            folder = locate(path, files=shards)
            return _select({k: v for shard in shards for k, v in _read_file(folder / shard).items()}, prefix)
    raise UserError(
        f"{path} holds none of {', '.join(names)}. Give the folder or hub id that has the trained weights."
    )


def tensor_files(path: str, revision: str | None = None) -> dict[str, str]:
    """The name of the file that holds each tensor. No shard is fetched or opened."""
    for name in MODEL_FILES:
        folder = locate(path, revision, [name, f"{name}.index.json", *SIDE_FILES])
        if (folder / name).exists() or (folder / f"{name}.index.json").exists():
            break
    whole, index = folder / name, folder / f"{name}.index.json"
    listed = _weight_map(index) if index.exists() and not whole.exists() else {}
    files = [file for pattern in (*SIDE_FILES, name) for file in sorted(folder.glob(pattern))]
    unlisted = (file for file in files if file.name not in listed.values())
    return {key: file.name for file in unlisted for key in _read_file(file, "meta")} | listed


def read_some(path: str, wanted: Callable[[str], Any], revision: str | None = None) -> dict[str, Tensor]:
    """The tensors whose names are `wanted`. Only their shards are fetched."""
    places = {name: file for name, file in tensor_files(path, revision).items() if wanted(name)}
    shards = sorted(set(places.values()))
    folder = locate(path, revision, shards)
    return {k: v for shard in shards for k, v in _read_file(folder / shard).items() if places.get(k) == shard}


def bundled_drafters(names: Iterable[str]) -> set[str]:
    """The prefixes of the tensors, among a target's, that are a drafter's."""
    return {found[0] for name in names if (found := BUNDLED.match(name))}


def assign(module: nn.Module, tensors: Mapping[str, Tensor], path: str) -> None:
    """Give `module`, built on the meta device, exactly these tensors."""
    wanted = module.state_dict()
    faults = [f"{name} is unknown" for name in sorted(tensors.keys() - wanted.keys())]
    faults += [f"{name} is missing" for name in sorted(wanted.keys() - tensors.keys())]
    for name in sorted(tensors.keys() & wanted.keys()):
        if tensors[name].shape != wanted[name].shape:
            faults.append(f"{name} is {list(tensors[name].shape)}, not {list(wanted[name].shape)}")
        else:
            faults += value_faults({name: tensors[name]})
    refuse_faults(path, faults)
    module.load_state_dict(tensors, assign=True)
    module.eval().requires_grad_(False)


def value_faults(tensors: Mapping[str, Tensor]) -> list[str]:
    faults = []
    for name, tensor in sorted(tensors.items()):
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            faults.append(f"{name} is quantised")
        elif not tensor.isfinite().all():
            faults.append(f"{name} holds non-finite values")
    return faults


def refuse_faults(path: str, faults: Sequence[str]) -> None:
    if faults:
        raise UserError(
            f"{path} can't be read whole: {'; '.join(faults[:6])}. Check that it is a drafter of this "
            "strategy for this target, and that its config.json belongs to these weights."
        )


def _weight_files(folder: Path) -> list[Path]:
    """Those that a reader would take. A clone often holds other formats too, as pointers or not at all."""
    heads = sorted(folder.glob("medusa_lm_head.*"))
    for name in MODEL_FILES:
        if (folder / name).exists():
            return [folder / name, *heads]
        if (index := folder / f"{name}.index.json").exists():
            return [*(folder / shard for shard in sorted(set(_weight_map(index).values()))), *heads]
    return [file for pattern in WEIGHTS for file in sorted(folder.glob(pattern)) if not file.is_dir()]


def _check_weights(file: Path) -> None:
    try:
        with file.open("rb") as stream:
            head = stream.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{file} is a Git LFS pointer, without the weights. Run `git lfs pull` there.")
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix in (".bin", ".pt") and b"PK\3\4".startswith(head[:4]):  # as torch.save writes
            _check_archive(file)
        elif file.name.startswith(("pytorch_model", "medusa_lm_head")):
            _read_file(file)  # torch's older format has no index to check.
    except (OSError, SafetensorError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{file} is truncated or damaged ({error}). Restore it, or download it again."
        ) from error


def _check_archive(file: Path) -> None:
    """torch.load ignores the checksums that torch.save writes, unless that was told to leave them at 0."""
    with zipfile.ZipFile(file) as archive:
        summed = all(entry.CRC or not entry.file_size for entry in archive.infolist())
        if summed and file.stat().st_size < MAX_CHECKSUMMED and (entry := archive.testzip()):
            raise zipfile.BadZipFile(f"{entry} fails its checksum")


def _weight_map(index: Path) -> dict[str, str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise UserError(f"{index} has no weight_map from tensors to files. Download it again.")
    return shards


def _select(named: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in named.items() if name.startswith(prefix)} or named


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
        _check_nesting(content)
    except RecursionError:
        raise UserError(f"{file} is nested too deeply. Keep it within {MAX_NESTING} levels.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {file}: {error}. Restore it from the checkpoint's source.") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} holds no JSON object. Restore it from the checkpoint's source.")
    return content


def _check_nesting(content: Any) -> None:
    level: list[Any] = [[content]]
    for _ in range(MAX_NESTING + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for items in inner for each in items if isinstance(each, dict | list)]
    if level:
        raise RecursionError


def _read_file(file: Path, device: str = "cpu") -> dict[str, Tensor]:
    """A safetensors file is mapped, so its values cost nothing until they are used."""
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        tensors = torch.load(file, map_location=device, weights_only=True)
        if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
            raise UnpicklingError("it is no flat mapping from names to tensors")
        return tensors
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise UserError(
            f"{file} is truncated, or holds more than plain tensors ({str(error).partition(chr(10))[0]}). "
            "Download it again, or save it as safetensors."
        ) from error
