import numpy as np
from PIL import Image

from splatlab.cli import main


def export(path, out, *arguments):
    return main(["export", str(path), f"--out={out}", *map(str, arguments)])


def stills(path, out, *arguments):
    """`[N, H, W, 3]`, in the order of their names."""
    assert main(["render", str(path), f"--out={out}", *map(str, arguments)]) == 0
    return np.stack([Image.open(file) for file in sorted(out.glob("*.png"))])


def psnr(a, b):
    return -10 * np.log10(max(np.square((a.astype(float) - b) / 255).mean(), 1e-10))
