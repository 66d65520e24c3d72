"""A transformers causal LM that runs on our cache and under our trees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.engine import mixers
from harness.engine.attention import EXAMINING, IMPLEMENTATION, DryRun, Step, chain_layout
from harness.engine.cache import KVCache
from harness.engine.context import exact_limit
from harness.engine.generation import stop_tokens
from harness.engine.linear import precision
from harness.engine.recurrent import HybridCache
from harness.engine.reference import Blueprint, Reference, jittered, spans
from harness.errors import IncompatibleError
from spec_kernels import Backend, Layout

FINAL = -1
"""The tap for the state after the final norm, which the output head reads."""

SCORING_CHUNK = 128


class Scores(NamedTuple):
    logits: Tensor  # [B, N, V]
    features: Tensor  # [B, N, taps * hidden size]


class Model:
    """A target or a draft model. `load_model` makes one from a path, and checks its behaviour.

    `module` must already compute in `dtype` on the backend's device. It is switched to our attention.
    """

    adapter: str | None = None
    """The one that is merged into its weights."""
    quantize: str | None = None
    """The format that we gave its linear layers."""

    def __init__(
        self,
        module: Any,
        tokenizer: Any,
        dtype: torch.dtype,
        device: torch.device,
        backend: Backend,
        path: str = "",
        revision: str | None = None,
    ) -> None:
        self.module, self.tokenizer = module, tokenizer
        self.dtype, self.device, self.backend = dtype, device, backend
        self.precision = precision(module, dtype)  # whose margins a comparison of its logits needs
        self.path, self.revision = path, revision
        self.config = module.config.get_text_config()
        self.eos_ids = stop_tokens(module, tokenizer)
        self._blueprint = Blueprint(module)
        mixers.attach(module)

        ids = torch.arange(2, device=device)[None]
        run, logits = self._dry_run(ids, EXAMINING, logits_to_keep=ids[0])
        self._drops_queries = self._dry_run(ids, IMPLEMENTATION, logits_to_keep=1)[0].drops_queries
        self.geometry, self.attention_calls, self.footprints = run.layers, run.calls, run.footprints
        self.vocab_size: int = logits.shape[-1]
        self.hidden_size: int = self.config.hidden_size
        self.layer_count: int = self.config.num_hidden_layers
        self.context_limit, self.notes = exact_limit(self.config, run, path)

    def reference(self) -> Reference:
        """This model with its own attention, masks, cache and unfused layers, on the same weights."""
        module = self._blueprint.build(self.module)
        return Reference(module, self.dtype, self.eos_ids, self.context_limit, takes_chunks=True)

    def new_cache(self, slots: int, capacity: int, nodes: int = 0) -> KVCache:
        """Recurrent layers start with records for a root and `nodes`. A larger pass makes room for itself."""
        if self.footprints:
            return HybridCache(
                self.geometry, self.footprints, slots, capacity, nodes + 1, self.dtype, self.device
            )
        return KVCache(self.geometry, slots, capacity, self.dtype, self.device)

    def cache_bytes(self, slots: int, length: int, nodes: int = 0) -> int:
        per_token = sum(g.heads * (g.key_size + g.value_size) for g in self.geometry.values())
        recurrent = sum(footprint.size(nodes + 1) for footprint in self.footprints.values())
        return slots * (length * per_token * self.dtype.itemsize + recurrent)

    def score(
        self,
        tokens: Tensor,
        layout: Layout,
        cache: KVCache,
        taps: Sequence[int] = (),
        last_only: bool = False,
        final: int | None = None,
    ) -> Scores:
        """One pass over tokens [B, N]. With `last_only`, logits are [B, 1, V].

        Recurrent layers must be told which tokens stay. The first `final` of a chain do, and the next one
        becomes entry 0. Others stay if `cache.keep` is given them.
        """
        step = Step(self.backend, cache, layout, final or 0)
        states: dict[int, Tensor] = {}
        keep: int | Tensor = int(last_only)
        if last_only and self._drops_queries:  # Given an index, Gemma 4 runs every row through every layer.
            keep = tokens.new_full((1,), tokens.shape[1] - 1)
        with ExitStack() as hooks:
            if self.footprints:
                self._advance(cache, layout, final)
                hooks.enter_context(mixers.serving(step))
            for tap in taps:
                hooks.enter_context(self._hook(tap, states.__setitem__))
            logits = self.module(
                input_ids=tokens,
                # A node past the limit never reaches the output, but must not index past a position table.
                position_ids=layout.positions.clamp(max=self.context_limit - 1),
                use_cache=False,
                logits_to_keep=keep,
                step=step,
            ).logits
        if any(state.shape[:-1] != tokens.shape for state in states.values()):
            raise IncompatibleError(
                f"{self.path} has no single hidden state per token to tap. Use draft or ngram with it."
            )
        features = torch.cat([states[tap] for tap in taps], -1) if taps else logits[:, :0, :0]
        return Scores(logits[:, -1:] if last_only else logits, features)

    def passes(self, ids: Sequence[int], start: int, taps: Sequence[int] = ()) -> Iterator[Scores]:
        """Plain causal passes over `ids` in a fresh cache, in chunks, with logits from `start` on."""
        cache = self.new_cache(1, len(ids))
        tokens = torch.tensor([ids], device=self.device)
        slot = torch.zeros(1, dtype=torch.long, device=self.device)
        for begin, end in spans(len(ids), start, SCORING_CHUNK):
            with torch.inference_mode():
                layout = chain_layout(slot, slot + begin, end - begin, begin)
                logits, features = self.score(
                    tokens[:, begin:end], layout, cache, taps, begin < start, final=end - begin
                )
            yield Scores(logits[:, :0] if begin < start else logits, features)

    def logits(self, ids: Sequence[int], start: int, jitter: int = 0) -> Iterator[Tensor]:
        """The rows that predict `ids[start:]`, as float32 chunks [n, V]. Each `jitter` rounds differently."""
        chunks = (logits[0].float() for logits, _ in self.passes(ids[:-1], start - 1) if logits.shape[1])
        return jittered(chunks, self.module, jitter)

    def _advance(self, cache: KVCache, layout: Layout, final: int | None) -> None:
        """A caller that gives no `final` may count on attention, where a length alone says what stays."""
        if not isinstance(cache, HybridCache) or (
            final is None and not torch.equal(cache.lengths[layout.slots], layout.lengths)
        ):
            raise IncompatibleError(
                f"{self.path} has recurrent layers, and this pass does not start where their state stands. "
                "Take its cache from Model.new_cache, give Model.score `final` or call cache.keep for every "
                "token that stays, and begin a request with cache.rewind(slot, 0)."
            )
        if final:
            cache.lengths[layout.slots] = layout.lengths + final

    @torch.inference_mode()
    def _dry_run(self, ids: Tensor, attention: str, logits_to_keep: int | Tensor) -> tuple[DryRun, Tensor]:
        """Switches the module to `attention` for good. The tokens `ids` are also their positions."""
        self.module.config._attn_implementation, run = attention, DryRun()
        options = {"use_cache": False, "logits_to_keep": logits_to_keep, "step": run}
        with mixers.serving(run):
            return run, self.module(input_ids=ids, position_ids=ids, **options).logits

    def _hook(self, tap: int, keep: Callable[[int, Tensor], None]) -> Any:
        """Tap b is the residual stream entering block b; the layer count is the last block's output."""

        def keep_output(_module: nn.Module, _args: Any, output: Any) -> None:
            keep(tap, output if isinstance(output, Tensor) else output[0])

        def keep_input(_module: nn.Module, args: Any, kwargs: Any) -> None:
            keep(tap, args[0] if args else kwargs["hidden_states"])

        decoder = self.module.get_decoder()
        if tap == FINAL:
            return decoder.register_forward_hook(keep_output)
        blocks = self._blocks(decoder)
        if tap == self.layer_count:
            return blocks[-1].register_forward_hook(keep_output)
        return blocks[tap].register_forward_pre_hook(keep_input, with_kwargs=True)

    def _blocks(self, decoder: nn.Module) -> nn.ModuleList:
        for child in decoder.modules():
            if isinstance(child, nn.ModuleList) and len(child) == self.layer_count:
                return child
        raise IncompatibleError(
            f"{self.path} has no list of decoder blocks to tap. Use draft or ngram with it."
        )
