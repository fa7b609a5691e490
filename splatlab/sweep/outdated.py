"""Jobs that no longer compare with new ones, since their scene or their recipe has changed."""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from splatlab.config.convert import from_plain, read_yaml
from splatlab.data.digest import scene_digest
from splatlab.data.load import load_scene
from splatlab.data.messages import listing
from splatlab.data.options import SceneOptions
from splatlab.errors import SplatlabError
from splatlab.run.console import muted
from splatlab.run_folder import RunFolder
from splatlab.sweep.job_record import FORMAT, NAME, JobRecord

log = logging.getLogger(__name__)


def warn_of_outdated_jobs(jobs: Iterable[Path]) -> None:
    """A scene that does not load says nothing: it may only be out of reach from here."""
    digests: dict[tuple[object, ...], str | None] = {}
    outdated = []
    for run in map(RunFolder, jobs):
        with suppress(OSError, ValueError, KeyError, SplatlabError), muted():
            then = json.loads(run.metrics.read_bytes())["scene_digest"]
            data = from_plain(read_yaml(run.config)).data
            key = tuple(getattr(data, field.name) for field in fields(SceneOptions))
            if key not in digests:
                digests[key] = None
                digests[key] = scene_digest(load_scene(data))
            if digests[key] not in (None, then):
                outdated.append(run.path.name)
    if outdated:
        log.warning(
            "The scene's photos or cameras have changed since these jobs finished, so their scores "
            "are out of date: %s. Run them again with overwrite=true.",
            listing(outdated, 20),
        )


def warn_of_mixed_releases(jobs: Mapping[Path, JobRecord]) -> None:
    """`jobs` are as they were found. `overwrite=true` may since have renewed or removed some."""
    if all(record.format >= FORMAT for record in jobs.values()):
        return
    formats = {job: JobRecord.read(job).format for job in jobs if (job / NAME).exists()}
    old = [job.name for job, format in formats.items() if format < FORMAT]
    if old and len(old) < len(formats):
        log.warning(
            "These jobs have the recipes of release 0.1.0, and the others have today's, which "
            "may train differently: %s. To compare them, run all again with overwrite=true.",
            listing(old, 20),
        )
