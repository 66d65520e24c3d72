"""Expands a command line into the distinct cells that it asks for, each with its baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from hydra.core.override_parser.types import Override, OverrideType, QuotedString
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from harness.config.composer import Composer
from harness.config.schema import Cell, Component, RunConfig, SamplingConfig, structure, unknown_key
from harness.errors import UserError

PLUG_INS = ("runner", "strategy", "tree")  # groups whose files each have their own keys
RUN_KEYS = ("output_dir", "report", "memory_share")  # one value for the whole sweep
EXPERIMENT_KEYS = ("per_strategy", "parts")
BASELINE = Component("baseline", None)


@dataclass(frozen=True)
class Sweep:
    cells: Sequence[Cell]  # distinct, and with every baseline
    output_dir: Path
    single: bool  # one combination was asked for, so it is an error if that cannot run
    config: DictConfig  # for the launcher alone
    report: bool
    memory_share: float


def expand(composer: Composer, extra: Sequence[str] = ()) -> Sweep:
    """Raises UserError for any wrong key or value, in whichever cell. `extra` keys are the caller's."""
    typed = composer.overrides
    _check_choices(composer, typed)
    config = composer.compose([o for o in typed if composer.is_choice(o) and not o.is_sweep_override()])
    single = not (composer.multirun or config.parts or config.hydra.mode == RunMode.MULTIRUN)
    _check_forms(typed, single)
    cells: dict[str, Cell] = {}
    whole: dict[str, Any] = {}
    offered: set[str] = set()
    for combination in composer.combinations(typed) if single else _swept(composer, config):
        values, used, keys = _compose(composer, combination)
        offered |= keys
        whole = {key: values.pop(key) for key in RUN_KEYS}
        values = {key: value for key, value in values.items() if key not in extra}
        cell = _normalise(structure(Cell, {**values, "overrides": used}, others=[*keys, *RUN_KEYS]))
        for wanted in (baseline_of(cell), cell):
            cells.setdefault(wanted.identity, wanted)
    _check_keys(composer, typed, offered)
    folder, run = whole.pop("output_dir", None), structure(RunConfig, whole)
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{config.hydra.runtime.choices.get('experiment') or 'run'}"
    output_dir = f"results/runs/{name}-{uuid4().hex[:4]}" if folder in (None, "") else str(folder)
    return Sweep(
        list(cells.values()), Path(output_dir).expanduser(), single, config, run.report, run.memory_share
    )


def baseline_of(cell: Cell) -> Cell:
    """Plain decoding with every setting of `cell` that can affect it."""
    drafting = ("strategy", "tree", "draft_length", "verify")
    kept = (line for line in cell.overrides if not line.lstrip("+~").startswith(drafting))
    changes: dict[str, Any] = {"tree": None, "draft_length": None, "verify": "auto", "interleave": False}
    return replace(cell, strategy=BASELINE, overrides=("strategy=baseline", *kept), **changes)


def _swept(composer: Composer, config: DictConfig) -> Iterator[list[Override]]:
    """The combinations of each part of an experiment. A part wins over the axes, and the user over both."""
    params: Any = config.hydra.sweeper.get("params")
    axes: Any = OmegaConf.to_container(params) if params else {}
    parts: Any = OmegaConf.to_container(config.parts)
    for part in parts or [[]]:
        written = composer.parse([*(f"{key}={value}" for key, value in axes.items()), *part])
        yield from composer.combinations(_merge(written, composer.overrides))


def _check_choices(composer: Composer, typed: Sequence[Override]) -> None:
    """Hydra crashes on a choice such as null or 3, and merges the files of a list into one."""
    for override in typed:
        if composer.is_choice(override) and not (override.is_hydra_override() or override.is_delete()):
            values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
            if not all(isinstance(value, str | QuotedString) for value in values):
                raise UserError(
                    f"{override.input_line} does not name a file. Choose from: "
                    f"{', '.join(composer.options(override.key_or_group))}. To sweep, add -m and use commas."
                )


def _check_forms(typed: Sequence[Override], single: bool) -> None:
    for override in typed:
        whole = override.is_hydra_override() or override.key_or_group in ("experiment", *RUN_KEYS)
        if override.is_sweep_override() and (single or whole):
            remedy = "Give one for the whole sweep." if whole else "Add -m to sweep, or quote them as one."
            raise UserError(f"{override.input_line} gives several values. {remedy}")
        if (key := override.key_or_group.partition(".")[0]) in EXPERIMENT_KEYS:
            raise UserError(f"{key} is read from experiment files. Put it in one, under --config-dir.")
        if override.is_delete():
            raise UserError(f"{override.input_line} removes a key. Set it to null instead.")


def _merge(defaults: Sequence[Override], typed: Sequence[Override]) -> list[Override]:
    """What the user typed replaces a default of the same key, with or without a plus sign."""
    return list({override.key_or_group: override for override in (*defaults, *typed)}.values())


