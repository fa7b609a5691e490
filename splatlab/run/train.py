"""One training run, from its config to its folder.

metrics = train(compose(["data.path=garden", "trainer.save=false", "logger=csv"]))
"""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from splatlab.config.convert import to_plain, to_yaml
from splatlab.config.schema import LoggerBackend, RunConfig
from splatlab.errors import SplatlabError, Stopped, require
from splatlab.run.build import choose_device, fresh_gpu, with_demo_size
from splatlab.run.models import MODELS
from splatlab.run.provenance import record_start
from splatlab.run.wandb_tracker import WandbTracker, new_run_id
from splatlab.splats.gaussians import Gaussians
from splatlab.training.callbacks import profile
from splatlab.training.callbacks.checkpoints import Checkpoints
from splatlab.training.callbacks.monitor import Monitor
from splatlab.training.callbacks.stop_request import StopRequest
from splatlab.training.callbacks.validation import Validation, log_scores
from splatlab.training.checkpoint import Checkpoint
from splatlab.training.loop import fit
from splatlab.training.meters import Meters, Totals
from splatlab.training.run_folder import RunFolder, SavedRun, write_file, write_json
from splatlab.training.scoring import score_views
from splatlab.training.trackers import CsvTracker, Trackers

log = logging.getLogger(__name__)

Metrics = dict[str, Any]


def train(
    config: RunConfig, gaussians: Gaussians | None = None, callbacks: Sequence[Callback] = ()
) -> Metrics:
    """Train, and return what `metrics.json` holds. `gaussians` replace the first splats."""
    device = choose_device(config.trainer.accelerator)
    with fresh_gpu(device):
        try:
            return Run(config, device, gaussians).train(callbacks)
        except torch.OutOfMemoryError as error:
            raise SplatlabError(MODELS[config.model.kind].out_of_memory) from error


