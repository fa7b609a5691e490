"""Bilateral grids for a scene whose photos were cut into several views."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from splatlab.corrections.base import Crop, Pullback, StepEnd
from splatlab.corrections.bilateral_grid import GridConfig, GridCorrection
from splatlab.data.scene import Scene
from splatlab.geometry.camera import Box
from splatlab.ops.camera_response import Inputs


class SharedGrids(GridCorrection):
    """A grid for each photo as it was taken. Each of its views slices its own part."""

    def __init__(
        self,
        scene: Scene,
        config: GridConfig,
        like: Tensor,
        use_cuda: bool,
        tensor_cores: bool = False,
    ) -> None:
        self._shots = scene.train_shots
        self._cuts = [scene.photos[index].cut for index in scene.train_ids]
        self._views: Sequence[int] = ()
        super().__init__(
            self._shots[-1] + 1, config, like.device, like.dtype, use_cuda, tensor_cores
        )

    def begin(self, photo_ids: Sequence[int]) -> None:
        self._views = photo_ids
        super().begin([self._shots[view] for view in photo_ids])

    def step_parameters(self, photo_ids: Sequence[int], end: StepEnd) -> tuple[bytes, Hashable]:
        packed, _ = super().step_parameters([self._shots[view] for view in photo_ids], end)
        cuts = (self._cuts[view] for view in photo_ids)
        return packed, tuple(cut and cut.cell for cut in cuts)

    def apply(
        self, slot: int, rgb: Tensor, crop: Crop, response: Inputs | None = None
    ) -> tuple[Tensor, Pullback]:
        if cut := self._cuts[self._views[slot]]:
            (width, height), box, cell = crop.photo_size, crop.box, cut.cell
            x, y = cell.column * width, cell.row * height
            crop = crop._replace(
                box=Box(box.x0 + x, box.y0 + y, box.x1 + x, box.y1 + y),
                photo_size=(cell.columns * width, cell.rows * height),
            )
        return super().apply(slot, rgb, crop, response)
