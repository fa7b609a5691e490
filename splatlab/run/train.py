"""One training run: from its config, through Lightning's Trainer, to its folder."""

import logging
import shlex
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.utils import get_method
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment

from splatlab.checkpoint import Checkpoint
from splatlab.config.convert import in_run_folder, instantiate_all, to_yaml
from splatlab.config.saved import as_saved
from splatlab.config.schema import Accelerator, LoggerBackend, ModelKind, RunConfig
from splatlab.errors import SplatlabError, Stopped, require
from splatlab.files import write_file, write_json
from splatlab.models.nerf.module import NerfModule
from splatlab.models.splat.module import SplatModule
from splatlab.models.splat.sharded_module import ShardedModule
from splatlab.run.diagnosis import Diagnosis, diagnose
from splatlab.run.final_scores import FinalScores, with_protocols_photos
from splatlab.run.head_start import meanwhile
from splatlab.run.loggers import RunLogger, new_wandb_id, open_loggers, require_logger
from splatlab.run.provenance import record_start
from splatlab.run.ranks import OtherRanks, Process, follow, joined, lead
from splatlab.run.start import find_start
from splatlab.run.wandb_session import import_wandb
from splatlab.run_folder import RunFolder
from splatlab.splats.formats import write_ply
from splatlab.splats.gaussians import Gaussians
from splatlab.training.callbacks import Checkpoints, Progress, StopRequest
from splatlab.training.device import device_name, fresh_gpu
from splatlab.training.meters import Metrics
from splatlab.training.pictures import render_path
from splatlab.training.profile import Profile
from splatlab.training.run_module import RunModule
from splatlab.training.scenes import with_demo_size
from splatlab.training.scoring import Report, score_views

log = logging.getLogger(__name__)

MODULES: dict[ModelKind, type[RunModule]] = {
    ModelKind.splat: SplatModule,
    ModelKind.nerf: NerfModule,
}

# The viewer is an optional layer above this one, so a run knows it only by name, as a plugin.
_VIEWER = "splatlab.viewer.live.following"
_LONG_RUN_STEPS, _LONG_DEMO_PIXELS = 2000, 5e8  # on a CPU


def train(
    config: RunConfig,
    gaussians: Gaussians | None = None,  # replace the first splats; in the training frame
    callbacks: Sequence[Callback] = (),
    *,
    started: float | None = None,  # the `time.monotonic()` from which `total_seconds` counts
    on_finish: Callable[[RunModule], None] | None = None,  # before its memory is freed
) -> Metrics:
    """Train, and return what `metrics.json` holds.

    On several devices, only the first rank's arguments count, and only it runs the callbacks.
    """
    started = time.monotonic() if started is None else started
    config = with_protocols_photos(config)

    def run_first(process: Process) -> Metrics:
        """A frame of its own, so that nothing holds the run when `fresh_gpu` frees its memory."""
        run = Run(config, process, gaussians, callbacks, started)
        if isinstance(run.module, ShardedModule):
            metrics = lead(run.module, run.train, keeps_splats=on_finish is not None)
        else:
            metrics = run.train()
        if on_finish:
            on_finish(run.module)
        return metrics

    with joined(config.trainer) as process, fresh_gpu(process.device):
        try:
            return follow(process, on_finish) if process.ranks.rank else run_first(process)
        except torch.OutOfMemoryError as error:
            raise SplatlabError(MODULES[config.model.kind].out_of_memory_advice) from error


