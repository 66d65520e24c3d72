"""`runner=llama_cpp`, after its `tools/server/README.md` and `server-context.cpp`."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

from harness.config import Cell
from harness.engine import Request, Sampling
from harness.errors import CellError
from harness.runners.servers.client import LIKELIEST, Client, Description, Events, Reply, Row
from harness.runners.servers.runner import ServerRunner

CERTAIN = 1000  # a bias that forces a token
RUN = 16  # longer than any n-gram that it looks up by default


class LlamaCppClient(Client):
    name, ready_path, path = "llama.cpp", "/health", "/completion"
    decided = (
        *("-m", "--model", "-mu", "--model-url", "-hf", "-hfr", "--hf-repo", "--lora", "--lora-scaled"),
        *("-md", "--model-draft", "--spec-draft-model", "--spec-draft-hf", "-hfd", "-hfrd"),
        *("--hf-repo-draft", "--spec-type", "--spec-default", "--spec-draft-n-max"),
        *("--spec-draft-p-min", "--draft-p-min", "-np", "--parallel"),
        *("--spec-ngram-simple-size-n", "--spec-ngram-simple-size-m"),
        *("--spec-synth-len", "--spec-synth-rates"),  # These make acceptance up.
    )
    bans_eos = True
    _types: str | None = None

    @classmethod
    def measuring_flags(cls, cell: Cell, argv: Sequence[str]) -> list[str]:
        # Left to itself, a baseline takes four slots in one cache, and attends over what all of them hold.
        return ["--cache-ram", "0", *([] if "--parallel" in argv else ["--parallel", str(cell.batch_size)])]

    def body(self, request: Request, sampling: Sampling) -> dict[str, Any]:
        return {
            "prompt": list(request.prompt_ids),
            "n_predict": request.max_new_tokens,
            "ignore_eos": request.ignore_eos,
            "samplers": ["temperature", "top_k", "top_p"],
            "temperature": sampling.temperature,
            "top_k": 1 if sampling.greedy else sampling.top_k,
            "top_p": sampling.top_p,
            "dynatemp_range": 0,
            "mirostat": 0,
            "seed": sampling.key(request.prompt_id, request.turn) % 2**31,
            "cache_prompt": False,
            "return_tokens": True,
            "timings_per_token": True,
            # A stream leaves out a token that ends inside a character. Only a greedy one can be found again.
            "stream": sampling.greedy,
        }

    def warm_up(self, request: Request) -> Reply:
        """The output is forced to repeat the prompt's start, so that a lookup must draft."""
        others = [token for token in request.prompt_ids if token != self.letter]
        request = Request(request.prompt_id, [self.letter] * RUN + others, RUN + request.max_new_tokens)
        events = self.events(self.body(request, Sampling()) | {"logit_bias": [[self.letter, CERTAIN]]})
        self._types = events[-1][1].get("generation_settings", {}).get("speculative.types")
        return self.read(request, events)

    def read(self, request: Request, events: Events) -> Reply:
        *chunks, (ended, last) = events
        if not last.get("stop"):
            raise self.broken_off()
        timings, stopped = last["timings"], last["stop_type"] == "eos"
        if last.get("truncated") and not stopped and timings["predicted_n"] < request.max_new_tokens:
            raise CellError("llama.cpp ran out of context. Give it a larger --ctx-size, or shorter requests.")
        # The tokens of one round carry the same time.
        rounds = [[*each][-1] for _, each in groupby(chunks, lambda e: e[1]["timings"]["predicted_ms"])]
        seen = {chunk["tokens_predicted"]: chunk["tokens"][0] for _, chunk in chunks}
        ids = last.get("tokens") or self._mended(request, seen, timings["predicted_n"])
        arrivals = [(chunk["tokens_predicted"], at) for at, chunk in rounds]
        if len(ids) not in seen:
            arrivals.append((len(ids), ended))
            if rounds and rounds[-1][1]["timings"]["predicted_ms"] == timings["predicted_ms"]:
                del arrivals[-2]
        reply = Reply(ids, stopped, arrivals, timings["predicted_ms"] / 1000, *_counts(timings))
        if len(seen) == len(ids):
            totals = pairwise(_counts(chunk["timings"]) for _, chunk in rounds)
            reply.steps = [(after[0] - before[0], after[1] - before[1]) for before, after in totals]
            reply.longest = max((drafted for drafted, _ in reply.steps), default=0)
        return reply

    def score(self, ids: Sequence[int], start: int) -> list[Row]:
        """A request for each row. Its one token is forced, as half a character would come with no scores."""
        rows = []
        for end in range(start, len(ids)):
            body = self.body(Request("score", ids[:end], 1), Sampling()) | {"stream": False}
            body |= {"cache_prompt": True, "n_probs": LIKELIEST, "logit_bias": [[self.letter, CERTAIN]]}
            (scores,) = self.post(body)["completion_probabilities"]
            rows.append({each["id"]: each["logprob"] for each in scores["top_logprobs"]})
        return rows

    def describe(self) -> Description:
        page = self.get("/props")
        props = page.json() if page else {}
        version, model = props.get("build_info"), props.get("model_path")
        if self._types is None:
            return Description(version, model)
        types = ",".join(each for each in self._types.split(",") if each != "none")
        return Description(version, model, bool(types), {"--spec-type": types})

    def _mended(self, request: Request, seen: dict[int, int], count: int) -> list[int]:
        """The output, with the likeliest token wherever the stream left one out."""
        ids, banned = list(request.prompt_ids), self.stops if request.ignore_eos else ()
        for place in range(1, count + 1):
            if place in seen:
                ids.append(seen[place])
            else:
                (row,) = self.score([*ids, 0], len(ids))
                ids.append(max((token for token in row if token not in banned), key=row.__getitem__))
        return ids[len(request.prompt_ids) :]


def _counts(timings: dict[str, Any]) -> tuple[int, int]:
    return timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)


class LlamaCppRunner(ServerRunner):
    client = LlamaCppClient
