"""`runner=transformers`: one call of its `generate` for each request, on the model as it loads it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from harness.config import Cell
from harness.engine import Completion, Request, RoundRecord, Shape
from harness.engine.clock import now
from harness.engine.context import declared_limit, exact_limit
from harness.engine.generation import generation_notes, stop_tokens
from harness.engine.linear import auto_dtype
from harness.engine.loading import DTYPES, choose_device, draft_source, read_model
from harness.engine.probe import non_finite
from harness.engine.reference import MAX_ROWS, Reference
from harness.engine.scheduler import FollowUp
from harness.errors import IncompatibleError
from harness.experiment.loader import Parts
from harness.runners import Runner, StepResult

ASSISTED, LOOKUP = "strategies.draft.DraftModel", "strategies.ngram.NGram"
FIRST_DRAFT = (
    "transformers verifies its first draft during the prefill, so that draft's tokens are in no round."
)


@dataclass(frozen=True)
class PlainModel(Reference):
    """A model with transformers' default attention, and nothing of ours."""

    tokenizer: Any
    path: str
    device: torch.device
    notes: list[str]

    @classmethod
    def load(cls, path: str, dtype: torch.dtype | None, device: torch.device, **source: Any) -> "PlainModel":
        module, tokenizer, _ = read_model(path, dtype, device, **source)
        module.set_attn_implementation(module.get_correct_attn_implementation(None))
        dtype = dtype or auto_dtype(module.dtype, device)
        if not getattr(module.config, "quantization_config", None):
            for parameter in module.parameters():  # Buffers stay: RoPE's frequencies need their float32.
                parameter.data = parameter.data.to(device, dtype)
            module.to(device)
        stops, notes = stop_tokens(module, tokenizer), generation_notes(module, path, tokenizer)
        module.generation_config = GenerationConfig()  # Its penalties apply on no runner.
        limit, cut = exact_limit(module.config.get_text_config(), None, path)
        model = cls(module.eval(), dtype, stops, limit, tokenizer, path, device, cut + notes)
        model.check_finite([1, 2, 1])
        return model

    @torch.no_grad()
    def check_finite(self, ids: Sequence[int]) -> None:
        """Greedy `generate` takes a row of NaNs for token 0, which every cell then agrees on."""
        tokens = torch.tensor([ids], device=self.device)
        logits = self.module(input_ids=tokens, use_cache=False, logits_to_keep=MAX_ROWS).logits
        if not logits.amax(-1).isfinite().all():
            raise non_finite(self)


