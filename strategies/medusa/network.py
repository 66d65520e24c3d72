"""Medusa's residual blocks, named as in vLLM's layout. Training and decoding share them."""

from torch import Tensor, nn
from torch.nn import functional as F


class ResidualBlock(nn.Module):
    def __init__(self, size: int, layers: int, bias: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, size, bias=bias) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + F.silu(layer(x))
        return x


class MedusaNetwork(nn.Module):
    """From the state at position t, block k gives what an output head turns into token t + k + 2."""

    def __init__(self, size: int, heads: int, layers: int, bias: bool = True) -> None:
        super().__init__()
        self.size = size
        self.lm_heads = nn.ModuleList()  # none, one that is shared, or one for each block
        self.mixes = nn.ModuleList()  # in the compact layout
        self.blocks = nn.ModuleList(ResidualBlock(size, layers, bias) for _ in range(heads))
