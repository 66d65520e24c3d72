"""Puts a loaded module on its device and dtype, with each linear layer on the fastest route there."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from harness.engine.mapped_files import MappedFiles
from harness.errors import IncompatibleError
from spec_kernels.cpu import PackedMatrix
from spec_kernels.quantised import TorchMatrix, fits

_HALF = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALF, torch.float32, torch.float64)

Matrix = PackedMatrix | TorchMatrix
"""A weight in any format. It multiplies, joins with others of its class, and unpacks."""


class _LazyWeight(Tensor):
    """Stands for a weight kept in another form. Shape, dtype and device are free; values are rebuilt."""

    build: Callable[[], Tensor]

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, build: Callable[[], Tensor]
    ) -> "_LazyWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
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


class PackedLinear(nn.Linear):
    """What `prepare` turns an `nn.Linear` into on a CPU, or to quantise it. Its weight is read-only."""

    matrix: Matrix
    dtype: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape = self.out_features, self.in_features
        return _LazyWeight(shape, self.dtype, self.matrix.device, lambda: dense_weight(self))

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return F.linear(x, dense_weight(self), self.bias)
        if x.dtype is torch.float32 or isinstance(self.matrix, TorchMatrix):
            return self.matrix(x)
        return self.matrix(x.float()).to(x.dtype)


class WideningEmbedding(nn.Embedding):
    """A 16-bit table that gives float32 rows. In a mapped file, only the rows looked up are resident."""

    table: Tensor

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _LazyWeight(self.table.shape, torch.float32, self.table.device, self.table.float)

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


def scheme_of(layer: nn.Module) -> str | None:
    """int8 or int4, for a layer that `prepare` has quantised."""
    return layer.matrix.quantize if isinstance(layer, PackedLinear) else None


def precision(module: nn.Module, dtype: torch.dtype) -> torch.dtype:
    """The dtype as coarse as the module's rounding. Quantised layers round their inputs, whatever `dtype`."""
    stored = getattr(getattr(module, "config", None), "quantization_config", None)
    quantised = stored or any(map(scheme_of, module.modules()))
    return torch.bfloat16 if quantised else dtype


def prepare(module: nn.Module, dtype: torch.dtype, device: torch.device, quantize: str | None = None) -> None:
    """Leaves a module, as loaded, computing in `dtype` on `device`. Prepared layers stay as they are.

    `quantize` is int8 or int4, for each plain linear layer that fits.
    """
    device, files = torch.device(device), MappedFiles()
    on_cpu = device.type == "cpu"
    # Largest first: a layer exists twice while it is packed, which costs least before the rest are resident.
    linears: list[Any] = [layer for layer in module.modules() if is_plain_linear(layer)]
    for linear in sorted(linears, key=lambda layer: -layer.weight.numel()):
        scheme = quantize if fits(linear.in_features) else None
        if on_cpu or scheme:
            weight = linear.weight.detach()
            pack(linear, dtype, device, scheme)
            files.release(weight)
    for layer in module.modules():
        narrow = type(layer) is nn.Embedding and layer.weight.dtype in _HALF and layer.max_norm is None
        if narrow and on_cpu and dtype == torch.float32:
            layer.table = layer._parameters.pop("weight").detach()  # type: ignore[union-attr]
            layer.__class__ = WideningEmbedding
        else:
            _convert(layer, dtype, device, files)


def pack(linear: nn.Linear, dtype: torch.dtype, device: torch.device, scheme: str | None) -> None:
    """Turns one plain layer into a `PackedLinear`, in place."""
    _install(linear, _matrix(linear, dtype, device, scheme), dtype)


def join(linears: Sequence[nn.Module]) -> nn.Module:
    """One layer with the outputs of prepared layers side by side: one matmul, if they are of one kind."""
    if len(linears) == 1:
        return linears[0]
    parts: Sequence[Any] = linears
    kinds = {(type(part), scheme_of(part), getattr(part, "bias", None) is None) for part in parts}
    if len(kinds) > 1 or not all(isinstance(part, PackedLinear) or is_plain_linear(part) for part in parts):
        return _SideBySide(parts)
    joined = nn.Linear(parts[0].in_features, sum(part.out_features for part in parts), False, device="meta")
    if parts[0].bias is not None:
        joined.bias = nn.Parameter(torch.cat([part.bias for part in parts]), requires_grad=False)
    if isinstance(parts[0], PackedLinear):
        _install(joined, parts[0].matrix.join([part.matrix for part in parts]), parts[0].dtype)
    else:
        joined.weight = nn.Parameter(torch.cat([dense_weight(part) for part in parts]), requires_grad=False)
    return joined


def is_plain_linear(layer: nn.Module) -> bool:
    """A subclass may compute anything, and another library's weight may hold anything."""
    return type(layer) is nn.Linear and _is_plain(layer.weight)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in _FLOATS


def _matrix(linear: nn.Linear, dtype: torch.dtype, device: torch.device, scheme: str | None) -> Matrix:
    weight = linear.weight.detach()
    bias = None if linear.bias is None else linear.bias.detach().to(device, dtype)
    if scheme and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise IncompatibleError(
            "PyTorch's quantised kernels need a GPU with bfloat16 (sm_80 or later). "
            "Unset model.quantize and strategy.quantize, or set device=cpu."
        )
    if scheme and device.type != "cpu":
        return TorchMatrix.of(weight, bias, scheme, device)
    if dtype != torch.float32 and not scheme:
        weight = weight.to(dtype)
    return PackedMatrix(weight.cpu(), bias, quantize=scheme, narrow=dtype == torch.bfloat16)


def _install(linear: nn.Linear, matrix: Matrix, dtype: torch.dtype) -> None:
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
