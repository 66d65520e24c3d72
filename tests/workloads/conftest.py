import gzip
import json

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from harness.workloads import DatasetConfig, load_workload


@pytest.fixture
def read(tmp_path):
    """Save bytes, text or JSON Lines records under a name, and load them as a workload."""

    def read(content, name="prompts.jsonl", seed=0, **keys):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        if isinstance(content, str):
            content = gzip.compress(content.encode()) if name.endswith(".gz") else content.encode()
        (tmp_path / name).write_bytes(content)
        return load_workload(DatasetConfig(name="file", path=str(tmp_path / name), **keys), seed)

    return read


@pytest.fixture
def preset():
    def preset(name, *overrides):
        with initialize_config_module("conf", version_base=None):
            config = compose(overrides=[f"+dataset={name}", *overrides])
        return DatasetConfig(**OmegaConf.to_container(config.dataset))

    return preset