class Run:
    """Building one writes nothing, so a run that cannot start leaves no folder behind."""

    def __init__(
        self, config: RunConfig, device: torch.device, gaussians: Gaussians | None = None
    ) -> None:
        saved = SavedRun.at(config.resume) if config.resume else SavedRun(None, None)
        self._folder = RunFolder.at(config.out) if config.out else saved.folder
        self._in_place = saved.folder is not None and self._folder == saved.folder
        self._may_hold_run = self._in_place or config.overwrite
        if self._folder is not None:
            if not self._in_place:
                self._folder.check_replaceable(needed=config.model.init_ply)
            self._folder.check_free(self._may_hold_run)

        checkpoint = Checkpoint.read(saved.checkpoint) if saved.checkpoint else None
        if checkpoint is not None:
            steps, last = checkpoint.steps_done, config.trainer.max_steps
            require(steps <= last, f"{config.resume} is at step {steps}, past max_steps={last}.")
            require(
                config.trainer.save or not self._in_place,
                f"With trainer.save=false, the scores in {config.resume} would no longer be those "
                "of its checkpoint. Name another folder with out=.",
            )
            log.info("Resuming %s at step %d.", config.resume, steps)
        elif config.resume:
            log.info("%s stopped before its first checkpoint, and starts again.", config.resume)

        self.config = replace(config, data=with_demo_size(config.data, device))
        self.module = MODELS[config.model.kind].build(self.config, device, checkpoint, gaussians)
        self.model = self.module.model
        if config.profile:
            profile.Profile.check_length(config.trainer.max_steps - self.model.steps_done)
        self.meters = Meters(device, Totals(**checkpoint.totals) if checkpoint else Totals())
        self._tracker = Trackers()
        self._profile: Metrics = {}

    def train(self, callbacks: Sequence[Callback] = ()) -> Metrics:
        self.module.load_photos()
        folder = self._folder or RunFolder.create_dated()
        metrics = None
        with folder.claimed(self._may_hold_run):
            try:
                self._open(folder)
                is_saved = self._fit(folder, callbacks)
                scores = self._write_results(folder)  # these may fit where the checkpoint did not
                require(
                    is_saved or not self.config.trainer.save,
                    "The results are written, but the last checkpoint is not. Make room, and "
                    f"finish the run with resume={shlex.quote(str(folder.path))}",
                )
                metrics = self._metrics(scores)
                write_json(folder.metrics, metrics)
            finally:
                self._tracker.close(metrics)
        log.info("Trained for %.1f s. The run is in %s", metrics["train_seconds"], folder.path)
        return metrics

    def _open(self, folder: RunFolder) -> None:
        config, model = self.config, self.model
        if not self._in_place:
            folder.clear()
        elif model.steps_done < config.trainer.max_steps:
            folder.mark_unfinished()
        folder.remove_partial_files()
        self.config = _as_saved(config, folder, keep_id=self._in_place or not config.resume)
        write_file(folder.config, to_yaml(self.config))
        record_start(folder, _device_name(model.device), model.steps_done)

        kernels = self.module.kernels()
        rows = {
            **self.module.settings(),
            "device": _device_name(model.device),
            "kernels": ", ".join(f"{part} {variant}" for part, variant in kernels.items()),
            "recipe": f"{config.recipe}, {config.trainer.max_steps:,} steps",
            "out": str(folder.path),
        }
        log.info("%s", "\n".join(f"{label:<8} {text}" for label, text in rows.items()))
        self._tracker.members.append(CsvTracker(folder.history, model.steps_done))
        if config.logger.backend is LoggerBackend.wandb:
            self._tracker.members.append(WandbTracker(self.config, folder.path))

    def _fit(self, folder: RunFolder, extra: Sequence[Callback]) -> bool:
        """Take the steps. Returns whether a checkpoint holds the last of them."""
        options, module = self.config.trainer, self.module
        meters, tracker = self.meters, self._tracker
        if options.initial_scores and self.model.steps_done == 0:
            first = score_views(module, corrections=False, previews=self._previews)
            meters.totals.initial_psnr = first.mean["psnr"]
            meters.totals.initial_ssim = first.mean["ssim"]
            log_scores(tracker, self.model, first.mean, first.previews)

        stop, go_on = StopRequest(), f"Go on with resume={shlex.quote(str(folder.path))}"
        periods = (options.checkpoint_every, options.checkpoint_minutes)
        checkpoints = Checkpoints(
            module, meters, folder.checkpoint, to_plain(self.config), *periods
        )
        profiled = profile.Profile(module, meters, folder.trace) if self.config.profile else None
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
            Validation(self.model, meters, tracker, *intervals, self._previews),
        ]
        with stop.listening():
            if options.save and self.model.steps_done and not self._in_place:
                checkpoints.try_to_save()  # or a fork that is killed early would restart at step 0
            try:
                fit(module, callbacks, profiled.data_wait if profiled else None)
            except SplatlabError:  # such as a photo that has gone; the last step is whole
                if options.save and module.is_finite() and checkpoints.try_to_save():
                    log.info("Step %d is saved. %s", self.model.steps_done, go_on)
                raise
            finally:
                if profiled:
                    profiled.close()
            is_saved = options.save and checkpoints.try_to_save()
        if stop.signal is not None:
            message = f"Stopped by {stop.signal.name} at step {self.model.steps_done}."
            raise Stopped(f"{message} {go_on}" if is_saved else message, stop.signal)
        if profiled:
            self._report_profile(profiled.report())
        return is_saved

    def _report_profile(self, report: dict[str, float | None]) -> None:
        log.info("%s", profile.table(report))
        self._tracker.log(self.model.steps_done, {f"profile/{k}": v for k, v in report.items()})
        self._profile = {"profile": report}

    def _write_results(self, folder: RunFolder) -> Metrics:
        model, save = self.model, self.config.trainer.save
        if save:
            self.module.write_splats(folder.splats)
        report = score_views(
            self.module,
            renders=folder.renders if save else None,
            previews=self._previews,
            seams=folder.seams,
            color_corrected=self.config.trainer.color_corrected_scores,
        )
        log_scores(self._tracker, model, report.mean, report.previews)
        return {**report.mean, "scenes": report.scenes} if report.scenes else report.mean

    def _metrics(self, scores: Metrics) -> Metrics:
        model = self.model
        self.meters.sample_memory()
        return {
            **scores,
            "steps": model.steps_done,
            **asdict(self.meters.totals),
            **self.module.summary(),
            "pixels_seen": model.pixels_seen,
            "train_views": len(model.scene.train_ids),
            "test_views": len(model.scene.test_ids),
            "device": _device_name(model.device),
            "kernels": self.module.kernels(),
            **self._profile,
        }

    @property
    def _previews(self) -> int:
        options = self.config.logger
        return options.renders if options.backend is LoggerBackend.wandb else 0


def _as_saved(config: RunConfig, folder: RunFolder, keep_id: bool) -> RunConfig:
    """The config that means the same from any working directory, and names its wandb run."""

    def absolute(path: str | None) -> str | None:
        return None if path is None else str(Path(path).expanduser().absolute())

    more_paths = [str(absolute(path)) for path in config.data.more_paths]
    run_id = config.logger.id if keep_id and config.logger.id else new_run_id()
    return replace(
        config,
        out=str(folder.path),
        resume=None,
        repeat=None,
        overwrite=False,
        data=replace(config.data, path=absolute(config.data.path), more_paths=more_paths),
        model=replace(config.model, init_ply=absolute(config.model.init_ply)),
        logger=replace(config.logger, id=run_id),
    )


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
