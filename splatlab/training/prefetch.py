"""Loading items in threads, ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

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
        pool = ThreadPoolExecutor(self._ahead, thread_name_prefix="prefetch")
        pending: deque[T | Future[T]] = deque()
        try:
            for key in self._keys:
                item = self._ready(key)
                pending.append(pool.submit(self._load, key) if item is None else item)
                if len(pending) > self._ahead:
                    yield _awaited(pending.popleft())
            while pending:
                yield _awaited(pending.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _awaited(item: T | Future[T]) -> T:
    return item.result() if isinstance(item, Future) else item
