"""`runner=sglang`, after its `srt/entrypoints/http_server.py` and `srt/managers/tokenizer_manager.py`."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any
from uuid import uuid4

from harness.config import Cell
from harness.engine import Request, Sampling
from harness.errors import CellError
from harness.runners.servers.client import LIKELIEST, Client, Description, Events, Reply, Row, likeliest
from harness.runners.servers.runner import ServerRunner

TREE = ("algorithm", "num-steps", "eagle-topk", "num-draft-tokens", "ngram-max-bfs-breadth")


class SGLangClient(Client):
    name, ready_path, path = "sglang", "/ready", "/generate"
    decided = (
        *("--model", "--model-path", "--dtype", "--revision", "--config", "--speculative-draft-model-path"),
        *(f"--speculative-{name}" for name in TREE),
        "--max-running-requests",
    )
    remembering = ("ngram",)
    reserve = 256  # for a round's tree

    @classmethod
    def program(cls, words: list[str]) -> list[str]:
        name = PurePath(words[-1]).name
        if name.startswith("python"):
            return [*words, "-m", "sglang.launch_server"]
        return [*words, "serve"] if name == "sglang" else words

    @classmethod
    def measuring_flags(cls, cell: Cell, argv: Sequence[str]) -> list[str]:
        streaming = ("--incremental-streaming-output", "--enable-metrics")
        return ["--disable-radix-cache", "--sampling-defaults", "openai", *streaming]

    def body(self, request: Request, sampling: Sampling) -> dict[str, Any]:
        parameters = {
            "max_new_tokens": request.max_new_tokens,
            "ignore_eos": request.ignore_eos,
            "stop_token_ids": [] if request.ignore_eos else self.stops,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": 0,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "sampling_seed": sampling.key(request.prompt_id, request.turn) % 2**31,
        }
        ids = list(request.prompt_ids)
        return {"input_ids": ids, "sampling_params": parameters, "cache_salt": uuid4().hex, "stream": True}

    def read(self, request: Request, events: Events) -> Reply:
        reply, meta = Reply([], False, []), events[-1][1]["meta_info"]
        if not (finish := meta.get("finish_reason")):
            raise self.broken_off()
        if finish["type"] not in ("stop", "length"):
            raise CellError(f"sglang gave up on a request: {finish.get('message') or finish['type']}")
        for at, event in events:
            # A chunk holds the new tokens or all so far, as the server was started.
            tokens, before = event["output_ids"], len(reply.ids)
            is_whole = len(tokens) == event["meta_info"]["completion_tokens"]
            reply.ids = list(tokens) if is_whole else reply.ids + tokens
            if len(reply.ids) > before:
                reply.arrivals.append((len(reply.ids), at))
        reply.stopped = finish["type"] == "stop"
        if "first_token_latency" in meta:
            reply.decode_s = meta["e2e_latency"] - meta["first_token_latency"]
        if rounds := meta.get("spec_verify_ct"):
            reply.drafted, reply.accepted = meta["spec_num_proposed_drafts"], meta["spec_num_correct_drafts"]
            reply.drafting_rounds, reply.longest = rounds, reply.drafted // rounds
        return reply

    def score(self, ids: Sequence[int], start: int) -> list[Row]:
        body = self.body(Request("score", ids[:-1], 1), Sampling()) | {"stream": False}
        body |= {"return_logprob": True, "top_logprobs_num": LIKELIEST, "logprob_start_len": start - 1}
        meta = self.post(body)["meta_info"]
        # The row of the token at logprob_start_len is empty.
        rows = [*(meta.get("input_top_logprobs") or [])[1:], *meta["output_top_logprobs"]]
        return [likeliest({token: value for value, token, *_ in row if value is not None}) for row in rows]

    def describe(self) -> Description:
        """It changes some flags with no more than a warning."""
        if not (page := self.get("/server_info")):
            return Description()
        info = page.json()
        flags = {f"--speculative-{name}": info.get(f"speculative_{name}".replace("-", "_")) for name in TREE}
        speculates = bool(flags["--speculative-algorithm"])
        return Description(info.get("version"), info.get("model_path"), speculates, flags)


class SGLangRunner(ServerRunner):
    client = SGLangClient
