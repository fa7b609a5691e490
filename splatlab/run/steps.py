"""Taking a run's steps, with the callbacks that log, save and validate them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning import Callback

from splatlab.config.convert import to_plain
from splatlab.config.schema import LoggerBackend, RunConfig
from splatlab.distributed.ranks import Diverged
from splatlab.distributed.strategy import TileStrategy
from splatlab.errors import SplatlabError, Stopped
from splatlab.run.ranks.lockstep import Lockstep
from splatlab.training.callbacks import profile
from splatlab.training.callbacks.checkpoints import Checkpoints
from splatlab.training.callbacks.monitor import Monitor
from splatlab.training.callbacks.stop_request import StopRequest
from splatlab.training.callbacks.validation import Validation, log_scores
from splatlab.training.loop import fit
from splatlab.training.meters import Meters, Metrics
from splatlab.training.run_folder import RunFolder
from splatlab.training.run_module import RunModule
from splatlab.training.scoring import score_views
from splatlab.training.trackers import Tracker

log = logging.getLogger(__name__)


class Taken(NamedTuple):
    is_saved: bool  # a checkpoint holds the last step
    metrics: Metrics  # of the profile and the ranks


@dataclass(frozen=True)
class Steps:
    config: RunConfig
    module: RunModule
    meters: Meters
    tracker: Tracker
    folder: RunFolder
    strategy: TileStrategy | None

    def take(self, extra: Sequence[Callback], is_fork: bool) -> Taken:
        options, module, model = self.config.trainer, self.module, self.module.model
        meters, tracker, folder = self.meters, self.tracker, self.folder
        if options.initial_scores and model.steps_done == 0:
            self._score_first()

        stop, go_on = StopRequest(), f"Go on with: {folder.resume_command}"
        periods = (options.checkpoint_every, options.checkpoint_minutes)
        checkpoints = Checkpoints(
            module, meters, folder.checkpoint, to_plain(self.config), *periods
        )
        profiled = profile.Profile(module, meters, folder.trace) if self.config.profile else None
        lockstep = Lockstep(module, stop, tracker, options.log_every) if self.strategy else None
        intervals = (
            options.val_check_interval,
            profiled.first_step if profiled else options.max_steps,
        )
        callbacks = [
            stop,
            Monitor(module, meters, tracker, options.log_every),
            *([profiled] if profiled else []),
            *([checkpoints] if options.save else []),
            *extra,
            *([lockstep] if lockstep else []),
            Validation(model, meters, tracker, *intervals, preview_count(self.config)),
        ]
        with stop.listening():
            if options.save and is_fork:
                checkpoints.try_to_save()  # or a fork that is killed early would restart at step 0
            try:
                fit(module, callbacks, profiled.data_wait if profiled else None, self.strategy)
                metrics = lockstep.finish() if lockstep else {}
            except Diverged:
                raise
            except SplatlabError:  # such as a photo or a rank that has gone
                if options.save and module.is_worth_saving() and checkpoints.try_to_save():
                    log.info("Step %d is saved. %s", model.steps_done, go_on)
                raise
            finally:
                if profiled:
                    profiled.close()
            is_saved = options.save and checkpoints.try_to_save()
        if stop.signal is not None:
            message = f"Stopped by {stop.signal.name} at step {model.steps_done}."
            raise Stopped(f"{message} {go_on}" if is_saved else message, stop.signal)
        if profiled:
            metrics["profile"] = report = profiled.report()
            log.info("%s", profile.table(report))
            tracker.log(model.steps_done, {f"profile/{k}": v for k, v in report.items()})
        return Taken(is_saved, metrics)

    def _score_first(self) -> None:
        first = score_views(self.module, corrections=False, previews=preview_count(self.config))
        self.meters.totals.initial_psnr = first.mean["psnr"]
        self.meters.totals.initial_ssim = first.mean["ssim"]
        log_scores(self.tracker, self.module.model, first.mean, first.previews)


def preview_count(config: RunConfig) -> int:
    return config.logger.renders if config.logger.backend is LoggerBackend.wandb else 0
