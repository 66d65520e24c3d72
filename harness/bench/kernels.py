"""Each kernel against its twin, on random operands in the shapes of a synthetic model."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.bench import synthetic
from harness.bench.findings import Findings, milliseconds
from harness.bench.models import BenchModel, Options
from harness.engine.attention import chain_layout
from harness.engine.linear import auto_dtype
from harness.engine.loading import choose_device
from harness.engine.tree import ancestry
from harness.timing import stopwatch
from spec_kernels import Backend, Layout
from spec_kernels.choose_children import Draw
from spec_kernels.cpu import PackedMatrix

CONTEXT, NODES, DEPTH, PROMPT = 4096, 32, 4, 512
LAYERS = 8  # Attention visits several caches in turn, since one alone would stay in the processor's.
ATTENTION, KERNEL = "tree_attention", "kernel"

Work = Callable[[], Any]


def kernels(model: BenchModel, options: Options) -> Findings:
    device = choose_device(options.device)
    ours, twins = Backend(options.backend, device), Backend("torch", device)
    operands, work = _Operands(synthetic.SHAPES[model.name], device), dict[str, Work]()
    for name, run in operands.operations():
        # Where the backend has no kernel, the twin is what runs, and there is nothing to compare.
        if getattr(ours, operation := name.partition(",")[0]) is not getattr(twins, operation):
            work[f"{name}: {KERNEL}"] = partial(run, ours)
        work[f"{name}: twin"] = partial(run, twins)
    work.update(operands.masked_sdpa())
    if device.type == "cpu":
        work.update(operands.matmuls())
    times = milliseconds({name: stopwatch(each, device) for name, each in work.items()}, options.repeats)
    times[[case for case in times if case.startswith(ATTENTION)]] /= LAYERS
    kernel = {case: f"{case.partition(':')[0]}: {KERNEL}" for case in times if not case.endswith(KERNEL)}
    ratios = {
        f"{case} over kernel, ms": times[case] / times[own] for case, own in kernel.items() if own in times
    }
    return Findings({"ms": times}, ratios, ours.notes)


class _Operands:
    """One request: a binary tree of NODES for the layers' kernels, and a chain of DEPTH to verify."""

    def __init__(self, shape: synthetic.Dimensions, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._random: Callable[..., Tensor] = partial(
            torch.randn, dtype=auto_dtype(torch.bfloat16, device), device=device
        )
        self._slot = torch.zeros(1, dtype=torch.long, device=device)
        parents = (torch.arange(NODES, device=device)[None] - 1) // 2
        self._layout = Layout(self._slot, self._slot + CONTEXT, *ancestry(parents), CONTEXT)
        self._caches = self._random(2, LAYERS, 1, shape.kv_heads, CONTEXT + NODES, shape.head_size)
        self._q = self._random(1, NODES, shape.heads, shape.head_size)

    def operations(self) -> Iterator[tuple[str, Callable[[Backend], Any]]]:
        random, shape, slot, layout, q = self._random, self._shape, self._slot, self._layout, self._q
        layers, scale = [(k, v) for k, v in self._caches.transpose(0, 1)], shape.head_size**-0.5
        yield ATTENTION, lambda b: [b.tree_attention(q, *layer, layout, scale) for layer in layers]

        k, v = random(2, 1, NODES, shape.kv_heads, shape.head_size)
        cos, sin = random(2, 1, NODES, shape.head_size)
        x, weight = random(1, NODES, shape.hidden), random(shape.hidden)
        gate_up = random(1, NODES, 2 * shape.inner)
        yield "rope_store", lambda b: b.rope_store(q, k, v, cos, sin, *layers[0], layout)
        yield "rms_norm", lambda b: b.rms_norm(x, weight, 1e-5)
        yield "add_rms_norm", lambda b: b.add_rms_norm(x, x, weight, 1e-5)
        yield "silu_mul", lambda b: b.silu_mul(gate_up)

        # The drafter is the target, and each token is very likely, so verification walks the whole chain.
        logits = random(1, DEPTH + 1, shape.vocabulary)
        tokens = torch.arange(DEPTH + 1, device=self._device)[None]
        logits[0, tokens[0, :-1], tokens[0, 1:]] = 20
        chain, drawn = (logits, tokens, tokens - 1, DEPTH), logits.float().softmax(-1)
        drawn[:, -1] = 0
        yield "greedy_verify", lambda b: b.greedy_verify(*chain)
        yield (
            "sampled_verify, rejection",
            lambda b: b.sampled_verify(*chain, 1.0, slot, layout.lengths, drawn),
        )
        yield "sampled_verify, match", lambda b: b.sampled_verify(*chain, 1.0, slot, layout.lengths)
        yield "filter_logits", lambda b: b.filter_logits(logits, 1.0, 0, 0.9)
        scores, draw = logits[:, :1].float(), Draw(1.0, slot, layout.lengths, 0, shape.vocabulary)
        yield "choose_children, best", lambda b: b.choose_children(scores, None, tokens[:, :1], 1)
        yield "choose_children, drawn", lambda b: b.choose_children(scores, None, tokens[:, :1], 1, draw)

        path, accepted = slot.new_tensor([[0, 2, 6, 14, 30]]), slot + DEPTH
        entries = self._caches.flatten(0, 1)
        yield "compact_kv", lambda b: b.compact_kv(entries, slot, layout.lengths, path, accepted)
        yield from self._recurrent(path, accepted + 1)

    def _recurrent(self, path: Tensor, counts: Tensor) -> Iterator[tuple[str, Callable[[Backend], Any]]]:
        """One layer over the tree, a single token and a prompt; and LAYERS of them keeping a path."""
        random, slot, (heads, size) = self._random, self._slot, self._shape.state
        states, channels = random(LAYERS, 1, heads, size, size).float(), 3 * heads * size
        records = states.new_zeros(LAYERS, 1, NODES, heads, 2 * size + 1)
        held, inputs = random(LAYERS, 1, 3, channels), random(LAYERS, 1, NODES, channels)
        weight = random(channels, 4)
        for name, nodes, fold in [("tree", NODES, 0), ("one token", 1, 1), ("prompt", PROMPT, PROMPT)]:
            layout = chain_layout(slot, slot, nodes, 0) if fold else self._layout
            x, beta = random(1, nodes, channels), random(1, nodes, heads).sigmoid()
            qkv = x.unflatten(2, (3, heads, size)).unbind(2)
            scan = (*qkv, -beta.float(), beta, states[0], records[0], layout)
            conv = (x, weight, None, held[0], inputs[0], layout)
            yield f"tree_conv, {name}", methodcaller("tree_conv", *conv, silu=True, fold=fold)
            yield f"tree_scan, delta rule, {name}", methodcaller("tree_scan", *scan, delta=True, fold=fold)
            yield f"tree_scan, Mamba-2, {name}", methodcaller("tree_scan", *scan, delta=False, fold=fold)
        yield "keep_conv", lambda b: b.keep_conv(held, inputs, slot, path, counts)
        yield "keep_scan", lambda b: b.keep_scan(states, records, slot, path, counts)

    def masked_sdpa(self) -> Iterator[tuple[str, Work]]:
        """As transformers calls it; and with each KV head's queries folded into rows, which can be faster."""
        q, mask = self._q.transpose(1, 2).contiguous(), self._layout.visible()[:, None]
        group = self._shape.heads // self._shape.kv_heads

        def attend(q: Tensor, mask: Tensor, grouped: bool) -> list[Tensor]:
            layers = zip(*self._caches, strict=True)
            return [F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=grouped) for k, v in layers]

        yield f"{ATTENTION}: masked SDPA", partial(attend, q, mask, True)
        folded = q.view(1, self._shape.kv_heads, group * NODES, -1)
        yield (
            f"{ATTENTION}: masked SDPA, heads folded",
            partial(attend, folded, mask.repeat(1, 1, group, 1), False),
        )

    def matmuls(self) -> Iterator[tuple[str, Work]]:
        narrow = torch.randn(self._shape.inner, self._shape.hidden).bfloat16()
        wide, packed = narrow.float(), PackedMatrix(narrow)
        for rows in (1, 5, 64):
            x = torch.randn(rows, self._shape.hidden)
            yield f"matmul, rows {rows}: {KERNEL}", partial(packed, x)
            yield f"matmul, rows {rows}: F.linear, float32", partial(F.linear, x, wide)
            yield f"matmul, rows {rows}: F.linear, bfloat16", partial(F.linear, x.bfloat16(), narrow)
