"""The processes that share a step, and what they can say to each other.

Every rank holds all the splats. They stay identical because each rank applies the same update to
the same sums, and because whatever may differ is settled by one of the calls here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from splatlab.errors import SplatlabError

T = TypeVar("T")

PATIENCE = timedelta(days=7)  # with a rank that lives
_NO_MEMORY = -1  # in place of a size


class LostRank(SplatlabError):
    """Another rank has failed, or cannot be reached."""


class Diverged(SplatlabError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The ranks no longer hold the same model: they differ in {what}. Give them the same "
            "kind of device and the same packages, and resume from the last checkpoint."
        )


class SharedOutOfMemory(torch.OutOfMemoryError):
    """Raised on every rank at once, before anything has changed."""


class Ranks:
    """A process on its own. Connected ranks must all make the same calls in the same order."""

    rank, size = 0, 1
    exchanged_bytes = 0  # the sizes of the buffers that were summed or broadcast
    redoable: type[torch.OutOfMemoryError] = torch.OutOfMemoryError  # a step, on a finer grid

    def shares(self, lists: Sequence[Sequence[T]]) -> Sequence[Sequence[T]]:
        """This rank's items of each list."""
        return lists

    def barrier(self) -> None:
        """Wait for all, however long they take."""

    def maximum(self, *values: int) -> Sequence[int]:
        """Of each value, over the ranks. It does not wait for the device."""
        return values

    def minimum(self, value: int) -> int:
        return -self.maximum(-value)[0]

    def require_same(self, what: str, *values: int) -> None:
        bounds = self.maximum(*values, *(-value for value in values))
        if list(bounds[: len(values)]) != [-bound for bound in bounds[len(values) :]]:
            raise Diverged(what)

    def all_reduce(self, buffer: Tensor) -> None:
        """Sum a contiguous tensor over the ranks, in place. All get the same bits."""

    def sharing_out_of_memory(self) -> AbstractContextManager[None]:
        """For the work before `all_reduce`: a rank that cannot get there tells those that have."""
        return nullcontext()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite tensors of one dtype with the first rank's."""

    def agreed(self, rows: Tensor) -> Tensor:
        """The first rank's choice of `rows [K]`."""
        self.require_same("how many splats they densify", len(rows))
        self.broadcast([rows])
        return rows


ALONE = Ranks()


class ConnectedRanks(Ranks):
    """Over torch's process groups. Unless `nccl` is set, CUDA tensors go through the CPU."""

    redoable = SharedOutOfMemory

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self.nccl: Any = None
        self.rank, self.size = gloo.rank(), gloo.size()

    def __str__(self) -> str:
        return f"{self.size}, through {'gloo' if self.nccl is None else 'NCCL'}"

    def barrier(self) -> None:
        with _noticing_loss():
            dist.monitored_barrier(self._gloo, PATIENCE)

    def shares(self, lists: Sequence[Sequence[T]]) -> Sequence[Sequence[T]]:
        """Dealt out in turn, so that no rank gets only the sky."""
        result, dealt = [], 0
        for items in lists:
            result.append(items[(self.rank - dealt) % self.size :: self.size])
            dealt += len(items)
        return result

    def maximum(self, *values: int) -> Sequence[int]:
        buffer = torch.tensor(values, dtype=torch.int64)
        self._call(dist.all_reduce, buffer, ReduceOp.MAX)
        return buffer.tolist()

    def all_reduce(self, buffer: Tensor) -> None:
        self._announce(buffer.numel())
        self._call(dist.all_reduce, buffer, ReduceOp.SUM)

    @contextmanager
    def sharing_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._announce(_NO_MEMORY)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        sizes = [tensor.numel() for tensor in tensors]
        if not any(sizes):
            return
        buffer = torch.cat([tensor.flatten() for tensor in tensors])
        self._call(dist.broadcast, buffer, 0)
        for tensor, values in zip(tensors, buffer.split(sizes), strict=True):
            tensor.copy_(values.view_as(tensor))

    def close(self) -> None:
        """Drop the connections, which wakes any rank that still waits for this one."""
        if self.nccl is not None:
            self.nccl.abort()  # a shutdown would wait for the others
            dist.destroy_process_group(self.nccl)
        dist.destroy_process_group(self._gloo)
        self._gloo = self.nccl = None

    def _announce(self, size: int) -> None:
        """Buffers of different sizes would crash gloo and hang NCCL."""
        largest, negated_smallest = self.maximum(size, -size)
        if -negated_smallest == _NO_MEMORY:
            raise SharedOutOfMemory
        if -negated_smallest != largest:
            raise Diverged("how many splats they see")

    def _call(self, collective: Callable[..., Any], buffer: Tensor, argument: Any) -> None:
        is_direct = buffer.is_cuda and self.nccl is not None
        staged = buffer if is_direct else buffer.cpu()
        with _noticing_loss():
            collective(staged, argument, group=self.nccl if is_direct else self._gloo)
        if staged is not buffer:
            buffer.copy_(staged)
        self.exchanged_bytes += buffer.nbytes


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank("A rank has died, or no longer answers.") from error