class Run:
    """Building one writes nothing, so a run that cannot start leaves no folder behind."""

    def __init__(
        self,
        config: RunConfig,
        process: Process,
        gaussians: Gaussians | None,
        callbacks: Sequence[Callback],
        started: float,
    ) -> None:
        self._process, self._started = process, started
        self._start, checkpoint = find_start(config)
        self._callback_states = checkpoint.callbacks if checkpoint else {}
        require_logger(config.logger.backend)
        self._final = FinalScores.of(config, process.device)
        nodes = in_run_folder(config.callbacks, lambda: self.folder.path)
        named = instantiate_all("callbacks", nodes, Callback)
        self._callbacks = [*named.values(), *callbacks]

        _warn_if_slow(config, process.device, checkpoint.steps_done if checkpoint else 0)
        kind = ShardedModule if process.ranks.size > 1 else MODULES[config.model.kind]
        uses_wandb = config.logger.backend is LoggerBackend.wandb
        with meanwhile(import_wandb if uses_wandb else None):  # decoding leaves the GIL free
            self.module = module = kind.from_config(
                process.within_share(config), process.device, checkpoint, gaussians, process.ranks
            )
        self.model = module.model
        # The demo's size is settled now. A rank's share of memory is no setting to save.
        self.config = replace(config, data=replace(config.data, demo=module.config.data.demo))
        module.config = self.config
        self._profile = Profile(module) if config.profile else None
        self._stop = StopRequest()
        self._loggers: list[RunLogger] = []
        self._previews = 0 if config.logger.backend is LoggerBackend.csv else config.logger.renders

    @cached_property
    def folder(self) -> RunFolder:
        return self._start.folder or RunFolder.create_dated()

    def train(self) -> Metrics:
        with self._viewer() as viewers:
            self._callbacks += viewers
            self.module.load_photos()
            folder, metrics = self.folder, None
            with folder.claimed(self._start.may_hold_run):
                try:
                    self._open_folder()
                    with self._stop.listening():
                        metrics = self._finish(self._take_steps())
                finally:
                    for logger in self._loggers:
                        logger.close(metrics)
        log.info("Trained for %.1f s. The run is in %s", metrics["train_seconds"], folder.path)
        if folder.splats.exists():
            log.info("Look at it with: splatlab view %s", shlex.quote(str(folder.path)))
        return metrics

    def _viewer(self) -> AbstractContextManager[list[Callback]]:
        config, module = self.config, self.module
        if not config.viewer:
            return nullcontext([])
        return get_method(_VIEWER)(module, module.meters, config.viewer_host, config.viewer_port)

    def _open_folder(self) -> None:
        config, folder, model, in_place = self.config, self.folder, self.model, self._start.in_place
        options = config.trainer
        results = self._splat_files() + self._picture_files() + [folder.trace] * config.profile
        folder.prepare(results, keep_run=in_place)
        if model.steps_done < options.max_steps:
            folder.mark_unfinished()

        kept_id = config.logger.id if in_place or not config.resume else None
        self.config = self.module.config = as_saved(config, folder, kept_id or new_wandb_id())
        self._checkpoints = Checkpoints(
            self.module,
            folder.checkpoint,
            options.checkpoint_every * options.save,
            options.checkpoint_minutes * options.save,
            self._callbacks,
            self._callback_states,
        )
        write_file(folder.config, to_yaml(self.config))
        if options.save and model.steps_done and not in_place:
            self._checkpoints.try_to_save()  # or a fork, killed early, would restart at step 0

        record_start(folder, device_name(model.device), model.steps_done)
        self._log_settings()
        self._loggers.extend(open_loggers(self.config, folder, model.steps_done))

    def _take_steps(self) -> Metrics:
        """Returns what the profile adds to the metrics."""
        options, module, model = self.config.trainer, self.module, self.model
        profile, has_views = self._profile, model.scene.test_ids
        if options.initial_scores and model.steps_done == 0:
            first = score_views(module, corrections=False, previews=self._previews)
            totals = module.meters.totals
            totals.initial_psnr, totals.initial_ssim = first.mean["psnr"], first.mean["ssim"]
            self._log_scores(first.mean, first.previews)

        keeps_best = any(isinstance(each, CheckpointCallback) for each in self._callbacks)
        self._progress = Progress(
            module,
            every=options.val_check_interval if has_views else 0,
            until=profile.first_step if profile else options.max_steps,
            at_end=keeps_best and bool(has_views),
            previews=self._previews,
            show=self._show_scores,
        )
        ranks = None
        if isinstance(module, ShardedModule):
            ranks = OtherRanks(module, self._stop, options.log_every)
        callbacks = [self._stop, profile, self._checkpoints, *self._callbacks, ranks]
        # Any other callback sees every step, unless it has a `step_interval`.
        others = filter(None, [profile, *self._callbacks, ranks])
        own = (options.log_every, options.val_check_interval, options.checkpoint_every)
        module.train_in_bursts([*own, *(getattr(each, "step_interval", 1) for each in others)])
        try:
            _fit(
                module,
                callbacks=[*filter(None, callbacks), self._progress],
                logger=self._loggers,
                log_every_n_steps=options.log_every,
                profiler=profile.data_wait if profile else None,
                enable_checkpointing=keeps_best,
                default_root_dir=self.folder.path,
            )
        except (SplatlabError, torch.OutOfMemoryError):  # such as a photo that has gone
            if options.save and module.is_worth_saving() and self._checkpoints.try_to_save():
                log.info("Step %d is saved. %s", model.steps_done, self._resume_hint)
            raise
        finally:
            if profile:
                profile.close()

        if self._stop.signal is not None:
            raise self._stopped(is_saved=options.save and self._checkpoints.try_to_save())
        metrics = {}
        if model.steps_done < options.max_steps:
            log.info("A callback has ended the run at step %d.", model.steps_done)
        elif profile:
            with self.folder.writing([self.folder.trace]):
                metrics["profile"] = report = profile.report(self.folder.trace)
            self._log({f"profile/{name}": value for name, value in report.items()})
        return metrics

    def _finish(self, extra_metrics: Metrics) -> Metrics:
        """Score the views, while threads write the checkpoint and the PLY."""
        config, folder, module, model = self.config, self.folder, self.module, self.model
        save, saved, ply = config.trainer.save, None, None
        # Replacing a checkpoint takes twice its room for a while, so then the PLY waits its turn.
        with ThreadPoolExecutor(1 if folder.checkpoint.exists() else 2, "save") as pool:
            if save:
                last = self._checkpoints.snapshot()
                saved = pool.submit(self._checkpoints.try_to_write, last)
            with folder.writing(self._picture_files()):
                if save and config.model.kind is ModelKind.splat:
                    ply = pool.submit(self._write_splats, last)
                try:
                    report, diagnosis = self._score()
                finally:
                    if ply:  # also after an error: only one thread may list the folder's files
                        ply.result()
        require(
            saved is None or saved.result(),
            "The results are written, but the last checkpoint is not. Make room, and finish the "
            f"run with: {folder.resume_command}",
        )
        if self._stop.signal is not None:
            raise self._stopped(is_saved=save)

        closing = self._final.closing_metrics(module, report, diagnosis, folder.splats)
        module.meters.sample_memory()
        metrics = {
            **report.mean,
            **closing,
            **({"scenes": report.scenes} if report.scenes else {}),
            "steps": model.steps_done,
            "total_seconds": time.monotonic() - self._started,
            **asdict(module.meters.totals),
            **module.summary(),
            "pixels_seen": model.pixels_seen,
            "train_views": len(model.scene.train_ids),
            "test_views": len(model.scene.test_ids),
            "device": device_name(model.device),
            "kernels": module.kernels(),
            **extra_metrics,
        }
        write_json(folder.metrics, metrics)
        return metrics

    def _write_splats(self, last: Checkpoint) -> None:
        folder, antialiased = self.folder, self.config.model.antialiased
        with folder.writing(self._splat_files()):
            write_ply(folder.splats, last.gaussians, last.frame, antialiased=antialiased)

    def _score(self) -> tuple[Report, Diagnosis | None]:
        folder = self.folder
        report = self._final.held_out(
            self.module,
            renders=folder.renders if self.config.trainer.save else None,
            previews=self._previews,
            seams=folder.seams,
            worst=folder.seams / "worst.jpg",
        )
        self._log_scores(report.mean, report.previews, self._progress.validated_step)
        return report, None if self._stop.signal else diagnose(self.module, report)

    def _splat_files(self) -> list[Path]:
        return [self.folder.splats, self.folder.splats_offset]

    def _picture_files(self) -> list[Path]:
        folder, scene = self.folder, self.model.scene
        seams = [folder.seams / f"{n}.png" for n in range(2, max(self.module.data.grid, 3) + 1)]
        renders = [render_path(folder.renders, scene.photos[i].name) for i in scene.test_ids]
        return [*seams, folder.seams / "worst.jpg", *renders]

    @property
    def _resume_hint(self) -> str:
        return f"Go on with: {self.folder.resume_command}"

    def _stopped(self, is_saved: bool) -> Stopped:
        assert self._stop.signal is not None
        message = f"Stopped by {self._stop.signal.name} at step {self.model.steps_done}."
        return Stopped(message + f" {self._resume_hint}" * is_saved, self._stop.signal, is_saved)

    def _log(self, values: Mapping[str, float | None]) -> None:
        if known := {name: value for name, value in values.items() if value is not None}:
            for logger in self._loggers:
                row = known | {"pixels_seen": self.model.pixels_seen}
                logger.log_metrics(row, self.model.steps_done)

    def _log_scores(
        self,
        scores: Mapping[str, float | None],
        previews: Mapping[str, np.ndarray],
        validated_step: int | None = None,
    ) -> None:
        """Scores from outside the Trainer. Validation may have logged the raw ones already."""
        logged = ("psnr", "ssim") if validated_step == self.model.steps_done else ()
        self._log({f"val/{name}": value for name, value in scores.items() if name not in logged})
        self._show_scores(scores, previews)

    def _show_scores(
        self, scores: Mapping[str, float | None], previews: Mapping[str, np.ndarray]
    ) -> None:
        step = self.model.steps_done
        if known := [f"{name} {value:.3f}" for name, value in scores.items() if value is not None]:
            log.info("step %d: %s", step, ", ".join(known))
            for logger in self._loggers:
                logger.log_renders(previews, step)

    def _log_settings(self) -> None:
        config, model, ranks = self.config, self.model, self._process.ranks
        rows = {
            **self.module.settings(),
            "device": device_name(model.device),
            **({"ranks": str(ranks)} if ranks.size > 1 else {}),
            "kernels": ", ".join(f"{part} {kind}" for part, kind in self.module.kernels().items()),
            "recipe": f"{config.recipe}, {config.trainer.max_steps:,} steps",
            "out": str(self.folder.path),
        }
        log.info("%s", "\n".join(f"{label:<8} {text}" for label, text in rows.items()))


