"""Loading items in threads, ahead of their use."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from splatlab.threads import map_ahead

T = TypeVar("T")
AHEAD = 3


class Prefetcher(Generic[T]):
    """Yields `load(key)` in order, `ahead` keys early. Its threads share the one photo cache."""

    def __init__(
        self,
        load: Callable[[int], T],
        keys: Sequence[int],
        ahead: int = AHEAD,
        ready: Callable[[int], T | None] = lambda key: None,  # what it gives needs no thread
    ) -> None:
        self._load, self._keys, self._ahead, self._ready = load, keys, ahead, ready

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[T]:
        return map_ahead(self._load, self._keys, self._ahead, self._ready)
