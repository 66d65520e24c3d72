"""Where a drafter ranked each true token, and the file that keeps it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness.analysis import store
from harness.analysis.stored_plan import check_seal, sealing

UNRANKED = -1
"""For a token that the drafter did not offer, for any below it, and past the end of the output."""

_TABLE = pa.list_(pa.list_(pa.int32()))
_SCHEMA = pa.schema(
    [
        ("prompt_id", pa.string()),
        ("turn", pa.int64()),
        ("prompt_tokens", pa.int64()),
        ("output_ids", pa.list_(pa.int64())),
        ("ranks", _TABLE),
        ("offered", _TABLE),
    ]
)


@dataclass(frozen=True, eq=False)
class RankedTurn:
    """Row s is for a round whose root is output token s. The last token is no round's root."""

    prompt_id: str
    turn: int
    prompt_tokens: int
    output_ids: list[int]
    ranks: np.ndarray  # [S, D]: the rank of token s + d + 1, under the true tokens before it
    offered: np.ndarray  # [S, D]: how many tokens the drafter offered there


def contexts(turns: Sequence[RankedTurn]) -> np.ndarray:
    """The length before each position that a round could start at."""
    return np.concatenate([turn.prompt_tokens + 1 + np.arange(len(turn.ranks)) for turn in turns])


def write_ranks(path: Path, turns: Sequence[RankedTurn]) -> None:
    rows = [vars(t) | {"ranks": t.ranks.tolist(), "offered": t.offered.tolist()} for t in turns]
    header = {"format_version": store.FORMAT_VERSION, "depth": turns[0].ranks.shape[1]}
    table = pa.Table.from_pylist(rows, _SCHEMA.with_metadata({"specsweep": json.dumps(header)}))
    with sealing(path) as staging:
        pq.write_table(table, staging, compression="zstd", write_page_checksum=True)


def read_ranks(path: str | Path) -> list[RankedTurn]:
    path = Path(path)
    with store.reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        check_seal(path)
        header = json.loads((file.schema_arrow.metadata or {}).get(b"specsweep", "null"))
        store.check_version(header, path)
        rows = store.known_rows(file.read(use_threads=False), _SCHEMA)
    for row in rows:
        for name in ("ranks", "offered"):
            row[name] = np.array(row[name], np.int32).reshape(-1, header["depth"])
    return [RankedTurn(**row) for row in rows]
