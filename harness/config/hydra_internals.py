"""All that we need of Hydra and that it has no public interface for. After an upgrade, look here first."""

import pickle
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path

__all__ = ["Callbacks", "open_hydra"]


def open_hydra(config_dir: Path | None) -> tuple[Hydra, ConfigLoaderImpl]:
    """On our configs and the user's. The public way is global, and has no --config-dir, --help or --cfg."""
    search_path = create_config_search_path("pkg://conf")
    if config_dir:
        search_path.prepend("command-line", f"file://{config_dir}", anchor="schema")
    parsed: dict[str, bytes] = {}  # pickled, which is the quickest way to copy a config

    class ReadOnce(ConfigRepository):
        """Hydra parses every file again for each composition, which is a third of its time."""

        def load_config(self, config_path: str) -> Any:
            if (key := repr((config_path, self.get_sources()))) not in parsed:
                parsed[key] = pickle.dumps(super().load_config(config_path))
            return pickle.loads(parsed[key])

    loader = ConfigLoaderImpl(search_path)
    loader.repository = ReadOnce(search_path)
    return Hydra("harness", loader), loader
