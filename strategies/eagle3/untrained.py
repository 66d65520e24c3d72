"""Some exporters drop a frozen embedding or output head, and save freshly initialised weights in its place.

Values alone can't show that, since a drafter may have been trained on just those. So both are tried.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from harness.engine import Drafter, Engine, Model, Request, shapes
from harness.engine.linear import dense_weight
from strategies.eagle3.reader import Eagle3Checkpoint
from strategies.vocabulary import borrowed_head

NAMES = {"embed": "embedding (embed_tokens)", "head": "output head (lm_head)"}
OPENINGS = ("Once upon a time", "def main():", "The capital of", "Question: Why")
DEPTH, TOKENS = 3, 32
CLEARLY = 1.15  # a ratio of accepted lengths
ROWS = 512


def mend(
    path: str, stored: Eagle3Checkpoint, target: Model, build: Callable[[Eagle3Checkpoint], Drafter]
) -> Eagle3Checkpoint:
    """Take the target's part wherever it drafts clearly better than the file's, and note it."""
    ids = torch.linspace(0, target.vocab_size - 1, ROWS, device=target.device).long().unique()
    embedding, noisy, spares = target.module.get_input_embeddings(), [], {}
    fits = stored.network.spec.llama.hidden_size == target.hidden_size
    own = stored.embed(ids)
    if not (
        fits and torch.cosine_similarity(own.flatten().float(), embedding(ids).flatten().float(), 0) > 0.99
    ):
        noisy += ["embed"] * _is_noise(own)
        spares["embed"] = embedding
    outputs = target.vocab_size if stored.token_ids is None else len(stored.token_ids)
    rows = torch.arange(0, outputs, max(1, outputs // ROWS))
    if hasattr(stored.network, "lm_head") and _is_noise(dense_weight(stored.head, rows)):
        noisy.append("head")
        spares["head"] = borrowed_head(target, stored.token_ids) if fits else None

    if spares and fits and target.tokenizer:
        swaps = [parts for count in (1, 2) for parts in combinations(spares, count)]
        mended = {parts: replace(stored, **{part: spares[part] for part in parts}) for parts in swaps}
        length, lengths = _accepted_length(build(stored)), [_accepted_length(build(mended[s])) for s in swaps]
        best, parts = max(zip(lengths, swaps, strict=True), key=lambda pair: pair[0])
        if best > CLEARLY * length:
            note = (
                f"{path} holds an untrained or foreign {' and '.join(NAMES[part] for part in parts)}, so the "
                f"target's is used: in a short trial, accepted length was {best:.2f} with that, and "
                f"{length:.2f} with the file's. Delete it from the file before serving, or add "
                "+strategy.keep_untrained=true to measure the file as it is."
            )
            return replace(mended[parts], notes=[*stored.notes, note])
        if length > CLEARLY * min(lengths):
            return stored
    doubts = [f"The {NAMES[part]} of {path} looks untrained. It is used as it is." for part in noisy]
    return replace(stored, notes=[*stored.notes, *doubts])


def _is_noise(rows: Tensor) -> bool:
    """No direction stands out further than it does among independent draws, or the values are constant."""
    rows = rows.float() - rows.float().mean()
    edge = rows.std() * sum(size**0.5 for size in rows.shape)
    return bool(torch.linalg.matrix_norm(rows, 2) <= 1.15 * edge)


def _accepted_length(drafter: Drafter) -> float:
    target = drafter.target
    prompts = [target.tokenizer.encode(text)[-8:] for text in OPENINGS]
    engine = Engine(target, drafter, shapes.chain(DEPTH), batch_size=4, max_length=8 + TOKENS, graphs=False)
    requests = [Request(str(number), ids, TOKENS, ignore_eos=True) for number, ids in enumerate(prompts)]
    emitted = [record.emitted for completion in engine.generate(requests) for record in completion.rounds]
    return sum(emitted) / max(1, len(emitted))
