"""What a server would make of a trained head, and a plain copy of it where that would be wrong."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from harness.export.checkpoints import ModelFiles
from harness.export.deployments import Deployment
from harness.export.launch import Launch, Site
from harness.taps import TAPS, default_taps, named_taps

ARCHITECTURE = "LlamaForCausalLMEagle3"
OVERRIDES = ("taps", "rope_theta", "norm_output")
# Each flag's name inside `eagle_config`.
NESTED = {
    "norm_output": "return_hidden_post_norm",
    "norm_before_fc": "norm_before_fc",
    "norm_before_residual": "norm_before_residual",
    "fc_norm": "fc_norm",
}
NORMS = {"norm_before_fc": "input_norm.weight", "fc_norm": "fc_norm.0.weight"}


@dataclass(frozen=True)
class Eagle3Head:
    """An EAGLE-3 drafter as the cell ran it, as far as this machine knows."""

    cell: Deployment

    @property
    def config(self) -> dict[str, Any]:
        return self.cell.drafter.config

    @property
    def nested(self) -> dict[str, Any]:
        nested = self.config.get("eagle_config")
        return nested if isinstance(nested, dict) else {}

    @property
    def layers(self) -> int | None:
        """The target's."""
        return self.cell.target.size("num_hidden_layers")

    @property
    def default(self) -> list[int] | None:
        return default_taps(self.layers) if self.layers else None

    @property
    def taps(self) -> list[int] | None:
        """Empty for one that reads the final state."""
        if (self.config | self.nested).get("use_aux_hidden_state") is False:
            return []
        if given := self.cell.option("taps"):
            return sorted(given)
        if not self.config:
            return None
        flat = self.config | self.nested | {TAPS: self.config.get(TAPS), "eagle_config": self.nested}
        named = named_taps(self.cell.drafter.path, flat, self.layers)
        return next(iter(named.values()), self.default)

    def has(self, flag: str) -> bool:
        if (given := self.cell.option(flag)) is not None:
            return bool(given)
        stored = self.config.get(flag) or self.nested.get(flag) or self.nested.get(NESTED[flag])
        return bool(stored) or NORMS.get(flag) in self.cell.drafter.tensors

    @property
    def norms_queries(self) -> bool:
        return any("q_norm" in name for name in self.cell.drafter.tensors)

    @property
    def maps_every_token(self) -> bool:
        """Whether it may have a `d2t` for the whole vocabulary. Only torch can look into a pickle."""
        drafter = self.cell.drafter
        mapped = "d2t" in drafter.tensors or (drafter.has_weights and not drafter.tensors)
        return mapped and drafter.size("draft_vocab_size") in (None, drafter.size("vocab_size"))


