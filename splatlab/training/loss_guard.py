"""Stopping a run whose loss keeps being non-finite."""

import logging
from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from splatlab.data.messages import listing
from splatlab.data.scene import Scene
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)

_BAD_VISITS = 3  # to one photo in a row
_BAD_STEPS = 50  # in a row, on any photos


@dataclass(frozen=True)
class StepRecord:
    step: int  # counts from 0
    photo_ids: tuple[int, ...]
    losses: Tensor  # the terms of the model's `loss_names`, on the device: reading them waits


class LossGuard:
    """The step skips an update whose loss is not finite. This stops a run where that persists."""

    def __init__(self, scene: Scene) -> None:
        self._photos = scene.photos
        self._visits: Counter[int] = Counter()
        self._steps = 0
        self._warned = False

    def observe(self, record: StepRecord, is_finite: bool) -> None:
        if is_finite:
            self._steps = 0
            for photo_id in record.photo_ids:
                self._visits.pop(photo_id, None)
            return
        self._steps += 1
        self._visits.update(set(record.photo_ids))
        worst = max((self._visits[photo_id] for photo_id in record.photo_ids), default=0)
        names = listing(
            [self._photos[i].name for i in record.photo_ids if self._visits[i] == worst]
        )
        place = f" on {names}" if record.photo_ids else ""  # rays come from every photo
        if worst >= _BAD_VISITS or self._steps >= _BAD_STEPS:
            advice = "Check that photo's pose and depth map, or lower model.lr."
            raise SplatlabError(
                f"The loss keeps being non-finite, at step {record.step + 1}{place}. Those updates "
                f"were skipped. {advice if place else 'Lower the learning rates.'}"
            )
        if not self._warned:
            log.warning("Step %d is skipped: no finite loss%s.", record.step + 1, place)
            self._warned = True
