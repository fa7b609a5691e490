"""Two corrections of colour in one pass over a tile, which spares reading and writing it again."""

from collections.abc import Sequence

from torch import Tensor

from splatlab.corrections.base import Correction, Crop, Pullback
from splatlab.corrections.bilateral_grid import GridCorrection
from splatlab.corrections.camera_response import CameraResponse


class _ResponseThenGrids(Correction):
    def __init__(self, response: CameraResponse, grids: GridCorrection) -> None:
        self._response, self._grids = response, grids

    def apply(self, slot: int, rgb: Tensor, crop: Crop) -> tuple[Tensor, Pullback]:
        return self._grids.apply(slot, rgb, crop, self._response.inputs(slot, rgb, crop))


def passes(corrections: Sequence[Correction]) -> list[Correction]:
    """Whose `apply`, in turn, does what that of `corrections` does."""
    result: list[Correction] = []
    for part in corrections:
        before = result[-1] if result else None
        if (
            isinstance(before, CameraResponse)
            and before.uses_cuda
            and isinstance(part, GridCorrection)
            and part.is_on_lattice
        ):
            result[-1] = _ResponseThenGrids(before, part)
        else:
            result.append(part)
    return result
