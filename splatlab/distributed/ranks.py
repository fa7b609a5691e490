"""The processes that share a step, and what they can say to each other."""

import io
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
_NO_MEMORY = -1  # in place of a count


class LostRank(SplatlabError):
    """Another rank has failed, or cannot be reached."""

    def __init__(self, cause: object = "A rank has died, or no longer answers.") -> None:
        super().__init__(cause)


class Diverged(SplatlabError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The ranks no longer hold the same model: they differ in {what}. Give them the same "
            "kind of device and the same packages, and resume from the last checkpoint."
        )


class SharedError(SplatlabError):
    """Raised on every rank at once, before anything has changed."""


class SharedOutOfMemory(torch.OutOfMemoryError):
    """Raised on every rank at once, before anything has changed."""


class Ranks:
    """A process on its own. Connected ranks must all make the same calls in the same order."""

    rank, size = 0, 1
    sent_bytes = 0  # a buffer that all ranks sum or broadcast counts on the first alone
    redoable: type[torch.OutOfMemoryError] = torch.OutOfMemoryError  # a step, on a finer grid

    def shares(self, lists: Sequence[Sequence[T]], rank: int) -> Sequence[Sequence[T]]:
        """That rank's items of each list."""
        return lists

    def barrier(self) -> None:
        """Wait for all, however long they take."""

    def maximum(self, *values: int) -> Sequence[int]:
        """Of each value, over the ranks. It does not wait for the device."""
        return values

    def minimum(self, value: int) -> int:
        return -self.maximum(-value)[0]

    def of_each(self, value: int) -> Sequence[int]:
        """Every rank's value, in their order."""
        return self.maximum(
            *(value if rank == self.rank else -(2**63) for rank in range(self.size))
        )

    def require_same(self, what: str, *values: int) -> None:
        bounds = self.maximum(*values, *(-value for value in values))
        if list(bounds[: len(values)]) != [-bound for bound in bounds[len(values) :]]:
            raise Diverged(what)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sum tensors over the ranks, in place and in one message. All get the same bits."""

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite tensors of one dtype with those of the rank `source`."""

    def agreed(self, rows: Tensor) -> Tensor:
        """The first rank's choice of `rows [K]`."""
        self.require_same("how many splats they densify", len(rows))
        self.broadcast([rows])
        return rows

    def sharing_out_of_memory(self) -> AbstractContextManager[None]:
        """If a rank runs out of memory in this block, all raise `SharedOutOfMemory`.

        Within it, each message must directly follow an `announce`.
        """
        return nullcontext()

    def announce(self, counts: Sequence[int] | None = None) -> Sequence[int]:
        """Tell each rank that this one has memory, and a count. Returns what each has told it."""
        raise NotImplementedError

    def all_to_all(
        self, sent: Tensor, counts: Sequence[int], into: Tensor, expected: Sequence[int]
    ) -> None:
        """Send `counts[r]` rows to each rank r, and receive `expected[r]`, in the ranks' order."""
        raise NotImplementedError

    def send(self, tensor: Tensor, to: int) -> None:
        """Of a contiguous tensor on the CPU, to that rank's `receive`."""
        raise NotImplementedError

    def receive(self, into: Tensor, source: int) -> None:
        raise NotImplementedError

    def broadcast_bytes(self, data: bytes = b"", source: int = 0) -> bytes:
        """Returns what the rank `source` has passed."""
        (size,) = self.maximum(len(data) if self.rank == source else 0)
        buffer = bytearray(data if self.rank == source else size)
        if size:
            self.broadcast([torch.frombuffer(buffer, dtype=torch.uint8)], source)
        return bytes(buffer)

    def broadcast_value(self, value: Any = None) -> Any:
        """Returns a copy of the first rank's value, which holds tensors and plain types only."""
        torch.save(value, file := io.BytesIO())
        data = self.broadcast_bytes(file.getvalue())
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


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

    def shares(self, lists: Sequence[Sequence[T]], rank: int) -> Sequence[Sequence[T]]:
        """Dealt out in turn, so that no rank gets only the sky."""
        result, dealt = [], 0
        for items in lists:
            result.append(items[(rank - dealt) % self.size :: self.size])
            dealt += len(items)
        return result

    def maximum(self, *values: int) -> Sequence[int]:
        buffer = torch.tensor(values, dtype=torch.int64)
        self._call(dist.all_reduce, [buffer], ReduceOp.MAX)
        return buffer.tolist()

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        self._call(dist.all_reduce, tensors, ReduceOp.SUM)

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        self._call(dist.broadcast, tensors, source)

    @contextmanager
    def sharing_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except SharedOutOfMemory:
            raise
        except torch.OutOfMemoryError:
            self.announce([_NO_MEMORY] * self.size)
        self.announce()

    def announce(self, counts: Sequence[int] | None = None) -> Sequence[int]:
        told, ones = torch.tensor(counts or [0] * self.size), [1] * self.size
        self.all_to_all(told, ones, heard := torch.empty_like(told), ones)
        if _NO_MEMORY in (counts := heard.tolist()):
            raise SharedOutOfMemory
        return counts

    def all_to_all(
        self, sent: Tensor, counts: Sequence[int], into: Tensor, expected: Sequence[int]
    ) -> None:
        row_bytes = sent.shape[1:].numel() * sent.element_size()
        incoming, outgoing = ([row_bytes * rows for rows in each] for each in (expected, counts))
        is_direct = sent.is_cuda and self.nccl is not None
        is_staged = sent.is_cuda and not is_direct
        staged = torch.empty_like(into, device="cpu") if is_staged else into
        target, source = _as_bytes(staged), _as_bytes(sent.cpu() if is_staged else sent)
        group = self.nccl if is_direct else self._gloo
        with _noticing_loss():
            dist.all_to_all_single(target, source, incoming, outgoing, group)
        if is_staged:
            into.copy_(staged)
        self.sent_bytes += row_bytes * (len(sent) - counts[self.rank])

    def send(self, tensor: Tensor, to: int) -> None:
        if tensor.numel():
            with _noticing_loss():
                dist.send(_as_bytes(tensor), to, self._gloo)
            self.sent_bytes += tensor.nbytes

    def receive(self, into: Tensor, source: int) -> None:
        if into.numel():
            with _noticing_loss():
                dist.recv(_as_bytes(into), source, self._gloo)

    def close(self) -> None:
        """Drop the connections, which wakes any rank that still waits for this one."""
        if self.nccl is not None:
            self.nccl.abort()  # a shutdown would wait for the others
            dist.destroy_process_group(self.nccl)
        dist.destroy_process_group(self._gloo)
        self._gloo = self.nccl = None

    def _call(
        self, collective: Callable[..., Any], tensors: Sequence[Tensor], argument: Any
    ) -> None:
        sizes = [tensor.numel() for tensor in tensors]
        if not any(sizes):
            return
        is_one_piece = len(tensors) == 1 and tensors[0].is_contiguous()
        buffer = tensors[0] if is_one_piece else torch.cat([t.flatten() for t in tensors])
        is_direct = buffer.is_cuda and self.nccl is not None
        staged = buffer if is_direct else buffer.cpu()
        with _noticing_loss():
            collective(staged, argument, group=self.nccl if is_direct else self._gloo)
        if staged is not tensors[0]:
            for tensor, values in zip(tensors, staged.flatten().split(sizes), strict=True):
                tensor.copy_(values.view_as(tensor))
        self.sent_bytes += buffer.nbytes * (self.rank == 0)


def _as_bytes(tensor: Tensor) -> Tensor:
    """A view, since gloo and NCCL each lack some dtypes."""
    assert tensor.is_contiguous()  # which says nothing of the stride of a single element
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank from error
