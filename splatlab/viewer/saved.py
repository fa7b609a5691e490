"""`splatlab view`: showing a run or a splat file until Ctrl-C."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from splatlab.data.decode import decode
from splatlab.errors import SplatlabError, require
from splatlab.run.saved_splats import UP_IS_A_GUESS, open_splats
from splatlab.viewer.server import listening, url_of
from splatlab.viewer.subject import Photos, Source, Subject
from splatlab.viewer.tabs import Tabs

log = logging.getLogger(__name__)


def view(
    path: Path,
    overrides: Sequence[str],
    up: Sequence[float] | None,
    host: str,
    port: int | None,
    max_splats: int,
) -> None:
    require(max_splats >= 1, f"--max-splats must be 1 or more, not {max_splats}.")
    with listening(host, port) as server:
        tabs = Tabs(server, max_splats)
        subject = open_subject(path, overrides, up)
        for note in subject.notes:
            log.warning("%s", note)
        with suppress(KeyboardInterrupt):
            log.info("The viewer is at %s (Ctrl-C ends it)", url_of(server))
            while True:
                if tabs.asked.wait(0.5):  # an endless wait may not hear Ctrl-C
                    tabs.serve(subject)


def open_subject(
    path: Path, overrides: Sequence[str] = (), up: Sequence[float] | None = None
) -> Subject:
    saved = open_splats(path, overrides)
    try:
        renderer = saved.renderer()
    except torch.OutOfMemoryError as error:
        raise SplatlabError(
            "The splats do not fit in the GPU's free memory. trainer.accelerator=cpu shows them "
            "without it."
        ) from error
    photos, notes = None, []
    if (scene := saved.scene) is not None:
        grid = saved.run.checkpoint.totals["grid"] if saved.run else 1
        photos = Photos(scene, saved.cameras, lambda i: decode(scene.photos[i].source), grid)
    elif saved.run:
        notes.append(f"No cameras: {saved.why_no_scene}")
    if up is None and not saved.knows_up:
        notes.append(UP_IS_A_GUESS)
    bearings, source = saved.bearings(up), Source(saved, overrides)
    return Subject(str(path), renderer, bearings, photos, saved.step, tuple(notes), source)
