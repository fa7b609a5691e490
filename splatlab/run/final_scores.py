"""The scores of a finished model, with the labels and the costs that a table needs beside them."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from splatlab.config.schema import RunConfig
from splatlab.data.digest import scene_digest
from splatlab.data.scene import Scene
from splatlab.models.splat.module import SplatModule
from splatlab.run.diagnosis import Diagnosis
from splatlab.run.lpips import Lpips
from splatlab.training.protocols import PROTOCOLS, ScoreProtocol
from splatlab.training.run_module import RunModule
from splatlab.training.scoring import Report, Scorer, best_psnr, score_views

log = logging.getLogger(__name__)


def with_protocols_photos(config: RunConfig) -> RunConfig:
    """Takes the photos that the protocol prescribes, unless the user has chosen others."""
    data, protocol = config.data, PROTOCOLS[config.trainer.protocol]
    if data.downscale is not None or data.max_width is not None:
        return config
    folder = protocol.photo_folder(data.path)
    if folder and data.images is None and Path(str(data.path), folder).expanduser().is_dir():
        data = replace(data, images=folder)
    return replace(config, data=replace(data, max_width=protocol.widest))


@dataclass(frozen=True)
class FinalScores:
    """Made before training, so that missing LPIPS weights stop a run at its start."""

    protocol: ScoreProtocol
    lpips: Lpips | None
    color_corrected: bool
    pose_fitted: bool  # if the run refined its poses

    @classmethod
    def of(cls, config: RunConfig, device: torch.device, download: bool = False) -> Self:
        options = config.trainer
        lpips = Lpips(options.lpips, device, download) if options.lpips else None
        protocol = PROTOCOLS[options.protocol]
        return cls(protocol, lpips, options.color_corrected_scores, options.pose_fitted_scores)

    def scorer(self, device: torch.device) -> Scorer:
        return Scorer(device, self.protocol, self.lpips, self.color_corrected)

    def held_out(self, module: RunModule, fit_poses: bool = False, **options: Any) -> Report:
        """`fit_poses` fits them in any run. `options` are further ones of `score_views`."""
        by_default = None if self.pose_fitted else False
        return score_views(
            module,
            lpips=self.lpips,
            color_corrected=self.color_corrected,
            protocol=self.protocol,
            pose_fitted=fit_poses or by_default,
            **options,
        )

    def labels(self, config: RunConfig, scene: Scene) -> dict[str, Any]:
        """What the scores mean. It warns where they are not what the protocol's name promises."""
        name, departures = self.protocol.name, self.protocol.departures(config.data, scene)
        if self.lpips and self.protocol.lpips_net not in (None, self.lpips.net):
            departures.append(f"takes LPIPS with {self.protocol.lpips_net}")
        if departures:
            log.warning("Unlike these scores, the %s protocol %s.", name, ", and ".join(departures))
        return {
            "protocol": name,
            **({"protocol_departures": departures} if departures else {}),
            "test_set": _test_set(config, scene),
            **({"lpips_net": self.lpips.net} if self.lpips else {}),
        }

    def describe(self, module: RunModule, report: Report, ply: Path | None) -> dict[str, Any]:
        """What a results file holds beside the scores. Call it while nothing else is at work."""
        scene = module.model.scene
        values = self.labels(module.config, scene)
        if worst := report.worst_view:
            values |= {"worst_view": worst, "worst_view_psnr": best_psnr(report.views[worst])}
        if isinstance(module, SplatModule):
            cameras = [scene.photos[i].camera for i in scene.test_ids]
            values["fps"] = module.evaluator().frames_per_second(cameras, module.data.grid)
        if ply and ply.is_file():
            values["file_bytes"] = ply.stat().st_size
        return values

    def closing_metrics(
        self, module: RunModule, report: Report, diagnosis: Diagnosis | None, ply: Path
    ) -> dict[str, Any]:
        """For `metrics.json`. It also tells the user what the scores suggest."""
        metrics = self.describe(module, report, ply)
        data = module.config.data
        if data.path and not data.more_paths:
            with suppress(OSError):  # the photos may have gone since they were loaded
                metrics["scene_digest"] = scene_digest(module.model.scene)
        if diagnosis:
            metrics |= {"train_psnr": diagnosis.train_psnr, "findings": diagnosis.findings}
            for finding in diagnosis.findings:
                log.warning("%s", finding)
        return metrics


def _test_set(config: RunConfig, scene: Scene) -> str:
    """A digest that differs between runs whose scores are not of the same pixels."""
    background = config.model.background.settled(scene.has_alpha).evaluation_color
    facts = [
        (p.name, p.camera.frame, p.source.has_mask, p.source.has_alpha and background)
        for p in (scene.photos[i] for i in scene.test_ids)
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]
