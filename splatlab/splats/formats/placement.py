"""Where a file's coordinates lie in the input's, and the JSON files beside it that record this.

A `Placement` only serves precision, and every reader undoes it. A `Transform` is what the user
asked of an export: the file's coordinates are meant to be the new ones.
"""

import json
import logging
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from splatlab.data.readers.json_file import read_json
from splatlab.errors import SplatlabError
from splatlab.files import replacing, write_json
from splatlab.geometry.alignment import Similarity
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.gaussians import Gaussians

# In training units. Out here 24 bits, as a float or as fixed point, resolve about 1e-5 of one.
_FARTHEST_ORIGIN = 100

log = logging.getLogger(__name__)


class Placement(NamedTuple):
    """input = stored * scale + offset."""

    offset: tuple[float, ...] = (0.0, 0.0, 0.0)
    scale: float = 1.0

    def to_stored(self, gaussians: Gaussians, frame: WorldFrame) -> Gaussians:
        shift = (frame.origin - self.offset) / self.scale
        return _moved(gaussians, 1 / (frame.scale * self.scale), shift)

    def to_training(self, gaussians: Gaussians, frame: WorldFrame) -> Gaussians:
        return _moved(gaussians, frame.scale * self.scale, frame.to_training(np.array(self.offset)))


class Transform(NamedTuple):
    """How an export levelled and scaled a scene."""

    similarity: Similarity  # from the input's coordinates to the export's
    source: WorldFrame  # of the input, by which its scene is recognised
    is_upright: bool


def placement_for(frame: WorldFrame) -> Placement:
    """The input's own coordinates, unless the scene is too far from their origin."""
    if np.abs(frame.origin).max() * frame.scale <= _FARTHEST_ORIGIN:
        return Placement()
    digits = math.ceil(math.log10(frame.scale))
    return Placement(tuple(round(float(value), digits) for value in frame.origin))


def save_placement(path: Path, placement: Placement) -> None:
    """Record the placement of the splat file `path`, or remove a record that no longer holds."""
    record = placement_path(path)
    if placement == Placement():
        record.unlink(missing_ok=True)
        return
    with replacing(record) as scratch:
        fields = {"formula": "input = stored * scale + offset", **placement._asdict()}
        scratch.write_text(json.dumps(fields, indent=2) + "\n")
    log.warning("%s cannot hold the scene's own coordinates; %s maps it back.", path, record.name)


def load_placement(path: Path) -> Placement:
    record = placement_path(path)
    try:
        fields = json.loads(record.read_bytes())
        x, y, z = np.array(fields["offset"], np.float64).reshape(3).tolist()
        scale = float(fields.get("scale", 1))
        if np.isfinite([x, y, z, scale]).all() and scale > 0:
            return Placement((x, y, z), scale)
    except FileNotFoundError:
        return Placement()
    except OSError as error:
        raise SplatlabError(f"Cannot read {record}: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    raise SplatlabError(f'{record} must hold JSON like {{"offset": [x, y, z], "scale": 1}}.')


def save_transform(path: Path, transform: Transform | None) -> None:
    """Record it beside the exported `path`, or remove a record that no longer holds."""
    record = transform_path(path)
    if transform is None:
        record.unlink(missing_ok=True)
        return
    similarity, source, is_upright = transform
    fields = {
        "formula": "exported = scale * rotation @ input + translation",
        "scale": similarity.scale,
        "rotation": similarity.rotation.tolist(),
        "translation": similarity.translation.tolist(),
        "upright": is_upright,
        "input_frame": {"origin": source.origin.tolist(), "scale": source.scale},
    }
    write_json(record, fields)


def load_transform(path: Path) -> Transform | None:
    record = transform_path(path)
    if not record.exists():
        return None
    fields = read_json(record)
    try:
        rotation = Rotation.from_matrix(np.reshape(fields["rotation"], (3, 3))).as_matrix()
        translation = np.array(fields["translation"], np.float64).reshape(3)
        origin = np.array(fields["input_frame"]["origin"], np.float64).reshape(3)
        source = WorldFrame(origin, float(fields["input_frame"]["scale"]))
        if 0 < fields["scale"] < math.inf:
            similarity = Similarity(rotation, translation, fields["scale"])
            return Transform(similarity, source, bool(fields["upright"]))
    except (ValueError, TypeError, KeyError):
        pass
    raise SplatlabError(f"{record} is not as `splatlab export` wrote it. Restore or remove it.")


def placement_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.offset.json")


def transform_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.transform.json")


def _moved(gaussians: Gaussians, factor: float, shift: np.ndarray) -> Gaussians:
    """Scale, then shift, in float64; the result is float32."""
    means = gaussians.means.double()
    return gaussians._replace(
        means=means * factor + means.new_tensor(shift),
        log_scales=gaussians.log_scales.double() + math.log(factor),
    ).map(lambda values: values.float())