def _compose(composer: Composer, overrides: list[Override]) -> tuple[dict[str, Any], list[str], set[str]]:
    """One combination's values, the overrides that shaped it, and the keys of its plug-ins."""
    config = composer.compose([o for o in overrides if composer.is_choice(o)])
    if own := config.per_strategy.get(config.hydra.runtime.choices.strategy):
        overrides = _merge(composer.parse(own), overrides)
        config = composer.compose([o for o in overrides if composer.is_choice(o)])
    choices = config.hydra.runtime.choices
    keys = {f"{group}.{key}" for group in PLUG_INS for key in config.get(group, {})}

    # A sweep may set tree.nodes although one of its trees is a chain.
    overrides = [o for o in overrides if _plug_in_key(o) in keys or not _plug_in_key(o)]
    # Every other key is added whether or not a file lists it: the schema knows better what exists.
    settings = [replace(o, type=OverrideType.FORCE_ADD) for o in overrides if not composer.is_choice(o)]
    composer.apply(settings, config)
    for group in ("model", *PLUG_INS):
        if not isinstance(config.get(group), DictConfig):
            raise UserError(f"{group} is not set. Choose one of: {', '.join(composer.options(group))}.")
    ours = OmegaConf.masked_copy(
        config, [str(key) for key in config if key not in ("hydra", *EXPERIMENT_KEYS)]
    )
    values: Any = OmegaConf.to_container(ours, resolve=True, throw_on_missing=True)

    given = {override.key_or_group for override in settings}
    if experiment := choices.get("experiment"):
        written = composer.preset("experiment", experiment).get("model", {})
        given |= {f"model.{key}" for key in written} | {
            f"model.drafters.{key}" for key in written.get("drafters", {})
        }
    leave_preset(values["model"], composer.preset("model", choices.model), given)
    _take_copy(composer, values["dataset"], values.pop("copies"), choices.get("dataset"))
    for group in PLUG_INS:
        options = values[group]
        if "_target_" not in options:
            raise UserError(f"{group}/{choices[group]}.yaml has no _target_. Add the dotted name to call.")
        values[group] = {"name": choices[group], "target": options.pop("_target_"), "options": options}
    used = [o for o in overrides if not o.is_hydra_override() and o.key_or_group not in RUN_KEYS]
    return values, [str(override.input_line) for override in used], keys


def _take_copy(composer: Composer, dataset: Any, copies: Any, preset: str) -> None:
    if not isinstance(copies, dict):
        raise UserError("copies has a key for each dataset. Write copies.gsm8k=FILE.")
    for name in copies:
        if name not in composer.options("dataset"):
            raise UserError(unknown_key(f"copies.{name}", composer.options("dataset")))
    if preset in copies and isinstance(dataset, dict) and dataset.get("path") is None:
        dataset["path"] = copies[preset]


def _plug_in_key(override: Override) -> str | None:
    """`tree.nodes` for an override that changes it; None for other keys, and for one added with a plus."""
    parts = override.key_or_group.split(".")
    changes = override.type == OverrideType.CHANGE and len(parts) > 1 and parts[0] in PLUG_INS
    return ".".join(parts[:2]) if changes else None


def leave_preset(model: dict[str, Any], preset: dict[str, Any], given: set[str]) -> None:
    """With another target, drop what the preset says about its own, unless the user said it too."""
    if model.get("path") == preset.get("path") or "path" not in preset:
        return
    own = {key: preset.get(key) for key in ("revision", "chat_template", "trust_remote_code", "adapter")}
    drafters = model.get("drafters"), preset.get("drafters", {}), "model.drafters"
    for values, defaults, prefix in ((model, own, "model"), drafters):
        for key, default in defaults.items():
            if f"{prefix}.{key}" not in given and isinstance(values, dict) and values.get(key) == default:
                values.pop(key, None)


def _normalise(cell: Cell) -> Cell:
    """Reset what cannot affect the cell, so that duplicates compare equal."""
    if cell.sampling.temperature == 0:
        cell = replace(cell, sampling=SamplingConfig(), verify="auto")
    path = cell.drafter_path if cell.drafter_path is not None else cell.model.drafters.get(cell.strategy.name)
    if path is not None:
        options = {**cell.strategy.options, "path": str(path)}
        cell = replace(cell, strategy=replace(cell.strategy, options=options))
    cell = replace(cell, model=replace(cell.model, drafters={}))
    return baseline_of(cell) if cell.is_baseline else cell


def _check_keys(composer: Composer, typed: Sequence[Override], offered: set[str]) -> None:
    """Refuse a key that no cell reads."""
    for override in typed:
        name = override.key_or_group
        if (key := _plug_in_key(override)) and key not in offered:
            group = key.partition(".")[0]
            known = {k.partition(".")[2] for k in offered if k.startswith(f"{group}.")} - {"_target_"}
            others = sorted(offered | {field.name for field in fields(Cell)})
            raise UserError(f"{unknown_key(key, known, others)} Each {group} has its own keys.")
        if name.startswith("model.drafters.") and name.split(".")[2] not in composer.options("strategy"):
            raise UserError(unknown_key(name, composer.options("strategy")))
