"""One call of every operation, at the sizes of a model."""

from dataclasses import dataclass

import torch

from spec_kernels import Layout
from spec_kernels.choose_children import Draw


@dataclass
class Workload:
    """By default Llama-3.1-8B, with a tree of 32 nodes and its root at a context of 4096."""

    device: torch.device | str = "meta"
    dtype: torch.dtype = torch.bfloat16
    new: int = 33
    size: int = 128
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    bound: int = 4096
    extras: bool = False  # a window, a soft cap and sinks

    def calls(self):
        """name -> (operation, arguments)."""
        with torch.device(self.device):
            new, size, like = self.new, self.size, {"dtype": self.dtype}
            nodes, zero = torch.arange(new)[None], torch.zeros(1, dtype=torch.int64)
            layout = Layout(zero, zero + self.bound, torch.ones(1, new, new).tril().bool(), nodes, self.bound)
            cache = torch.randn(2, 1, self.kv_heads, self.bound + 2048, size, **like)
            counts = [self.heads, self.kv_heads, self.kv_heads]
            q, k, v = torch.randn(1, new, sum(counts), size, **like).split(counts, 2)
            extras = (1024, 50.0, torch.randn(self.heads, **like)) if self.extras else ()
            hidden = torch.randn(1, new, self.heads * size, **like)
            logits = torch.randn(1, new, self.vocabulary, **like)
            tree = (logits, nodes, nodes - 1, 4)
            sampled = (*tree, 0.8, zero, zero)
            rope = (q, k, v, *torch.randn(2, 1, new, size, **like), *cache, layout)
            scores, ids = logits[:, :, ::4].float(), torch.arange(0, self.vocabulary, 4)
            draw = Draw(0.8, zero, zero, 1, self.vocabulary)
            experts = torch.randn(8, 2 * size, self.heads * size, **like).mT
            return self.recurrent(layout, hidden) | {
                "attention": ("tree_attention", (q, *cache, layout, 0.1, *extras)),
                "rope": ("rope_store", rope),
                "rope and attention": ("rope_attention", (*rope, 0.1, *extras)),
                "norm": ("rms_norm", (hidden, hidden[0, 0], 1e-5)),
                "add and norm": ("add_rms_norm", (hidden, hidden, hidden[0, 0], 1e-5)),
                "experts": ("expert_matmul", (hidden[0], experts, nodes[0] % 8)),
                "filter": ("filter_logits", (logits, 0.8, 0, 0.9)),
                "best": ("choose_children", (logits.float(), None, nodes, 2)),
                "best of some": ("choose_children", (scores, ids, nodes, 2)),
                "draw": ("choose_children", (logits.float(), None, nodes, 2, draw)),
                "draw from some": ("choose_children", (scores, ids, nodes, 2, draw)),
                "gate": ("silu_mul", (hidden.repeat(1, 1, 7),)),
                "greedy": ("greedy_verify", tree),
                "match": ("sampled_verify", sampled),
                "rejection": ("sampled_verify", (*sampled, logits.float().softmax(2))),
                "compact": ("compact_kv", (cache, zero, zero, torch.arange(5)[None] * 2, zero + 2)),
            }

    def recurrent(self, layout, hidden):
        heads, size, channels, slots = self.heads, self.size, hidden.shape[2], layout.slots
        q, k, v = torch.randn(3, 1, self.new, heads, size, dtype=self.dtype)
        g, beta = -torch.rand(1, self.new, heads, size), torch.rand(1, self.new, heads, dtype=self.dtype)
        states, path = torch.randn(2, 1, heads, size, size), torch.arange(5)[None] * 2
        records, wide = (torch.rand(2, 1, 2048, heads, 2 * size + decays) for decays in (1, size))
        held, inputs = (torch.randn(2, 1, rows, channels, dtype=self.dtype) for rows in (3, 2048))
        weight, scan = hidden.new_ones(channels, 4), (q, k, v, g[..., 0], beta, states[0], records[0], layout)
        return {
            "conv": ("tree_conv", (hidden, weight, hidden[0, 0], held[0], inputs[0], layout, True)),
            "delta": ("tree_scan", (*scan, True)),
            "kimi": ("tree_scan", (q, k, v, g, beta, states[0], wide[0], layout, True)),
            "mamba2": ("tree_scan", (*scan, False, beta[0, 0])),
            "keep conv": ("keep_conv", (held, inputs, slots, path, slots + 2)),
            "keep scan": ("keep_scan", (states, records, slots, path, slots + 2)),
        }

    def run(self, backend, *names):
        calls = self.calls()
        return {name: getattr(backend, calls[name][0])(*calls[name][1]) for name in names or calls}


def small(device, dtype=torch.float32):
    return Workload(device, dtype, new=5, size=16, heads=2, kv_heads=1, vocabulary=11, bound=9)
