"""What every server must answer: whether it can run a drafter, which trees it has, and the command."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from harness.export.deployments import Deployment, TreeSize
from harness.export.launch import Launch, Site


class Server(ABC):
    name: str
    version: str  # whose flags these are
    program: tuple[str, ...]
    port: int
    methods: Mapping[str, str]  # its name for each of our strategies
    trees = "drafts only chains"
    quantises = False
    schedules: tuple[str, ...] = ()  # the strategies whose draft length can follow the batch size

    def obstacle(self, cell: Deployment) -> str | None:
        """Why it cannot run this cell's drafter under any tree."""
        if adapter := cell.facts.model_options.get("adapter"):
            return (
                f"{self.name} does not merge model.adapter={adapter}, and runs an adapter at another speed. "
                "Save the result of peft's merge_and_unload(), and give that as model.path."
            )
        if cell.is_plain:
            return None
        if cell.strategy not in self.methods:
            return f"{self.name} has no {cell.strategy} strategy. It has {', '.join(self.methods)}."
        if (scheme := cell.option("quantize")) and not self.quantises:
            return (
                f"{self.name} does not quantise a drafter as strategy.quantize={scheme} does. "
                "Measure a checkpoint that is already quantised, as strategy.path."
            )
        if cell.strategy == "ngram":
            return None
        if cell.drafter.is_compact:
            return (
                f"{cell.drafter.path} is a compact copy without output heads, which no server loads. "
                "Measure the drafter/ folder that python -m harness.train writes, as strategy.path."
            )
        if cell.drafter.path.startswith("pkg://"):
            return f"{self.name} cannot open {cell.drafter.path}. Give its folder as strategy.path."
        return None

    def nearest(self, cell: Deployment) -> TreeSize:
        """The cell's tree if the server has it, or else the most similar one that it has."""
        return TreeSize.chain(cell.tree.depth)

    def launch(self, cell: Deployment, site: Site) -> Launch:
        """Serve the cell's target, with its drafter and its tree."""
        site = replace(site, dtype=site.dtype or cell.dtype, program=site.program or self.program)
        launch = self.serve(cell, site)
        launch.add_set("--host", site.host)
        launch.add("--port", site.port or self.port)
        if not cell.is_plain:
            self.speculate(launch, cell, site)
        return launch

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
