"""How many requests go side by side. With nothing timed, a batch is only a way to finish sooner."""

from statistics import fmean

from harness.experiment.loader import Parts

# The most requests, and the most tokens of them all, which bounds the memory.
ON_DEVICE = 16, 2**13  # for a model with a cache, whose weights are then read once for all
ON_HOST = 64, 2**17  # for a lookup, where it spreads the cost of a round's tensor operations


def count_lanes(parts: Parts, on_device: bool) -> int:
    """For work in which no request depends on another. A `batch_size` above 1 is taken as it is."""
    asked, prompts = parts.job.cell.batch_size, parts.prompts
    coarse = parts.target.dtype.itemsize < 4 or parts.job.cell.model.quantize  # A batch may round otherwise.
    if asked > 1 or (on_device and coarse):
        return asked
    most, tokens = ON_DEVICE if on_device else ON_HOST
    length = prompts.max_length if on_device else fmean(prompts.lengths.values())
    return max(1, min(most, len(prompts.conversations), int(tokens / length)))
