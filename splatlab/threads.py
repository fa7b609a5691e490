"""Work that releases the GIL, done in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int = 8,
    ready: Callable[[Item], Result | None] = lambda item: None,  # what it gives needs no thread
) -> Iterator[Result]:
    """The results in order. Only `ahead` are under way at once, which bounds their memory."""
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="ahead")
    pending: deque[Result | Future[Result]] = deque()
    try:
        for item in items:
            result = ready(item)
            pending.append(pool.submit(work, item) if result is None else result)
            if len(pending) > ahead:
                yield _awaited(pending.popleft())
        while pending:
            yield _awaited(pending.popleft())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _awaited(result: Result | Future[Result]) -> Result:
    return result.result() if isinstance(result, Future) else result
