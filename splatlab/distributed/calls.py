"""The first rank decides what all do next, so its callbacks may render or save at any time."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from splatlab.distributed.ranks import LostRank, Ranks, SharedError, SharedOutOfMemory

T = TypeVar("T")


class Calls:
    """Functions that all ranks must run together. Every rank lists the same ones."""

    def __init__(self, ranks: Ranks, *functions: Callable[..., Any]) -> None:
        self._ranks = ranks
        self._functions = {function.__name__: function for function in functions}
        self.is_open = True  # False after a call has broken off, or `end`

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        """On the first rank: run one of them on all. Each gets the arguments as JSON gives them."""
        if not self.is_open:
            raise LostRank
        self.is_open = False
        message = self._ranks.broadcast_bytes(json.dumps([function.__name__, arguments]).encode())
        try:
            result = function(*json.loads(message)[1])
        except (SharedError, SharedOutOfMemory):
            self.is_open = True
            raise
        self.is_open = True
        return result

    def serve(self) -> None:
        """On the other ranks: run what the first one calls, until its `end`."""
        while message := self._ranks.broadcast_bytes():
            name, arguments = json.loads(message)
            with suppress(SharedError, SharedOutOfMemory):  # the first rank deals with these
                self._functions[name](*arguments)

    def end(self) -> None:
        if not self.is_open:
            raise LostRank
        self.is_open = False
        self._ranks.broadcast_bytes()
