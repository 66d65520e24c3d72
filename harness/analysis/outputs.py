"""`publish`: every file that is derived from a run's cells."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from harness.analysis import store, tables
from harness.analysis.labels import full_labels, is_lossy
from harness.analysis.main_table import MainTable
from harness.analysis.results import Folder, Results, load
from harness.analysis.specbench import answers
from harness.analysis.stored_plan import PLAN_FILE

# A hash of the sources, and then the files last published: a figure that no longer applies goes, and a user's
# own file stays.
LEDGER = ".published"
REPORT = "report.html"


def publish(
    output_dir: Folder, *, report: bool = True, force: bool = False, say: Callable[[str], object] = str
) -> Results:
    """Bring a run's tables up to date with its cells, and with `report` its plots and report too.

    Without `force`, files that are up to date are left alone. `say` is told of any work before it starts.
    """
    folder = Path(output_dir).expanduser()
    store.read_manifest(folder)
    # Loading under the lock means that the last process to publish has seen every cell.
    with store.lock(folder, "publish"):
        sources = _sources(folder)
        results = load(folder)
        stamp, *names = _ledger(folder) or [""]
        whole = all((folder / name).exists() for name in names) and (not report or REPORT in names)
        if force or stamp != sources or not whole:
            say("Writing the tables, plots and report" if report else "Writing the tables")
            write_outputs(results, folder, report, sources)
    return results


def write_outputs(results: Results, folder: Path, report: bool = True, sources: str = "") -> None:
    """Write everything derived from `results`, each file whole or not at all."""
    written = []
    for name, content in chain(_tables(results), _report(results) if report else ()):
        with store.replacing(folder / name) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        written.append(name)
    stale = set(_ledger(folder)) - set(written)
    for path in chain(*map(folder.glob, ("plots/*", "tables/*", "specbench/*", REPORT))):
        if path.relative_to(folder).as_posix() in stale:
            path.unlink()
    with store.replacing(folder / LEDGER) as path:
        path.write_text("".join(f"{line}\n" for line in (sources, *written)), encoding="utf-8")


def _ledger(folder: Path) -> list[str]:
    path = folder / LEDGER
    return path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []


def _sources(folder: Path) -> str:
    """A hash of all that the outputs follow from. Running a finished sweep again changes only `created`."""
    manifest = store.read_manifest(folder) | {"created": None}
    digest = hashlib.sha256(json.dumps([folder.resolve().name, manifest], sort_keys=True).encode())
    code = (path for path in Path(__file__).parent.rglob("*.*") if path.suffix != ".pyc")
    for path in (*sorted(code), *sorted(folder.glob("cells/[!.]*/*.*")), *folder.glob(PLAN_FILE)):
        with store.reading(path):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _tables(results: Results) -> Iterator[tuple[str, str | bytes]]:
    yield "summary.csv", tables.csv_text(results.summary)
    for name in ("summary", *store.SCHEMAS):
        yield f"{name}.parquet", getattr(results, name).to_parquet(index=False, compression="zstd")
    for name in ("categories", "depths", "contexts", "seen"):
        yield f"tables/{name}.csv", tables.csv_text(getattr(results, name))
    if results.plan:
        yield "tables/plan.csv", tables.csv_text(results.plan.candidates)
        yield "tables/plan_by_batch_size.csv", tables.csv_text(results.plan.by_batch_size)
    labels = dict(zip(results.summary["cell"], full_labels(results.summary), strict=True))
    formatted = {
        "summary": tables.summary_table(results.summary, labels),
        "categories": tables.category_table(results.categories, labels),
    }
    if len(results.runners):
        yield "tables/runners.csv", tables.csv_text(results.runners)
        formatted["runners"] = tables.runner_table(results.runners, labels)
    for name, table in formatted.items():
        yield f"tables/{name}.md", table.markdown()
        yield f"tables/{name}.tex", table.latex()
    if (results.summary["status"] == "ok").any():
        for name, speed in (("main", "speedup"), ("main_end_to_end", "end_to_end_speedup")):
            if name == "main" or results.summary[speed].notna().any():
                main = MainTable.of(results.summary, speed)
                yield f"tables/{name}.md", main.markdown()
                yield f"tables/{name}.tex", main.latex()
    lossy = set(results.summary["cell"][is_lossy(results.summary)])
    # Spec-Bench's format needs both times and rounds.
    counted = results.requests["cell"][results.requests["rounds"].notna()]
    whole = set(results.summary["cell"][results.summary["round_s"].notna()]) - set(counted)
    for cell, requests in results.requests[results.requests["cell"].isin(whole)].groupby("cell"):
        name = f"{cell}-lossy" if cell in lossy else cell
        rounds = results.rounds[results.rounds["cell"] == cell]
        yield f"specbench/{quote(name, safe='=,+@')}.jsonl", answers(name, requests, rounds, time.time())


def _report(results: Results) -> Iterator[tuple[str, str | bytes]]:
    from harness.analysis import figures, page  # Matplotlib is slow to import, and `load` does not need it

    images = figures.render(results)
    for name, image in images.items():
        yield f"plots/{name}.png", image.png
        yield f"plots/{name}.pdf", image.pdf
    yield REPORT, page.report(results, images)
