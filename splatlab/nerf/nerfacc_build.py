"""NerfAcc's CUDA extension."""

from functools import cache

from splatlab.ops.extension import Extension

_NERFACC = Extension(
    "nerfacc",
    "0.5.3",
    sources=("csrc/*.cu", "csrc/*.cpp"),
    renames=(("csrc/include/utils_math.cuh", "lerp"),),  # torch 2.13 builds as C++20, which has one
)

load_nerfacc = cache(_NERFACC.load)
nerfacc_status = _NERFACC.status
