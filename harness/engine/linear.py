"""Puts a loaded module on its device and dtype, with each linear layer on the fastest route there."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from harness.engine.mapped_files import MappedFiles
from spec_kernels.cpu import PackedMatrix

_HALF = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALF, torch.float32, torch.float64)


class _LazyWeight(Tensor):
    """Stands for a weight kept in another form. Shape, dtype and device are free; values are rebuilt."""

    build: Callable[[], Tensor]

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, build: Callable[[], Tensor]
    ) -> "_LazyWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        weight.build = build
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) in (Tensor.dtype, Tensor.device, Tensor.shape):
            return super().__torch_function__(func, types, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.build(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _OneDnnMatrix:
    """A weight packed by oneDNN, which is the faster route for bfloat16 on a CPU that multiplies in it."""

    # oneDNN has been seen to take longer over one row than over four, which would flatter every speed-up.
    MIN_ROWS = 4

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, self.MIN_ROWS)
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        rows = len(flat)
        if rows < self.MIN_ROWS:
            flat = F.pad(flat, (0, 0, 0, self.MIN_ROWS - rows))
        out = torch.ops.mkldnn._linear_pointwise(flat, self.packed, self.bias, "none", [], "")
        return out[:rows].unflatten(0, x.shape[:-1]) if x.dim() > 1 else out[0]

    def unpack(self, rows: Tensor | None = None) -> Tensor:
        weight = self.packed.to_dense()
        return weight if rows is None else weight[rows]


class PackedLinear(nn.Linear):
    """What `prepare` turns an `nn.Linear` into on a CPU. Its weight is read-only."""

    matrix: PackedMatrix | _OneDnnMatrix
    dtype: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _LazyWeight((self.out_features, self.in_features), self.dtype, lambda: dense_weight(self))

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return F.linear(x, dense_weight(self), self.bias)
        if self.dtype is torch.float32 or isinstance(self.matrix, _OneDnnMatrix):
            return self.matrix(x)
        return self.matrix(x.float()).to(self.dtype)


class WideningEmbedding(nn.Embedding):
    """A 16-bit table that gives float32 rows. In a mapped file, only the rows looked up are resident."""

    table: Tensor

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _LazyWeight(self.table.shape, torch.float32, self.table.float)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.table).float()


class _SideBySide(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], -1)


def auto_dtype(stored: torch.dtype, device: torch.device | str) -> torch.dtype:
    """The faster dtype to compute in. On a CPU, float32 reads no more bytes: weights stay as stored."""
    if torch.device(device).type == "cpu":
        return torch.float32
    return stored if stored in _HALF else torch.float32


def dense_weight(linear: nn.Module, rows: Tensor | None = None) -> Tensor:
    """The [out, in] weight of a linear layer on any route, or the given rows of it, in its compute dtype."""
    if isinstance(linear, PackedLinear):
        return linear.matrix.unpack(rows).to(linear.dtype)
    weight = linear.get_parameter("weight").detach()
    return weight if rows is None else weight[rows.to(weight.device)]


def prepare(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Leaves a module, as loaded, computing in `dtype` on `device`. Prepared layers stay as they are."""
    on_cpu = torch.device(device).type == "cpu"
    files = MappedFiles()
    # Largest first: a layer exists twice while it is packed, which costs least before the rest are resident.
    linears = [layer for layer in module.modules() if type(layer) is nn.Linear and _is_plain(layer.weight)]
    for linear in sorted(linears if on_cpu else [], key=lambda layer: -layer.weight.numel()):
        weight = linear.weight.detach()
        _pack(linear, dtype)
        files.release(weight)
    for layer in module.modules():
        narrow = type(layer) is nn.Embedding and layer.weight.dtype in _HALF and layer.max_norm is None
        if narrow and on_cpu and dtype == torch.float32:
            layer.table = layer._parameters.pop("weight").detach()  # type: ignore[union-attr]
            layer.__class__ = WideningEmbedding
        else:
            _convert(layer, dtype, device, files)


def join(linears: Sequence[nn.Module]) -> nn.Module:
    """One layer with the outputs of prepared layers side by side: one matmul, unless they are quantised."""
    if len(linears) == 1:
        return linears[0]
    parts: Sequence[Any] = linears
    kinds = {(type(part), getattr(part, "bias", None) is None) for part in parts}
    if len(kinds) > 1 or type(parts[0]) not in (nn.Linear, PackedLinear):
        return _SideBySide(parts)
    if type(parts[0]) is nn.Linear and not all(_is_plain(part.weight) for part in parts):
        return _SideBySide(parts)
    joined = nn.Linear(parts[0].in_features, sum(part.out_features for part in parts), False, device="meta")
    if parts[0].bias is not None:
        joined.bias = nn.Parameter(torch.cat([part.bias for part in parts]), requires_grad=False)
    if isinstance(getattr(parts[0], "matrix", None), PackedMatrix):
        _install(joined, PackedMatrix.join([part.matrix for part in parts]), parts[0].dtype)
        return joined
    joined.weight = nn.Parameter(torch.cat([dense_weight(part) for part in parts]), requires_grad=False)
    if isinstance(parts[0], PackedLinear):
        _pack(joined, parts[0].dtype)
    return joined


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in _FLOATS


def _is_native(dtype: torch.dtype) -> bool:
    """Whether this is a 16-bit dtype that the CPU multiplies in, faster than by widening it."""
    return (
        dtype == torch.bfloat16
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
    )


def _pack(linear: nn.Linear, dtype: torch.dtype) -> None:
    weight = linear.weight.detach().cpu()
    bias = None if linear.bias is None else linear.bias.detach().to("cpu", dtype)
    if dtype != torch.float32:
        weight = weight.to(dtype)
    route = _OneDnnMatrix if _is_native(dtype) else PackedMatrix
    _install(linear, route(weight, bias), dtype)


def _install(linear: nn.Linear, matrix: PackedMatrix | _OneDnnMatrix, dtype: torch.dtype) -> None:
    # Changing the class in place keeps the layer's hooks, and every reference to it.
    del linear.weight
    linear.__class__ = PackedLinear
    vars(linear).update(matrix=matrix, dtype=dtype)


def _convert(layer: nn.Module, dtype: torch.dtype, device: torch.device, files: MappedFiles) -> None:
    """Moves and casts a layer's own tensors in place, so that tied ones stay tied."""
    parameters = list(layer.parameters(recurse=False))
    quantised = not all(map(_is_plain, parameters))
    for tensor in chain(parameters, layer.buffers(recurse=False)):
        # Float32 buffers (RoPE's frequencies) and a quantised layer's scales need their precision.
        exact = tensor.dtype not in _HALF and (quantised or not isinstance(tensor, nn.Parameter))
        if _is_plain(tensor) and not exact and tensor.dtype != dtype:
            source = tensor.data
            tensor.data = source.to(dtype)
            files.release(source)
    layer._apply(lambda tensor: tensor.to(device), recurse=False)
