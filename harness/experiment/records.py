"""A job and its measurement, in the form that the store keeps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Literal

import yaml

from harness.analysis.store import CellFacts, CellRecord, PairRow, RequestRow, RoundRow
from harness.config import Cell
from harness.engine import Completion
from harness.experiment.jobs import Job
from harness.experiment.loader import Parts
from harness.experiment.lossless import LosslessVerdict
from harness.garbage import without_collection

SAMPLES = 3  # conversations whose prompts are kept, for the report
MOST_WAITING = 16  # tokens that end inside a character, after which the text is taken as it is
SLICES = 32  # the most into which a request's decoding is cut, for resampling over time


@dataclass
class Measurement:
    completions: list[list[Completion]]  # by repeat, in the dataset's order
    facts: dict[str, Any]  # the fields of CellFacts that its runner observed
    notes: list[str]
    fault: str | None = None  # why a baseline's output is not the model's own


def unmeasured(job: Job, status: Literal["skipped", "failed"], reason: str) -> CellRecord:
    return CellRecord(replace(_settings(job), status=status, reason=reason), _resolved_config(job))


def all_notes(parts: Parts, own: Sequence[str]) -> list[str]:
    """The notes of a cell's target and prompts, and then its `own`."""
    return list(dict.fromkeys([*parts.target.notes, *parts.job.workload.notes, *parts.prompts.notes, *own]))


