"""Checkpoints on the hub. A mock answers every request, so nothing leaves the process."""

import hashlib
import importlib
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from harness.engine import load_model
from harness.engine.checkpoint import check_files
from harness.errors import UserError
from tests.tiny import PROMPTS, TARGET, decode, outputs, plain

httpx = importlib.import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])
NAME, COMMIT = "owner/tiny", "a" * 40


class Hub:
    def __init__(self):
        self.files = {file.name: file.read_bytes() for file in Path(TARGET).iterdir()}
        self.files["training_log.json"] = b"{}"  # transformers never asks for it
        self.refusal = None  # (status, error code), or an exception
        self.indexed = COMMIT  # what its index says that main is
        self.lists_files = False  # as a gated repository does for anyone

    def __call__(self, request):
        path = request.url.path
        if isinstance(self.refusal, Exception):
            raise self.refusal
        if self.refusal and not (self.lists_files and path.startswith("/api/")):
            return self.error(*self.refusal)
        if self.indexed != COMMIT and self.indexed in path:
            return self.error(404, "")
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in self.files.items()
            ]
            return httpx.Response(200, json=[] if "templates" in path else entries)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json={"id": NAME, "sha": self.indexed, "siblings": siblings})
        if (data := self.files.get(path.rpartition("/")[2])) is None:
            return self.error(404, "EntryNotFound")
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
        return httpx.Response(200, headers=headers, content=data)

    def error(self, status, code):
        headers = {"X-Error-Code": code, "X-Error-Message": "the hub's own words", "X-Repo-Commit": COMMIT}
        return httpx.Response(status, headers=headers)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock, hooks = Hub(), {"request": [_http.hf_request_event_hook]}  # The hook enforces offline mode.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(mock), event_hooks=hooks)
    )
    yield mock
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("indexed", [COMMIT, "b" * 40], ids=["the hub", "a mirror with a stale index"])
def test_a_hub_model_loads_and_knows_its_commit(hub, indexed):
    hub.indexed = indexed
    assert load_model(NAME).revision == COMMIT


@pytest.mark.parametrize("outage", ["offline mode", "no network"])
def test_a_model_that_transformers_cached_loads_without_the_hub(hub, monkeypatch, outage):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    huggingface_hub.snapshot_download(NAME, allow_patterns="config.json")  # The cache now lists every file.
    hub.refusal = httpx.ConnectError("unreachable")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline mode")
    model = load_model(NAME, dtype="float32")
    assert model.revision == COMMIT
    assert outputs(decode(model, prompts=PROMPTS[:1], tokens=4)) == [plain(TARGET, PROMPTS[0], 4)]


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((403, "GatedRepo"), "Accept its licence"),
        ((404, "RepoNotFound"), "no model of that name"),
        ((404, "RevisionNotFound"), "no such revision"),
        ((429, ""), "429"),
        ((503, ""), "503"),
        (httpx.ConnectError("certificate has expired"), "certificate has expired"),
    ],
)
def test_an_error_of_the_hub_keeps_its_reason(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(UserError, match=message):
        load_model(NAME)


def test_a_licence_is_named_where_only_the_files_are_gated(hub):
    hub.refusal, hub.lists_files = (403, "GatedRepo"), True
    with pytest.raises(UserError, match=r"(?s)Accept its licence.*the hub's own words"):
        load_model(NAME)


def test_offline_mode_is_named_for_a_model_that_is_not_cached(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        load_model(NAME)


def test_an_adapter_on_the_hub_is_refused(hub):
    hub.files["adapter_config.json"] = b'{"peft_type": "LORA"}'
    with pytest.raises(UserError, match="adapter"):
        check_files(NAME)


def test_a_damaged_download_is_found_without_loading(hub):
    weights = Path(huggingface_hub.snapshot_download(NAME)) / "model.safetensors"
    check_files(NAME)
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(UserError, match="truncated"):
        check_files(NAME)


def test_a_folder_is_no_hub_commit_for_lying_under_snapshots(tmp_path):
    assert load_model(str(shutil.copytree(TARGET, tmp_path / "snapshots" / "latest"))).revision is None
