"""What to render, and where to."""

from dataclasses import dataclass
from pathlib import Path

from splatlab.data.finder import READABLE
from splatlab.errors import require

ORBIT, CAPTURE = "orbit", "capture"
VIDEO, STILLS = ".mp4", (".png", ".jpg", ".jpeg")
_UNWRITTEN = {*READABLE, ".gif", ".exr", ".npy", ".mov", ".mkv", ".avi", ".webm"} - {*STILLS}


@dataclass(frozen=True)
class RenderOptions:
    cameras: str = ORBIT  # or CAPTURE, or a camera file
    out: Path | None = None  # a video, one still, or a folder of stills
    frames: int | None = None
    only: int | None = None  # the one frame to render, from 0
    fps: float | None = None  # the camera path's, or 30
    width: int | None = None
    height: int | None = None
    depth: bool = False
    overwrite: bool = False
    panorama: bool = False
    up: tuple[float, ...] | None = None  # of unit length, in the input's coordinates
    dataparser: Path | None = None  # of the Nerfstudio run whose coordinates the cameras are in

    def __post_init__(self) -> None:
        for name in ("frames", "width", "height"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"--{name} must be 1 or more, not {value}.")
        if self.fps is not None:
            require(0.1 <= self.fps <= 1000, f"--fps must be from 0.1 to 1000, not {self.fps:g}.")
        require(
            self.dataparser is None or self.cameras not in (ORBIT, CAPTURE),
            "--dataparser places a camera file: add --cameras camera_path.json.",
        )
        require(
            self._suffix not in _UNWRITTEN,
            f"--out must be a folder or end in .mp4, .png or .jpg, not in {self._suffix}.",
        )
        require(self.only is None or not self.is_video, "--only makes a still: add --out FILE.png.")

    @property
    def is_video(self) -> bool:
        return self._suffix == VIDEO

    @property
    def is_one_still(self) -> bool:
        return self._suffix in STILLS

    @property
    def default_name(self) -> str:
        path = self.cameras if self.cameras in (ORBIT, CAPTURE) else "cameras"
        return path + "-panorama" * self.panorama + "-depth" * self.depth + VIDEO

    @property
    def _suffix(self) -> str:
        return VIDEO if self.out is None else self.out.suffix.lower()
