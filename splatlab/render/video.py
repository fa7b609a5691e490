"""MP4 files that browsers play: H.264 in 4:2:0, with the index at the front."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np

from splatlab.errors import SplatlabError, require
from splatlab.files import replacing, writing

_LONGEST_SIDE = 16_384  # of x264
_MOST_BLOCKS = 139_264  # of 16×16 pixels, at H.264's highest level
_BT709 = 1  # FFmpeg's number for those primaries, that curve and that matrix


def check_size(width: int, height: int) -> None:
    require(
        max(width, height) <= _LONGEST_SIDE and -(-width // 16) * -(-height // 16) <= _MOST_BLOCKS,
        f"H.264 cannot hold {width}×{height}: its limit is 35 megapixels, as in 8192×4352, and "
        f"{_LONGEST_SIDE:,} pixels a side. Stills can have any size: --out DIR or --out FILE.png.",
    )
    require(
        width % 2 == height % 2 == 0,
        f"A video needs an even width and height, not {width}×{height}.",
    )


def write_video(
    path: Path, images: Iterable[np.ndarray], size: tuple[int, int], fps: float
) -> None:
    """`images` are `[H, W, 3]` uint8, and are taken one at a time."""
    try:
        import av
    except ImportError as error:
        raise SplatlabError("A video needs PyAV: pip install av. Stills do not.") from error

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(path.absolute()) as scratch,  # FFmpeg would take "a:b.mp4" for a protocol
            av.open(scratch, "w", "mp4", options={"movflags": "+faststart"}) as file,
        ):
            rate = Fraction(fps).limit_denominator(1001)
            stream = file.add_stream("libx264", rate, {"crf": "18"})
            codec = stream.codec_context
            codec.width, codec.height, codec.pix_fmt = *size, "yuv420p"
            codec.color_primaries = codec.color_trc = codec.colorspace = _BT709
            file.start_encoding()
            for image in images:
                frame = av.VideoFrame.from_ndarray(image, format="rgb24")
                file.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
            file.mux(stream.encode())
