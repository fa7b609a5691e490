"""How splatlab, the 3DGS paper and NerfBaselines each turn a render and its photo into scores."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from splatlab.data.options import SceneOptions
from splatlab.data.scene import Scene
from splatlab.geometry.camera import Box
from splatlab.metrics import EvaluatedView, FrameScores, Layer, RenderedTile
from splatlab.ops.ssim import RADIUS

# Both other protocols take the Mip-NeRF 360 scenes from the dataset's own reduced copies.
_MIPNERF360_FOLDERS = {
    **dict.fromkeys(["bicycle", "flowers", "garden", "stump", "treehill"], "images_4"),
    **dict.fromkeys(["bonsai", "counter", "kitchen", "room"], "images_2"),
}
_TEST_EVERY = 8


class Border(Enum):
    """What an SSIM window sees beyond the edge of the frame."""

    mirrored = "mirrored"
    black = "black"
    left_out = "left_out"  # such a window is not scored


@dataclass(frozen=True)
class ScoreProtocol:
    name: str
    border: Border = Border.mirrored
    rounding: float | None = None  # images become floor(255 x + this) / 255; None keeps floats
    counts_masked: bool = False  # masked pixels are black in both images, instead of left out
    lpips_low: float = -1.0  # LPIPS's network gets black as this, and white as 1
    lpips_net: str | None = None  # the only one that it uses
    sets_photos: bool = False  # it prescribes the split, and the sizes of Mip-NeRF 360's photos
    widest: int | None = None  # it shrinks wider photos to this

    def photo_folder(self, path: str | None) -> str | None:
        """The folder that it takes photos from, if it names one for the scene at `path`."""
        if path is None or not self.sets_photos:
            return None
        return _MIPNERF360_FOLDERS.get(Path(path).expanduser().absolute().name.lower())

    def departures(self, options: SceneOptions, scene: Scene) -> list[str]:
        """What it would do to the photos, where that is not what was done."""
        if not self.sets_photos:
            return []
        found, photos = [], [scene.photos[i] for i in scene.test_ids]
        folder = self.photo_folder(options.path)
        if folder and any(photo.source.color.path.parent.name != folder for photo in photos):
            found.append(f"takes Mip-NeRF 360's scene of this name from {folder}")
        elif options.downscale not in (None, 1) and not folder:
            found.append("does not apply data.downscale")
        if self.widest and any(photo.camera.width > self.widest for photo in photos):
            found.append(f"shrinks photos to a width of {self.widest} px")
        if options.max_width not in (None, self.widest):
            found.append("does not apply data.max_width")
        if any(photo.source.lens.distorts for photo in photos):
            found.append("does not undistort photos")
        if options.test_every != _TEST_EVERY or options.val_every:
            found.append(f"scores every {_TEST_EVERY}th photo, or the scene's own test photos")
        return found

    def sums(self, view: EvaluatedView, layer: Layer) -> tuple[FrameScores, FrameScores]:
        """Those for the PSNR, and those for the SSIM."""
        whole, inside = FrameScores(view.fused), FrameScores(view.fused)
        whole_windows = view.frame.grown(-RADIUS, within=view.frame)
        for tile in view.tiles():
            image, photo = self._seen(tile, layer(tile)), self._seen(tile, tile.photo)
            own, mask = tile.inner, None if self.counts_masked else tile.mask
            if self.border is Border.black:  # the halo keeps this away from a tile's other sides
                image, photo = (F.pad(x, (0, 0, *[RADIUS] * 4)) for x in (image, photo))
                own = Box(*(edge + RADIUS for edge in own))
            whole.add(image, photo, mask, own)
            if self.border is Border.left_out:
                own = tile.own.grown(0, within=whole_windows).relative_to(tile.box)
                inside.add(image, photo, mask, own)
        return whole, inside if self.border is Border.left_out else whole

    def for_lpips(self, tile: RenderedTile, image: Tensor) -> Tensor:
        """One of the tile's images `[H, W, 3]`, in the range that the network is fed."""
        return self._seen(tile, image) * (1 - self.lpips_low) + self.lpips_low

    def _seen(self, tile: RenderedTile, image: Tensor) -> Tensor:
        if self.rounding is not None:
            image = (image * 255 + self.rounding).floor() / 255
        return image if tile.mask is None else image.where(tile.mask[..., None], 0)


SPLATLAB = ScoreProtocol("splatlab")
_3DGS = ScoreProtocol(
    "3dgs",
    Border.black,
    rounding=0.5,
    counts_masked=True,
    lpips_low=0,
    lpips_net="vgg",
    sets_photos=True,
    widest=1600,
)
# It truncates. The margin keeps a photo's own 8-bit values, however a division rounded them.
_NERFBASELINES = ScoreProtocol(
    "nerfbaselines", Border.left_out, rounding=1e-4, counts_masked=True, sets_photos=True
)
PROTOCOLS = {protocol.name: protocol for protocol in (SPLATLAB, _3DGS, _NERFBASELINES)}
