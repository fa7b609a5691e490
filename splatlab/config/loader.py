"""From overrides to a checked config. Hydra composes the files, and `layers` does the rest."""

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf

from splatlab.config.checks import single_run
from splatlab.config.convert import RUN_FOLDER, Plain, explained
from splatlab.config.layers import layered
from splatlab.config.overrides import parse, with_text_quoted
from splatlab.config.saved import repeated_settings, resumed_settings
from splatlab.config.schema import RunConfig
from splatlab.errors import require
from splatlab.files import resource_dir

log = logging.getLogger(__name__)

PRIMARY = "config"
CHDIR_CALLBACK = "splatlab.training.working_directory.WorkInRunFolder"
_PLAIN_KEYS = ("out", "seed", "overwrite", "resume", "repeat")


def compose(
    overrides: Sequence[str] = (),
    config_dir: str | Path | None = None,
    config_name: str = PRIMARY,
) -> RunConfig:
    """The checked config of a single run, from overrides as the command line takes them.

    A Hydra that the caller has initialised stays as it is.
    """
    with composing(config_dir, config_name) as composer:
        lines = [overrides] if isinstance(overrides, str) else overrides
        return single_run(composer.load(with_text_quoted(lines)))


@dataclass
class Composer:
    """Composes any number of configs. Launchers pickle it."""

    loader: ConfigLoader  # Hydra's own
    config_name: str
    _said: set[str] = field(default_factory=set)
    _composed: dict[tuple[object, ...], DictConfig] = field(default_factory=dict)

    def load(self, lines: Sequence[str], saved: Plain | None = None) -> DictConfig:
        """Typed, unresolved and with its `hydra` node. Overrides that sweep are only recorded."""
        overrides = parse(lines)
        with explained():
            resume, repeat = self._path(overrides, "resume"), self._path(overrides, "repeat")
            require(not (resume and repeat), "Give resume= or repeat=, not both.")
            if resume or repeat:
                saved = resumed_settings(resume) if resume else repeated_settings(str(repeat))
            choosing, values = self.split(overrides)
            if saved is not None:  # its recipe is in its settings already, and may have changed
                same = ("recipe=auto", f"recipe={saved['recipe']}")
                choosing = [line for line in choosing if line.replace("'", "") not in same]
            name = self.config_name if saved is None else "saved"
            sweeps = "hydra.mode=MULTIRUN" in lines or any(o.is_sweep_override() for o in overrides)
            mode = RunMode.MULTIRUN if sweeps else RunMode.RUN
            files = self._files(name, choosing, mode)
            for key in ("resume", "repeat"):
                require(key not in files or not files[key], f"Give {key}= on the command line.")
            names_strategy = any(re.match(r"\+*strategy(=[^{]|.*_target_)", line) for line in lines)
            config, notes = layered(files, values, saved, names_strategy)
        _record(overrides, config.hydra)
        config.hydra.runtime.output_dir = RUN_FOLDER
        if config.hydra.job.chdir:
            config.hydra.job.chdir = False
            config.callbacks.chdir = {"_target_": CHDIR_CALLBACK}
        for note in set(notes) - self._said:
            log.warning("%s", note)
        self._said.update(notes)
        return config

    def split(self, overrides: Sequence[Override]) -> tuple[list[str], list[Override]]:
        """The lines that choose files or set up Hydra, and the values.

        Hydra would refuse most values, since the files hold only what differs from the defaults.
        """
        search_path = [str(o.input_line) for o in overrides if o.key_or_group == "hydra.searchpath"]
        choosing, values = [], []
        for override in overrides:
            key, line = override.key_or_group, str(override.input_line)
            if key == "logger" and (override.is_delete() or line == "logger=null"):
                choosing.append("logger=csv")  # only the run's own metrics.csv is left
            elif key == "sweeps":  # its files need no `# @package _global_`
                choosing.append(f"+sweeps@_global_={line.partition('=')[2]}")
            elif override.is_hydra_override():
                choosing.append(line)
            elif self._is_group(override, search_path):
                choosing.append(f"~{key}" if line == f"{key}=null" else line)
            elif not override.is_sweep_override():
                values.append(override)
        return choosing, values

    def _files(self, name: str, choosing: list[str], mode: RunMode) -> DictConfig:
        """Hydra is slow, and a sweep asks for the same files for many jobs, and twice for each."""
        key = (name, mode, *choosing)
        if key not in self._composed:
            self._composed[key] = self.loader.load_configuration(name, choosing, mode)
        return copy.deepcopy(self._composed[key])

    def _is_group(self, override: Override, search_path: list[str]) -> bool:
        key = override.key_or_group
        if "." in key or "={" in str(override.input_line):
            return False
        if any(source.is_group(key) for source in self.loader.get_sources()):
            return True
        if key in _PLAIN_KEYS:  # spares the slow look into `hydra.searchpath`
            return False
        return bool(self.loader.get_group_options(key, None, self.config_name, search_path))

    @staticmethod
    def _path(overrides: Sequence[Override], key: str) -> str | None:
        given = [o for o in overrides if o.key_or_group == key and not o.is_sweep_override()]
        if not given or given[-1].value() is None:
            return None
        return OmegaConf.create({key: str(given[-1].value())})[key]  # resolved


