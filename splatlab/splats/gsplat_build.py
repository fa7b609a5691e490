"""gsplat's CUDA extension."""

from functools import cache

from splatlab.ops.extension import Extension

_GSPLAT = Extension(
    "gsplat",
    "1.5.3",
    sources=("csrc/*.cu", "csrc/*.cpp", "ext.cpp"),
    includes=("include", "csrc/third_party/glm"),
    nvcc_flags=("-use_fast_math",),  # as gsplat builds itself
)

load_gsplat = cache(_GSPLAT.load)
gsplat_status = _GSPLAT.status
