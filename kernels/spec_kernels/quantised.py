"""The int8 and int4 weight formats, which are the same on every device, and their product on a GPU."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SCHEMES = ("int8", "int4")
GROUP_SIZES = (64, 32)  # of int4: the first that divides a layer's inputs
INPUT_GROUP = 32  # inputs that share a scale on a CPU. A quantised layer's width is a multiple of it.
SMALLEST_PEAK = 2.0**-100  # of such a group, so that zeros have a scale too
INNER_K_TILES = 2
_OUTPUT_TILE = 16  # PyTorch's int4 kernels need whole ones
_CHUNK = {"cpu": 2**17, "cuda": 2**24}  # weights that are widened at a time


class Quantised(NamedTuple):
    """A weight is code * scale + centre."""

    codes: Tensor  # [N, K] int8: within 127 of zero, or for int4 from -8 to 7
    scales: Tensor  # [N, groups] bfloat16
    centres: Tensor  # [N, groups] bfloat16

    def weight(self) -> Tensor:
        groups = self.codes.unflatten(1, (self.scales.shape[1], -1)).float()
        return (groups * self.scales[..., None] + self.centres[..., None]).flatten(1)

    @classmethod
    def cat(cls, parts: Sequence["Quantised"]) -> "Quantised":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def fits(inputs: int) -> bool:
    return inputs % INPUT_GROUP == 0


def group_size(scheme: str, inputs: int) -> int:
    return inputs if scheme == "int8" else next(size for size in GROUP_SIZES if inputs % size == 0)


def quantise(weight: Tensor, scheme: str) -> Quantised:
    """Rounds [N, K] to nearest. int8 is symmetric about zero; int4 spans each group's own range."""
    groups = weight.to(torch.float32, copy=True).unflatten(1, (-1, group_size(scheme, weight.shape[1])))
    low, high = groups.amin(2), groups.amax(2)
    if scheme == "int8":
        scales, limits = (high.maximum(-low) / 127).clamp(min=1e-12).bfloat16(), (-127, 127)
        centres = torch.zeros_like(scales)
    else:
        scales, limits = ((high - low) / 15).clamp(min=1e-12).bfloat16(), (-8, 7)
        centres = (low + 8 * scales.float()).bfloat16()
        groups -= centres.float()[..., None]
    codes = groups.div_(scales.float()[..., None]).round_().clamp_(*limits)
    return Quantised(codes.flatten(1).to(torch.int8), scales, centres)


def chunks(weight: Tensor, device: torch.device, multiple: int = 1) -> Iterator[Tensor]:
    """A few rows at a time, so that converting a weight needs no second copy of it."""
    rows = multiple * max(1, _CHUNK.get(device.type, weight.numel()) // (multiple * weight.shape[1]))
    return (weight[start : start + rows].to(device) for start in range(0, len(weight), rows))


def round_inputs(x: Tensor) -> Tensor:
    """What the CPU's integer products make of x [..., K]: int8, with a scale for each group of a row."""
    groups = x.float().unflatten(-1, (-1, INPUT_GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / 127
    return ((groups / scales).round() * scales).flatten(-2)


class TorchMatrix:
    """A quantised weight [N, K] on PyTorch's weight-only kernels, which round their inputs to bfloat16.

    A call has fixed shapes and reads nothing back, so a CUDA graph can hold it.
    """

    def __init__(self, weight: Quantised, bias: Tensor | None, scheme: str) -> None:
        self.outputs, self.inputs = weight.codes.shape
        self.bias, self.quantize, self.device = bias, scheme, weight.codes.device
        codes, scales, centres = (F.pad(each, (0, 0, 0, -self.outputs % _OUTPUT_TILE)) for each in weight)
        if scheme == "int8":
            self._codes, self._scales = codes, scales.flatten()
            return
        self._scales, codes = torch.stack([scales.T, centres.T], 2).contiguous(), (codes + 8).byte()
        if codes.is_cpu:
            self._codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), INNER_K_TILES)
        else:
            pairs = codes[:, ::2] << 4 | codes[:, 1::2]
            self._codes = torch.ops.aten._convert_weight_to_int4pack(pairs, INNER_K_TILES)

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, scheme: str, device: torch.device) -> "TorchMatrix":
        return cls(Quantised.cat([quantise(part, scheme) for part in chunks(weight, device)]), bias, scheme)

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._scales.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        out = self._multiply(x.reshape(-1, self.inputs).bfloat16().contiguous(), self._scales)
        out = out.to(x.dtype).contiguous().view(*x.shape[:-1], self.outputs)
        return out if self.bias is None else out + self.bias.to(x.dtype)

    @classmethod
    def join(cls, parts: Sequence["TorchMatrix"]) -> "TorchMatrix":
        biases = [part.bias for part in parts if part.bias is not None]
        weight = Quantised.cat([part._stored() for part in parts])
        return cls(weight, torch.cat(biases) if biases else None, parts[0].quantize)

    def unpack(self, rows: Tensor | None = None) -> Tensor:
        """The weight [N, K], or the given rows of it, in float32."""
        stored = self._stored()
        if rows is not None:
            stored = Quantised(*(each[rows.to(each.device)] for each in stored))
        return stored.weight()

    def _multiply(self, x: Tensor, scales: Tensor) -> Tensor:
        aten = torch.ops.aten
        if self.quantize == "int8":
            return aten._weight_int8pack_mm(x, self._codes, scales)[:, : self.outputs]
        kernel = aten._weight_int4pack_mm_for_cpu if x.is_cpu else aten._weight_int4pack_mm
        return kernel(x, self._codes, self.inputs // len(scales), scales)[:, : self.outputs]

    def _stored(self) -> Quantised:
        if self.quantize == "int8":
            scales = self._scales[: self.outputs, None]
            return Quantised(self._codes[: self.outputs], scales, torch.zeros_like(scales))
        # The packing is the kernel's own affair. With unit scales, it gives each code back exactly.
        units = torch.zeros_like(self._scales)
        units[..., 0] = 1
        identity = torch.eye(self.inputs, dtype=units.dtype, device=units.device)
        codes = torch.cat([self._multiply(rows, units).to(torch.int8) for rows in identity.split(256)])
        return Quantised(codes.T.contiguous(), *self._scales[:, : self.outputs].permute(2, 1, 0))
