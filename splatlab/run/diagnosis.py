"""What the end of a run should tell: photos that fit badly, and a wide gap to the held-out ones."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch.nn.functional as F
from torch import Tensor

from splatlab.data.messages import counted, listing
from splatlab.data.tiles import View
from splatlab.metrics import corrected
from splatlab.models.splat.module import SplatModule
from splatlab.training.prefetch import Prefetcher
from splatlab.training.run_module import RunModule
from splatlab.training.scoring import CORRECTED, FITTED, LENS, Report, color_fitted, score_views

_LEAST_EPOCHS = 5  # a shorter run fits nothing well, and rendering every photo would slow it
_OUTLIER_DB, _OUTLIER_DEVIATIONS = 4.0, 3.0  # below the median; an outlier exceeds both
_WIDE_GAP_DB = 4.0
_GOOD_DB = 30.0  # a photo that scores this needs no remedy, however well the others fit
_VARYING_STOPS = 0.05
_MOST_EXAMINED = 5
_BLURRED_DETAIL = 0.5  # of the render's, in squared differences between neighbouring pixels
_LOCAL_AREA, _LOCAL_ERROR = 0.15, 0.8  # this share of a photo holds that share of its error
_BLOCKS = 12  # a side


@dataclass(frozen=True)
class Diagnosis:
    train_psnr: float  # the mean, with each photo's own corrections
    findings: list[str]


def diagnose(module: RunModule, held_out: Report) -> Diagnosis | None:
    """None for a NeRF, and for a run too short to judge."""
    if not isinstance(module, SplatModule):
        return None
    model, data, scene = module.model, module.data, module.model.scene
    samples = len(scene.train_ids_by_shot) * data.tiling.views_per_photo(data.grid)
    if model.steps_done * data.batch_size < _LEAST_EPOCHS * samples:
        return None
    cameras = module.refined_cameras()

    def view_of(photo_id: int) -> View:
        view = data.whole_view(photo_id)
        return replace(view, camera=cameras[photo_id]) if cameras else view

    sums = {}
    for view in Prefetcher(view_of, scene.train_ids):
        if view.counts.pixels:
            result = module.evaluate(view)
            is_plain = not result.is_corrected
            sums[view.photo_id] = result.scores if is_plain else result.scores_of(corrected)
    if not (psnrs := {photo_id: frame.psnr for photo_id, frame in sums.items()}):
        return None
    mean = statistics.fmean(psnrs.values())
    findings = [_outliers(module, psnrs, view_of), _gap(module, mean, held_out)]
    return Diagnosis(mean, [finding for finding in findings if finding])


def _outliers(
    module: SplatModule, psnrs: dict[int, float], view_of: Callable[[int], View]
) -> str | None:
    median = statistics.median(psnrs.values())
    deviation = 1.4826 * statistics.median(abs(psnr - median) for psnr in psnrs.values())
    limit = min(median - max(_OUTLIER_DB, _OUTLIER_DEVIATIONS * deviation), _GOOD_DB)
    if not (worst := sorted((i for i in psnrs if psnrs[i] < limit), key=psnrs.__getitem__)):
        return None
    names = [module.model.scene.photos[i].name for i in worst]
    lines = [f"Far below the median of {median:.1f} dB: {counted(len(worst), 'training photo')}."]
    for name, i in zip(names, worst[:_MOST_EXAMINED], strict=False):
        cause = _cause(module, view_of(i), enough=(psnrs[i] + median) / 2)
        lines.append(f"  {name}, {psnrs[i]:.1f} dB. {cause}")
    if others := names[_MOST_EXAMINED:]:
        lines.append(f"  The others are {listing(others, 20)}.")
    return "\n".join(lines)


def _cause(module: SplatModule, view: View, enough: float) -> str:
    """A fit explains the photo if it lifts the PSNR to `enough`."""
    model, config = module.model, module.model.config
    result = module.evaluate(view)
    if result.scores_of(color_fitted(result, model.device)).psnr >= enough:
        remedy = "model.bilagrid=true" if config.exposure else "model.exposure=true"
        remedy = "Leave it out" if config.bilagrid else f"Try {remedy}"
        return f"Its exposure or white balance is probably off. {remedy}."
    moved = module.evaluate(replace(view, camera=module.fitted_camera(view)))
    if moved.scores_of(corrected).psnr >= enough:
        remedy = "Raise model.poses.lr" if config.pose_opt else "Try model.pose_opt=true"
        return f"Its camera pose is probably off. {remedy}."
    rendered = result.stitched(lambda tile: _unmasked(tile.corrected, tile.mask).cpu())
    photo = result.stitched(lambda tile: _unmasked(tile.photo, tile.mask).cpu())
    if _detail(photo) < _BLURRED_DETAIL * _detail(rendered):
        return "It is probably blurred. Leave it out."
    if _is_local(rendered, photo):
        return "One part of it is wrong: something probably moved or came between. Mask that."
    return "It may show what few other photos do, or its camera pose may be far off."


def _gap(module: SplatModule, train_psnr: float, held_out: Report) -> str | None:
    def is_near(psnr: float | None) -> bool:
        return psnr is not None and psnr > min(train_psnr - _WIDE_GAP_DB, _GOOD_DB)

    scores = held_out.mean
    if (psnr := scores["psnr" + LENS]) is None or is_near(psnr):
        return None
    if "psnr" + CORRECTED not in scores:
        scores = scores | score_views(module, color_corrected=True, pose_fitted=False).mean
    corrected_psnr, stops = cast(float, scores["psnr" + CORRECTED]), _exposure_spread(module)
    colors = f"psnr{CORRECTED} is {corrected_psnr:.1f} dB."
    causes = []
    # A colour fit also hides fog, so only the learnt exposures can tell the two apart.
    if stops is not None and stops >= _VARYING_STOPS:
        causes.append(
            f"The photos' exposure varies by ±{stops:.2f} stops, and cannot be known for a "
            f"held-out one: {colors}"
        )
    elif stops is None and is_near(corrected_psnr):
        causes.append(
            f"Either the photos differ in exposure, or floaters fog new views: {colors} Try "
            "model.exposure=true."
        )
    if not (causes and is_near(corrected_psnr)):
        fitted = scores.get(key := f"psnr{FITTED}{CORRECTED}")
        if is_near(fitted) and not is_near(corrected_psnr):
            causes.append(f"The held-out photos' poses are probably off: {key} is {fitted:.1f} dB.")
        else:
            causes.append(
                "The photos probably overlap too little for this many splats, so new views will "
                "show floaters. Add photos, or lower strategy.max_gaussians."
            )
    gap = f"Training photos score {train_psnr:.1f} dB, and held-out ones only {psnr:.1f}."
    return " ".join([gap, *causes])


def _exposure_spread(module: SplatModule) -> float | None:
    """The standard deviation of the learnt gains in stops, if the run learns any."""
    response = module.model.response
    if response is None or not len(response.exposures):
        return None
    return float(response.exposures[:, :3].std(0, correction=0).mean()) / math.log(2)


def _unmasked(image: Tensor, mask: Tensor | None) -> Tensor:
    return image if mask is None else image * mask[..., None]


def _detail(image: Tensor) -> float:
    """Of `[H, W, 3]`."""
    return sum(float(image.diff(dim=axis).square().mean()) for axis in (0, 1))


def _is_local(rendered: Tensor, photo: Tensor) -> bool:
    """Of two images `[H, W, 3]`."""
    errors = F.adaptive_avg_pool2d((rendered - photo).square().mean(-1)[None], _BLOCKS).flatten()
    largest = errors.topk(round(_LOCAL_AREA * len(errors))).values
    return bool(largest.sum() > _LOCAL_ERROR * errors.sum())
