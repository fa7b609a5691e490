"""A stand-in for a CUDA graph on the CPU, with the same rules.

Recording notes each kernel launch and torch op with its host arguments, and changes no tensor.
Replaying repeats that list on the same addresses, and runs none of the recorded Python. A read-back
or an upload while recording is an error, and so is a replay after one of its inputs was freed.
"""

import ctypes
from functools import partial
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from splatlab.ops.kernel import Kernel

_READ_BACKS = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_UPLOADS = {"tensor", "new_tensor", "as_tensor"}
# These wait for the device too, or make cuBLAS allocate a workspace that outlives the graph.
_UNRECORDABLE_OPS = {"_local_scalar_dense", "nonzero", "index", "masked_select", "mm", "bmm"}


class NoTransfers(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        assert name not in _READ_BACKS | _UPLOADS, f"{name} would move data to or from the GPU"
        return func(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    """In place of `splatlab.ops.graphs.Graph`."""

    def __init__(self, work, device, share=None):
        super().__init__()
        self._calls, self._own, self._inputs = [], {}, []
        call, launch = Kernel.__call__, Kernel._launch

        def checked(kernel, *arguments, **options):
            tree_map_only(torch.Tensor, self._note, arguments)
            call(kernel, *arguments, **options)

        def noted(*arguments):
            self._calls.append(partial(launch, *arguments))

        with (
            patch.object(Kernel, "__call__", checked),
            patch.object(Kernel, "_launch", noted),
            NoTransfers(),
            self,
        ):
            self._result = work()

    def replay(self):
        assert not any(ref.expired() for ref in self._inputs), "an input has been freed"
        for storage in self._own.values():
            storage.fill_(0x7F)  # another graph may have used this memory
        for call in self._calls:
            call()
        return self._result

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        assert name not in _UNRECORDABLE_OPS, f"{name} cannot be recorded"
        if func.is_view:
            return func(*args, **kwargs)
        if "empty" in name:
            return self._keep(func(*args, **kwargs))
        fixed_args, fixed_kwargs = tree_map_only(torch.Tensor, self._by_address, (args, kwargs))
        call = partial(func, *fixed_args, **fixed_kwargs)
        if func._schema.is_mutable:
            self._calls.append(call)
            return kwargs.get("out", args[0])
        # Only the result's shape matters, and its inputs are not computed yet.
        on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
        (like,) = tree_leaves(func(*on_meta, **kwargs))
        result = self._keep(torch.empty_like(like, device="cpu"))
        self._calls.append(lambda: result.copy_(call()))
        return result

    def _keep(self, tensor):
        storage = tensor.untyped_storage()
        self._own[storage.data_ptr()] = storage
        return tensor

    def _note(self, tensor):
        storage = tensor.untyped_storage()
        is_input = storage.nbytes() and storage.data_ptr() not in self._own
        if is_input:
            self._inputs.append(StorageWeakRef(storage))
        return is_input

    def _by_address(self, tensor):
        """An alias that, like a graph, does not keep the memory alive."""
        if not self._note(tensor):
            return tensor
        storage = tensor.untyped_storage()
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        flat = torch.frombuffer(memory, dtype=tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
