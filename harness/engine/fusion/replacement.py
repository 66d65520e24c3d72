"""Names only suggest a fused layer. It takes the original's place if the two agree."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.attention import DryRun
from harness.engine.cache import Geometry
from harness.engine.fusion.blocks import FusedBlock, Lookahead
from harness.engine.fusion.comparison import (
    Call,
    Witness,
    agree,
    fresh_step,
    noise,
    observe_calls,
    short_pass,
)
from harness.engine.fusion.layers import (
    FoldedBlock,
    FusedAttention,
    FusedExperts,
    FusedGatedNorm,
    FusedMLP,
    FusedNorm,
)
from harness.engine.fusion.rotary import RotaryTable
from harness.engine.linear import join, precision
from spec_kernels import Backend
from spec_kernels.cpu import Block, Norm, PackedMatrix
from spec_kernels.launch import LaunchError

BLOCK = "input_layernorm self_attn post_attention_layernorm mlp"
Swap = Callable[[Any, Call, Backend], nn.Module | None]


@torch.no_grad()
def fuse(module: nn.Module, backend: Backend) -> list[str]:
    """Fuses a prepared causal LM that already uses our attention, in place. Returns notes for the cell."""
    if backend.device.type == "meta":
        return []  # A comparison needs values.
    swaps: list[Swap] = [_norm, _gated_norm, _mlp, _attention, _rotary]
    swaps += [_block] if backend.uses_cpu_kernels else [_experts, _folded_block]
    run = DryRun()
    _swap_layers(module, observe_calls(module, run, backend.device), swaps, backend)
    _look_ahead(module, run.layers, backend)
    _link_norms(module, run.layers, backend)
    fused = {layer.layer for layer in module.modules() if isinstance(layer, FusedAttention)}
    if plain := run.layers.keys() - fused:
        return [
            f"{len(plain)} attention layers of {type(module).__name__} differ from Llama's and run unfused, "
            "which adds overhead to every pass."
        ]
    return []


def _swap_layers(
    module: nn.Module, calls: Mapping[str, Call], swaps: Sequence[Swap], backend: Backend
) -> None:
    # Children before their parents, and by name, so that each original is freed once it is replaced.
    for name in sorted(calls, key=lambda name: -name.count(".")):
        original = module.get_submodule(name)
        for swap in swaps:
            if (fused := _attempt(swap, original, calls[name], backend)) is not None:
                # A parent may read its child's settings, such as the kind of mask that it takes.
                vars(fused).update({k: v for k, v in vars(original).items() if not hasattr(fused, k)})
                module.set_submodule(name, fused.eval())
                if isinstance(fused, RotaryTable):
                    parent = module.get_submodule(name.rpartition(".")[0])
                    parent.register_forward_pre_hook(fused.before_pass, with_kwargs=True)


def _look_ahead(module: nn.Module, geometry: Mapping[int, Geometry], backend: Backend) -> None:
    """A model that edits the state in place between blocks would go unnoticed later, so it is tried here."""
    blocks = [layer for layer in module.modules() if isinstance(layer, FusedBlock)]
    in_order = [each.layer for each in blocks] == [*range(len(geometry))]
    if not in_order or len({each.block.sizes for each in blocks}) != 1:
        return

    def logits(lookahead: Lookahead | None) -> Tensor:
        for block in blocks:
            block.lookahead = lookahead
        like = torch.empty(0, dtype=blocks[0].block.dtype)
        return short_pass(module, fresh_step(backend, geometry, like), backend.device)

    expected = logits(None)
    if not torch.equal(logits(Lookahead([each.block for each in blocks])), expected):
        logits(None)


def _link_norms(module: Any, geometry: Mapping[int, Geometry], backend: Backend) -> None:
    """Leaves a block's last addition to the norm that is next seen to take its output, unedited."""
    last: list[tuple[FoldedBlock, Tensor, Tensor]] = []

    def leave(block: FoldedBlock, _args: Any, output: Tensor) -> None:
        last[:] = [(block, output, output.clone())]

    def enter(norm: FusedNorm, args: Any) -> None:
        if last:
            block, output, copy = last.pop()
            if args[0] is output and torch.equal(output, copy):
                block.add_output = norm.add

    blocks = [layer for layer in module.modules() if isinstance(layer, FoldedBlock)]
    if blocks:
        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(leave))
            for norm in (layer for layer in module.modules() if isinstance(layer, FusedNorm)):
                hooks.enter_context(norm.register_forward_pre_hook(enter))
            like = blocks[0].post_attention_layernorm.weight
            short_pass(module, fresh_step(backend, geometry, like), backend.device)


