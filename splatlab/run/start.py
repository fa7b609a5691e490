"""Where a run writes, and what it goes on from."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from splatlab.checkpoint import Checkpoint
from splatlab.config.schema import RunConfig
from splatlab.data.readers.detect import scene_root
from splatlab.errors import require
from splatlab.run_folder import RunFolder, SavedRun

log = logging.getLogger(__name__)

_SCENE_FOLDERS = re.compile(r"(images|masks|depths?)(_\d+)?|sparse|colmap")


@dataclass(frozen=True)
class Start:
    folder: RunFolder | None  # None: a new one, by date
    in_place: bool  # it goes on in the folder that it resumes
    may_hold_run: bool


def find_start(config: RunConfig) -> tuple[Start, Checkpoint | None]:
    """Raises if the folder is taken, or the checkpoint does not suit. Writes nothing."""
    saved = SavedRun.at(config.resume) if config.resume else SavedRun(None, None)
    folder = RunFolder.at(config.out) if config.out else saved.folder
    in_place = saved.folder is not None and folder == saved.folder
    start = Start(folder, in_place, may_hold_run=in_place or config.overwrite)
    if folder is not None:
        if not in_place:
            keep_out_of_scene(config.data.path, folder.path)
            folder.check_replaceable(needed=config.model.init_ply)
        folder.check_free(start.may_hold_run)

    checkpoint = Checkpoint.read(saved.checkpoint) if saved.checkpoint else None
    if checkpoint is not None:
        steps, last = checkpoint.steps_done, config.trainer.max_steps
        require(steps <= last, f"{config.resume} is at step {steps}, past max_steps={last}.")
        require(
            config.trainer.save or not in_place,
            f"With trainer.save=false, the scores in {config.resume} would no longer be those "
            "of its checkpoint. Name another folder with out=.",
        )
        log.info("Resuming %s at step %d.", config.resume, steps)
    elif config.resume:
        log.info("%s stopped before its first checkpoint, and starts again.", config.resume)
    return start, checkpoint


def keep_out_of_scene(scene: str | None, out: Path | None = None) -> None:
    """`out` may be a folder of its own in the scene's, but only if the user names it."""
    if scene is None:
        return
    root = scene_root(Path(scene).expanduser().resolve())
    if out is None:
        require(
            not Path.cwd().is_relative_to(root),
            "The run's folder would be made inside the scene's. Name another with out=.",
        )
    elif (out := out.expanduser().resolve()).is_relative_to(root):
        require(
            out != root and not _SCENE_FOLDERS.fullmatch(out.relative_to(root).parts[0]),
            f"out={out} would write among the scene's own files. Name another folder.",
        )
