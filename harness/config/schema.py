"""The settings of a cell, and their validation. docs/configuration.md describes each key."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, field, fields, is_dataclass
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from omegaconf import DictConfig, OmegaConf
from pydantic import ConfigDict, Field, StrictBool, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from harness.errors import UserError
from harness.workloads import DatasetConfig

T = TypeVar("T")
CLOSED = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
Count = Annotated[int, Field(strict=True, ge=1)]
Text = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True, config=CLOSED)
class ModelConfig:
    """A target, and the drafter that each strategy uses with it."""

    path: Text
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    revision: Text | None = None
    trust_remote_code: StrictBool = False
    chat_template: Text | None = None  # Jinja, in place of the tokenizer's own
    drafters: Mapping[str, Text | None] = field(default_factory=dict)
    adapter: Text | None = None
    quantize: Literal["int8", "int4"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The keys in use that make the target differ from its files. Cells and corpora record them."""
        return {key: value for key in ("adapter", "quantize") if (value := getattr(self, key))}

    @property
    def loading(self) -> dict[str, Any]:
        """The arguments for `load_model`."""
        stored = {key: getattr(self, key) for key in ("path", "dtype", "revision", "trust_remote_code")}
        return stored | self.options


@dataclass(frozen=True, config=CLOSED)
class SamplingConfig:
    temperature: Annotated[float, Field(strict=True, ge=0)] = 0.0
    top_k: Annotated[int, Field(strict=True, ge=0, lt=2**31)] = 0
    top_p: Annotated[float, Field(strict=True, gt=0, le=1)] = 1.0


@dataclass(frozen=True, config=CLOSED)
class Component:
    """A runner, a strategy or a tree: its file's name, the file's `_target_`, and its other keys."""

    name: str
    target: Text | None  # None for the baseline
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, config=CLOSED)
class RunConfig:
    """The keys that concern a whole sweep, and no cell's result."""

    report: StrictBool = True
    memory_share: Annotated[float, Field(strict=True, ge=0, le=1)] = 0.5


ENGINE = Component("engine", "harness.runners.engine.EngineRunner")


@dataclass(frozen=True, kw_only=True, config=CLOSED)
class Cell:
    """One combination of settings. Two cells are equal when they would measure the same thing."""

    model: ModelConfig
    strategy: Component
    tree: Component | None
    dataset: DatasetConfig
    sampling: SamplingConfig
    draft_length: Count | None
    verify: Literal["auto", "match", "rejection", "typical"]
    max_new_tokens: Annotated[int, Field(strict=True, ge=1, lt=2**31)]
    batch_size: Annotated[int, Field(strict=True, ge=1, le=4096)]
    repeats: Annotated[int, Field(strict=True, ge=1, le=1000)]
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32)]
    ignore_eos: StrictBool
    device: Text
    backend: Literal["auto", "triton", "torch"]
    cuda_graphs: StrictBool
    interleave: StrictBool
    keep_text: StrictBool
    runner: Component = field(default_factory=lambda: ENGINE)
    overrides: tuple[str, ...] = field(default=(), compare=False)

    @property
    def identity(self) -> str:
        """The same for equal cells, which can't be hashed."""
        return json.dumps(asdict(self) | {"overrides": None}, sort_keys=True, default=str)

    @property
    def is_baseline(self) -> bool:
        return self.strategy.target is None

    @property
    def drafter_path(self) -> str | None:
        return self.strategy.options.get("path")


def structure(kind: type[T], values: Any, prefix: str = "", others: Iterable[str] = ()) -> T:
    """Build a settings dataclass from a config node, naming each wrong key or value under `prefix`.

    `others` are keys that the dataclass does not list, but that a wrong one may have meant.
    """
    if isinstance(values, DictConfig):
        values = OmegaConf.to_container(values, resolve=True, throw_on_missing=True)
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        keys = [*_keys(kind, prefix), *sorted(others)]
        problems = (_explain(kind, prefix, problem, keys) for problem in error.errors())
        raise UserError("\n".join(problems)) from error


def unknown_key(key: str, known: Iterable[str], elsewhere: Sequence[str] = ()) -> str:
    """The message for a wrong key. `known` has its siblings' last parts, and `elsewhere` whole keys."""
    known = sorted(known)
    names = {whole: whole.rpartition(".")[2] for whole in (*known, *elsewhere)}
    close = difflib.get_close_matches(key.rpartition(".")[2], list(names.values()), n=1)
    meant = [whole for whole, name in names.items() if name in close]
    guess = f" Did you mean {meant[0] if meant[0] in known else ' or '.join(meant)}?" if meant else ""
    remedy = f"The keys here are: {', '.join(known)}." if known else "Remove it: this choice has no keys."
    return f"There is no key {key}.{guess} {remedy}"


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    """Every key that a user can give, dotted. A plug-in's are in its own file."""
    hints = get_type_hints(kind)
    for name in (each.name for each in fields(kind) if each.compare):
        yield (key := f"{prefix}.{name}".strip("."))
        if is_dataclass(hints[name]) and hints[name] is not Component:
            yield from _keys(hints[name], key)


def _explain(kind: Any, prefix: str, problem: Mapping[str, Any], keys: Sequence[str]) -> str:
    location = [str(part) for part in problem["loc"]]
    key = ".".join([prefix, *location]).strip(".")
    if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        for part in location[:-1]:
            kind = get_type_hints(kind).get(part)
        known = [f.name for f in fields(kind) if f.compare] if is_dataclass(kind) else []
        return unknown_key(key, known, keys)
    if problem["type"] == "missing":
        return f"{key} is not set. Add {key}=... to the command."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    return f"{key}={problem['input']!r} is not valid. {problem['msg'].replace('Input', 'It', 1)}."
