"""The rows of a dataset on the Hugging Face hub."""

from collections.abc import Iterator
from itertools import islice

from harness.errors import UserError
from harness.workloads.config import DatasetConfig
from harness.workloads.values import Row, without_nulls

# With a limit, the sample is drawn from this many rows, so that a huge dataset is never fetched whole.
POOL_ROWS = 20_000


def read_hub(repository: str, config: DatasetConfig, seed: int) -> Iterator[Row]:
    import datasets  # Slow to import, and the built-in prompts do without it.

    try:
        stream = datasets.load_dataset(repository, config.subset, split=config.split, streaming=True)
        if config.limit is not None:
            # Selection shuffles the pool itself. A single shard stays in order until then, so that
            # its row numbers, and so its sample, are those of a local copy.
            if stream.num_shards > 1:
                stream = stream.shuffle(seed=seed)
            stream = islice(stream, max(POOL_ROWS, config.limit))
        for number, record in enumerate(stream):
            yield f"{repository}, row {number}", without_nulls(record)
    except Exception as error:  # The hub client, Arrow and `datasets` share no base class.
        raise UserError(
            f"Cannot read the hub dataset {repository} (subset {config.subset}, split {config.split}): "
            f"{error}\nCheck dataset.name, dataset.subset, dataset.split and the network, "
            "or give a local copy as dataset.path."
        ) from error