def _attempt(swap: Swap, original: nn.Module, call: Call, backend: Backend) -> nn.Module | None:
    try:
        return swap(original, call, backend)
    except (torch.OutOfMemoryError, LaunchError):
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None  # The layer has the familiar names, and other shapes or arguments.


def _children(layer: nn.Module, *spellings: str) -> list[nn.Module]:
    """The children of the first spelling, such as "gate_proj up_proj", that the layer has in full."""
    children = dict(layer.named_children())
    for names in map(str.split, spellings):
        if children.keys() >= set(names):
            return [children[name] for name in names]
    return []


def _if_same(fused: nn.Module, original: nn.Module, call: Call) -> nn.Module | None:
    x = call.ladder()
    return fused if agree(fused(x), original(x), precision(original, x.dtype)) else None


def _epsilon(original: Any, call: Call) -> float | None:
    """None unless the layer has nothing but a norm's weight."""
    if [name for name, _ in original.named_parameters()] != ["weight"]:
        return None
    if (original.weight.shape, original.weight.dtype) != (call.hidden.shape[-1:], call.hidden.dtype):
        return None
    return getattr(original, "variance_epsilon", getattr(original, "eps", None))


def _norm(original: Any, call: Call, backend: Backend) -> nn.Module | None:
    if not call.unary or (eps := _epsilon(original, call)) is None:
        return None
    # A LayerNorm subtracts the mean, which wide noise has too little of to show in 16 bits.
    positive = call.ladder().abs()
    expected = original(positive)
    # The nearer of the two, since with large weights both are within the tolerance.
    forms = [FusedNorm(original.weight, eps, backend, offset) for offset in (False, True)]
    fused = min(forms, key=lambda form: float(form(positive).float().dist(expected.float())))
    return _if_same(fused, original, call) if agree(fused(positive), expected) else None


def _gated_norm(original: Any, call: Call, backend: Backend) -> nn.Module | None:
    x, gate = call.args
    if call.kwargs or (x.shape, x.dtype) != (gate.shape, gate.dtype) or not (eps := _epsilon(original, call)):
        return None
    fused, inputs = (
        FusedGatedNorm(original.weight, eps, backend),
        (call.ladder().abs(), call.ladder().flip(1, 2)),
    )
    return fused if agree(fused(*inputs), original(*inputs)) else None


def _mlp(original: Any, call: Call, backend: Backend) -> nn.Module | None:
    parts = _children(original, "gate_proj up_proj down_proj", "gate_up_proj down_proj")
    if not parts or not call.unary:
        return None
    return _if_same(FusedMLP(join(parts[:-1]), parts[-1], backend), original, call)


def _attention(original: Any, call: Call, backend: Backend) -> nn.Module | None:
    parts = _children(original, "q_proj k_proj v_proj o_proj", "qkv_proj o_proj")
    if not parts or len(call.args) > 1:
        return None
    witness = Witness()
    stressed = call.stressed(witness)
    expected, _ = stressed(original)
    [(layer, q, k, v, options)] = witness.seen
    cos, sin = stressed.kwargs["position_embeddings"]
    if not cos.shape == sin.shape == q[:, :, 0].shape == v[:, :, 0].shape:
        return None  # It rotates only a part of each head.
    fused = FusedAttention(original, parts[:-1], (q.shape[2], k.shape[2], v.shape[2]), layer, options)
    step = fresh_step(backend, {layer: Geometry(k.shape[2], k.shape[3], v.shape[3])}, q)
    queries = backend.rope_store(
        *fused.project(stressed.hidden), cos, sin, *step.cache.layers[layer], step.layout
    )
    keys, values = (cache.transpose(1, 2) for cache in step.cache.layers[layer])
    output = fused.o_proj(noise(q).flatten(2))
    return fused if all(map(agree, (queries, keys, values, output), (q, k, v, expected))) else None


