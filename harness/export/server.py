"""What every server must answer: whether it can run a drafter, which trees it has, and the command."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from harness.export.checkpoints import ModelFiles, differing_token
from harness.export.deployments import Deployment, TreeSize
from harness.export.heads import OVERRIDES, Eagle3Reader, eagle3_files
from harness.export.launch import Launch, Site

# The options that reach every server in some form, or that its notes speak of.
CARRIED = {
    "draft": ("quantize", "trust_remote_code"),
    "ngram": ("min_match", "max_match"),
    "suffix": ("max_memory_mib",),
    "eagle3": (*OVERRIDES, "keep_untrained"),
}
# The value at which an option changes nothing, where that is not null.
IDLE = {"full_block": False, "max_spec_offset": 0}


class Server(ABC):
    name: str
    runner: str | None = None  # the one that starts it
    version: str  # whose flags these are
    has_run = False  # whether exported commands have been started on that version
    program: tuple[str, ...]
    port: int
    methods: Mapping[str, str]  # its name for each of our strategies
    retired: Mapping[str, str] = MappingProxyType({})  # the methods that only earlier releases have
    eagle3: Eagle3Reader
    trees = "drafts only chains"
    quantises = False
    spare_tokens = 0  # by how many a draft model's vocabulary size may differ
    schedules: tuple[str, ...] = ()  # the strategies whose draft length can follow the batch size

    def target_obstacle(self, cell: Deployment) -> str | None:
        """Why it cannot serve the target as the cell ran it, even with no drafter."""
        if adapter := cell.facts.model_options.get("adapter"):
            return (
                f"{self.name} does not merge model.adapter={adapter}, and runs an adapter at another speed. "
                "Save the result of peft's merge_and_unload(), and give that as model.path."
            )
        if (scheme := cell.facts.model_options.get("quantize")) and not self.quantises:
            return (
                f"{self.name} does not quantise a target as model.quantize={scheme} does. "
                "Measure a checkpoint that is already quantised, as model.path."
            )
        return None

    def obstacle(self, cell: Deployment, older: bool = False) -> str | None:
        """Why it cannot run this cell's drafter under any tree. With `older`, an earlier release will do."""
        if (found := self.target_obstacle(cell)) or cell.is_plain:
            return found
        if cell.strategy in self.retired and not older:
            return self.retired[cell.strategy]
        if cell.strategy not in self.methods or cell.is_plugin:
            what = f"plug-in {cell.strategy}" if cell.is_plugin else cell.strategy
            current = (name for name in self.methods if name not in self.retired)
            return f"{self.name} has no {what} strategy. It has {', '.join(current)}."
        if (scheme := cell.option("quantize")) and not self.quantises:
            return (
                f"{self.name} does not quantise a drafter as strategy.quantize={scheme} does. "
                "Measure a checkpoint that is already quantised, as strategy.path."
            )
        if cell.drafter.path.startswith("pkg://") and not cell.drafter.is_shipped:
            return f"{self.name} cannot open {cell.drafter.path}. Give its folder as strategy.path."
        return self._other_vocabulary(cell) if cell.strategy == "draft" else None

    def _other_vocabulary(self, cell: Deployment) -> str | None:
        ours, theirs = (files.size("vocab_size") for files in (cell.target, cell.drafter))
        if ours and theirs and abs(ours - theirs) > self.spare_tokens:
            within = f", to within {self.spare_tokens}" * bool(self.spare_tokens)
            return (
                f"{self.name} needs equal vocabulary sizes{within}: the target's is {ours}, and that of "
                f"{cell.drafter.path} is {theirs}. Pad the smaller, or use another draft model."
            )
        if (token := differing_token(cell.target, cell.drafter)) is not None:
            return (
                f"{self.name} needs one vocabulary, and token {token} of {cell.drafter.path} is not the "
                "target's. Use a draft model with the target's tokenizer."
            )
        return None

    def nearest(self, cell: Deployment) -> TreeSize:
        """The cell's tree if the server has it, or else the most similar one that it has."""
        return TreeSize.chain(cell.tree.depth)

    def can_schedule(self, picks: Sequence[Deployment]) -> bool:
        """Whether one command serves these chains, which are in order of batch size."""
        return all(pick.is_plain or pick.strategy in self.schedules for pick in picks)

    def launch(self, cell: Deployment, site: Site) -> Launch:
        """Serve the cell's target, with its drafter and its tree."""
        site = replace(site, dtype=site.dtype or cell.dtype, program=site.program or self.program)
        launch = self.serve(cell, site)
        launch.add_set("--host", site.host)
        launch.add("--port", site.port or self.port)
        if cell.is_plain:
            return launch
        self.speculate(launch, cell, site)
        if cell.strategy == "draft" and not (cell.target.config and cell.drafter.config):
            launch.notes.append("The vocabularies were not compared, since a model is not on this machine.")
        if cell.strategy == "mtp" and not cell.drafter_is_bundled:
            launch.notes.append(
                f"{cell.drafter.path} must be a checkpoint of the target's family, with its MTP layer. "
                f"{self.name} usually finds that layer in the target's own files."
            )
        if dropped := [
            f"{key}={value}"
            for key, value in cell.facts.options.items()
            if value != IDLE.get(key) and key not in self.carried(cell)
        ]:
            launch.notes.append(
                f"The run set {', '.join(dropped)}. {self.name} has no such option, so acceptance may differ."
            )
        return launch

    def carried(self, cell: Deployment) -> Sequence[str]:
        return CARRIED.get(cell.strategy, ())

    def method(self, cell: Deployment) -> str:
        """DeepSpec saves its DFlash as a DSpark with no Markov head, and servers load it only as that."""
        is_dspark = cell.strategy == "dflash" and "DSpark" in str(cell.drafter.config.get("architectures"))
        return self.methods["dspark" if is_dspark else cell.strategy]

    def drafter_files(self, launch: Launch, cell: Deployment, site: Site) -> ModelFiles:
        """The drafter, or a copy of it that the server reads rightly."""
        if cell.strategy == "eagle3":
            return eagle3_files(launch, cell, site, self.name, self.eagle3)
        if cell.strategy == "eagle" and "fc.bias" in cell.drafter.tensors:
            launch.notes.append(f"Warning: some releases of {self.name} mishandle this drafter's fc.bias.")
        return cell.drafter

    @abstractmethod
    def serve(self, cell: Deployment, site: Site) -> Launch:
        """The command for the target alone."""

    @abstractmethod
    def speculate(self, launch: Launch, cell: Deployment, site: Site) -> None:
        """Add the drafter and the tree."""


def add_loading(launch: Launch, cell: Deployment, site: Site) -> None:
    """The flags that vLLM and SGLang spell alike."""
    launch.add_set("--revision", cell.target.revision)
    launch.add_set("--dtype", site.dtype)
    if cell.trust_remote_code or cell.option("trust_remote_code"):
        launch.add("--trust-remote-code")


def upper_bounds(schedule: Sequence[Deployment]) -> dict[int, int]:
    """The draft length for each range of batch sizes, by the range's last.

    A batch between two planned sizes takes the larger's length, since too long a draft costs more than too
    short a one.
    """
    sizes, lengths = [each.facts.batch_size for each in schedule], [each.tree.depth for each in schedule]
    return {
        size: k for size, k, after in zip(sizes, lengths, [*lengths[1:], None], strict=True) if k != after
    }