@contextmanager
def composing(
    config_dir: str | Path | None = None,
    config_name: str = PRIMARY,
    config_path: str | Path | None = None,
) -> Iterator[Composer]:
    """Hydra set up for splatlab, with the meaning of its flags of the same names."""
    folders = {"--config-path": config_path, "--config-dir": config_dir}
    given = {flag: Path(path).expanduser().absolute() for flag, path in folders.items() if path}
    for flag, path in given.items():
        require(path.is_dir(), f"{flag}: {path} is not a folder.")

    with _own_hydra_state():
        # On the search path, the sweeps' parent would make a config group of every folder in it.
        for file in resource_dir("sweeps").glob("*.yaml"):
            if not any((path / "sweeps" / file.name).exists() for path in given.values()):
                ConfigStore.instance().store(file.stem, OmegaConf.load(file), "sweeps")
        _UsersFolders.by_flag = given
        try:
            initialize_config_dir(str(resource_dir("conf")), "train", version_base="1.3")
        finally:
            _UsersFolders.by_flag = {}
        yield Composer(GlobalHydra.instance().config_loader(), config_name)


class _UsersFolders(SearchPathPlugin):
    by_flag: ClassVar[dict[str, Path]] = {}  # empty for every Hydra but ours

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if path := self.by_flag.get("--config-path"):
            search_path.prepend("command-line", f"file://{path}", SearchPathQuery(provider="main"))
        if path := self.by_flag.get("--config-dir"):
            search_path.append("command-line", f"file://{path}")


@contextmanager
def _own_hydra_state() -> Iterator[None]:
    """Hydra keeps its state in singletons, which a notebook or a script may be using too."""
    Plugins.instance().register(_UsersFolders)
    hydra, version, store = GlobalHydra.instance(), VersionBase.instance(), ConfigStore.instance()
    before = hydra.hydra, version.version_base, store.repo
    job_name = JobRuntime().get("name")
    hydra.clear()
    # A stored `config` would be taken for the schema of ours.
    store.repo = {name: node for name, node in store.repo.items() if name != f"{PRIMARY}.yaml"}
    store.repo["sweeps"] = dict(store.repo.get("sweeps", {}))
    try:
        yield
    finally:
        hydra.hydra, version.version_base, store.repo = before
        JobRuntime().set("name", job_name)


def _record(overrides: Sequence[Override], hydra: DictConfig) -> None:
    """Hydra noted only the overrides that it was given."""
    task = [override for override in overrides if not override.is_hydra_override()]
    hydra.overrides.task = [override.input_line for override in task]
    style = hydra.job.config.override_dirname
    lines = sorted(str(o.input_line) for o in task if o.key_or_group not in style.exclude_keys)
    hydra.job.override_dirname = style.item_sep.join(lines).replace("=", style.kv_sep)