def _warn_if_slow(config: RunConfig, device: torch.device, steps_done: int) -> None:
    """Before the model is built, since on a CPU the seeds alone can take minutes."""
    if device.type != "cpu" or config.trainer.accelerator is not Accelerator.auto:
        return
    steps = config.trainer.max_steps - steps_done
    if config.data.path is None:
        size = with_demo_size(config.data, device).demo.size
        is_long = size is not None and steps * size**2 >= _LONG_DEMO_PIXELS
    else:
        is_long = steps >= _LONG_RUN_STEPS
    if is_long:
        log.warning(
            "torch finds no GPU, and a CPU may take hours or days for this. `splatlab doctor` "
            "says what is missing. For a rough look, add recipe=demo and a data.downscale that "
            "leaves about 100 pixels a side."
        )


class _Trainer(Trainer):
    @property
    def received_sigterm(self) -> bool:
        """Lightning would leave the loop by an exception. `StopRequest` ends it in order."""
        return False


def _fit(module: RunModule, **options: Any) -> None:
    """Take the steps that remain."""
    model = module.model
    if model.steps_done >= model.schedule.max_steps:
        return
    with _quiet_lightning():
        trainer = _Trainer(
            accelerator=model.device.type,
            devices=[model.device.index] if model.device.type == "cuda" else 1,
            plugins=[LightningEnvironment()],  # or it would take over a Slurm or MPI job
            use_distributed_sampler=False,
            max_steps=model.schedule.max_steps,
            # `Progress` turns validation on for one step at a time, which costs the others least.
            val_check_interval=1,
            check_val_every_n_epoch=None,
            limit_val_batches=0,
            num_sanity_val_steps=0,
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in options["callbacks"]),
            enable_model_summary=False,
            **options,
        )
        trainer.fit(module, datamodule=module.data)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its banners and tips are about settings that a run has made for the user."""
    banners = [f"lightning.{part}.utilities.rank_zero" for part in ("fabric", "pytorch")]
    loggers = [logging.getLogger(name) for name in (*banners, "lightning.pytorch.accelerators")]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    finally:
        for logger in loggers:
            logger.setLevel(logging.NOTSET)
