"""One training run, from its config to its folder.

metrics = train(compose(["data.path=garden", "trainer.save=false", "logger=csv"]))
"""

import logging
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial

import torch
from lightning import Callback

from splatlab.config.convert import to_yaml
from splatlab.config.saved import as_saved
from splatlab.config.schema import Accelerator, LoggerBackend, RunConfig
from splatlab.errors import SplatlabError, require
from splatlab.files import write_file, write_json
from splatlab.models.splat.build import build_splats
from splatlab.run.models import MODELS
from splatlab.run.provenance import record_start
from splatlab.run.ranks.follower import follow, lead
from splatlab.run.ranks.team import Team, joined
from splatlab.run.start import find_start
from splatlab.run.steps import Steps, preview_count
from splatlab.run.wandb_tracker import WandbTracker, new_run_id
from splatlab.splats.gaussians import Gaussians
from splatlab.training.callbacks.profile import Profile
from splatlab.training.callbacks.validation import log_scores
from splatlab.training.device import fresh_gpu
from splatlab.training.meters import Meters, Metrics, Totals
from splatlab.training.run_folder import RunFolder
from splatlab.training.run_module import RunModule
from splatlab.training.scenes import with_demo_size
from splatlab.training.scoring import score_views
from splatlab.training.trackers import CsvTracker, Trackers

log = logging.getLogger(__name__)

_LONG_RUN_STEPS = 2000


def train(
    config: RunConfig, gaussians: Gaussians | None = None, callbacks: Sequence[Callback] = ()
) -> Metrics:
    """Train, and return what `metrics.json` holds. `gaussians` replace the first splats.

    On several devices, only the first rank's arguments count, and only it runs the callbacks.
    """
    with joined(config.trainer) as team, fresh_gpu(team.device):
        try:
            return _take_part(team, config, gaussians, callbacks)
        except torch.OutOfMemoryError as error:
            raise SplatlabError(MODELS[config.model.kind].out_of_memory) from error


def _take_part(
    team: Team, config: RunConfig, gaussians: Gaussians | None, callbacks: Sequence[Callback]
) -> Metrics:
    """A frame of its own, so that nothing holds the run when `fresh_gpu` frees its memory."""
    if team.strategy is None:
        return Run(config, team, gaussians).train(callbacks)
    try:
        if team.ranks.rank > 0:
            return follow(team)
        run = Run(config, team, gaussians)
        return lead(team, run.config, run.model, partial(run.train, callbacks))
    finally:
        team.strategy.forget_run()


class Run:
    """Building one writes nothing, so a run that cannot start leaves no folder behind."""

    def __init__(self, config: RunConfig, team: Team, gaussians: Gaussians | None = None) -> None:
        self._team, device = team, team.device
        self._start, checkpoint = find_start(config)
        self.config = config = replace(config, data=with_demo_size(config.data, device))
        self.module: RunModule
        if team.strategy is None:
            self.module = MODELS[config.model.kind].build(config, device, checkpoint, gaussians)
        else:
            own = team.within_share(config)
            self.module = build_splats(own, device, checkpoint, gaussians, team.ranks)
        self.model = self.module.model
        if config.profile:
            Profile.check_length(config.trainer.max_steps - self.model.steps_done)
        self.meters = Meters(device, Totals(**checkpoint.totals) if checkpoint else Totals())
        self._tracker = Trackers()

    def train(self, callbacks: Sequence[Callback] = ()) -> Metrics:
        with self._viewer() as viewers:
            self.module.load_photos()
            folder = self._start.folder or RunFolder.create_dated()
            with folder.claimed(self._start.may_hold_run):
                metrics = self._train_in(folder, [*callbacks, *viewers])
        log.info("Trained for %.1f s. The run is in %s", metrics["train_seconds"], folder.path)
        if folder.splats.exists():
            log.info("Look at it with: splatlab view %s", shlex.quote(str(folder.path)))
        return metrics

    def _viewer(self) -> AbstractContextManager[list[Callback]]:
        if not self.config.viewer:
            return nullcontext([])
        from splatlab.viewer.live import following  # needs the `viewer` extra

        return following(self.module, self.meters, self.config.viewer_host, self.config.viewer_port)

    def _train_in(self, folder: RunFolder, callbacks: Sequence[Callback]) -> Metrics:
        metrics = None
        try:
            self._open(folder)
            steps = Steps(
                self.config, self.module, self.meters, self._tracker, folder, self._team.strategy
            )
            is_fork = self.model.steps_done > 0 and not self._start.in_place
            taken = steps.take(callbacks, is_fork)
            scores = self._write_results(folder)  # these may fit where the checkpoint did not
            require(
                taken.is_saved or not self.config.trainer.save,
                "The results are written, but the last checkpoint is not. Make room, and "
                f"finish the run with: {folder.resume_command}",
            )
            metrics = self._metrics(scores) | taken.metrics
            write_json(folder.metrics, metrics)
        finally:
            self._tracker.close(metrics)
        return metrics

    def _open(self, folder: RunFolder) -> None:
        config, model = self.config, self.model
        if not self._start.in_place:
            folder.clear()
        elif model.steps_done < config.trainer.max_steps:
            folder.mark_unfinished()
        folder.remove_partial_files()
        kept_id = config.logger.id if self._start.in_place or not config.resume else None
        self.config = as_saved(config, folder, kept_id or new_run_id())
        write_file(folder.config, to_yaml(self.config))
        record_start(folder, _device_name(model.device), model.steps_done)

        kernels = self.module.kernels()
        rows = {
            **self.module.settings(),
            "device": _device_name(model.device),
            **({"ranks": strategy.describe()} if (strategy := self._team.strategy) else {}),
            "kernels": ", ".join(f"{part} {variant}" for part, variant in kernels.items()),
            "recipe": f"{config.recipe}, {config.trainer.max_steps:,} steps",
            "out": str(folder.path),
        }
        log.info("%s", "\n".join(f"{label:<8} {text}" for label, text in rows.items()))
        self._warn_if_slow()
        self._tracker.members.append(CsvTracker(folder.history, model.steps_done))
        if config.logger.backend is LoggerBackend.wandb:
            self._tracker.members.append(WandbTracker(self.config, folder.path))

    def _warn_if_slow(self) -> None:
        options, model = self.config.trainer, self.model
        fell_back = model.device.type == "cpu" and options.accelerator is Accelerator.auto
        if fell_back and options.max_steps - model.steps_done >= _LONG_RUN_STEPS:
            log.warning(
                "torch finds no GPU, and a CPU may take hours or days for this. `splatlab doctor` "
                "says what is missing. For a rough look, add recipe=demo and a data.downscale that "
                "leaves about 100 pixels a side."
            )

    def _write_results(self, folder: RunFolder) -> Metrics:
        model, save = self.model, self.config.trainer.save
        if save:
            self.module.write_splats(folder.splats)
        report = score_views(
            self.module,
            renders=folder.renders if save else None,
            previews=preview_count(self.config),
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
        }


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
