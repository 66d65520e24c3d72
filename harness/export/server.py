"""What every server must answer: whether it can run a drafter, which trees it has, and the command."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from harness.export.deployments import Deployment, TreeSize


@dataclass
class Launch:
    lines: list[list[str]]  # the command's words, grouped as they are printed
    notes: list[str] = field(default_factory=list)
    preparation: list[list[str]] = field(default_factory=list)  # commands to run once, beforehand

    def add(self, *words: object) -> None:
        self.lines.append([str(word) for word in words])

    def add_loading(self, cell: Deployment) -> None:
        """The flags that vLLM and SGLang spell alike."""
        if cell.target.revision:
            self.add("--revision", cell.target.revision)
        if cell.dtype:
            self.add("--dtype", cell.dtype)
        if cell.trust_remote_code or cell.option("trust_remote_code"):
            self.add("--trust-remote-code")


class Server(ABC):
    name: str
    version: str  # whose flags these are
    methods: Mapping[str, str]  # its name for each of our strategies
    trees = "drafts only chains"
    quantises = False
    schedules: tuple[str, ...] = ()  # the strategies whose draft length can follow the batch size

    def obstacle(self, cell: Deployment) -> str | None:
        """Why it cannot run this cell's drafter under any tree."""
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

    def nearest(self, tree: TreeSize) -> TreeSize:
        """The tree itself if the server has it, or else the most similar one that it has."""
        return TreeSize.chain(tree.depth)

    @abstractmethod
    def launch(self, cell: Deployment) -> Launch:
        """Serve the cell's target, with its drafter and its tree."""
