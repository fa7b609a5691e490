"""A set of splats, as they are optimised and as the Inria PLY stores them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Gaussians(NamedTuple):
    means: Tensor  # [N, 3]
    log_scales: Tensor  # [N, 3]
    quats: Tensor  # [N, 4] wxyz, of any length
    logit_opacities: Tensor  # [N]
    sh_dc: Tensor  # [N, 1, 3]
    sh_rest: Tensor  # [N, (degree + 1)² - 1, 3]; float16 in a compact run

    @property
    def rows(self) -> int:
        return self.means.shape[0]

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.sh_rest.shape[1] + 1) - 1

    def map(self, function: Callable[[Tensor], Tensor]) -> "Gaussians":
        return Gaussians(*map(function, self))

    def widened(self) -> "Gaussians":
        """With `sh_rest` in the type of the other fields."""
        return self._replace(sh_rest=self.sh_rest.to(self.sh_dc.dtype))
