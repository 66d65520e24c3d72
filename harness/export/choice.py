"""Which drafter and tree to serve, given what a server can run."""

from collections.abc import Sequence
from dataclasses import replace

from harness.analysis.intervals import Interval
from harness.analysis.plan import Plan
from harness.errors import UserError
from harness.export.deployments import Deployment, TreeSize, predicted_chains
from harness.export.server import Server

OWN_COSTS = "This follows the costs that you gave the plan, among its chains, and not the measured cells."


class Chooser:
    def __init__(self, server: Server, cells: Sequence[Deployment], plan: Plan | None = None) -> None:
        self._server, self._cells = server, cells
        self._own_costs = bool(plan and plan.stored.own_costs)
        sound = [cell for cell in cells if cell.contends and not cell.is_plain and not self._own_costs]
        predicted = predicted_chains(plan, cells) if plan else ()
        self._ranked = sorted([*sound, *predicted], key=lambda each: -each.speedup.value)

    def best(self) -> list[Deployment]:
        """One setup for each setting in which a cell was timed."""
        if not (timed := {cell.setting: cell for cell in self._cells if cell.timed}):
            raise UserError(
                "No cell of this run has been timed, so none is the best. Finish the run, name a cell with "
                "--cell, or time the strategies with python -m harness.plan."
            )
        return [self._best_beside(cell) for cell in timed.values()]

    def named(self, name: str) -> Deployment:
        cell = next((cell for cell in self._cells if cell.name == name), None)
        if cell is None:
            names = ", ".join(cell.name for cell in self._cells) or "none yet"
            raise UserError(f"No cell is named {name!r}. Choose from this run's cells: {names}.")
        if cell.facts.status != "ok":
            raise UserError(
                f"{name} has no result. It is marked {cell.facts.status}: {cell.facts.reason}\n"
                "Choose another cell, or leave out --cell for the best."
            )
        if obstacle := self._server.obstacle(cell):
            raise UserError(
                f"{name} cannot be exported. {obstacle}\n"
                f"Leave out --cell for the best cell that {self._server.name} can run."
            )
        setup = cell
        if reason := self._hindrance(cell):
            setup = self._substitute(cell).noting(f"{reason} This takes its place.")
        if cell.facts.lossless == "fault":
            setup = setup.noting(f"Warning: the output of {name} was faulty, so do not trust its speed-up.")
        elif cell.facts.lossless == "lossy" or cell.facts.verify == "typical":
            setup = setup.noting(f"Warning: {name} is lossy. This command is not, so it will accept less.")
        return setup.noting("Plain decoding is faster than this.") if setup.speedup.value < 1 else setup

    def _best_beside(self, anchor: Deployment) -> Deployment:
        """What ran comes first, then what is only predicted, and last a tree that nothing is known of."""
        ranked = [each for each in self._ranked if each.setting == anchor.setting]
        paying = [each for each in ranked if each.speedup.value > 1]
        runnable = [each for each in paying if not self._server.obstacle(each)]
        offers = [self._substitute(each) if self._hindrance(each) else each for each in runnable]
        known = [offer for offer in offers if offer.speedup.value > 1]
        ran = {each.family for each in runnable if each.basis == "measured"}
        pool = [offer for offer in known if offer.family in ran] or known
        untried = (offer for offer in offers if offer.basis == "untried")
        best = max(pool, key=lambda offer: offer.speedup.value, default=next(untried, None))
        ahead = [each for each in paying if not (best and each.speedup.value <= best.speedup.value)]
        passed = {each.family: why for each in reversed(ahead) if (why := self._hindrance(each))}
        best = best or _plain(anchor).noting(self._verdict(ranked, bool(passed)))
        return best.noting(*reversed(passed.values()), *[OWN_COSTS] * self._own_costs)

    def _verdict(self, ranked: Sequence[Deployment], passed: bool) -> str:
        if not ranked:
            return "No lossless speculative cell was timed."
        if passed:
            return f"Plain decoding wins among the setups that {self._server.name} can run."
        return f"Plain decoding wins. The nearest is {ranked[0]}."

    def _substitute(self, cell: Deployment) -> Deployment:
        """The cell's drafter under the best tree that the server has."""
        kin = (each for each in self._ranked if each.family == cell.family and not self._hindrance(each))
        tree = self._server.nearest(cell.tree)
        return next(kin, replace(cell, tree=tree, basis="untried", speedup=Interval()))

    def _hindrance(self, setup: Deployment) -> str | None:
        """Why the server cannot run it as it is."""
        if obstacle := self._server.obstacle(setup):
            return f"Passed over {setup}: {obstacle}"
        if self._server.nearest(setup.tree) != setup.tree:
            return f"{self._server.name} {self._server.trees}, so it cannot express {setup}."
        return None


def _plain(beside: Deployment) -> Deployment:
    facts = replace(beside.facts, strategy="baseline", options={}, verify=None)
    return replace(beside, facts=facts, tree=TreeSize.chain(0), speedup=Interval(1, 1, 1), notes=())
