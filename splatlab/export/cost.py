"""What an exported file costs in PSNR, on the held-out photos."""

import logging
import math
import statistics
from typing import NamedTuple

import numpy as np

from splatlab.data.decode import decode
from splatlab.data.messages import counted
from splatlab.geometry.camera import Camera
from splatlab.run.saved_splats import SavedSplats
from splatlab.splats.gaussians import Gaussians

log = logging.getLogger(__name__)

_MAX_VIEWS, _MAX_PIXELS = 32, 300_000_000
_CPU_WORK = 1_500_000  # splats and pixels, summed over the views, for each file
_UNCHANGED = 2  # levels of 255
_LEAST_SHARE = 0.01  # of the pixels


class _View(NamedTuple):
    camera: Camera
    photo: np.ndarray  # [H, W, 3] uint8
    mask: np.ndarray  # [H, W] bool


class Yardstick:
    """Photos, and the PSNR that the splats had on them before export.

    After a crop, only the pixels that it left as they were are scored. The missing background
    would otherwise drown every other difference.
    """

    def __init__(self, saved: SavedSplats, ids: list[int], cropped: Gaussians | None) -> None:
        self._saved, self._views = saved, []
        scene, whole = saved.required_scene("--psnr"), saved.renderer()
        part = None if cropped is None else saved.renderer(cropped)
        scores, shares = [], []
        for index in ids:
            camera, pixels = saved.cameras[index], decode(scene.photos[index].source)
            image = whole(camera).rgb
            mask = np.ones(image.shape[:2], bool) if pixels.mask is None else pixels.mask.numpy()
            if part is not None:
                before, image = image.astype(np.int16), part(camera).rgb
                mask = mask & (np.abs(image - before).max(2) <= _UNCHANGED)
            shares.append(mask.mean())
            if mask.any():
                self._views.append(_View(camera, whole.comparable_photo(pixels), mask))
                scores.append(_psnr(image, self._views[-1]))
        self.share = statistics.fmean(shares)
        self.psnr = statistics.fmean(scores) if self.share >= _LEAST_SHARE else None

    @classmethod
    def of(cls, saved: SavedSplats, cropped: Gaussians | None, insist: bool) -> "Yardstick | None":
        """None, with the reason in the log, where PSNR cannot be measured or would take long."""
        if saved.scene is None and not insist:
            if saved.run:
                log.warning("PSNR is not measured. %s", saved.why_no_scene)
            return None
        scene = saved.required_scene("--psnr")
        ids = scene.test_ids or scene.train_ids
        area = max(saved.cameras[index].frame.area for index in ids)
        count = min(len(ids), _MAX_VIEWS, max(1, _MAX_PIXELS // area))
        if saved.device.type == "cpu" and not insist:
            count = min(count, _CPU_WORK // (saved.gaussians.rows + area))
        if not count:
            log.info("PSNR is not measured, as that is slow without a GPU. --psnr measures it.")
            return None
        chosen = [ids[i] for i in np.linspace(0, len(ids) - 1, count).round().astype(int)]
        yardstick = cls(saved, chosen, cropped)
        if yardstick.psnr is None:
            log.info("PSNR is not measured: the crop or the masks leave too few pixels to score.")
            return None
        photos = counted(len(ids), "held-out photo" if scene.test_ids else "training photo")
        log.info(
            "%-8s %.2f dB before export, on %s%s%s",
            "PSNR",
            yardstick.psnr,
            f"{count} of " * (count < len(ids)),
            photos,
            f", in the {yardstick.share:.0%} of pixels that the crop leaves unchanged"
            * (cropped is not None),
        )
        return yardstick

    def cost(self, gaussians: Gaussians) -> float:
        """In dB. The splats are in the run's training coordinates."""
        assert self.psnr is not None
        render = self._saved.renderer(gaussians)
        return self.psnr - statistics.fmean(_psnr(render(v.camera).rgb, v) for v in self._views)


def _psnr(image: np.ndarray, view: _View) -> float:
    errors = np.square(np.subtract(image, view.photo, dtype=np.float32)).sum(2)[view.mask]
    return -10 * math.log10(max(errors.mean(dtype=np.float64) / (3 * 255**2), 1e-10))