def _rotary(original: Any, call: Call, backend: Backend) -> nn.Module | None:
    if [*original.parameters()] or not any(name.endswith("inv_freq") for name, _ in original.named_buffers()):
        return None
    _, positions, *kinds = *call.args, *call.kwargs.values()
    if positions.ndim != 2 or positions.is_floating_point() or any(isinstance(k, Tensor) for k in kinds):
        return None  # Its angles depend on more than a position.
    fused, step = RotaryTable(original), fresh_step(backend, {0: Geometry(1, 1, 1)}, call.hidden)
    fused.serve(step.cache)
    expected = call(original)
    return fused if isinstance(expected, tuple) and all(map(agree, call(fused), expected)) else None


def _experts(original: Any, call: Call, backend: Backend) -> nn.Module | None:
    x, chosen, weights = call.args
    fused = FusedExperts(original, backend)
    if not getattr(original, fused.first).dtype == original.down_proj.dtype == x.dtype:
        return None
    inputs = call.ladder()[0], chosen, weights
    return fused if agree(fused.mix(*inputs), original(*inputs)) else None


def _folded_block(original: Any, call: Call, backend: Backend) -> nn.Module | None:
    parts = _children(original, BLOCK)
    if not parts or not (isinstance(parts[1], FusedAttention) and isinstance(parts[2], FusedNorm)):
        return None
    return _if_identical(FoldedBlock(dict(original.named_children())), original, call, backend)


def _block(original: Any, call: Call, backend: Backend) -> nn.Module | None:
    parts = _children(original, BLOCK)
    if not parts or call.hidden.dtype not in (torch.float32, torch.bfloat16):
        return None
    first, attention, second, mlp = parts
    if not (isinstance(attention, FusedAttention) and isinstance(mlp, FusedMLP)):
        return None
    q_norm, k_norm = (
        None if norm is None else _as_norm(norm) for norm in (attention.q_norm, attention.k_norm)
    )
    size, sinks = call.kwargs["position_embeddings"][0].shape[-1], attention.options["sinks"]
    options: dict[str, Any] = attention.options | {"sinks": None if sinks is None else sinks.float()}
    block = Block(
        _as_norm(first),
        _as_matrix(attention.qkv_proj),
        q_norm,
        k_norm,
        _as_matrix(attention.o_proj),
        _as_norm(second),
        _as_matrix(mlp.gate_up_proj),
        _as_matrix(mlp.down_proj),
        size,
        **options,
    )
    return _if_identical(
        FusedBlock(block, attention.layer, dict(original.named_children())), original, call, backend
    )


def _if_identical(block: nn.Module, original: Any, call: Call, backend: Backend) -> nn.Module | None:
    """The two run the same kernels, so anything short of identity is a real difference."""
    attention, size = original.self_attn, call.kwargs["position_embeddings"][0].shape[-1]
    geometry = {attention.layer: Geometry(attention.heads[1], size, size)}
    found, expected = (
        call.stressed(fresh_step(backend, geometry, call.hidden))(each) for each in (block, original)
    )
    return block if isinstance(expected, Tensor) and torch.equal(found, expected) else None


def _as_norm(layer: nn.Module) -> Norm:
    if not isinstance(layer, FusedNorm):
        raise TypeError("not an RMSNorm")
    return Norm(layer.gain.float(), layer.eps)


def _as_matrix(layer: nn.Module) -> PackedMatrix:
    matrix = getattr(layer, "matrix", None)
    if not isinstance(matrix, PackedMatrix):
        raise TypeError("not a packed linear layer")
    return matrix
