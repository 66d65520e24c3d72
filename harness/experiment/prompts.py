"""A workload as the engine's requests: which turns fit the target, and what follows each answer."""

from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, Protocol

from harness.config import Cell
from harness.engine import Completion, Request
from harness.engine.context import is_cut_of
from harness.engine.scheduler import FollowUp, shared_length
from harness.errors import IncompatibleError
from harness.workloads import Conversation, Prompter, Workload
from harness.workloads.chat_template import TemplateRefusalError
from harness.workloads.remarks import listed

RESPELLING = 8  # the tokens that an answer may gain when the template takes it back
SEAM = 2  # the last shared token runs again, and the one before may merge with an answer's first
RECENT = 128  # requests whose ids are kept, because cells that take turns ask for the same ones


class Target(Protocol):
    """What prompts need of a model, which is nothing from its weights."""

    @property
    def tokenizer(self) -> Any: ...
    @property
    def path(self) -> str: ...
    @property
    def context_limit(self) -> int: ...
    @property
    def eos_ids(self) -> Collection[int]: ...
    @property
    def notes(self) -> Collection[str]: ...


class Prompts:
    """The turns that run. They depend on the target and the baseline's settings, never on a cell's answers.

    So a later turn runs only if it would fit after answers of the full `max_new_tokens`.
    """

    def __init__(self, target: Target, cell: Cell, workload: Workload) -> None:
        self._target, self._cell = target, cell
        self._prompter = Prompter(target.tokenizer, cell.dataset, cell.model.chat_template)
        self._first_ids, self._answer_ids = lru_cache(RECENT)(self._encode), lru_cache(RECENT)(self._recorded)
        self._turns: dict[str, int] = {}
        self._refused: dict[str, str] = {}  # the template's error on each request that it cannot take
        self.conversations: dict[str, Conversation] = {}
        self.lengths: dict[str, int] = {}  # of the first prompts, in tokens
        self.max_length = self.total = 0
        for conversation in workload.conversations:
            try:
                sizes = self._fitting_sizes(conversation)
            except TemplateRefusalError as error:
                if not conversation.logged:
                    raise
                self._refused[conversation.prompt_id] = str(error)  # A server would have refused it too.
                continue
            self.total += len(conversation.turns)
            if sizes:
                self._prompter.review(conversation)
                self._turns[conversation.prompt_id] = len(sizes)
                self.conversations[conversation.prompt_id] = conversation
                self.lengths[conversation.prompt_id] = sizes[0]
                needed = min(max(sizes) + self._limit(conversation), target.context_limit)
                self.max_length = max(self.max_length, needed)
        if self._refused and not self.total:
            raise IncompatibleError(next(iter(self._refused.values())))
        if not self.conversations:
            cut = "".join(f" {note}" for note in target.notes if is_cut_of(target.path, note))
            raise IncompatibleError(
                f"Every prompt of {workload.name} is too long for the {target.context_limit} positions of "
                f"{target.path}.{cut} Use shorter prompts, or a model with a longer context."
            )
        self.count = sum(self._turns.values())

    @property
    def notes(self) -> list[str]:
        """What this target's template or the cell's settings left out. Asking for answers may add to it."""
        notes, most = self._prompter.notes, self._cell.max_new_tokens
        if refused := self._refused:
            cause = next(iter(refused.values()))
            notes.append(f"Requests left out: {len(refused):,} ({listed(list(refused))}). {cause}")
        limits = [each.logged.limit or 0 for each in self.conversations.values() if each.logged]
        if capped := sum(limit > most for limit in limits):
            notes.append(
                f"max_new_tokens={most} caps the token limit of {capped:,} of {len(limits):,} requests. "
                f"The greatest is {max(limits):,}."
            )
        return notes

    @cached_property
    def first_turns(self) -> list[Request]:
        """This holds the ids of every prompt. To go through a large log, call `request` for each instead."""
        return [self.request(prompt_id) for prompt_id in self.conversations]

    def request(self, prompt_id: str) -> Request:
        """A conversation's first turn."""
        return self._request(self.conversations[prompt_id], self._first_ids(prompt_id), 0)

    def answer(self, request: Request) -> list[int] | None:
        """The recorded answer, whatever the request's limit, with a stop token unless it was cut off."""
        return self._answer_ids(request.prompt_id, request.turn)

    def follow_up(self) -> FollowUp:
        """Fresh conversation histories, for one pass of one scheduler."""
        histories: dict[str, list[list[int]]] = {}

        def next_turn(completion: Completion) -> Request | None:
            conversation = self.conversations[completion.request.prompt_id]
            answers = histories.setdefault(conversation.prompt_id, [])
            answers.append(list(completion.output_ids))
            if len(answers) == self._turns[conversation.prompt_id]:
                del histories[conversation.prompt_id]
                return None
            ids = self._prompter.encode(conversation, answers)
            # A template that rewrites its history can outgrow the estimate.
            needed = min(len(ids) + self._cell.max_new_tokens, self._target.context_limit)
            return (
                self._request(conversation, ids, len(answers))
                if len(ids) < needed <= self.max_length
                else None
            )

        return next_turn

    def in_order(self, completions: Iterable[Completion]) -> list[Completion]:
        """As in the dataset, whichever ended first."""
        places = {prompt_id: place for place, prompt_id in enumerate(self.conversations)}
        return sorted(completions, key=lambda each: (places[each.request.prompt_id], each.request.turn))

    def _encode(self, prompt_id: str) -> list[int]:
        return self._prompter.encode(self.conversations[prompt_id])

    def _recorded(self, prompt_id: str, turn: int) -> list[int] | None:
        return self._prompter.answer(self.conversations[prompt_id], turn, self._target.eos_ids)

    def _fitting_sizes(self, conversation: Conversation) -> list[int]:
        """The greatest length of each turn's prompt, for as many turns as leave room for a token."""
        most, answer = self._target.context_limit, self._cell.max_new_tokens + RESPELLING
        turns = range(len(conversation.turns))
        sizes = (self._prompter.unanswered_size(conversation, turn, most) + turn * answer for turn in turns)
        return list(takewhile(lambda size: size < most, sizes))

    def _limit(self, conversation: Conversation) -> int:
        most = self._cell.max_new_tokens
        return min(conversation.logged.limit or most, most) if conversation.logged else most

    def _request(self, conversation: Conversation, ids: list[int], turn: int) -> Request:
        id_, limit = conversation.prompt_id, self._limit(conversation)
        resume_at = max(0, len(ids) - self._suffix - SEAM) if turn + 1 < self._turns[id_] else 0
        return Request(id_, ids, limit, turn, self._cell.ignore_eos, resume_at)

    @cached_property
    def _suffix(self) -> int:
        """How many of a prompt's last tokens the next turn's lacks, such as the opening of its reasoning."""
        id_ = next(id_ for id_, turns in self._turns.items() if turns > 1)
        first, second = self._first_ids(id_), self._prompter.encode(self.conversations[id_], [[]])
        return len(first) - shared_length(first, second)