@dataclass(frozen=True)
class Eagle3Reader:
    """How one server reads an EAGLE-3 checkpoint."""

    taps: str  # "top" for the config's top level, "nested" for `eagle_config`, or "option" for its own
    top: Collection[str]  # the flags that it reads at the top level
    nested: Collection[str] = ()  # and inside `eagle_config`
    architectures: Collection[str] = ()  # all that it takes; none for any
    norms_queries: bool = False
    lost_taps: str = ""  # what becomes of a tap after the last block, if it cannot read that

    def misreads(self, head: Eagle3Head) -> Iterator[str]:
        """What a plain copy would mend."""
        config = head.config
        if self.architectures and not set(self.architectures) & set(config.get("architectures") or ()):
            yield "its architecture has another name"
        if head.taps and self._taps(head) != head.taps:
            yield f"its taps, {head.taps}, are not where the server looks"
        for flag in (*self.top, *self.nested):
            if self._flag(head, flag) != head.has(flag):
                yield f"its {flag} is not where the server looks"
        if head.cell.option("rope_theta") is not None:
            yield "the run set rope_theta"
        if head.maps_every_token:
            yield "servers reject a d2t that maps every token"
        if "draft_vocab_size" not in config:
            yield "its config lacks draft_vocab_size"

    def warnings(self, server: str, head: Eagle3Head) -> Iterator[str]:
        """What no copy mends."""
        path, taps = head.cell.drafter.path, head.taps or []
        remedy = "A head that is trained with the default recipe.taps suits every server."
        if not head.config:
            yield f"{path} is not on this machine, so its taps and layout were not checked."
        if self.lost_taps and head.layers in taps:
            yield f"Warning: tap {head.layers} of {path} is after the last block. {self.lost_taps} {remedy}"
        if taps and (len(set(taps)) != 3 or 0 in taps):
            yield (
                f"Warning: {path} has the taps {taps}, and {server} may read only three different ones, "
                f"after the first block. {remedy}"
            )
        for flag in NESTED:
            if head.has(flag) and flag not in (*self.top, *self.nested):
                yield f"Warning: {server} ignores the {flag} of {path}, so it will accept less."
        if head.norms_queries and not self.norms_queries:
            yield f"Warning: {path} norms its queries and keys, which {server}'s EAGLE-3 layer may not."
        if self.taps == "nested" and taps and taps != head.default:
            yield (
                f"{server} gets the taps as {[tap - 1 for tap in taps]}, and adds 1 to each. Its DeepSeek "
                "and gpt-oss code may not, so check the accepted length."
            )

    def _taps(self, head: Eagle3Head) -> list[int] | None:
        if self.taps == "option":
            return head.taps
        ids = (head.config if self.taps == "top" else head.nested).get(TAPS)
        if not (isinstance(ids, list) and ids and all(type(index) is int for index in ids)):
            return head.default
        return [index + (self.taps == "nested") for index in ids]

    def _flag(self, head: Eagle3Head, flag: str) -> bool:
        if flag in self.nested:
            return bool(head.nested.get(NESTED[flag]))
        assumed = flag == "norm_before_residual" and "speculators_model_type" in head.config
        return bool(head.config.get(flag, assumed))


def eagle3_files(
    launch: Launch, cell: Deployment, site: Site, server: str, reader: Eagle3Reader
) -> ModelFiles:
    head = Eagle3Head(cell)
    launch.notes += reader.warnings(server, head)
    if not head.config:
        overrides = [key for key in OVERRIDES if (key, reader.taps) != ("taps", "option")]
        if given := ", ".join(f"{k}={cell.option(k)}" for k in overrides if cell.option(k) is not None):
            launch.notes.append(f"The run set {given}. Download the drafter and export again to carry that.")
        return cell.drafter
    options = {key: cell.option(key) for key in OVERRIDES} | {"taps": head.taps, "layers": head.layers}
    return copy_if(launch, cell, site, list(reader.misreads(head)), options)


def copy_if(
    launch: Launch, cell: Deployment, site: Site, reasons: list[str], options: dict[str, Any]
) -> ModelFiles:
    """A plain copy of the drafter if there is a reason for one, and otherwise the drafter."""
    drafter, target = cell.drafter, cell.target
    if drafter.is_compact:
        reasons = ["it is a compact copy, without output heads", *reasons]
    if not reasons:
        return drafter
    given = {key: value for key, value in options.items() if value is not None}
    words = [
        *(
            cell.strategy,
            drafter.path if drafter.is_shipped else drafter.argument,
            "--target",
            target.argument,
        ),
        *(["--revision", target.revision] if target.revision else []),
        *["--trust-remote-code"] * cell.trust_remote_code,
        *["--options", json.dumps(given)] * bool(given),
    ]
    folder = str((site.copies or site.folder).absolute() / f"{drafter.stem(target.weights, *words)}-plain")
    launch.prepare(folder, site.python, "-m", "strategies.plain", *words, "--out", folder, own=True)
    launch.notes.append(f"The server gets a plain copy of {drafter.path}, since {', and '.join(reasons)}.")
    return ModelFiles(folder)
