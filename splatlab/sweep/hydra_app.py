"""What `@hydra.main` does for an application. No other file uses Hydra's internals.

The decorator itself would compose without our layers, and start a sweep's jobs unchecked.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper, BasicSweeperConf
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from splatlab.config.checks import single_run
from splatlab.config.convert import explained
from splatlab.config.loader import Composer
from splatlab.config.overrides import parse, task_overrides, with_text_quoted
from splatlab.errors import SplatlabError, require

Task = Callable[[DictConfig], Any]


class HydraApp:
    def __init__(self, composer: Composer, config: DictConfig) -> None:
        """`config` is the run's, or what the jobs of a sweep share."""
        self.config, self.loader = config, _Loader(composer)
        with explained():
            configure_log(config.hydra.hydra_logging, config.hydra.verbose)
            self._context = HydraContext(self.loader, Callbacks(config))

    def run(self, task: Task) -> None:
        self.notify("on_run_start")
        result = run_job(task, self.config, "hydra.run.dir", None, self._context)
        self.notify("on_run_end", job_return=result)
        for error in _errors([result]):
            raise error

    def notify(self, hook: str, **arguments: Any) -> None:
        """Call one hook of `hydra.callbacks`."""
        name = self.config.hydra.job.config_name
        getattr(self._context.callbacks, hook)(config=self.config, config_name=name, **arguments)

    def combinations(self) -> list[list[str]] | None:
        """The overrides of each job. None for a sweeper that chooses them as it goes."""
        sweeper = self.config.hydra.sweeper
        if sweeper._target_ != BasicSweeperConf._target_:
            return None
        params = [f"{key}={values}" for key, values in (sweeper.params or {}).items()]
        lines = with_text_quoted(params, multirun=True) + task_overrides(self.config.hydra)
        overrides = OverridesParser.create(self.loader).parse_overrides(lines)
        return BasicSweeper.split_arguments(overrides, max_batch_size=None)[0]

    def launch(self, jobs: list[list[str]], task: Task) -> list[BaseException]:
        """Run each list of overrides through the launcher, and return the errors."""
        launcher = Plugins.instance().instantiate_launcher(self._context, task, self.config)
        size, results = self.config.hydra.sweeper.max_batch_size, list[JobReturn]()
        for batch in BasicSweeper.split_overrides_to_chunks(jobs, size):
            results += launcher.launch(batch, initial_job_idx=len(results))
        return _errors(results)

    def search(self, task: Task) -> None:
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=self._context, task_function=task, config=self.config
        )
        sweeper.sweep(task_overrides(self.config.hydra))


def show_config(
    composer: Composer, overrides: list[str], part: str, package: str | None, resolve: bool
) -> None:
    with explained():
        hydra = Hydra("train", _Loader(composer, checks=part != "hydra"))
        hydra.show_cfg(composer.config_name, overrides, part, package, resolve)


def show_info(composer: Composer, overrides: list[str], topic: str) -> None:
    root = logging.getLogger()  # through which Hydra prints
    before = root.level, list(root.handlers)
    try:
        with explained():
            Hydra("train", _Loader(composer)).show_info(topic, composer.config_name, overrides)
    finally:
        root.setLevel(before[0])
        root.handlers = before[1]


def complete(composer: Composer, command: list[str]) -> None:
    actions = [
        f"{a}={s}" for a in ("install", "uninstall", "query") for s in ("bash", "fish", "zsh")
    ]
    require(
        len(command) == 1 and command[0] in actions,
        "--shell-completion takes install=SHELL or uninstall=SHELL, for bash, fish or zsh.",
    )
    with suppress(SplatlabError), explained():  # a line with a mistake has no completions
        Hydra("train", _Loader(composer)).shell_completion(composer.config_name, command)


class _Loader(ConfigLoaderImpl):
    """Hands every composition that Hydra or a plugin asks for to our composer."""

    def __init__(self, composer: Composer, checks: bool = False) -> None:
        super().__init__(composer.loader.get_search_path())
        self._composer, self._checks = composer, checks

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *_: Any, **__: Any
    ) -> DictConfig:
        config = self._composer.load(overrides)
        if self._checks:
            single_run(config, "--cfg prints the config of one run")
        return config

    def compute_defaults_list(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode
    ) -> Any:
        choosing, _ = self._composer.split(parse(overrides))
        return super().compute_defaults_list(config_name, choosing, run_mode)


def _errors(results: Sequence[JobReturn]) -> list[BaseException]:
    return [result._return_value for result in results if result.status is JobStatus.FAILED]
