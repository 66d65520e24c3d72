"""Which drafter and tree to serve, given what a server can run."""

import math
from collections.abc import Sequence
from dataclasses import replace

from harness.analysis import Results
from harness.analysis.intervals import Interval
from harness.analysis.plan import best_of
from harness.analysis.throughput import SPEEDUP
from harness.errors import UserError
from harness.export.deployments import Deployment, on_server, predicted_chains
from harness.export.server import Server

MARGIN = 1.05  # the lead that counts as clear where there is no interval
OWN_COSTS = "This follows the costs that you gave the plan, among its chains, and not the measured cells."


class Chooser:
    def __init__(self, server: Server, cells: Sequence[Deployment], results: Results) -> None:
        self._server, self._cells, self._results = server, cells, results
        self._own_costs = bool(results.plan and results.plan.stored.own_costs)
        sound = [cell for cell in cells if cell.contends and not cell.is_plain and not self._own_costs]
        self._ranked = sorted([*sound, *self._predicted(sound)], key=lambda each: -each.speedup.value)

    def _predicted(self, sound: Sequence[Deployment]) -> list[Deployment]:
        """The plan's chains that no measurement overrules.

        Where its favourite ran and nothing clearly paid, a runner-up must not win by having no interval.
        """
        if not (plan := self._results.plan):
            return []
        favourites = set(best_of(plan.candidates, ["batch_size"])["cell"])
        paid = {cell.setting for cell in sound if self._is_clearly_slower(cell.plain(), cell)}
        refuted = {cell.setting for cell in sound if cell.name in favourites} - paid
        ran = {(cell.setting, cell.family) for cell in sound if not self._hindrance(cell)}
        chains = predicted_chains(plan, self._cells)
        return [e for e in chains if e.setting not in refuted and (e.setting, e.family) not in ran]

    def best(self) -> list[Deployment]:
        """One for a whole plan if the server can do that, or else one for each setting that was timed."""
        timed = {cell.setting: cell.plain() for cell in self._cells if cell.timed or self._own_costs}
        planned = {each.setting: each.plain() for each in self._ranked}
        if source := self._results.plan and self._results.plan.stored.server:
            timed = {setting: on_server(plain, source) for setting, plain in timed.items()} | planned
        if not timed:
            raise UserError(
                "No cell of this run has been timed, so none is the best. Finish the run, name a cell with "
                "--cell, or time the strategies with python -m harness.plan."
            )
        planned |= timed
        if self._results.plan and len(planned) > 1 and self._server.schedules:
            picks = self._one_drafter(sorted(planned.values(), key=lambda plain: plain.facts.batch_size))
            if self._server.can_schedule(picks):
                deepest = max(picks, key=lambda pick: pick.tree.depth)
                return [replace(deepest, schedule=tuple(picks), notes=self._basis())]
        return [self._best_beside(plain).noting(*self._basis()) for plain in timed.values()]

    def _basis(self) -> tuple[str, ...]:
        if not (plan := self._results.plan) or not (source := plan.stored.server):
            return (OWN_COSTS,) * self._own_costs
        other = f"Warning: those are not the costs of {self._server.name}."
        return *plan.stored.notes, *[other] * (source.runner != self._server.runner)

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
        if obstacle := self._server.obstacle(cell, older=True):
            remedy = f"\nLeave out --cell for the best cell that {self._server.name} can run."
            remedy *= not self._server.target_obstacle(cell)
            raise UserError(f"{name} cannot be exported. {obstacle}{remedy}")
        setup = cell
        if reason := self._inexpressible(cell):
            setup = self._substitute(cell).noting(f"{reason} This takes its place.")
        if retired := self._server.retired.get(cell.strategy):
            setup = setup.noting(f"Warning: {retired}")
        if cell.facts.lossless == "fault":
            setup = setup.noting(f"Warning: the output of {name} was faulty, so do not trust its speed-up.")
        elif cell.facts.lossless == "lossy" or cell.facts.verify == "typical":
            setup = setup.noting(f"Warning: {name} is lossy. This command is not, so it will accept less.")
        return setup.noting("Plain decoding is faster than this.") if setup.speedup.value < 1 else setup

    def _best_beside(self, plain: Deployment) -> Deployment:
        """A tree that nothing is known of is tried only where its drafter has no chain to go by."""
        offers = self._offers(plain)
        best = self._simplest(offers) or plain
        if best.is_plain:
            rivals = (each for each in self._in(plain) if self._is_clearly_slower(plain, each))
            substitutes = (self._substitute(each) for each in rivals if not self._server.obstacle(each))
            best = next((each for each in substitutes if each.basis == "untried"), plain)
        return self._explained(best)

    def _one_drafter(self, plains: Sequence[Deployment]) -> list[Deployment]:
        """A choice at each batch size, all with one drafter: a server loads no more.

        The drafter whose speed-ups have the greatest product sets the mark that a simpler one must meet.
        """
        offers = [[each for each in self._offers(plain) if each.tree.kind == "chain"] for plain in plains]
        families = dict.fromkeys(each.family for pool in offers for each in pool)
        own = [[[e for e in pool if e.is_plain or e.family == one] for pool in offers] for one in families]
        marks = max(own, key=lambda pools: math.prod(pool[0].speedup.value for pool in pools))
        picks = ([pick for pick in map(self._simplest, pools, marks) if pick] for pools in own)
        whole = (each for each in picks if len(each) == len(plains))
        # A pick speculates only where plain decoding is clearly beaten, which rules out having no drafter.
        paying = (each for each in whole if not all(pick.is_plain for pick in each))
        simplest = min(paying, key=lambda each: sorted(p.complexity for p in each)[::-1], default=plains)
        return [self._explained(pick) for pick in simplest]

    def _in(self, anchor: Deployment) -> list[Deployment]:
        return [each for each in self._ranked if each.setting == anchor.setting]

    def _offers(self, plain: Deployment) -> list[Deployment]:
        """What the server can run as it is, the fastest first."""
        runnable = (each for each in self._in(plain) if not self._hindrance(each))
        return sorted([plain, *runnable], key=lambda each: -each.speedup.value)

    def _simplest(self, offers: Sequence[Deployment], marks: Sequence[Deployment] = ()) -> Deployment | None:
        """That neither another offer nor a mark clearly beats."""
        in_order, rivals = sorted(offers, key=lambda each: each.complexity), [*offers, *marks]
        return next((o for o in in_order if not any(self._is_clearly_slower(o, r) for r in rivals)), None)

    def _is_clearly_slower(self, one: Deployment, rival: Deployment) -> bool:
        if rival.speedup.value <= one.speedup.value:
            return False
        low = math.nan
        if one.is_plain:
            low = rival.speedup.low
        elif rival.is_plain:
            low = 1 / one.speedup.high
        elif one.basis == rival.basis == "measured":
            low = self._results.compare(rival.name, one.name, SPEEDUP).low
        return rival.speedup.value > MARGIN * one.speedup.value if math.isnan(low) else low > 1

    def _explained(self, choice: Deployment) -> Deployment:
        """With the reason why each drafter that is ahead of it was not taken."""
        ranked, reasons = self._in(choice), dict[tuple[object, bool], str]()
        for each in ranked:
            if each.speedup.value > 1 and not each.speedup.value <= choice.speedup.value:
                reasons.setdefault((each.family, bool(self._hindrance(each))), self._passed(each, choice))
        if not choice.is_plain or any(not hindered for _, hindered in reasons):
            return choice.noting(*reasons.values())
        if reasons:
            verdict = f"Plain decoding wins among the setups that {self._server.name} can run."
        elif ranked:
            verdict = f"Plain decoding wins. The nearest is {ranked[0]}."
        else:
            verdict = "No lossless speculative cell was timed."
        return choice.noting(verdict, *reasons.values())

    def _passed(self, faster: Deployment, choice: Deployment) -> str:
        if hindrance := self._hindrance(faster):
            return hindrance
        if self._is_clearly_slower(choice, faster):
            limit = "loads one drafter" if faster.tree.kind == "chain" else "varies only a chain's length"
            return f"{faster} is faster here, but one server {limit}."
        remedy = "More prompts would tell" if faster.basis == "measured" else "It is only predicted"
        return f"{faster} is ahead, but not clearly, so the simpler setup is taken. {remedy}."

    def _substitute(self, cell: Deployment) -> Deployment:
        """The cell's drafter under the best tree that the server has."""
        kin = (
            each for each in self._in(cell) if each.family == cell.family and not self._inexpressible(each)
        )
        tree = self._server.nearest(cell)
        return next(kin, replace(cell, tree=tree, basis="untried", speedup=Interval()))

    def _hindrance(self, setup: Deployment) -> str | None:
        """Why the server cannot run it as it is."""
        if obstacle := self._server.obstacle(setup):
            return f"Passed over {setup}: {obstacle}"
        return self._inexpressible(setup)

    def _inexpressible(self, setup: Deployment) -> str | None:
        if self._server.nearest(setup) != setup.tree:
            return f"{self._server.name} {self._server.trees}, so it cannot express {setup}."
        return None
