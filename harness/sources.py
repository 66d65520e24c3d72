"""Where a checkpoint lies, and which revision it is. Needs no torch, so a finished sweep reruns quickly."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache

from harness.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
CONFIGS = ("config.json", "generation_config.json", ADAPTER_CONFIG, PROCESSOR_TEMPLATE)
# The first that fits explains the error. A gated repository's error is also a missing one's.
HUB_REASONS: dict[type[Exception], str] = {
    errors.GatedRepoError: "is gated. Accept its licence on its hub page, and run `hf auth login`",
    errors.RevisionNotFoundError: "has no such revision. Check model.revision",
    errors.DisabledRepoError: "has been disabled on the hub. Choose another copy",
    errors.RepositoryNotFoundError: "is not a folder, and the hub shows no model of that name. "
    "Check the spelling, and run `hf auth login` if it is private",
    errors.HFValidationError: "is not a folder, nor a hub id. Check the spelling",
    errors.OfflineModeIsEnabled: "is not a folder, nor in the hub's cache, and offline mode is on. "
    "Check the spelling, or unset HF_HUB_OFFLINE to download it",
    Exception: "is not a folder, and the download failed. Check the spelling, the network and the disk",
}


def local_path(path: str) -> Path:
    """A path on this machine, or inside a package as `pkg://package/name`."""
    if not path.startswith("pkg://"):
        return Path(path).expanduser()
    package, _, inner = path.removeprefix("pkg://").partition("/")
    try:
        return Path(str(resources.files(package) / inner))
    except (ImportError, ValueError) as error:
        raise UserError(f"{path} names no installed package. Check the spelling.") from error


def locate(path: str, revision: str | None = None, files: Sequence[str] = CONFIGS) -> Path:
    """The folder of a local path, or of a hub id, of which `files` are fetched if the hub can be reached."""
    local = local_path(path)
    if local.is_dir():
        return local
    if local.is_file():
        raise UserError(f"{path} is a file. Give the folder that holds it and its config.json.")
    # The commit that serves the files comes first: a mirror's index may name one that it has no listing for.
    with suppress(Exception):  # An adapter has no such file, and any other error comes again below.
        revision = Path(hf_hub_download(path, "config.json", revision=revision)).parent.name
    try:
        return Path(snapshot_download(path, revision=revision, allow_patterns=list(files)))
    except errors.LocalEntryNotFoundError as error:
        # Another program cached only the files that it read. Ours says so if it misses one.
        if isinstance(config := try_to_load_from_cache(path, "config.json", revision=revision), str):
            return Path(config).parent
        raise _hub_error(path, revision, error.__cause__ or error) from error
    except Exception as error:  # The hub client's errors share no base class.
        raise _hub_error(path, revision, error) from error


def revision_of(folder: Path) -> str | None:
    """The hub commit of a folder in the hub's cache."""
    return folder.name if folder.match("models--*/snapshots/*") else None


def _hub_error(path: str, revision: str | None, error: BaseException) -> UserError:
    reason = next(text for kind, text in HUB_REASONS.items() if isinstance(error, kind))
    name = f"{path} (revision {revision})" if revision else path
    return UserError(f"{name} {reason}.\n{type(error).__name__}: {' '.join(str(error).split())}")
