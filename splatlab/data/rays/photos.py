"""The training photos of one scene or several, as one run of pixels."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from splatlab.data.decode import decode
from splatlab.data.scene import Scene


class TrainingPhotos:
    """Says where each photo's pixels lie among the pixel ids, and holds none of them."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self.scenes = tuple(scenes)
        self.photos = [scene.photos[index] for scene in scenes for index in scene.train_ids]
        self.cameras = [photo.camera for photo in self.photos]
        self.pixels_of_photo = _ranges([camera.frame.area for camera in self.cameras])
        self.photos_of_scene = _ranges([len(scene.train_ids) for scene in scenes])
        # The views that were cut from one photo share their shot's pose and exposure.
        self.shots_of_scene = _ranges([scene.train_shots[-1] + 1 for scene in scenes])
        self.shots = [
            shots[shot]
            for scene, shots in zip(scenes, self.shots_of_scene, strict=True)
            for shot in scene.train_shots
        ]
        self.pixel_count = self.pixels_of_photo[-1].stop
        # If any photo has a layer, every ray has it.
        self.has_alpha = any(photo.source.has_alpha for photo in self.photos)
        self.has_mask = any(photo.source.has_mask for photo in self.photos)
        self.has_depth = any(photo.source.depth is not None for photo in self.photos)

    def __len__(self) -> int:
        return len(self.photos)

    @property
    def decoded_bytes(self) -> int:
        return self.pixel_count * (4 + self.has_mask + 4 * self.has_depth)

    def blank(self, pixels: int) -> dict[str, Tensor]:
        """Layers that are opaque, unmasked and of unknown depth. `rgba` is 4 bytes in an int32."""
        layers = {"rgba": torch.full((pixels,), -1, dtype=torch.int32)}
        if self.has_depth:
            layers["depth"] = torch.zeros(pixels)
        if self.has_mask:
            layers["mask"] = torch.ones(pixels, dtype=torch.bool)
        return layers

    def decode(self, image_id: int) -> dict[str, Tensor]:
        """The photo, row by row, in the form of `blank`."""
        pixels = decode(self.photos[image_id].source).map(lambda layer: layer.flatten(0, 1))
        layers = self.blank(len(pixels.rgb))
        channels = layers["rgba"][:, None].view(torch.uint8).numpy()  # torch would wake its threads
        channels[:, :3] = pixels.rgb.numpy()
        if pixels.alpha is not None:
            channels[:, 3] = pixels.alpha.numpy()
        given = {"depth": pixels.depth, "mask": pixels.mask}
        return layers | {name: layer for name, layer in given.items() if layer is not None}


def _ranges(sizes: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
