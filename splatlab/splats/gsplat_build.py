"""gsplat's CUDA extension."""

from functools import cache

from splatlab.ops.extension import Extension

_GSPLAT = Extension("gsplat", "1.5.3")

load_gsplat = cache(_GSPLAT.load)
gsplat_status = _GSPLAT.status