class Observer:
    """Notes what each pass of the target is given and, as `generate`'s streamer, when its tokens arrive."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.arrivals: list[tuple[float, Tensor]] = []

    def __call__(self, _module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        self.inputs.append(kwargs["input_ids"])

    def put(self, tokens: Tensor) -> None:
        self.arrivals.append((time.perf_counter(), tokens))

    def end(self) -> None:
        del self.arrivals[0]  # the prompt

    def completion(self, request: Request, began: float) -> Completion:
        (first_at, first), wall = self.arrivals[0], time.time() - time.perf_counter()
        done = Completion(request, 0, 0, first_at - began, first.flatten().tolist())
        for scored, ((start, _), (end, arrived)) in zip(
            self.inputs[1:], pairwise(self.arrivals), strict=True
        ):
            draft, tokens = scored[0, 1:].tolist(), arrived.flatten().tolist()
            kept = sum(ours == theirs for ours, theirs in zip(draft, tokens, strict=False))
            rejected = draft[kept] if kept < min(len(draft), len(tokens)) else None
            counts = len(draft), len(draft), kept, len(tokens), done.length
            done.rounds.append(RoundRecord(*counts, (0,) * kept, rejected, end - start, 1, wall + start))
            done.output_ids += tokens
        return done


class TransformersRunner(Runner):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        cell, sampling = parts.job.cell, parts.sampling
        self.notes = [] if cell.is_baseline else [FIRST_DRAFT]
        self._options: dict[str, Any] = {"do_sample": not sampling.greedy}
        if not sampling.greedy:
            self._options |= {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p")}
        if cell.strategy.target == ASSISTED:
            self._options["assistant_model"] = self._assistant(cell)
        elif cell.strategy.target == LOOKUP:
            self._check_room(cell.draft_length or 0)
            self._options["prompt_lookup_num_tokens"] = cell.draft_length
            self._options["max_matching_ngram_size"] = cell.strategy.options["max_match"]
        try:
            self._generate(Request("warm-up", [1, 2, 1], 4, ignore_eos=True))
        except ValueError as error:
            raise IncompatibleError(f"transformers cannot run this cell: {error}") from error

    @classmethod
    def check(cls, cell: Cell, shape: Shape | None) -> None:
        options = cell.strategy.options
        lacks = {
            f"strategy={cell.strategy.name}": cell.strategy.target not in (None, ASSISTED, LOOKUP),
            "a tree that is not a chain": shape and (not shape.paths or any(map(any, shape.paths))),
            "a batch_size above 1": cell.batch_size > 1,
            f"verify={cell.verify}": cell.verify != "auto",
            "model.quantize": cell.model.quantize,
            "strategy.quantize": options.get("quantize"),
            "a strategy.min_match above 1": options.get("min_match", 1) != 1,
        }
        if lacking := [name for name, asked in lacks.items() if asked]:
            raise IncompatibleError(f"runner=transformers cannot run {lacking[0]}. Use runner=engine for it.")

    @classmethod
    def load(cls, cell: Cell) -> PlainModel:
        loading: dict[str, Any] = cell.model.loading | {"dtype": DTYPES.get(cell.model.dtype)}
        return PlainModel.load(**loading, device=choose_device(cell.device))

    def steps(self, requests: Iterable[Request], follow_up: FollowUp) -> Iterator[StepResult]:
        emitted = 0
        for first in requests:
            request: Request | None = first
            while request:
                completion = self._generate(request)
                request, emitted = follow_up(completion), emitted + len(completion.output_ids)
                yield StepResult(emitted, [completion])

    def facts(self) -> dict[str, Any]:
        sampled = "rejection" if "assistant_model" in self._options else "match"
        return {"verify": "greedy" if self.parts.sampling.greedy else sampled}

    def witness(self, completions: Sequence[Completion]) -> None:
        """transformers needs none, but float16 may overflow only on real text."""
        for done in sorted(completions, key=lambda each: each.length)[-1:]:
            self.parts.target.check_finite([*done.request.prompt_ids, *done.output_ids[:-1]])

    def _check_room(self, draft_length: int) -> None:
        """Prompt lookup drafts past a request's end. Past a cut, that changes the whole pass's RoPE."""
        target = self.parts.target
        is_cut = target.context_limit < declared_limit(target.module.config.get_text_config())
        if is_cut and self.parts.prompts.max_length + draft_length > target.context_limit:
            raise IncompatibleError(
                f"transformers' prompt lookup would draft past the {target.context_limit} positions within "
                f"which {target.path} keeps its RoPE frequencies. Use runner=engine, or shorter requests."
            )

    def _assistant(self, cell: Cell) -> Any:
        target, path, options = self.parts.target, str(cell.drafter_path), cell.strategy.options
        source, notes = draft_source(path, cell.model, options.get("with_adapter", True))
        trust = options.get("trust_remote_code", False)
        draft = PlainModel.load(path, target.dtype, target.device, trust_remote_code=trust, **source)
        if draft.tokenizer.get_vocab() != target.tokenizer.get_vocab():
            raise IncompatibleError(f"runner=transformers needs {draft.path} to have the target's tokenizer.")
        if (needed := self.parts.prompts.max_length) > draft.context_limit:
            raise IncompatibleError(
                f"A request may reach {needed} tokens, and {draft.path} has {draft.context_limit} positions. "
                "runner=transformers can't draft beyond them. Use runner=engine, or shorter requests."
            )
        self.notes += notes + draft.notes
        # By default it drafts up to 20 tokens and stops when unsure. The cell asked for a fixed length.
        draft.module.generation_config = GenerationConfig(
            num_assistant_tokens=cell.draft_length,
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=0.0,
        )
        return draft.module

    def _generate(self, request: Request) -> Completion:
        target, observer = self.parts.target, Observer()
        ids = torch.tensor([request.prompt_ids], device=target.device)
        stops = [] if request.ignore_eos else sorted(target.eos_ids)
        with (
            target.module.register_forward_pre_hook(observer, with_kwargs=True),
            torch.random.fork_rng([target.device] if target.device.type == "cuda" else []),
        ):
            torch.manual_seed(self.parts.sampling.key(request.prompt_id, request.turn))
            began = now(target.device)
            target.module.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(request.max_new_tokens, target.context_limit - ids.shape[1]),
                eos_token_id=stops or None,
                pad_token_id=0,
                streamer=observer,
                **self._options,
            )
        completion = observer.completion(request, began)
        completion.finish_reason = "stop" if completion.output_ids[-1] in stops else "length"
        return completion
