"""Results as HTML: the report, which is one offline file, and the view that a notebook shows."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
import pandas as pd

from harness.analysis import plan_text, tables
from harness.analysis.acceptance import place_nodes
from harness.analysis.figures import ABLATION_METRICS, Image, ablations, featured
from harness.analysis.findings import findings, notes, warnings
from harness.analysis.frames import Frames
from harness.analysis.labels import SETTING, full_labels
from harness.analysis.metrics import PHASES
from harness.analysis.plan import Plan
from harness.analysis.plots.style import TITLES, colour
from harness.analysis.swept import flattened
from harness.analysis.viewer import viewer_data

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("harness.analysis"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(number=tables.number, bounds=tables.bounds, verdict=tables.verdict, known=pd.notna)
_TEMPLATES.filters["base64"] = lambda data: base64.b64encode(data).decode()
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def report(results: Frames, images: Mapping[str, Image]) -> str:
    few = featured(results)
    context = _overview(results)
    measured = [cell for cell in context["cells"] if cell.status == "ok"]
    return _TEMPLATES.get_template("report.html").render(
        **context,
        measured=measured,
        by_cell={cell.cell: cell for cell in measured},
        images=images,
        abridged=few is not results,
        featured=set(few.summary["cell"]),
        phases=PHASES,
        runners=tables.runner_table(results.runners, {cell.cell: cell.name for cell in measured}),
        categories=list(results.categories.itertuples()),
        divergences=list(results.divergences.sort_values("tie", kind="stable").itertuples()),
        trees=[
            (cell, place_nodes(nodes, cell.tree_paths is None))
            for cell in measured
            if len(nodes := results.nodes[results.nodes["cell"] == cell.cell])
        ],
        plan=results.plan and _plan_view(results, results.plan),
        viewer=viewer_data(results),
        ablations=[
            (f"{metric}_by_{name}", f"{TITLES[metric]} against {key}.")
            for name, key in ablations(results).items()
            for metric in ABLATION_METRICS
            if f"{metric}_by_{name}" in images
        ],
        settings=dict(_settings(results.summary)),
        manifests={run: list(_entries(manifest)) for run, manifest in results.manifests.items()},
    )


def notebook_view(results: Frames) -> str:
    return _TEMPLATES.get_template("notebook.html").render(**_overview(results))


def _overview(results: Frames) -> dict[str, Any]:
    cells = results.summary.assign(
        name=full_labels(results.summary),
        colour=[colour(results, strategy) for strategy in results.summary["strategy"]],
    )
    return {
        "runs": list(results.manifests),
        "cells": list(cells.itertuples()),
        "findings": findings(results),
        "warnings": warnings(results),
        "notes": notes(results),
    }


def _plan_view(results: Frames, plan: Plan) -> dict[str, Any]:
    best, stored = plan.best, plan.stored
    tree = {
        "name": f"best_tree.json ({best.drafter}, replayed)",
        "colour": colour(results, best.strategy),
        "tree_paths": best.paths,
    }
    return {
        "advice": plan_text.advice(plan, results.summary),
        "caveats": plan_text.caveats(plan),
        "setups": plan_text.setups(plan),
        "loads": plan_text.loads(plan),
        "load_advice": plan_text.load_advice(plan),
        "tree": tree,
        "nodes": place_nodes(pd.DataFrame({"path": best.paths, "joint": stored.best_joint}), dynamic=False),
    }


def _settings(summary: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """The values that each setting took in the cells that ran."""
    measured = summary[summary["status"] == "ok"]
    for key in (*SETTING, "repeats", "verify", "drafter", "kernels", "graphs"):
        if key in measured and (
            values := [str(value) for value in measured[key].dropna().unique() if value != ""]
        ):
            yield key, "; ".join(values)


def _entries(manifest: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in flattened(manifest, joint=" / "):
        if value is not None:
            yield key, ", ".join(map(str, value)) if isinstance(value, list) else str(value)
