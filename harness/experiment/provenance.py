"""What produced a result: code, weights, packages and hardware. No path of this machine goes in.

Only `hardware` imports torch, so that a finished sweep is recognised quickly.
"""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from harness.config import ModelConfig
from harness.experiment.dependencies import OURS, Dependencies
from harness.experiment.hashes import files_under, hash_files, hash_parts
from harness.sources import ADAPTER_CONFIG, local_path, locate, revision_of

ROOT = Path(__file__).parents[2]
PACKAGES = ("specsweep", "torch", "transformers", "tokenizers", "triton", "numba", "datasets", "hydra-core")


def weights_revision(path: str, revision: str | None = None) -> str:
    """A hub checkpoint's commit, or a hash of a local one's bytes. Refuses a wrong path."""
    if local_path(path).is_file():  # a plug-in's own format
        return hash_files([local_path(path)])
    folder = locate(path, revision)
    from_hub = not local_path(path).is_dir() or folder.parent.parent.name.startswith("models--")
    if from_hub and (hub_commit := revision_of(folder)):
        return hub_commit
    if not any((folder / name).exists() for name in ("config.json", ADAPTER_CONFIG)):
        return hash_files(files_under(folder))
    # A training run keeps older checkpoints in folders beside the config, so only code counts there.
    files = {*folder.glob("[!.]*"), *files_under(folder, (".py", ".jinja"))}
    return hash_files(filter(Path.is_file, files))


def target_revision(model: ModelConfig) -> str:
    """That of its files, with each option that changes them. An adapter counts by its content."""
    options = model.options | ({"adapter": weights_revision(model.adapter)} if model.adapter else {})
    return "+".join([weights_revision(model.path, model.revision), *map(str, options.values())])


@cache
def harness_code() -> str:
    """A hash of all our code but the strategies, which count as plug-ins."""
    folders = [Path(spec.origin).parent for spec in map(find_spec, OURS) if spec and spec.origin]
    return hash_files(file for folder in folders for file in files_under(folder))


def plugin_code(target: str, options: Mapping[str, Any] | None = None) -> str:
    """A hash of the code and the files behind a `_target_`, which is not imported."""
    return hash_parts(sorted(Dependencies(target, options or {}).parts))


def installed_at(program: str) -> str:
    """Changes with an upgrade, as the bytes of a small launcher may not. Empty if it is not found."""
    found = shutil.which(os.path.expanduser(program))  # noqa: PTH111  # Path would drop a leading ./
    return str(Path(found).stat().st_mtime_ns) if found else ""


def commit() -> str | None:
    git = ("git", "--no-optional-locks", "-C", str(ROOT))
    if not (ROOT / ".git").exists() or not (head := _output(*git, "rev-parse", "HEAD")):
        return None
    return head[0] + ("-dirty" if _output(*git, "status", "--porcelain", "--untracked-files=no") else "")


@cache
def packages() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def machine() -> dict[str, Any]:
    """What must be the same for a stored timing to stand for a new one."""
    return _host() | {"cores": _cores(), "threads": _threads(), "gpus": _gpus()}


def hardware() -> dict[str, Any]:
    """The machine as torch sees it, for the record."""
    import torch

    found = _host() | {
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }
    if torch.cuda.is_available():
        names = {torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
        found |= {"gpu": ", ".join(sorted(names)), "cuda": torch.version.cuda}
    return found


def _host() -> dict[str, Any]:
    memory = round(psutil.virtual_memory().total / 2**30)
    return {"system": f"{platform.system()} {platform.machine()}", "cpu": _cpu_name(), "memory_gib": memory}


def _cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _threads() -> int:
    """As many as torch uses, or will once it is imported."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    default = min(_cores(), psutil.cpu_count(logical=False) or _cores())
    asked = (os.environ.get(f"{name}_NUM_THREADS", "").partition(",")[0] for name in ("MKL", "OMP"))
    threads = next((int(count) for count in asked if count.isdecimal() and int(count)), default)
    return min(threads, default) if platform.machine() in ("x86_64", "AMD64") else threads  # MKL's limit


def _gpus() -> list[str]:
    """Another card of the same kind gives the same answer."""
    cards = _output("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return cards
    if len(set(cards)) > 1 or "MIG" in visible:  # CUDA may number them in another order than nvidia-smi
        return [*cards, visible]
    return cards[: len([each for each in visible.split(",") if each.strip() not in ("", "-1")])]


def _output(*command: str) -> list[str]:
    """No lines if the program is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=60).splitlines()
    return []


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
