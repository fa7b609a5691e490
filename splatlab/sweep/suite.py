"""`+sweeps=suite`, whose `data.path` may name a folder of scenes."""

import logging
from collections.abc import Sequence
from pathlib import Path

from splatlab.config.overrides import parse, quoted
from splatlab.data.readers.detect import read_capture
from splatlab.errors import SplatlabError
from splatlab.run.console import muted

log = logging.getLogger(__name__)


def with_scenes_listed(lines: Sequence[str]) -> list[str]:
    """The overrides, with each folder of scenes replaced by its scenes. Other sweeps' stay."""
    overrides, result = parse(lines), list(lines)
    if not any(o.key_or_group == "sweeps" and o.value() == "suite" for o in overrides):
        return result
    for index, override in enumerate(overrides):
        if override.key_or_group == "data.path" and override.value() is not None:
            is_list = override.is_discrete_sweep()
            paths = override.sweep_iterator() if is_list else [override.value()]
            texts = [getattr(path, "text", str(path)) for path in paths]
            if (scenes := [scene for text in texts for scene in _scenes_at(text)]) != texts:
                result[index] = f"data.path={','.join(map(quoted, scenes))}"
    return result


def _scenes_at(text: str) -> list[str]:
    """A path that leads to no scene stays, so that its job says what is wrong with it."""
    folder = Path(text).expanduser()
    if not folder.is_dir() or _why_no_scene(folder) is None:
        return [text]
    faults = {path: _why_no_scene(path) for path in sorted(folder.glob("[!.]*")) if path.is_dir()}
    if all(faults.values()):
        return [text]
    for path, fault in faults.items():
        if fault:
            log.warning("The suite leaves out %s: %s", path.name, fault)
    return [str(path) for path, fault in faults.items() if fault is None]


def _why_no_scene(folder: Path) -> str | None:
    try:
        with muted():
            read_capture(folder.absolute())
    except (SplatlabError, OSError) as error:
        return str(error)
    return None
