import pytest

from harness.bench import bandwidth, steps, synthetic


@pytest.fixture(scope="session")
def synthetic_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("synthetic")


@pytest.fixture
def here(monkeypatch, synthetic_cache):
    """Steps run in this process, which spares each its imports."""
    monkeypatch.setattr(steps, "run", lambda step, *_, **__: {"passed": True, "seconds": 0, "result": step()})
    monkeypatch.setattr(bandwidth, "BUFFER_BYTES", {"cpu": 2**16})
    monkeypatch.setattr(synthetic, "CACHE", synthetic_cache)
