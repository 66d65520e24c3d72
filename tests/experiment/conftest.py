import functools
import json
from pathlib import Path

import pytest

import harness
from harness.config.composer import Composer, quote
from harness.config.sweep import expand
from harness.experiment import memory, sweep
from harness.experiment.jobs import make_jobs
from harness.runners import engine

FIXTURES = Path(__file__).parents[1] / "fixtures" / "conformance"
LOAD_ONCE = functools.cache(engine.load_model)
COMPOSED = {}


def path_to(name):
    return quote(str(FIXTURES / name))


@pytest.fixture(scope="session")
def tiny():
    """Overrides for the tiny target with every drafter, on two prompts."""
    return [
        f"model.path={path_to('target')}",
        f"model.drafters.draft={path_to('target')}",
        f"model.drafters.eagle3={path_to('eagle3')}",
        f"model.drafters.medusa={path_to('medusa')}",
        "model.dtype=float32",
        "device=cpu",
        "dataset=file",
        f"dataset.path={path_to('prompts.jsonl')}",
        "dataset.limit=2",
        "max_new_tokens=12",
    ]


@pytest.fixture(scope="session")
def fixtures():
    return FIXTURES


@pytest.fixture(autouse=True)
def quick_loading(monkeypatch):
    """Composing, probing the target and a full garbage collection each outlast a tiny cell."""
    compose = Composer.compose

    def shared(self, overrides):
        self._composed = self._composed if self.config_dir else COMPOSED
        return compose(self, overrides)

    monkeypatch.setattr(Composer, "compose", shared)
    monkeypatch.setattr(engine, "load_model", LOAD_ONCE)
    monkeypatch.setattr(memory, "release_memory", lambda: None)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def argv(tiny, out, monkeypatch):
    """A command's arguments. Its results are loaded but not drawn, which takes longer than measuring them."""
    monkeypatch.setattr(sweep, "publish", lambda folder, **_: harness.load(folder))
    return lambda line, *more: [*tiny, f"output_dir={quote(str(out))}", *line.split(), *more]


@pytest.fixture
def run(argv):
    return lambda line, *more: harness.run(argv(line, *more))


@pytest.fixture
def plan(tiny):
    return lambda line: make_jobs(expand(Composer([*tiny, *line.split()])))


@pytest.fixture
def prompts_file(tmp_path):
    """Overrides for a dataset of these conversations."""

    def write(*conversations):
        rows = [
            {"question_id": i, "category": "chat", "turns": turns} for i, turns in enumerate(conversations)
        ]
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return f"dataset.path={quote(str(path))}", "dataset.limit=null"

    return write
