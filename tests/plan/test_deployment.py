"""The three commands of docs/deployment.md, from the model-written log to a launch command."""

import json
import shlex
from importlib import import_module
from pathlib import Path

from transformers import AutoTokenizer

import harness
from harness.config.composer import quote
from harness.engine import Engine
from harness.workloads.workload import SHIPPED
from tests.tiny import random_model
from tests.workloads.test_logs import TEMPLATE

GUIDE = Path(__file__).parents[2] / "docs" / "deployment.md"
# Drafting is free. So are up to 4 nodes at batch size 1 and up to 2 at batch size 4, and none at 16.
VERIFY = {1: [(0, 10), (4, 10)], 4: [(0, 20), (2, 20), (4, 200)], 16: [(0, 40), (4, 4000)]}
COSTS = [
    "step,batch_size,context,depth,nodes,ms",
    *(f"verify,{size},0,,{nodes},{ms}" for size, rows in VERIFY.items() for nodes, ms in rows),
    *(f"{name},{size},0,{k},{k},0" for name in ("ngram", "draft") for size in VERIFY for k in (1, 4)),
]


def templated(tokenizer, body):
    """As a server does it: parts are joined, and a call's arguments are parsed."""
    for message in body["messages"]:
        content = message["content"] or ""
        message["content"] = content if isinstance(content, str) else "\n".join(p["text"] for p in content)
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"tools": body.get("tools"), "add_generation_prompt": True, "return_dict": False}
    return tokenizer.apply_chat_template(body["messages"], **options)


def test_a_log_becomes_a_launch_command(tmp_path, monkeypatch, capsys):
    model = random_model(tmp_path / "model", max_position_embeddings=4096, num_hidden_layers=1)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)
    (tmp_path / "costs.csv").write_text("\n".join(COSTS))
    monkeypatch.chdir(tmp_path)
    sent, generate = {}, Engine.generate

    def spy(engine, requests, follow_up=None):
        sent.update({request.prompt_id: list(request.prompt_ids) for request in requests})
        return generate(engine, requests, follow_up)

    def run(line, *overrides):
        _, _, module, *words = shlex.split(line)
        capsys.readouterr()
        assert import_module(f"{module}.__main__").main([*words, *overrides]) == 0
        return capsys.readouterr().out

    monkeypatch.setattr(Engine, "generate", spy)
    replay, plan, export = (line for line in GUIDE.read_text().splitlines() if line.startswith("python -m"))
    tiny = [f"model.path={quote(model)}", "device=cpu", "report=false"]
    run(replay, *tiny, "output_dir=replayed")
    replayed = harness.load("replayed").select(strategy="ngram")
    assert len(replayed.summary) == 3 and (replayed.summary["accepted_length"] > 1).all()
    quick = ["max_new_tokens=11", "ignore_eos=true", "plan.confirm=0", "plan.costs=costs.csv"]
    printed = run(plan, *tiny, *quick, f"model.drafters.draft={quote(model)}")
    assert "to stop paying by 16" in " ".join(printed.split())

    rows = [json.loads(line) for line in Path(SHIPPED["sample_log"]).read_text(encoding="utf-8").splitlines()]
    assert {row["category"] for row in rows} == {"chat", "code", "tools"}
    expected = {row["id"]: templated(tokenizer, row["request"]) for row in rows}
    assert {prompt_id: sent[prompt_id] for prompt_id in expected} == expected
    sizes = zip(replayed.requests["prompt_id"], replayed.requests["prompt_tokens"], strict=True)
    assert set(sizes) == {(prompt_id, len(ids)) for prompt_id, ids in expected.items()}

    *words, config = shlex.split(run(export).replace("\\\n", ""), comments=True)
    assert words == ["vllm", "serve", model, "--dtype", "float32", "--port", "8000", "--speculative-config"]
    assert json.loads(config) == {
        "method": "draft_model",
        "model": model,
        "num_speculative_tokens": 4,
        "num_speculative_tokens_per_batch_size": [[1, 1, 4], [2, 4, 2], [5, 16, 0]],
    }
