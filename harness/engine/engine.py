"""A target, a drafter and a shape, put together for one cell."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from harness.engine.cache import KVCache
from harness.engine.checks import CheckedDrafter
from harness.engine.clock import PhaseClock
from harness.engine.drafter import Drafter
from harness.engine.graphs import Capture, CudaCapture, GraphedRound
from harness.engine.model import Model
from harness.engine.requests import Completion, Request
from harness.engine.round import Outcome, Round, drafter_capacity
from harness.engine.sampling import Sampling
from harness.engine.scheduler import FollowUp, Scheduler
from harness.engine.shapes import DEFAULT_DEPTH, DEFAULT_WIDTH, FixedShape, chain
from harness.engine.tree import Shape
from harness.engine.verifier import Verifier, choose_rule
from harness.errors import IncompatibleError, UserError

log = logging.getLogger(__name__)

WARM_UP_ROUNDS = 3
LONG_PASS = 17
_LEASES: WeakKeyDictionary[Drafter, object] = WeakKeyDictionary()


class NoDrafter(Drafter):
    """The baseline's. Its tree has only a root, so it is never asked to rank."""

    capturable = True


class Engine:
    """Without a drafter it is the baseline. `max_length` bounds every prompt plus its output.

    On CUDA the round is captured as graphs, unless `graphs` is false or `profile` asks for phase times.
    `graphs` may also be another way of capturing. `shared` is a cache that engines take turns on, to time
    rounds of a full batch: they capture no smaller one. A capture that runs out of memory raises.
    """

    round_class: type[Round] = Round

    def __init__(
        self,
        target: Model,
        drafter: Drafter | None = None,
        shape: Shape | None = None,
        sampling: Sampling | None = None,
        verify: str = "auto",
        batch_size: int = 1,
        max_length: int = 2048,
        profile: bool = False,
        graphs: bool | Capture = True,
        shared: KVCache | None = None,
    ) -> None:
        self.target, self.batch_size = target, batch_size
        self.drafter = drafter or NoDrafter(target)
        self.shape = (shape or chain(DEFAULT_DEPTH)) if drafter else FixedShape([])
        self.notes = list(self.drafter.notes)
        if self.drafter.independent:
            asked, self.shape = self.shape, self.shape.for_independent()
            if self.shape is not asked and asked.width != DEFAULT_WIDTH:
                self._note("tree.width has no effect with this drafter, whose best paths are found exactly.")
        self.sampling = sampling or Sampling()
        self.rule = choose_rule(verify, self.sampling, drafter, self.shape)
        self.max_length = min(max_length, target.context_limit)
        reach = self.drafter.max_depth
        if reach is not None and self.shape.depth > reach:
            raise IncompatibleError(
                f"This {type(drafter).__name__} drafter reaches depth {reach}, and the tree has depth "
                f"{self.shape.depth}. Set draft_length={reach} or less."
            )
        self._lease = _LEASES[self.drafter] = object()
        verifier = Verifier(target.backend, self.sampling, self.rule)
        clock = PhaseClock(target.device, profile)
        with torch.inference_mode():
            self.round = self.round_class(
                target, self.drafter, self.shape, verifier, clock, batch_size, self.max_length, shared
            )
        self._shares = shared is not None
        self.graphs = "off"
        self._graphed: GraphedRound | None = None
        self._capturing = graphs if callable(graphs) else None
        on_cuda = bool(graphs) and target.device.type == "cuda"
        # A profile stands for the graph that a round would be, so it doesn't stop early either.
        self.round.eager = not (on_cuda and self.drafter.capturable)
        if self._capturing or (on_cuda and not profile):
            self._capture()

    def generate(
        self, requests: Iterable[Request], follow_up: FollowUp | None = None
    ) -> Iterator[Completion]:
        """Completions in the order that they end."""
        scheduler = Scheduler(self, requests, follow_up)
        while not scheduler.done:
            yield from scheduler.step()

    def warm_up(self, request: Request) -> None:
        """Run a prompt and a few rounds in every slot, so that timing meets nothing cold."""
        tokens = min(request.max_new_tokens, WARM_UP_ROUNDS * (self.shape.depth + 1) + 1)
        first = replace(request, max_new_tokens=tokens, ignore_eos=True)
        others = [replace(first, prompt_ids=request.prompt_ids[-2:])] * (self.batch_size - 1)
        # Attention compiles one variant for passes of a few tokens, and one for longer ones.
        sizes = (1, min(LONG_PASS, self.max_length - 1))
        passes = [Request(request.prompt_id, [request.prompt_ids[0]] * size, 1) for size in sizes]
        with self.checking():
            list(self.generate([*passes, first, *others]))
        self.drafter.clear_memory()
        self.round.clock.reset()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Within the block, a drafter that runs eagerly has the shapes and ids of its answers checked.

        It never stops early, so that every depth is checked and compiled.
        """
        eager = self.round.eager
        self.round.drafter, self.round.eager = CheckedDrafter(self.drafter), False
        try:
            yield
        finally:
            self.round.drafter, self.round.eager = self.drafter, eager

    @torch.inference_mode()
    def replace_drafter(self, drafter: Drafter) -> None:
        """Go on with a new instance of the same drafter, which remembers nothing."""
        self.drafter = self.round.drafter = drafter
        _LEASES[drafter] = self._lease
        drafter.allocate(self.batch_size, drafter_capacity(self.shape, self.max_length))
        if self.graphs == "round":  # Its graphs hold the old one's tensors.
            self._graphed = None
            self._capture()

    def phase_seconds(self) -> dict[str, float]:
        return self.round.clock.seconds()

    def check_drafter(self) -> None:
        """A drafter's caches belong to the last engine that was built on it."""
        if _LEASES[self.drafter] is not self._lease:
            raise UserError("A newer engine has taken this engine's drafter. Give each its own drafter.")

    def prefill(self, slot: int, request: Request, start: int) -> Sequence[int]:
        """Put a request in a slot that already holds its first `start` tokens. Returns what that emits."""
        key = self.sampling.key(request.prompt_id, request.turn)
        resume_at = len(request.prompt_ids) if request.resume_at is None else request.resume_at
        return [self.round.prefill(slot, request.prompt_ids, start, key, resume_at)]

    def advance(self, slots: Sequence[int], bound: int) -> list[Outcome]:
        """One round, with its one read back."""
        if self._graphed:
            rows = self._graphed.run(slots, bound)
        else:
            rows = self.round.run(self.round.lengths.new_tensor(slots), bound)
        return [Outcome.unpack(row, self.shape.depth) for row in rows.tolist()]

    def position(self) -> tuple[Tensor, Tensor]:
        """A copy of each slot's length and root, [slots]."""
        return self.round.lengths.clone(), self.round.roots.clone()

    @torch.inference_mode()
    def place(self, lengths: Tensor, roots: Tensor, live: bool) -> None:
        """Put the slots at a `position` with no prefill, to time a round there. Only live ones move on."""
        self.round.lengths[:], self.round.roots[:], self.round.live[:] = lengths, roots, live

    def release(self, slot: int, length: int) -> None:
        """Free the slot of a request that ended at `length`."""
        self.round.release(slot)
        self.round.drafter.end_request(slot, length)
        for note in (*self.round.notes, *self.drafter.notes):
            self._note(note)
        limit = self.drafter.context_limit
        if limit is not None and length > limit:
            self._note(
                f"Some requests ran past the drafter's {limit} positions, beyond which it drafts poorly."
            )

    @torch.inference_mode()
    def reset(self) -> None:
        for slot in range(self.batch_size):
            self.round.release(slot)

    @torch.inference_mode()
    def _capture(self) -> None:
        """Capture as much as will be: the whole round, the target's part, or nothing."""
        for scope in ("round", "target") if self.drafter.capturable else ("target",):
            self.round.eager = scope == "target"
            try:
                self._graphed = GraphedRound(
                    self.round,
                    self.max_length,
                    self._capturing or CudaCapture(),
                    scope == "round",
                    self.batch_size if self._shares else 1,
                )
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                    raise  # Alone it might fit, so its eager time would not be a real run's.
                note = f"Capturing the {scope} as a CUDA graph failed, so it runs eagerly: {error}"
                self._note(note.splitlines()[0])
                self.graphs = "failed"
            else:
                self.graphs = scope
                break
        self.drafter.clear_memory()

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            log.warning(note)
