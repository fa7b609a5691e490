"""Where a file's coordinates lie in the input's, and the JSON file that records it."""

import json
import logging
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splatlab.errors import SplatlabError
from splatlab.files import replacing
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


def placement_for(frame: WorldFrame) -> Placement:
    """The input's own coordinates, unless the scene is too far from their origin."""
    if np.abs(frame.origin).max() * frame.scale <= _FARTHEST_ORIGIN:
        return Placement()
    digits = math.ceil(math.log10(frame.scale))
    return Placement(tuple(round(float(value), digits) for value in frame.origin))


def save_placement(path: Path, placement: Placement) -> None:
    """Record the placement of the splat file `path`, or remove a record that no longer holds."""
    record = _record_path(path)
    if placement == Placement():
        record.unlink(missing_ok=True)
        return
    with replacing(record) as scratch:
        fields = {"formula": "input = stored * scale + offset", **placement._asdict()}
        scratch.write_text(json.dumps(fields, indent=2) + "\n")
    log.warning("%s cannot hold the scene's own coordinates; %s maps it back.", path, record.name)


def load_placement(path: Path) -> Placement:
    record = _record_path(path)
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


def _record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.offset.json")


def _moved(gaussians: Gaussians, factor: float, shift: np.ndarray) -> Gaussians:
    """Scale, then shift, in float64; the result is float32."""
    means = gaussians.means.double()
    return gaussians._replace(
        means=means * factor + means.new_tensor(shift),
        log_scales=gaussians.log_scales.double() + math.log(factor),
    ).map(lambda values: values.float())
