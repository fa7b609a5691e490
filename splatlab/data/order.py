"""The order in which photos were most likely taken."""

import re
from collections.abc import Iterable


def in_counting_order(names: Iterable[str]) -> list[str]:
    """Sorted, with `2.jpg` before `10.jpg`."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))
