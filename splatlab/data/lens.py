"""Cameras with distortion, and the pinhole views that training takes from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from splatlab.data import limits
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Box, Camera

MAX_GROWTH = 0.25  # of the photo's size, on each side: a fisheye's pinhole view has no end
_SLACK = 1e-3  # pixels
_SAME_FOCAL = 0.1  # how far two fits of one lens's focal length may differ, relatively

# COLMAP's models in the order of their ids, with parameters named by their role: k multiplies and
# d divides the radius, p is tangential, s is thin prism, and ? marks a model that we cannot use.
COLMAP_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 d1 d2 d3",
    "FOV": "fx fy cx cy ?",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 k3 k4 k5 k6 p2 p1 sx1 sx2 sy1 sy2",
    "SIMPLE_DIVISION": "f cx cy ?",
    "DIVISION": "fx fy cx cy ?",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "fx fy cx cy ? ?",
    "EQUIRECTANGULAR": "w h",
}


@dataclass(frozen=True)
class Lens:
    """Intrinsics as a capture states them. Pixel coordinates follow `geometry.camera`."""

    model: str
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    terms: tuple[tuple[str, float], ...] = ()  # the distortion terms that are not zero
    circle: float | None = None  # the radius at which a fisheye's picture ends, in focal lengths

    @classmethod
    def panorama(cls, width: int, height: int) -> Self:
        """The whole sphere, with +z at the centre. Focal lengths are in pixels a radian."""
        named = {"fx": width / math.tau, "fy": height / math.pi, "cx": width / 2, "cy": height / 2}
        return cls.from_named("EQUIRECTANGULAR", width, height, named)

    @classmethod
    def from_named(cls, model: str, width: int, height: int, named: Mapping[str, float]) -> Self:
        """From parameters named as in `COLMAP_MODELS`. Errors leave the place to the caller."""
        terms = dict(named)
        if "f" in terms:
            terms["fx"] = terms["fy"] = terms.pop("f")
        if not all(abs(value) < 1e12 for value in terms.values()):
            raise SplatlabError("the camera has a parameter that is not a finite number")
        fx, fy, cx, cy = (terms.pop(name) for name in ("fx", "fy", "cx", "cy"))
        if not (0 < width < 2**31 and 0 < height < 2**31):
            raise SplatlabError(f"the camera's size is {width}×{height}")
        if min(fx / width, fy / height) < 0.01:  # a view 178° wide: not in pixels, or damaged
            raise SplatlabError(f"the focal length is {min(fx, fy):g} pixels for {width}×{height}")
        nonzero = tuple(sorted((name, value) for name, value in terms.items() if value))
        return cls(model, width, height, fx, fy, cx, cy, nonzero)

    @classmethod
    def from_colmap(cls, model: str, width: int, height: int, params: Sequence[float]) -> Self:
        names = COLMAP_MODELS.get(model, "?").split()
        if "?" in names:
            raise unsupported_model(model)
        if len(params) != len(names):
            raise SplatlabError(f"{model} takes {len(names)} parameters, not {len(params)}")
        if model == "EQUIRECTANGULAR":
            return cls.panorama(width, height)
        return cls.from_named(model, width, height, dict(zip(names, params, strict=True)))

    def to_colmap(self) -> tuple[str, list[float]]:
        """Its model and parameters: if it has more terms than that takes, the nearest model's."""
        if self.is_panorama:
            return self.model, [self.width, self.height]
        named = {"fx": self.fx, "fy": self.fy, "cx": self.cx, "cy": self.cy, **dict(self.terms)}
        if self.fx == self.fy:
            named["f"] = self.fx

        def misfit(model: str) -> tuple[bool, int]:
            names = COLMAP_MODELS[model].split()
            return names[0] not in named, sum(term not in names for term, _ in self.terms)

        fisheyes = ("OPENCV_FISHEYE", "THIN_PRISM_FISHEYE")
        wider = fisheyes if self.is_fisheye else ("OPENCV", "FULL_OPENCV")
        model = min((self.model, *wider), key=misfit)
        return model, [named.get(name, 0.0) for name in COLMAP_MODELS[model].split()]

    @property
    def is_fisheye(self) -> bool:
        return "FISHEYE" in self.model

    @property
    def is_panorama(self) -> bool:
        return self.model == "EQUIRECTANGULAR"

    @property
    def distorts(self) -> bool:
        return bool(self.terms) or self.is_fisheye

    def resized(self, width: int, height: int) -> Self:
        sx, sy = width / self.width, height / self.height
        fx, fy, cx, cy = self.fx * sx, self.fy * sy, self.cx * sx, self.cy * sy
        return replace(self, width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)

    def undistorted(self, cam_to_world: np.ndarray) -> Camera:
        """The pinhole camera of the pixels in `valid_box`."""
        whole = Camera(self.width, self.height, self.fx, self.fy, self.cx, self.cy, cam_to_world)
        return whole.cropped(valid_box(self))

    def distort(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the photo shows what a pinhole of equal focal length and centre sees at (x, y)."""
        u, v = (x - self.cx) / self.fx, (y - self.cy) / self.fy
        if self.is_fisheye:
            radius = np.maximum(np.hypot(u, v), 1e-12)
            shrink = np.arctan(radius) / radius
            u, v = u * shrink, v * shrink
        return self._to_pixels(u, v)

    def project(self, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, ...]:
        """Where a fisheye or panorama shows directions in the camera's frame, and if it does."""
        if self.is_panorama:
            longitude, latitude = np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))
            seen = np.ones(longitude.shape, bool)
            return longitude * self.fx + self.cx, latitude * self.fy + self.cy, seen
        sideways = np.maximum(np.hypot(x, y), 1e-12)
        angle = np.arctan2(sideways, z)
        with np.errstate(all="ignore"):
            column, row = self._to_pixels(x * angle / sideways, y * angle / sideways)
            seen = (column >= 0) & (column <= self.width) & (row >= 0) & (row <= self.height)
            return column, row, seen & (angle <= _widest_angle(self)) & self.in_circle(column, row)

    def in_circle(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        radius = np.hypot((x - self.cx) / self.fx, (y - self.cy) / self.fy)
        return radius <= (self.circle or math.inf)

    def radius_at(self, angle: float) -> float:
        """How far from its centre a fisheye shows that angle off its axis, in focal lengths."""
        angle = min(angle, _widest_angle(self))
        return float(angle * (1 + self._series("k", np.array(angle**2))))

    def _to_pixels(self, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        r2 = u * u + v * v
        radial = (1 + self._series("k", r2)) / (1 + self._series("d", r2))
        ud, vd = u * radial, v * radial
        if self.model == "RAD_TAN_THIN_PRISM_FISHEYE":  # its other terms follow the radial ones
            u, v, r2 = ud, vd, ud * ud + vd * vd
        p1, p2 = (dict(self.terms).get(name, 0.0) for name in ("p1", "p2"))
        ud = ud + 2 * p1 * u * v + p2 * (r2 + 2 * u * u) + self._series("sx", r2)
        vd = vd + 2 * p2 * u * v + p1 * (r2 + 2 * v * v) + self._series("sy", r2)
        return ud * self.fx + self.cx, vd * self.fy + self.cy

    def _series(self, letter: str, r2: np.ndarray) -> np.ndarray | float:
        return sum(value * r2 ** int(name[-1]) for name, value in self.terms if name[:-1] == letter)


def physical_cameras(trained: Sequence[Lens], others: Sequence[Lens]) -> dict[Lens, int]:
    """Number the cameras that took these photos, given each photo's lens.

    Where most training photos have intrinsics of their own, as COLMAP fits them by default, the
    same size and about the same focal length mean the same camera.
    """
    is_per_photo = 2 * len(set(trained)) > len(trained)
    firsts: list[Lens] = []
    ids: dict[Lens, int] = {}
    for lens in dict.fromkeys([*trained, *others]):
        alike = (i for i, first in enumerate(firsts) if _is_alike(lens, first))
        ids[lens] = next(alike, len(firsts)) if is_per_photo else len(firsts)
        if ids[lens] == len(firsts):
            firsts.append(lens)
    return ids


def _is_alike(a: Lens, b: Lens) -> bool:
    same_kind = (a.width, a.height, a.is_fisheye) == (b.width, b.height, b.is_fisheye)
    return same_kind and math.isclose(a.fx, b.fx, rel_tol=_SAME_FOCAL)


def unsupported_model(model: str) -> SplatlabError:
    return SplatlabError(
        f"the camera model {model[:40]} is not supported; export undistorted photos with PINHOLE "
        "cameras (`colmap image_undistorter` does)"
    )


@lru_cache(maxsize=2**10)
def _widest_angle(lens: Lens) -> float:
    """Off a fisheye's axis, up to where its polynomial flattens out or turns back."""
    angles = np.linspace(0, math.pi, 1801)
    radii = angles * (1 + lens._series("k", angles**2))
    flat = np.flatnonzero(np.diff(radii) < 0.1 * angles[1])
    return float(angles[flat[0] if len(flat) else -1])


@lru_cache(maxsize=2**16)
def valid_box(lens: Lens) -> Box:
    """The pinhole view's extent, such that every pixel in it has a source in the photo.

    It is in the photo's pixel coordinates, and reaches past the photo for a barrel lens.
    """
    if not lens.distorts:
        return Box(0, 0, lens.width, lens.height)
    with np.errstate(all="ignore"):
        (x0, x1), (y0, y1) = _reach(lens, axis=0), _reach(lens, axis=1)
        box = Box(x0, y0, x1, y1)
        while 4 * box.width >= lens.width and 4 * box.height >= lens.height:
            excess = _excess(lens, box)
            if not excess.any():
                return box
            # Part of the way only, since moving one edge relieves its neighbours' corners too.
            left, top, right, bottom = (math.ceil(pixels / 3) for pixels in excess)
            box = Box(box.x0 + left, box.y0 + top, box.x1 - right, box.y1 - bottom)
    raise SplatlabError(f"its {lens.model} camera distorts too much to leave a usable picture")


def _reach(lens: Lens, axis: int) -> tuple[int, int]:
    """The pixels that have a source, along the row or column through the principal point."""
    extent = (lens.width, lens.height)[axis]
    margin = min(int(MAX_GROWTH * extent), (limits.MAX_SIDE - extent) // 2)
    along = np.arange(-margin, extent + margin) + 0.5
    x, y = (along, np.array([lens.cy])) if axis == 0 else (np.array([lens.cx]), along)
    sources = lens.distort(x, y)[axis]
    inside = along[(sources > 0.5 - _SLACK) & (sources < extent - 0.5 + _SLACK)]
    return (math.floor(inside[0]), math.ceil(inside[-1])) if len(inside) else (0, 0)


def _excess(lens: Lens, box: Box) -> np.ndarray:
    """How far the left, top, right and bottom edges of `box` reach outside the photo, in pixels."""
    xs = np.linspace(box.x0 + 0.5, box.x1 - 0.5, 33)
    ys = np.linspace(box.y0 + 0.5, box.y1 - 0.5, 33)
    x, y = lens.distort(xs[None], ys[:, None])
    beyond = (0.5 - x[:, 0], 0.5 - y[0], x[:, -1] - lens.width + 0.5, y[-1] - lens.height + 0.5)
    excess = np.array([edge.max() for edge in beyond]) - _SLACK

    # Far from the centre a polynomial turns back, and would show the same pixels twice.
    dx, dy = np.diff(x, axis=1), np.diff(y, axis=0)
    shear = np.diff(y, axis=1)[1:] * np.diff(x, axis=0)[:, 1:]
    sound = (dx[1:] >= 0) & (dy[:, 1:] >= 0) & (dx[1:] * dy[:, 1:] >= shear)
    halves = (sound[:, :16], sound[:16], sound[:, 16:], sound[16:])
    folded = ~np.array([half.all() for half in halves])
    stride = np.array([box.width, box.height] * 2) / 16
    return np.where(folded | np.isnan(excess), stride, excess.clip(0, stride))


@lru_cache(maxsize=2)
def source_map(lens: Lens) -> np.ndarray:
    """For each pixel of `valid_box`, its source's array position (x, y): `[2, H, W]` float32."""
    box = valid_box(lens)
    xs = np.arange(box.x0, box.x1, dtype=np.float32) + 0.5
    ys = np.arange(box.y0, box.y1, dtype=np.float32) + 0.5
    positions = np.empty((2, box.height, box.width), np.float32)
    for top in range(0, box.height, 32):  # in strips, which stay in the processor's cache
        rows = slice(top, top + 32)
        positions[0, rows], positions[1, rows] = lens.distort(xs[None], ys[rows, None])
    positions -= 0.5
    return positions
