"""A workload as the engine's requests: which turns fit the target, and what follows each answer."""

from collections.abc import Iterable

from harness.config import Cell
from harness.engine import Completion, Model, Request
from harness.engine.scheduler import FollowUp
from harness.errors import IncompatibleError
from harness.workloads import Conversation, Prompter, Workload

RESPELLING = 8  # the tokens that an answer may gain when the template takes it back


class Prompts:
    """The turns that run. They depend on the target and the baseline's settings, never on a cell's answers.

    So a later turn runs only if it would fit after answers of the full `max_new_tokens`.
    """

    def __init__(self, target: Model, cell: Cell, workload: Workload) -> None:
        self._target, self._cell = target, cell
        self._prompter = Prompter(target.tokenizer, cell.dataset, cell.model.chat_template)
        self._turns: dict[str, int] = {}
        self.conversations: dict[str, Conversation] = {}
        self.first_turns: list[Request] = []
        longest = 0
        for conversation in workload.conversations:
            if self._prompter.overflows(conversation, target.context_limit):
                continue
            first = self._prompter.encode(conversation, [])
            if sizes := self._fitting_sizes(conversation, len(first)):
                self._turns[conversation.prompt_id] = len(sizes)
                self.conversations[conversation.prompt_id] = conversation
                self.first_turns.append(self._request(conversation, first, 0))
                longest = max(longest, *sizes)
        if not self.first_turns:
            raise IncompatibleError(
                f"Every prompt of {workload.name} is too long for the {target.context_limit} positions of "
                f"{target.path}. Use shorter prompts, or a model with a longer context."
            )
        self.max_length = min(longest + cell.max_new_tokens, target.context_limit)
        self.count = sum(self._turns.values())
        self.total = sum(len(conversation.turns) for conversation in workload.conversations)

    @property
    def notes(self) -> list[str]:
        """What this target's template or the cell's settings left out of the prompts."""
        return self._prompter.notes

    def follow_up(self) -> FollowUp:
        """Fresh conversation histories, for one pass of one scheduler."""
        histories: dict[str, list[list[int]]] = {}

        def next_turn(completion: Completion) -> Request | None:
            conversation = self.conversations[completion.request.prompt_id]
            answers = histories.setdefault(conversation.prompt_id, [])
            answers.append(list(completion.output_ids))
            if len(answers) == self._turns[conversation.prompt_id]:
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

    def _fitting_sizes(self, conversation: Conversation, first: int) -> list[int]:
        """The greatest length of each turn's prompt, for as many turns as leave room for a token."""
        sizes, answer = [first], self._cell.max_new_tokens + RESPELLING
        while sizes[-1] < self._target.context_limit and (turn := len(sizes)) < len(conversation.turns):
            sizes.append(
                self._prompter.unanswered_size(conversation, turn, self._target.context_limit) + turn * answer
            )
        return [size for size in sizes if size < self._target.context_limit]

    def _request(self, conversation: Conversation, ids: list[int], turn: int) -> Request:
        return Request(conversation.prompt_id, ids, self._cell.max_new_tokens, turn, self._cell.ignore_eos)
