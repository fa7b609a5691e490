"""Which photos are trained on, and which are held out."""

import logging
from collections.abc import Sequence
from pathlib import Path

from splatlab.data.options import SceneOptions
from splatlab.data.readers.capture import Split
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)


def split_photos(
    own: Sequence[Split | None],  # the scene's own split, for each usable photo
    options: SceneOptions,
    where: Path,
    as_released: bool,
) -> tuple[list[int], list[int]]:
    """The indices of the training photos and of the held-out ones."""
    ids, every = range(len(own)), options.test_every
    if every == 0:
        train, test = list(ids), []
    elif any(own):
        train, test = ([i for i in ids if own[i] is part] for part in (Split.train, Split.test))
        if len(train) > 1 and not test and not as_released:
            log.warning("%s has no usable test photo, so data.test_every=%d applies.", where, every)
            train, test = _hold_out(train, every)
    else:
        train, test = _hold_out(ids, every)
    if options.val_every:
        train, test = _hold_out(train, options.val_every)
    if not train:
        raise SplatlabError(
            f"{where}: no photo is left to train on. data.test_every=0 and data.val_every=0 train "
            "on all."
        )
    if not test:
        level = logging.WARNING if every else logging.INFO
        log.log(level, "No photo is held out, so the run will have no scores.")
    return train, test


def _hold_out(ids: Sequence[int], every: int) -> tuple[list[int], list[int]]:
    return [i for place, i in enumerate(ids) if place % every], list(ids[::every])
