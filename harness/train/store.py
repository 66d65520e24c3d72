"""A corpus of token ids, and the target's features for it, in shards that appear atomically."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from harness.analysis.store import reading, replacing

Features = Mapping[int, Tensor]
"""By tap, [tokens, hidden size]. An example's last token has none."""


@dataclass(frozen=True)
class Example:
    """One conversation."""

    group: str  # examples that share text share a group, and are held out together
    task: str
    prompts: list[str]
    ids: list[int]
    answer: list[bool]  # by token: whether it is the assistant's

    @classmethod
    def of(
        cls,
        group: str,
        task: str,
        prompts: Sequence[str],
        turns: Sequence[tuple[Sequence[int], Sequence[int]]],
    ) -> "Example":
        """From each turn's prompt and answer ids. An earlier answer counts as far as the template kept it."""
        ids = [*turns[-1][0], *turns[-1][1]]
        answer = [False] * len(ids)
        for prompt, output in turns:
            for position, token in enumerate([*prompt, *output]):
                if ids[position : position + 1] != [token]:
                    break
                answer[position] |= position >= len(prompt)
        return cls(group, task, list(prompts), ids, answer)

    def cut(self, length: int) -> "Example":
        return replace(self, ids=self.ids[:length], answer=self.answer[:length])


def write_json(file: Path, content: object) -> None:
    with replacing(file) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def write_examples(file: Path, examples: Sequence[Example]) -> None:
    with replacing(file) as partial:
        table = pa.Table.from_pylist([asdict(e) for e in examples])
        pq.write_table(table, partial, compression="zstd", write_page_checksum=True)


def read_examples(file: Path) -> list[Example]:
    with reading(file):
        return [Example(**row) for row in pq.read_table(file, page_checksum_verification=True).to_pylist()]


def write_features(file: Path, features: Sequence[Features]) -> None:
    """In bfloat16, because some residual streams overflow float16."""
    tensors = {
        str(tap): torch.cat([f[tap] for f in features]).to("cpu", torch.bfloat16) for tap in features[0]
    }
    with replacing(file) as partial:
        save_file(tensors, partial)


def stored_taps(file: Path) -> set[int]:
    """No taps for a file that is missing or cut short, so that it is made again."""
    with suppress(FileNotFoundError, SafetensorError), safe_open(file, "pt") as tensors:
        return set(map(int, tensors.keys()))
    return set()


def read_features(file: Path, taps: Sequence[int], start: int, stop: int) -> list[Tensor]:
    """Some rows of a shard. Only they are read, so a corpus may be far larger than memory."""
    with safe_open(file, "pt") as tensors:
        return [tensors.get_slice(str(tap))[start:stop] for tap in taps]


def split_taps(features: Tensor, taps: Sequence[int]) -> Features:
    return dict(zip(taps, features.to("cpu", torch.bfloat16, copy=True).chunk(len(taps), -1), strict=True))
