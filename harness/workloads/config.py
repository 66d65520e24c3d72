"""The keys of conf/dataset/, each described in file.yaml there."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator
from pydantic.dataclasses import dataclass

Count = Annotated[int, Field(gt=0, strict=True)]

MOST_CONVERSATIONS = 1_000_000
MOST_CONTEXT_TOKENS = 2**21


# The command line makes a number of `dataset.field=2024`.
@dataclass(frozen=True, config=ConfigDict(extra="forbid", coerce_numbers_to_str=True))
class DatasetConfig:
    name: str = "builtin"
    path: str | None = None
    origin: str | None = None
    subset: str | None = None
    split: str = "train"
    field: str | tuple[str, ...] | None = None
    skip_invalid: bool | None = None

    spec_bench_groups: bool | None = None
    categories: tuple[str, ...] | None = None
    limit: Annotated[Count, Field(le=MOST_CONVERSATIONS)] | None = None
    turns: Count | None = None

    instruction: str | None = None
    system: str | None = None
    template: str | None = None
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    context_tokens: Annotated[Count, Field(le=MOST_CONTEXT_TOKENS)] | None = None
    history: Literal["auto", "generated", "recorded"] = "auto"

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if self.field and isinstance(self.field, str) else tuple(self.field or ())

    @field_validator("categories", mode="before")
    @classmethod
    def _accept_one_category(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("template_args")
    @classmethod
    def _drop_unset_arguments(cls, value: dict[str, Any]) -> dict[str, Any]:
        # A template tells null from undefined, and only undefined gives its default.
        return {name: argument for name, argument in value.items() if argument is not None}
