"""Whether a server drafted as its cell says. Otherwise its figures would bear the wrong label."""

from harness.config import Cell
from harness.engine import Shape
from harness.errors import CellError
from harness.export.launch import Launch
from harness.runners.servers.client import Description, Reply
from harness.runners.servers.timeline import count_rounds

LONG_ENOUGH = 32  # tokens in which a model that works drafts at least once
LOOKUPS = ("ngram", "suffix")
ALIASES = {"NEXTN": "EAGLE"}  # as SGLang renames it


class Drafting:
    """Each method raises CellError. `fixed` is for a server that someone else started."""

    def __init__(self, name: str, cell: Cell, shape: Shape | None, fixed: bool) -> None:
        self._name, self._cell, self._fixed = name, cell, fixed
        self._nodes = shape.nodes if shape else 0
        self._longest = self._rounds = self._undrafted = self.drafted = 0
        self._method_is_known = False
        self._has_model = not cell.is_baseline and cell.strategy.name not in LOOKUPS
        self._may_abstain = bool(cell.tree and cell.tree.options.get("threshold"))  # an adaptive chain

    def begin(self, description: Description, launch: Launch, warm_up: Reply) -> None:
        if self._cell.is_baseline:
            return
        if description.speculates is False or not (warm_up.longest or self._has_model):
            raise self._plain()
        for flag, *values in launch.lines:
            running = description.flags.get(flag)
            if running is not None and str(running) not in (values[0], ALIASES.get(values[0])):
                raise self._other(f"runs with {flag} {running}, and not {values[0]}")
        self._method_is_known = bool(description.flags)
        self._count(warm_up)

    def see(self, reply: Reply) -> None:
        if self._cell.is_baseline and reply.drafted:
            raise self._other("drafted tokens")
        must_draft = self._has_model and not self._may_abstain and len(reply.ids) >= LONG_ENOUGH
        if must_draft and not reply.drafted:
            raise self._plain()
        self._count(reply)
        self.drafted += reply.drafted
        self._rounds += max(0, count_rounds(reply) - 1)  # A last round may have no room for a draft.

    def end(self) -> None:
        has_model = self._has_model
        if self._cell.is_baseline:
            return
        if has_model and not self.drafted and (self._rounds or not self._longest):
            raise self._plain()
        if self._may_abstain or not self._fixed:
            return
        if self._longest != self._nodes:
            raise self._other(f"drafts at most {self._longest} tokens a round, and not {self._nodes}")
        if not self._method_is_known and self._rounds and has_model == bool(self._undrafted):
            raise self._other("drafts in only some rounds" if has_model else "drafts in every round")

    def _count(self, reply: Reply) -> None:
        self._longest = max(self._longest, reply.longest)
        if reply.drafting_rounds is not None:
            self._undrafted += max(0, count_rounds(reply) - reply.drafting_rounds)
        if self._longest > self._nodes:
            raise self._other(f"drafts {self._longest} tokens a round, and not {self._nodes}")

    def _plain(self) -> CellError:
        remedy = " Start it as docs/servers.md says, so that it drafts and counts." if self._fixed else ""
        remedy += " If it was only never sure enough, lower tree.threshold." * self._may_abstain
        return CellError(f"{self._name} fell back to plain decoding: it reported no drafts.{remedy}")

    def _other(self, how: str) -> CellError:
        remedy = "Give the settings that it was started with." if self._fixed else "Check runner.args."
        return CellError(
            f"This is not strategy={self._cell.strategy.name} as asked: {self._name} {how}. {remedy}"
        )
