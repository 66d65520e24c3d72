"""Block drafters with random weights, and their published equations, a row and a head at a time."""

import json
import math

import torch
from safetensors.torch import save_file
from torch.nn import functional as F

HEAD, HEADS, KV_HEADS, MLP, RANK, THETA, EPS = 8, 4, 2, 24, 6, 50.0, 1e-4


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def random_drafter(hidden, vocabulary, taps, *parts, outputs=None):
    """A config in z-lab's layout, and tensors. `parts` name what it has beside DFlash's two layers."""
    outputs = outputs or vocabulary
    shapes = {"fc.weight": (hidden, len(taps) * hidden), "hidden_norm.weight": hidden, "norm.weight": hidden}
    layer = {"input_layernorm.weight": hidden, "post_attention_layernorm.weight": hidden}
    sizes = {"q": (HEADS * HEAD, hidden), "k": (KV_HEADS * HEAD, hidden), "o": (hidden, HEADS * HEAD)}
    for name, shape in (sizes | ({} if "shared" in parts else {"v": sizes["k"]})).items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        layer |= {f"self_attn.{name}_proj.bias": shape[0]} if "bias" in parts else {}
    layer |= {f"self_attn.{name}_norm.weight": HEAD for name in "qk"}
    layer |= {f"mlp.{name}_proj.weight": (MLP, hidden) for name in ("gate", "up")}
    layer["mlp.down_proj.weight"] = (hidden, MLP)
    if "gemma" in parts:
        layer |= {f"{side}_feedforward_layernorm.weight": hidden for side in ("pre", "post")}
        layer["layer_scalar"] = 1
    nested = {"mask_token_id": 1, "target_layer_ids": [tap - 1 for tap in taps]}
    if "dflash2" in parts:
        nested |= {"conv_kernel_size": 3, "conv_group_size": 4, "selector_top_k": 3, "selector_rank": RANK}
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.base_kernel"] = (2, 3, hidden)
            layer[f"{name}.kernel_projection.weight"] = (2 * 3 * hidden // 4, hidden)
        shapes |= {
            f"candidate_selector.{n}_codebook": (vocabulary, RANK) for n in ("predecessor", "successor")
        }
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, hidden)
    for kind in {"vanilla", "gated", "rnn"}.intersection(parts):
        alone = "alone" in parts
        nested |= {"markov_rank": RANK, "markov_head_type": kind, "projector_type": "dspark"}
        nested |= {"enable_confidence_head": True, "confidence_head_with_markov": not alone}
        shapes["markov_head.markov_w1.weight"] = (vocabulary, RANK)
        shapes["markov_head.markov_w2.weight"] = (outputs, RANK)
        linears = {"confidence_head.proj": (1, hidden + RANK * (not alone))}
        linears |= {"markov_head.gate_proj": (RANK, hidden + RANK)} if kind == "gated" else {}
        linears |= {"markov_head.joint_proj": (3 * RANK, 2 * RANK + hidden)} if kind == "rnn" else {}
        for name, shape in linears.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[0]}
    if "stored" in parts:
        shapes |= {"embed_tokens.weight": (vocabulary, hidden), "lm_head.weight": (outputs, hidden)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    torch.manual_seed(0)
    tensors = {
        name: 0.7 + 0.3 * torch.randn(shape)
        if isinstance(shape, int)
        else torch.randn(shape) / shape[-1] ** 0.5
        for name, shape in shapes.items()
    }
    config = {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": nested,
        "block_size": 6,
        "hidden_size": hidden,
        "intermediate_size": MLP,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "attention_bias": "bias" in parts,
        "rms_norm_eps": EPS,
        "rope_theta": THETA,
        "vocab_size": vocabulary,
    }
    return config, tensors


class Equations:
    """`sees(layer, p, t)` says whether position p attends to position t. `turned` pairs of a head rotate."""

    def __init__(self, tensors, sees=lambda layer, p, t: True, turned=HEAD // 2):
        self.weights, self.sees, self.turned = tensors, sees, turned
        self.gemma = "layers.0.layer_scalar" in tensors

    def linear(self, name, *inputs):
        return F.linear(
            torch.cat(inputs, -1), self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        )

    def norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * self.weights.get(f"{name}.weight", 1)

    def rope(self, x, position):
        angles = torch.tensor(
            [position * THETA ** (-2 * i / HEAD) * (i < self.turned) for i in range(HEAD // 2)]
        )
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def attention(self, layer, context, block):
        at, entries = f"layers.{layer}.self_attn", torch.cat([context, block])
        k = self.linear(f"{at}.k_proj", entries).view(-1, KV_HEADS, HEAD)
        v = self.linear(f"{at}.v_proj", entries).view_as(k) if f"{at}.v_proj.weight" in self.weights else k
        v = self.norm("no weight", v) if self.gemma else v
        k = torch.stack([self.rope(self.norm(f"{at}.k_norm", key), t) for t, key in enumerate(k)])
        rows = []
        for p, row in enumerate(block, len(context)):
            q = self.rope(self.norm(f"{at}.q_norm", self.linear(f"{at}.q_proj", row).view(HEADS, HEAD)), p)
            seen = [t for t in range(len(entries)) if self.sees(layer, p, t)]
            scale = 1 if self.gemma else 1 / math.sqrt(HEAD)
            heads = [(k[seen, h // 2] @ q[h] * scale).softmax(0) @ v[seen, h // 2] for h in range(HEADS)]
            rows.append(self.linear(f"{at}.o_proj", *heads))
        return torch.stack(rows)

    def mlp(self, layer, x):
        gate, up = (self.linear(f"layers.{layer}.mlp.{name}_proj", x) for name in ("gate", "up"))
        gate = F.gelu(gate, approximate="tanh") if self.gemma else F.silu(gate)
        return self.linear(f"layers.{layer}.mlp.down_proj", gate * up)

    def convolved(self, name, u, sublayer):
        if (base := self.weights.get(f"{name}.base_kernel")) is None:
            return sublayer(u)
        delta = self.linear(f"{name}.kernel_projection", u).view(len(u), 2, 3, -1).repeat_interleave(4, -1)

        def convolve(side, y):
            taps = [range(min(j, 2) + 1) for j in range(len(y))]
            return torch.stack(
                [sum((base[side, t] + delta[j, side, t]) * y[j - t] for t in ts) for j, ts in enumerate(taps)]
            )

        return convolve(1, sublayer(convolve(0, u)))

    def layer(self, index, context, z):
        at = f"layers.{index}"
        u = self.norm(f"{at}.input_layernorm", z)
        change = self.convolved(f"{at}.attention_conv", u, lambda x: self.attention(index, context, x))
        if self.gemma:
            z = z + self.norm(f"{at}.post_attention_layernorm", change)
            change = self.mlp(index, self.norm(f"{at}.pre_feedforward_layernorm", z))
            return (z + self.norm(f"{at}.post_feedforward_layernorm", change)) * self.weights[
                f"{at}.layer_scalar"
            ]
        w = self.norm(f"{at}.post_attention_layernorm", z + change)
        return z + change + self.convolved(f"{at}.mlp_conv", w, lambda x: self.mlp(index, x))

    def states(self, features, z):
        context = self.norm("hidden_norm", self.linear("fc", features))
        return self.norm("norm", self.layer(1, context, self.layer(0, context, z)))

    def step(self, states, logits, path, ids):
        """Log-probabilities by target id, and the confidence, after the tokens `path` from the root on."""
        h, scores, confidence = states[len(path) - 1], logits[len(path) - 1], None
        if "candidate_selector.successor_codebook" in self.weights:
            before, after = (
                self.weights[f"candidate_selector.{n}_codebook"] for n in ("predecessor", "successor")
            )
            extra = after[ids] @ (before[path[-1]] * self.linear("candidate_selector.hidden_projection", h))
            scores = (scores + extra).masked_fill(scores < scores.topk(3).values[-1], -math.inf)
        if (table := self.weights.get("markov_head.markov_w1.weight")) is not None:
            m = e = table[path[-1]]
            if "markov_head.gate_proj.weight" in self.weights:
                m = self.linear("markov_head.gate_proj", h, e).sigmoid() * e
            s = torch.zeros(RANK)
            for token, state in zip(path, states, strict=False):
                if "markov_head.joint_proj.weight" in self.weights:
                    g, c, o = self.linear("markov_head.joint_proj", s, table[token], state).chunk(3)
                    m, s = o.tanh(), g.sigmoid() * s + (1 - g.sigmoid()) * c.tanh()
            scores = scores + self.linear("markov_head.markov_w2", m)
            width = self.weights["confidence_head.proj.weight"].shape[1]
            confidence = float(self.linear("confidence_head.proj", torch.cat([h, e])[:width]).sigmoid())
        return dict(zip(ids.tolist(), scores.log_softmax(0).tolist(), strict=True)), confidence
