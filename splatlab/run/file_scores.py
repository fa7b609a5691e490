"""The scores of a splat file from any trainer, on a scene's held-out photos."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from splatlab.config.loader import compose
from splatlab.config.schema import RunConfig
from splatlab.data.decode import decode
from splatlab.data.scene import Scene
from splatlab.data.tiles import View, check_grid, largest_grid, make_view
from splatlab.errors import SplatlabError, require
from splatlab.geometry.sampling import thinned
from splatlab.models.splat.evaluation import SplatEvaluator
from splatlab.ops.variants import Op
from splatlab.run.final_scores import FinalScores, with_protocols_photos
from splatlab.splats.formats import read_splats
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.renderer import SplatRenderer
from splatlab.training.device import choose_device, claim_budget, device_name, fresh_gpu
from splatlab.training.prefetch import Prefetcher
from splatlab.training.scenes import open_scene
from splatlab.training.scoring import Scorer, read, unless_masked

log = logging.getLogger(__name__)

_SAMPLED_SPLATS, _SAMPLED_POINTS = 200_000, 2000
_FAR = 2.0  # times the spacing of the sampled points, which is coarser than any trained splats'


def score_file(
    path: Path, overrides: Sequence[str], download: bool = False, name: str | None = None
) -> dict[str, Any]:
    """The file must be in the scene's coordinates. Only its parameters go to the device."""
    require(path.is_file(), f"{path} does not exist.")
    config = with_protocols_photos(compose(overrides))
    require(
        config.data.path is not None,
        f"{path} holds splats alone. Name the scene whose photos score them, with data.path=DIR.",
    )
    device = choose_device(config.trainer.accelerator)
    with fresh_gpu(device):
        final = FinalScores.of(config, device, download)
        scene = open_scene(config.data, device, None)
        log.info("%s", scene.summary())
        require(bool(scene.test_ids), f"{config.data.path} has no held-out photos to score.")
        file = read_splats(path, scene.frame)
        _warn_if_elsewhere(path, file.gaussians, scene)
        is_stated = any(line.startswith("model.antialiased=") for line in overrides)
        antialiased = config.model.antialiased if is_stated else file.antialiased
        log.info(
            "splats   %s, model.antialiased=%s",
            f"{file.gaussians.rows:,}",
            str(antialiased).lower(),
        )
        try:
            evaluator = _evaluator(config, scene, file.gaussians, antialiased, device)
            scores = _scores(config, scene, evaluator, final.scorer(device))
        except torch.OutOfMemoryError as error:
            raise SplatlabError(
                f"{path} does not fit the GPU. Raise data.grid, or set trainer.accelerator=cpu."
            ) from error
    return {
        "steps": None,
        **scores,
        **final.labels(config, scene),
        "file": str(path.absolute()),
        "name": name or path.name,
        "scene": str(Path(str(config.data.path)).expanduser().absolute()),
        "antialiased": antialiased,
        "num_gaussians": file.gaussians.rows,
        "file_bytes": path.stat().st_size,
        "device": device_name(device),
    }


def _evaluator(
    config: RunConfig, scene: Scene, gaussians: Gaussians, antialiased: bool, device: torch.device
) -> SplatEvaluator:
    on_gpu, tile_bytes = device.type == "cuda", SplatRenderer.tile_bytes
    if on_gpu:
        tile_bytes = claim_budget(device, config.data.memory_budget_gib) // 4
    background = config.model.background.settled(scene.has_alpha).evaluation_color
    renderer = SplatRenderer.on(device, gaussians, antialiased, config.kernels, background)
    fused = config.kernels.resolve(on_gpu).loss is Op.cuda
    return SplatEvaluator(replace(renderer, tile_bytes=tile_bytes), gaussians.sh_degree, fused)


def _scores(
    config: RunConfig, scene: Scene, evaluator: SplatEvaluator, scorer: Scorer
) -> dict[str, Any]:
    photos = [scene.photos[i] for i in scene.test_ids]
    for photo in photos:
        check_grid(1, photo.camera, photo.name)
    least = config.data.grid if isinstance(config.data.grid, int) else 1
    grid = max(least, *(evaluator.fitting_grid(photo.camera) for photo in photos))

    def view_of(photo_id: int) -> View:
        camera, pixels = scene.photos[photo_id].camera, decode(scene.photos[photo_id].source)
        return make_view(photo_id, camera, pixels, min(grid, largest_grid(camera)))

    pending = {
        photo.name: unless_masked(scorer.start(evaluator.evaluate(view)), view)
        for photo, view in zip(photos, Prefetcher(view_of, scene.test_ids), strict=True)
    }
    views = {name: read(readings) for name, readings in pending.items()}
    fps = evaluator.frames_per_second([photo.camera for photo in photos], grid)
    return {"mean": scorer.means(views.values()), "views": views, "fps": fps}


def _warn_if_elsewhere(path: Path, gaussians: Gaussians, scene: Scene) -> None:
    if scene.points_are_random:
        return
    points = thinned(scene.points, _SAMPLED_POINTS)
    means = thinned(gaussians.means, _SAMPLED_SPLATS).numpy()
    spacing = np.median(KDTree(points).query(points, k=2)[0][:, 1])
    if np.median(KDTree(means).query(points)[0]) > _FAR * spacing:
        log.warning(
            "The splats of %s are far from the scene's points, so the file is probably of another "
            "scene, or in other coordinates. Nerfstudio and gsplat's example trainer move and "
            "scale a scene unless told not to.",
            path,
        )
