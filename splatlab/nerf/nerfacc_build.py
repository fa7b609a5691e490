"""NerfAcc's CUDA extension."""

from functools import cache

from splatlab.ops.extension import Extension

_NERFACC = Extension("nerfacc", "0.5.3")

load_nerfacc = cache(_NERFACC.load)
nerfacc_status = _NERFACC.status
