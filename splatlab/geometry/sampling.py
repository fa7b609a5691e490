"""A sample of points, cameras or photos that is enough to judge them all by."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Rows = TypeVar("Rows", bound="Sequence[object] | np.ndarray | Tensor")


def thinned(rows: Rows, most: int) -> Rows:
    """At most `most` of them, evenly spaced from the first."""
    return cast(Rows, rows[:: 1 + len(rows) // most])
