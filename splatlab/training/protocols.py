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

# Both other protocols take these Mip-NeRF 360 scenes from the dataset's `images_N`.
_MIPNERF360_DOWNSCALE = {
    **dict.fromkeys(["bicycle", "flowers", "garden", "stump", "treehill"], 4),
    **dict.fromkeys(["bonsai", "counter", "kitchen", "room"], 2),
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
    sets_photos: bool = False  # it prescribes the split, and the sizes of Mip-NeRF 360's photos
    widest: int | None = None  # it shrinks wider photos to this

    def downscale(self, path: str | None) -> int | None:
        """The `data.downscale` that it prescribes for the scene in this folder."""
        if path is None or not self.sets_photos:
            return None
        return _MIPNERF360_DOWNSCALE.get(Path(path).expanduser().absolute().name.lower())

    def departures(self, options: SceneOptions, scene: Scene) -> list[str]:
        """Where the scored photos are not those that it prescribes."""
        found = []
        if (wanted := self.downscale(options.path)) not in (None, options.downscale):
            found.append(f"it takes this scene at data.downscale={wanted}")
        if self.widest and max(photo.camera.width for photo in scene.photos) > self.widest:
            found.append(f"it shrinks photos to {self.widest} px in width")
        if self.sets_photos and (options.test_every != _TEST_EVERY or options.val_every):
            found.append(f"it holds out every {_TEST_EVERY}th photo, or the scene's own test set")
        return found

    def psnr_and_ssim(self, view: EvaluatedView, layer: Layer) -> dict[str, float | None]:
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
        windows = inside if self.border is Border.left_out else whole
        return {"psnr": whole.psnr, "ssim": windows.ssim}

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
    sets_photos=True,
    widest=1600,
)
# It truncates. The margin keeps a photo's own 8-bit values, however a division rounded them.
_NERFBASELINES = ScoreProtocol(
    "nerfbaselines", Border.left_out, rounding=1e-4, counts_masked=True, sets_photos=True
)
PROTOCOLS = {protocol.name: protocol for protocol in (SPLATLAB, _3DGS, _NERFBASELINES)}
