"""Runs PyTorch's CPU operators as a GPU's run: later, in the order of a simulated stream, and again in each replay."""

import ctypes
from ctypes import c_size_t

import torch
from simulated_gpu import Stream, driver, made_by
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

ARENA_BYTES = 1 << 26
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class StreamOrder(TorchDispatchMode):
    """Each operator becomes a host function on `stream`. Its results lie in pinned memory, and are zeros until then."""

    def __init__(self):
        super().__init__()
        self.stream = Stream()
        self.failures = []
        self._functions = []
        # It is allocated ahead, since a capture forbids allocating.
        self._free = made_by("cuMemHostAlloc", c_size_t(ARENA_BYTES), 3).value
        self._end = self._free + ARENA_BYTES

    def zeros_like(self, tensor):
        address, self._free = self._free, self._free + (tensor.nbytes // 64 + 1) * 64
        assert self._free <= self._end
        memory = (ctypes.c_byte * max(tensor.nbytes, tensor.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=tensor.dtype)[: tensor.numel()].view(tensor.shape).zero_()

    def upload(self, tensor):
        return self.zeros_like(tensor).copy_(tensor)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        def run():
            return operator(*arguments, **keywords or {})

        if operator.is_view:
            return run()
        assert operator is not torch.ops.aten._local_scalar_dense.default, "the host reads what the stream has not made"
        if operator._schema.is_mutable:
            self._enqueue(run)
            return arguments[0] if operator._schema.returns else None

        # A first run, on whatever the inputs hold now, gives only the shapes of the results.
        results = tree_map_only(torch.Tensor, self.zeros_like, run())

        def fill_results():
            for result, values in zip(tree_leaves(results), tree_leaves(run()), strict=True):
                result.copy_(values)

        if "empty" not in operator.name():
            self._enqueue(fill_results)
        return results

    def _enqueue(self, work):
        def guarded(_):
            try:
                with torch.no_grad():  # The stream's thread does not inherit this.
                    work()
            except Exception as error:
                self.failures.append(error)

        self._functions.append(HostFunction(guarded))
        driver("cuLaunchHostFunc", self.stream.handle, self._functions[-1], None)
