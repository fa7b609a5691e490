"""The lens of a frame in `transforms.json`, in each tool's way of stating it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from splatlab.data.lens import COLMAP_MODELS, Lens, unsupported_model
from splatlab.data.readers.json_fields import Fields, find, find_flag, find_number
from splatlab.errors import SplatlabError

_DISTORTION_PARAMS = ("k1", "k2", "k3", "k4", "p1", "p2")  # Nerfstudio's order
_TERMS = (*_DISTORTION_PARAMS, "k5", "k6")

LENS_KEYS = frozenset(
    [
        *_TERMS,
        *("camera_model", "model", "is_fisheye", "distortion_params", "fisheye_crop_radius"),
        *("latlong", "equirectangular", "orthographic", "w", "h", "width", "height", "cx", "cy"),
        *("fl_x", "fl_y", "camera_angle_x", "camera_angle_y", "x_fov", "y_fov"),
    ]
)

Sized = Callable[[int, int], Lens]


def read_lens(scopes: Sequence[Fields]) -> Lens | Sized:
    """From the frame's values, and the file's where the frame has none."""
    model, terms = _distortion(scopes)
    sized = _panorama if model == "EQUIRECTANGULAR" else _with_focal(scopes, model, terms)
    width, height = find_number(scopes, "w", "width"), find_number(scopes, "h", "height")
    if width is None and height is None:
        return sized
    if width is None or height is None:
        raise SplatlabError('"w" and "h" must come together')
    return sized(round(width), round(height))


def _panorama(width: int, height: int) -> Lens:
    if abs(width - 2 * height) > 2 + 0.02 * height:
        raise SplatlabError(
            f"a panorama of the whole sphere is twice as wide as high, not {width}×{height}; "
            "pad it, and mask the padding"
        )
    return Lens.panorama(width, height)


def _with_focal(scopes: Sequence[Fields], model: str, terms: dict[str, float]) -> Sized:
    focal_x, focal_y = _focal(scopes, "x"), _focal(scopes, "y")
    if not (focal_x or focal_y):
        raise SplatlabError('no focal length: expected "fl_x" or "camera_angle_x"')
    cx, cy = find_number(scopes, "cx"), find_number(scopes, "cy")
    radius = find_number(scopes, "fisheye_crop_radius") or 0

    def sized(width: int, height: int) -> Lens:
        fx, fy = focal_x and focal_x(width), focal_y and focal_y(height)
        named = {
            "fx": fx or fy or 0.0,
            "fy": fy or fx or 0.0,
            "cx": width / 2 if cx is None else cx,
            "cy": height / 2 if cy is None else cy,
        }
        lens = Lens.from_named(model, width, height, named | terms)
        return replace(lens, circle=radius / lens.fx) if radius > 0 and lens.is_fisheye else lens

    return sized


def _focal(scopes: Sequence[Fields], axis: str) -> Callable[[int], float] | None:
    """The focal length in pixels, as a function of the photo's extent along `axis`."""
    for scope in scopes:
        if focal := find_number([scope], f"fl_{axis}"):
            return lambda extent: focal
        degrees = find_number([scope], f"{axis}_fov") or 0
        if angle := find_number([scope], f"camera_angle_{axis}") or math.radians(degrees):
            if not 1e-9 < angle < math.pi:
                raise SplatlabError(f'"camera_angle_{axis}" is {angle:g}, which is not in radians')
            return lambda extent: extent / 2 / math.tan(angle / 2)
    return None


def is_lens_model(value: object) -> bool:
    """Spectacular AI names the lens under "model", where another file may name its subject."""
    name = str(value).strip().upper()
    return name in COLMAP_MODELS or name == "PERSPECTIVE" or "FISHEYE" in name


def _distortion(scopes: Sequence[Fields]) -> tuple[str, dict[str, float]]:
    scopes = [_with_usual_keys(scope) for scope in scopes]
    terms = {name: find_number(scopes, name) or 0.0 for name in _TERMS}
    model = _model(scopes, has_terms=any(terms.values()))
    if model == "FULL_OPENCV" or terms["k5"] or terms["k6"]:  # OpenCV's k4 to k6 divide
        terms |= {"d1": terms.pop("k4"), "d2": terms.pop("k5"), "d3": terms.pop("k6")}
    return model, terms


def _model(scopes: Sequence[Fields], has_terms: bool) -> str:
    model = str(find(scopes, "camera_model") or "OPENCV").strip().upper()
    if find_flag(scopes, "latlong") or model == "EQUIRECTANGULAR":
        return "EQUIRECTANGULAR"
    if find_flag(scopes, "equirectangular"):
        raise SplatlabError(
            'Instant NGP\'s "equirectangular" is an equal-area map, which is not supported; for an '
            'ordinary panorama, write "camera_model": "EQUIRECTANGULAR"'
        )
    if find_flag(scopes, "orthographic"):
        model = "ORTHOGRAPHIC"
    if find(scopes, "ftheta_p0") is not None:
        model = "FTHETA"
    # Instant NGP takes a fisheye without distortion terms for a pinhole.
    if find_flag(scopes, "is_fisheye") and has_terms and "FISHEYE" not in model:
        model = "OPENCV_FISHEYE"
    if model in ("OPENCV", "PERSPECTIVE"):
        return "OPENCV" if has_terms else "PINHOLE"
    if "?" in COLMAP_MODELS.get(model, "?") or "PRISM" in model:
        raise unsupported_model(model)
    return model


def _with_usual_keys(scope: Fields) -> Fields:
    if is_lens_model(scope.get("model")):
        scope = {"camera_model": scope["model"], **scope}
    params = scope.get("distortion_params")
    if params is None:
        return scope
    if not isinstance(params, list) or len(params) != len(_DISTORTION_PARAMS):
        _model([scope], has_terms=True)  # another lens is the likelier cause
        raise SplatlabError(f'"distortion_params" must be {", ".join(_DISTORTION_PARAMS)}')
    return {**scope, **dict(zip(_DISTORTION_PARAMS, params, strict=True))}
