"""The tiling modes, which differ only in the views that they make of a photo."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from splatlab.data.pixels import Pixels
from splatlab.data.tiles import View, grid_boxes, make_view
from splatlab.geometry.camera import Camera


@dataclass
class Tiling(ABC):
    @abstractmethod
    def views_per_photo(self, grid: int) -> int: ...

    @abstractmethod
    def view(self, photo_id: int, camera: Camera, pixels: Pixels, grid: int, index: int) -> View:
        """A photo's `index`th training sample."""

    def batch_share(self, grid: int) -> float:
        """How many photos the optimizer takes a view for, when it scales its rates."""
        return 1.0


@dataclass
class ExactTiling(Tiling):
    """A photo's tiles add up to its untiled loss and gradient, and one update follows."""

    def views_per_photo(self, grid: int) -> int:
        return 1

    def view(self, photo_id: int, camera: Camera, pixels: Pixels, grid: int, index: int) -> View:
        return make_view(photo_id, camera, pixels, grid)


@dataclass
class PerTileTiling(Tiling):
    """Each tile is a sample of its own, with its cropped camera and its own update."""

    scale_rates: bool = True  # Adam takes a tile for a batch of 1/N² photos

    def batch_share(self, grid: int) -> float:
        return 1 / grid**2 if self.scale_rates else 1.0

    def views_per_photo(self, grid: int) -> int:
        return grid * grid

    def view(self, photo_id: int, camera: Camera, pixels: Pixels, grid: int, index: int) -> View:
        return make_view(photo_id, camera, pixels, 1, grid_boxes(camera, grid)[index])
