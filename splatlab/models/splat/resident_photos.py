"""`data.photos_on_gpu`: the photos have the memory that the splats and tiles leave."""

import logging
from contextlib import suppress

import torch

from splatlab.models.splat.data_module import TileDataModule
from splatlab.models.splat.memory import MemoryPlan
from splatlab.models.splat.model import SplatModel
from splatlab.models.splat.staged_step import tiles_at_once

log = logging.getLogger(__name__)


class ResidentPhotos:
    def __init__(self, model: SplatModel, data: TileDataModule, memory: MemoryPlan | None) -> None:
        self._model, self._data, self._memory = model, data, memory
        self._most_pixels = max(photo.camera.frame.area for photo in data.scene.photos)
        self._have_moved_in = False

    @property
    def have_stayed(self) -> bool:
        """On the GPU, for as long as training needed them."""
        return self._have_moved_in and self._data.wants_photos_on_device

    def move_in(self) -> None:
        data = self._data
        if self._memory is None or not data.wants_photos_on_device or data.has_photos_on_device:
            return
        if self._have_room(self._memory):
            with suppress(torch.OutOfMemoryError):  # the estimate may be wrong
                data.move_photos(self._model.device)
        data.wants_photos_on_device = self._have_moved_in = data.has_photos_on_device
        if not self._have_moved_in:
            log.info("The photos stay in RAM: the GPU's memory has no room for them.")

    def yield_to_splats(self) -> None:
        if self._memory and self._data.has_photos_on_device and not self._have_room(self._memory):
            self._data.evict_photos()

    def leave_room(self) -> bool:
        """Whether they are on the GPU, and more tiles at once would fit beside them."""
        memory = self._memory
        return self._data.has_photos_on_device and (not memory or self._have_room(memory, True))

    def _have_room(self, memory: MemoryPlan, beside_more_tiles: bool = False) -> bool:
        model, state = self._model, self._model.state
        # Without a cap, a round of densification may double the splats.
        splats = state.capacity if model.strategy.max_gaussians else 2 * state.count
        tile = self._most_pixels / self._data.grid**2
        at_once = tiles_at_once(model.kernels, tile, has_spare_memory=beside_more_tiles)
        pixels = min(at_once * tile, self._most_pixels)
        used = splats * (memory.stored_per_splat + memory.working_per_splat)
        return used + pixels * memory.per_pixel + self._data.device_bytes <= memory.budget
