"""Hydra as a library: its flags, override grammar, sweeps and launchers, without `hydra.main`.

`hydra.main` composes a job only as it starts it, and exits on an error. We need every cell before the first
runs, and an exception in a notebook.
"""

import copy
import math
import pkgutil
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, product
from pathlib import Path
from typing import Any

from hydra import __version__, version
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from harness.config.exits import MAX_NESTING
from harness.config.hydra_internals import Callbacks, open_hydra
from harness.errors import UserError

MAX_COMBINATIONS = 2000
TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_CONFIG_DIRS: set[Path] = set()  # that this process has put on its path


class Composer:
    """One command line, and the configs that it can compose."""

    def __init__(self, argv: Sequence[str], config_name: str = "config") -> None:
        self._name = config_name
        self._flags = _flags()
        self._args, unknown = self._flags.parse_known_intermixed_args(list(argv))
        if unknown:
            raise UserError(f"There is no flag {unknown[0]}. Write settings as key=value; see --help.")
        if self._args.config_path:
            raise UserError("The main config is fixed. Add your own files with --config-dir and +experiment.")
        version.setbase("1.3")
        self.config_dir = Path(self._args.config_dir).resolve() if self._args.config_dir else None
        if self.config_dir:
            if not self.config_dir.is_dir():
                raise UserError(f"--config-dir {self._args.config_dir} is not a folder. Check the path.")
            import_from(self.config_dir)
        self._hydra, self._loader = open_hydra(self.config_dir)
        self._parse = cache(OverridesParser.create(self._loader).parse_overrides)
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self.multirun: bool = self._args.multirun
        self.overrides = self.parse(self._args.overrides)

    def parse(self, lines: Sequence[str]) -> list[Override]:
        for line in lines:  # The grammar takes minutes over thousands of levels.
            depths = accumulate((char in "[{(") - (char in ")}]") for char in line)
            if max([line.partition("=")[0].count("."), *depths]) > MAX_NESTING:
                raise UserError(f"{line[:40]}... is nested too deeply. Keep it within {MAX_NESTING} levels.")
        overrides = [self._parse((line,))[0] for line in lines]
        for override in overrides:
            if isinstance(span := override.value(), RangeSweep):
                steps = (span.stop - span.start) // span.step if span.step else math.inf  # type: ignore[operator]
                _check_size(steps, [str(override.input_line)])
        return overrides

    def combinations(self, overrides: Sequence[Override]) -> list[list[Override]]:
        """The product of the swept values. Of two overrides of one key, the later wins."""
        axes = {o.get_key_element(): _values(o) for o in overrides}
        swept = [f"{key} ({len(values):,} values)" for key, values in axes.items() if len(values) > 1]
        _check_size(math.prod(map(len, axes.values())), swept)
        choices = (self.parse([f"{key}={value}" for value in values]) for key, values in axes.items())
        return [list(combination) for combination in product(*choices)]

    def is_choice(self, override: Override) -> bool:
        """Whether it picks a file or configures Hydra, rather than sets one of our values."""
        is_group = self._loader.repository.group_exists(override.key_or_group)
        return override.is_hydra_override() or (is_group and not isinstance(override.value(), dict))

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        """A config with these choices. Composing is slow, so it is a copy, but for its `hydra` node."""
        lines = tuple(str(o.input_line) for o in overrides)
        if lines not in self._composed:
            self._composed[lines] = self._loader.load_configuration(self._name, list(lines), RunMode.MULTIRUN)
        config = self._composed[lines]
        return copy.deepcopy(config, {id(config.hydra): config.hydra})

    def preset(self, group: str, name: str) -> dict[str, Any]:
        """One file of a group, as written."""
        loaded = self._loader.repository.load_config(f"{group}/{name}.yaml")
        return dict(loaded.config) if loaded else {}  # type: ignore[arg-type]

    @staticmethod
    def apply(overrides: Sequence[Override], config: DictConfig) -> None:
        """Set each value, whether or not its key exists."""
        for override in overrides:
            if override.package is not None:
                raise UserError(f"{override.input_line} names no config group. Remove the part from @ on.")
            OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)

    def answer_flags(self) -> bool:
        """Print what --help, --cfg or --info asks for. False if the command is to run instead."""
        args = self._args
        if args.help:
            args.overrides = []
            self._hydra.app_help(self._name, self._flags, args)
        elif args.hydra_help:
            self._hydra.hydra_help(self._name, self._flags, args)
        elif args.cfg:
            self._hydra.show_cfg(self._name, args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            self._hydra.show_info(args.info, self._name, args.overrides)
        elif args.shell_completion:
            self._hydra.shell_completion(self._name, args.overrides)
        else:
            return False
        return True

    def launch(self, config: DictConfig, jobs: Sequence[Callable[[], None]], logs: Path) -> None:
        """Run picklable jobs through the launcher that `config` names, and wait for them."""
        config = copy.deepcopy(config)
        config.hydra.sweep.dir = str(logs)
        # A worker composes again from these lines.
        config.hydra.overrides.hydra.append(f"hydra.sweep.dir={quote(str(logs))}")
        HydraConfig.instance().set_config(config)
        context = HydraContext(self._loader, Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, partial(_dispatch, jobs), config)
        for result in launcher.launch([[] for _ in jobs], initial_job_idx=0):
            _ = result.return_value  # raises what the job raised


def _dispatch(jobs: Sequence[Callable[[], None]], config: DictConfig) -> None:
    jobs[HydraConfig.get().job.num]()


def _flags() -> ArgumentParser:
    """Hydra's flags. Its own parser for them cannot be built on Python 3.14."""
    parser = ArgumentParser(add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="Settings, as key=value")
    add("--help", "-h", action="store_true", help="Show examples, groups and defaults")
    add("--hydra-help", action="store_true", help="Show Hydra's own help")
    add("--version", action="version", version=f"Hydra {__version__}", help="Show Hydra's version")
    add("--multirun", "-m", action="store_true", help="Sweep over comma-separated values")
    add("--run", "-r", action="store_true", help="Run once, which is the default")
    add("--config-dir", "-cd", help="A folder of your own configs and plug-ins")
    add("--config-path", "-cp", "--config-name", "-cn", help="Refused, since the main config is fixed")
    add("--cfg", "-c", choices=("job", "hydra", "all"), help="Print this part of the config, and stop")
    add("--resolve", action="store_true", help="With --cfg: fill in interpolations")
    add("--package", "-p", help="With --cfg: print only this node")
    add("--info", "-i", nargs="?", const="all", choices=TOPICS, help="Print how the config is composed")
    add("--shell-completion", "-sc", action="store_true", help="Set up tab completion, with install=bash")
    return parser


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if values := list(override.sweep_string_iterator()):
        return values
    raise UserError(f"{override.input_line} gives no values. Correct its range or pattern.")


def _check_size(combinations: float, axes: Sequence[str]) -> None:
    if not combinations <= MAX_COMBINATIONS:  # nor NaN
        raise UserError(
            f"The sweep over {', '.join(axes)} is too large: the limit is {MAX_COMBINATIONS:,} combinations. "
            "Give fewer values, or split it into several runs."
        )


def import_from(folder: Path) -> None:
    """Let a `_target_` name a module beside the user's configs, and not an earlier run's namesake."""
    own = {module.name for module in pkgutil.iter_modules([str(folder)])}
    for earlier in _CONFIG_DIRS - {folder}:
        if shared := own & {module.name for module in pkgutil.iter_modules([str(earlier)])}:
            sys.path[:] = [entry for entry in sys.path if entry != str(earlier)]
            for name in [name for name in sys.modules if name.partition(".")[0] in shared]:
                if Path(getattr(sys.modules[name], "__file__", None) or "").is_relative_to(earlier):
                    del sys.modules[name]
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _CONFIG_DIRS.add(folder)


def quote(text: str) -> str:
    """A string as the value of an override."""
    return QuotedString(text, Quote.single).with_quotes()


def uses_launcher(config: DictConfig) -> bool:
    return OmegaConf.select(config, "hydra.runtime.choices")["hydra/launcher"] != "basic"
