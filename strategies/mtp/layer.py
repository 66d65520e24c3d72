"""An MTP layer, built from the target's own classes: its decoder with one block, and its norm."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from harness.engine import Model
from harness.engine.attention import IMPLEMENTATION, DryRun, Step
from harness.engine.cache import Geometry
from harness.engine.checkpoint import assign, refuse_faults, value_faults
from harness.engine.fusion import fuse
from harness.engine.linear import prepare
from strategies.mtp.config import one_block
from strategies.mtp.reader import FRONT, StoredLayer

SCALES = "_scale_inv"


class MtpLayer(nn.Module):
    """The decoder's final norm is the layer's, and the decoder supplies RoPE as the target's does."""

    geometry: dict[int, Geometry]

    def __init__(self, decoder: Any, front: nn.ModuleDict, state_first: bool) -> None:
        super().__init__()
        self.decoder, self.front, self.state_first = decoder, front, state_first

    def advance(self, embeddings: Tensor, states: Tensor, positions: Tensor, step: Step | DryRun) -> Tensor:
        """The normed states [B, N, H], which both the output head and the next step read."""
        halves = [self.front["embedding_norm"](embeddings), self.front["state_norm"](states)]
        joined = self.front["projection"](torch.cat(halves[::-1] if self.state_first else halves, -1))
        return self.decoder(inputs_embeds=joined, position_ids=positions, use_cache=False, step=step)[0]

    def forward(self, input_ids: Tensor, position_ids: Tensor, step: Step | DryRun, **_: Any) -> Any:
        """A trial pass, called as a causal LM's, so that the engine can fuse it as it does the target."""
        rows = self.decoder.get_input_embeddings()(input_ids)
        return CausalLMOutput(logits=self.advance(rows, rows, position_ids, step))


@torch.no_grad()
def build_layer(path: str, stored: StoredLayer, config: Any, target: Model, notes: list[str]) -> MtpLayer:
    tensors = _widened(stored.tensors, config.quantization_config, target.dtype)
    if len(tensors) < len(stored.tensors):
        notes.append(f"The MTP layer of {path} is stored in FP8, and runs unquantised.")
    refuse_faults(path, value_faults(tensors))
    ahead = {name: tensors.pop(name) for name in list(tensors) if name.startswith(FRONT)}
    has_experts = any(".experts." in name for name in tensors)
    decoder = _decoder(path, tensors, one_block(config, stored.family.attention, has_experts), target)
    size = config.hidden_size
    projection = nn.Linear(2 * size, size, bias="projection.bias" in ahead, device="meta")
    norms = [copy.deepcopy(decoder.norm) for _ in range(2)]  # Qwen's scale by 1 + weight.
    front = nn.ModuleDict(dict(zip(FRONT, [*norms, projection], strict=True)))
    assign(front, ahead, path)

    state_first = getattr(config, "mtp_hidden_states_first", stored.family.state_first)
    layer = MtpLayer(decoder, front, state_first).eval().requires_grad_(False)
    prepare(layer, target.dtype, target.device)
    decoder.config._attn_implementation = IMPLEMENTATION
    ids, run = torch.arange(2, device=target.device)[None], DryRun()
    layer(ids, ids, run)
    layer.geometry = run.layers
    notes += fuse(layer, target.backend)
    return layer


def _decoder(path: str, tensors: Mapping[str, Tensor], config: Any, target: Model) -> Any:
    """transformers loads it, and so renames tensors and stacks experts as it does for the target."""
    dtype = max(tensors.values(), key=Tensor.numel, default=torch.empty(0)).dtype
    try:
        decoder, report = type(target.module.get_decoder()).from_pretrained(
            None,
            config=config,
            state_dict={"embed_tokens.weight": torch.eye(2, config.hidden_size, dtype=dtype), **tensors},
            dtype=dtype,
            attn_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise
        refuse_faults(path, [f"its experts or other tensors don't fit together ({error})"])
    faults = [f"{name} is unknown" for name in sorted(report["unexpected_keys"])]
    faults += [f"{name} is missing" for name in sorted(report["missing_keys"])]
    faults += [f"{name} is {list(a)}, not {list(b)}" for name, a, b in sorted(report["mismatched_keys"])]
    refuse_faults(path, [fault.replace("layers.0.", "the MTP block's ") for fault in faults])
    return decoder


def _widened(stored: Mapping[str, Tensor], quantisation: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """DeepSeek's FP8 has a scale for each block of a matrix. Any other quantised tensor is left as it is."""
    tensors = dict(stored)
    if block := (quantisation or {}).get("weight_block_size"):
        for name in [name for name in stored if name + SCALES in stored]:
            weight, scales = tensors[name], tensors.pop(name + SCALES).float()
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            tensors[name] = (weight.float() * scales[..., : weight.shape[-2], : weight.shape[-1]]).to(dtype)
    return tensors