@without_collection()
def measured(
    parts: Parts,
    result: Measurement,
    verdict: LosslessVerdict | None,
    baselines: Sequence[Sequence[Completion]],
) -> CellRecord:
    """`baselines` are the completions of a baseline that took turns with it, or empty.

    Without a `verdict` the runner did not decode the output, so it has no times either.
    """
    job, target, prompts = parts.job, parts.target, parts.prompts
    notes = all_notes(parts, result.notes)
    if skipped := prompts.total - len(result.completions[0]):
        notes.append(
            f"{skipped} of {prompts.total} turns were skipped: with the answers before them at "
            f"max_new_tokens, they would not fit in {target.context_limit} positions."
        )
    if job.shape and job.shape.depth != job.cell.draft_length:
        notes.append(f"The tree ends at depth {job.shape.depth}, short of draft_length.")
    whole = [each.request.prompt_id for each in result.completions[0] if each.output_ids]
    if len(whole) < len(result.completions[0]):
        notes.append(
            f"Rounds and output are kept for a random {len(whole):,} of {len(result.completions[0]):,} "
            "requests. Repetition and acceptance by depth, node and context come from those, and the other "
            "figures from all. Raise runner.keep_tokens to keep more."
        )
    loaded = {"dtype": str(target.dtype).removeprefix("torch."), "device": target.device.type}
    facts = replace(_settings(job), notes=notes, skipped_prompts=skipped, **(loaded | result.facts))
    if verdict:
        facts = replace(
            facts,
            reason=verdict.reason,
            lossless=verdict.lossless,
            lossless_tokens=verdict.tokens,
            lossless_p=verdict.p,
        )
    ids = list(dict.fromkeys(whole))
    samples = {ids[len(ids) * index // SAMPLES] for index in range(SAMPLES) if ids}
    decode = cache(lambda ids: target.tokenizer.decode(list(ids)))
    requests: list[RequestRow] = []
    rounds: list[RoundRow] = []
    for place, completion in _placed(result.completions):
        shown = job.cell.keep_text and place["repeat"] == 0 and bool(completion.output_ids)
        conversation = prompts.conversations[place["prompt_id"]]
        text = target.tokenizer.decode(completion.output_ids, skip_special_tokens=True)
        requests.append(
            RequestRow(
                **place,
                **(_timing(completion) if verdict else {}),
                **(asdict(completion.counts) if completion.counts else {}),
                category=conversation.category,
                prompt_tokens=completion.prompt_tokens,
                output_ids=completion.output_ids,
                finish_reason=completion.finish_reason,
                reused_tokens=completion.reused_tokens,
                prompt_text=conversation.turns[place["turn"]]
                if shown and place["prompt_id"] in samples
                else None,
                output_text=text if job.cell.keep_text and completion.output_ids else None,
                output_pieces=_pieces(decode, tuple(completion.output_ids)) if shown else None,
            )
        )
        for index, record in enumerate(completion.rounds):
            rejected = decode((record.rejected,)) if shown and record.rejected is not None else None
            seen = {name: value for name, value in vars(record).items() if name != "began"}
            if not verdict:  # With no clock to disturb, a runner may take more requests at once than asked.
                seen |= {"seconds": None, "live": min(record.live, job.cell.batch_size)}
            rounds.append(RoundRow(**place, **seen, round=index, rejected_text=rejected))
    pairs = [
        PairRow(
            **place,
            **_timing(completion),
            category=prompts.conversations[place["prompt_id"]].category,
            tokens=sum(record.emitted for record in completion.rounds) or completion.output_tokens - 1,
        )
        for place, completion in _placed(baselines)
    ]
    return CellRecord(
        facts, _resolved_config(job), requests, rounds, pairs, verdict.divergences if verdict else ()
    )


def drafter_options(cell: Cell) -> dict[str, Any]:
    """The strategy's keys without `path`, which is stored as the drafter."""
    return {key: value for key, value in cell.strategy.options.items() if key != "path"}


def _settings(job: Job) -> CellFacts:
    cell, shape = job.cell, job.shape
    return CellFacts(
        cell=job.name,
        strategy=cell.strategy.name,
        runner=cell.runner.name,
        runner_options=cell.runner.options,
        options=drafter_options(cell),
        tree=cell.tree.name if cell.tree else None,
        draft_length=cell.draft_length,
        nodes=shape.nodes if shape else None,
        tree_width=cell.tree.options.get("width") if cell.tree else None,
        tree_threshold=cell.tree.options.get("threshold") if cell.tree else None,
        tree_paths=shape.paths if shape else None,
        model=cell.model.path,
        model_options=cell.model.options,
        drafter=cell.drafter_path,
        dataset=job.workload.name,
        dataset_hash=job.workload.digest,
        model_written=job.workload.model_written,
        batch_size=cell.batch_size,
        **asdict(cell.sampling),
        seed=cell.seed,
        max_new_tokens=cell.max_new_tokens,
        ignore_eos=cell.ignore_eos,
        repeats=cell.repeats,
        verify=None if cell.verify == "auto" else cell.verify,
        baseline=job.baseline,
        fingerprint=job.fingerprint,
        overrides=cell.overrides,
    )


def _resolved_config(job: Job) -> str:
    config = asdict(job.cell)
    for group in ("runner", "strategy", "tree"):
        if part := config[group]:
            config[group] = {"name": part["name"], "_target_": part["target"], **part["options"]}
    del config["overrides"], config["model"]["drafters"]
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _placed(repeats: Sequence[Sequence[Completion]]) -> Iterator[tuple[dict[str, Any], Completion]]:
    for repeat, completions in enumerate(repeats):
        for each in completions:
            yield {"prompt_id": each.request.prompt_id, "turn": each.request.turn, "repeat": repeat}, each


def _timing(completion: Completion) -> dict[str, Any]:
    if completion.times:
        return {"prefill_s": completion.prefill_s, **asdict(completion.times)}
    rounds = completion.rounds
    size = 1 + len(rounds) // SLICES
    slices = [rounds[start : start + size] for start in range(0, len(rounds), size)]
    return {
        "prefill_s": completion.prefill_s,
        "decode_s": completion.decode_s,
        "share_s": completion.share_s,
        "slice_began": [part[0].began for part in slices],
        "slice_s": [sum(record.seconds / record.live for record in part) for part in slices],
        "slice_rounds": [len(part) for part in slices],
    }


def _pieces(decode: Callable[[tuple[int, ...]], str], ids: tuple[int, ...]) -> list[str]:
    """The text that each token adds. A character that spans several tokens goes to the last of them."""
    pieces = []
    context = done = 0  # A token's text depends on the one before it, for a leading space.
    for end in range(1, len(ids) + 1):
        text = decode(ids[context:end])
        if text.endswith("\N{REPLACEMENT CHARACTER}") and end < min(len(ids), done + MOST_WAITING):
            pieces.append("")
        else:
            pieces.append(text[len(decode(ids[context:done])) :])
            context, done = done, end
    return pieces
