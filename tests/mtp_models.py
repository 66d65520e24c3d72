"""Tiny checkpoints with MTP layers under each family's names, and those layers' equations."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.hybrids import hybrid_module
from tests.tiny import reference, save

ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = {"num_key_value_heads": 4, "head_dim": ..., "kv_lora_rank": 16, "q_lora_rank": 12}
LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 10}
INDEXED = {"index_topk": 64, "index_head_dim": 8, "index_n_heads": 2}
INDEXED |= {"mlp_layer_types": ["dense", "sparse", "sparse"]}
WINDOWED = {
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "mlp_layer_types": ["dense", "dense", "sparse"],
    "sliding_window": 5,
    "head_dim": 12,
    "v_head_dim": 8,
}
QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
DEEPSEEK = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
MIMO = ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")


class Published(NamedTuple):
    kind: str
    config: dict
    like: int  # the target's block that is of the same sort
    prefix: str  # with k for the layer's number, or n for its number after the target's three
    parts: tuple[str, str, str, str]  # the two input norms, the projection and the output norm
    block: str = ""  # after the prefix


LAYOUTS = {
    "qwen3.5": Published("qwen3_5_text", {}, 1, "mtp.", QWEN, "layers.{k}."),
    "qwen3.5-moe": Published("qwen3_5_moe_text", {}, 1, "mtp.", QWEN, "layers.{k}."),
    "qwen3-next": Published("qwen3_next", {}, 1, "mtp.", QWEN, "layers.{k}."),
    "speculators": Published("qwen3_5_text", {}, 1, "mtp_layers.{k}.", MIMO),
    "deepseek-v3": Published(
        "deepseek_v3", ROUTED | LATENT | {"first_k_dense_replace": 2}, 2, "model.layers.{n}.", DEEPSEEK
    ),
    "glm-4.5": Published(
        "glm4_moe", ROUTED | {"use_qk_norm": True, "attention_bias": True}, 2, "model.layers.{n}.", DEEPSEEK
    ),
    "glm-5": Published("glm_moe_dsa", ROUTED | LATENT | INDEXED, 2, "model.layers.{n}.", DEEPSEEK),
    "mimo-7b": Published("qwen2", {}, 2, "model.mtp_layers.{k}.", MIMO),
    "mimo-v2": Published(
        "mimo_v2_flash", ROUTED | WINDOWED, 1, "model.mtp.layers.{k}.", (*DEEPSEEK[:3], MIMO[3])
    ),
}


def edit_config(folder, **keys):
    file = Path(folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def edit_tensors(folder, change):
    file = Path(folder) / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(file).items()})
    save_file({n: t.contiguous() for n, t in tensors.items() if t is not None}, file, {"format": "pt"})


class Bundle:
    """A target at `path`, with `count` MTP layers. Each block is one of another model like it."""

    def __init__(self, folder, name, count=1):
        self.name, self.layout, self.layers = name, LAYOUTS[name], []
        layout, self.tensors = self.layout, {}
        self.path = save(hybrid_module(layout.kind, **layout.config), folder / "target")
        for k in range(count):
            donor = hybrid_module(layout.kind, noise=1.0 + k, **layout.config)
            prefix, own = layout.prefix.format(k=k, n=3 + k), f"model.layers.{layout.like}."
            for key, tensor in load_file(f"{save(donor, folder / 'donor')}/model.safetensors").items():
                if own in (key := key.replace("language_model.", "")):
                    if name == "mimo-v2":
                        key = key.replace("post_attention_layernorm", "pre_mlp_layernorm")
                    self.tensors[key.replace(own, prefix + layout.block.format(k=k))] = tensor.clone()
            torch.manual_seed(k if prefix != layout.prefix else 0)  # Qwen's layers share these.
            parts = [
                torch.rand(32) + 0.5,
                torch.rand(32) + 0.5,
                torch.randn(32, 64) / 8,
                torch.rand(32) + 0.5,
            ]
            self.tensors |= {f"{prefix}{n}.weight": t for n, t in zip(layout.parts, parts, strict=True)}
            self.layers.append((donor.model, parts))
        edit_tensors(self.path, lambda tensors: tensors | self.tensors)
        key = "mtp_num_hidden_layers" if layout.kind.startswith("qwen3") else "num_nextn_predict_layers"
        edit_config(self.path, **{key: count})

    @torch.no_grad()
    def scores(self, ids, drafts):
        """Log-probabilities after the root `ids[-1]` and `drafts`, with no cache."""
        target, tokens = reference(self.path), [*ids, *drafts]
        states = target.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
        for depth in range(len(drafts) + 1):
            stage = min(depth, len(self.layers) - 1)
            embedded = target.model.embed_tokens(torch.tensor([tokens[stage + 1 : len(ids) + depth]]))
            outputs = self._layer(stage, embedded, states)
            last = stage == len(self.layers) - 1
            states = torch.cat([states, outputs[:, -1:]], 1) if last else outputs
        return target.lm_head(outputs[0, -1]).log_softmax(0)

    def _layer(self, stage, embedded, states):
        (donor, (for_tokens, for_states, projection, final)), like = self.layers[stage], self.layout.like

        def norm(x, weight):
            x = x * (x.square().mean(-1, keepdim=True) + donor.config.rms_norm_eps).rsqrt()
            return x * (1 + weight if self.layout.kind.startswith("qwen3") else weight)

        halves = [norm(embedded, for_tokens), norm(states, for_states)]
        x = torch.cat(halves[::-1] if self.name == "mimo-7b" else halves, -1) @ projection.T
        # The donor runs whole, and so makes this block's mask and angles. Only the block's input is replaced.
        block, found = donor.layers[like], []
        with (
            block.register_forward_pre_hook(lambda _, args: (x, *args[1:])),
            block.register_forward_hook(lambda *call: found.append(call[-1])),
        ):
            donor(inputs_embeds=x, use_cache=False)
        return norm(found[0][0] if isinstance(found[0], tuple) else found[0], final)
