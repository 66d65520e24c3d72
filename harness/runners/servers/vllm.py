"""`runner=vllm`, after its `entrypoints/openai/completion/` and `v1/core/sched/scheduler.py`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any
from uuid import uuid4

from harness.config import Cell
from harness.engine import Request, Sampling
from harness.runners.servers.client import LIKELIEST, Client, Description, Events, Reply, Row, likeliest
from harness.runners.servers.runner import ServerRunner


class VLLMClient(Client):
    name, ready_path, path = "vllm", "/health", "/v1/completions"
    decided = (
        *("--model", "--dtype", "--revision", "--config", "--speculative-config", "-sc"),
        *("--spec-method", "--spec-model", "--spec-tokens", "--max-num-seqs"),
    )

    @classmethod
    def measuring_flags(cls, cell: Cell, argv: Sequence[str]) -> list[str]:
        flags = ["--no-enable-prefix-caching", "--generation-config", "vllm", "--enable-per-request-metrics"]
        return flags if cell.is_baseline else [*flags, "--per-request-spec-decode-metrics", "detailed"]

    def body(self, request: Request, sampling: Sampling) -> dict[str, Any]:
        return {
            "model": self._model,
            "prompt": list(request.prompt_ids),
            "max_tokens": request.max_new_tokens,
            "ignore_eos": request.ignore_eos,
            "stop_token_ids": [] if request.ignore_eos else self.stops,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": 0,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "seed": None if sampling.greedy else sampling.key(request.prompt_id, request.turn),
            "cache_salt": uuid4().hex,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def read(self, request: Request, events: Events) -> Reply:
        reply, last, finish = Reply([], False, []), events[-1][1], None
        for at, event in events:
            for choice in event["choices"]:
                finish = choice.get("finish_reason")
                if choice["token_ids"]:
                    reply.ids += choice["token_ids"]
                    reply.arrivals.append((len(reply.ids), at))
        if finish not in ("stop", "length") or not last.get("usage"):
            raise self.broken_off()
        reply.stopped, metrics = finish == "stop", last.get("metrics") or {}
        if (milliseconds := metrics.get("generation_time_ms")) is not None:
            reply.decode_s = milliseconds / 1000
        if counts := metrics.get("speculative_decoding"):
            reply.drafted, reply.accepted = counts["num_draft_tokens"], counts["num_accepted_draft_tokens"]
            reply.drafting_rounds, reply.longest = counts["num_spec_steps"], counts["num_spec_tokens"]
            # It lists only the rounds that had a draft, so they can be placed only if there were no others.
            drafted, accepted = (counts.get(f"per_step_{name}") or () for name in ("drafted", "accepted"))
            passes = 1 + len(accepted)
            if passes + sum(accepted) >= len(reply.ids) and passes >= len(reply.arrivals):
                reply.steps = list(zip(drafted, accepted, strict=True))
        return reply

    def score(self, ids: Sequence[int], start: int) -> list[Row]:
        body = self.body(Request("score", ids[:-1], 1), Sampling())
        body |= {"stream": False, "stream_options": None}
        body |= {"logprobs": LIKELIEST, "return_tokens_as_token_ids": True}
        if start < len(ids) - 1:
            body["prompt_logprobs"] = LIKELIEST
        (choice,) = self.post(body)["choices"]
        given = (choice.get("prompt_logprobs") or [])[start:]
        rows = [{int(token): each["logprob"] for token, each in row.items()} for row in given]
        (last,) = choice["logprobs"]["top_logprobs"]
        rows.append({int(token.removeprefix("token_id:")): value for token, value in last.items()})
        return [likeliest(row) for row in rows]

    def describe(self) -> Description:
        version, metrics = self.get("/version"), self.get("/metrics")
        # Without statistics, it has none of these counters either.
        speculates = True if metrics and "vllm:spec_decode_num_drafts" in metrics.text else None
        return Description(version.json().get("version") if version else None, self._model, speculates)

    @cached_property
    def _model(self) -> str | None:
        page = self.get("/v1/models")
        return page.json()["data"][0]["id"] if page else None


class VLLMRunner(ServerRunner):
    client = VLLMClient
