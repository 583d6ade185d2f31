"""Streams, events, graphs and memory of the simulated CUDA driver."""

import ctypes
import os
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import torch

assert not torch.cuda.is_available()  # asked first, so that PyTorch never meets the simulated driver
library = ctypes.CDLL(os.environ["SIMULATED_DRIVER"])


def driver(name, *arguments):
    assert getattr(library, f"{name}_v2" if hasattr(library, f"{name}_v2") else name)(*arguments) == 0


def made_by(name, *arguments):
    handle = c_void_p()
    driver(name, byref(handle), *arguments)
    return handle


driver("cuInit", 0)
driver("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))

# Allocated ahead, as PyTorch's are: a capture forbids allocating.
BLOCK_BYTES = 1 << 16
pinned_blocks = iter([made_by("cuMemHostAlloc", c_size_t(BLOCK_BYTES), 3).value for _ in range(1000)])


class Pinned(torch.Tensor):
    """Stands for a CUDA tensor, which PyTorch cannot make on this driver."""

    def new_empty(self, shape):
        return pinned(torch.full(shape, 12345.0, dtype=self.dtype))


def pinned(values):
    values = torch.as_tensor(values)
    assert values.nbytes <= BLOCK_BYTES
    memory = (ctypes.c_byte * values.nbytes).from_address(next(pinned_blocks))
    return torch.frombuffer(memory, dtype=values.dtype).view(values.shape).copy_(values).as_subclass(Pinned)


def pinned_bytes():
    """All that is pinned in this process."""
    library.hostmoeSimulatedPinnedBytes.restype = c_size_t
    return library.hostmoeSimulatedPinnedBytes()


@contextmanager
def refusing_copies(longer_than):
    library.hostmoeSimulatedLimitCopies(c_size_t(longer_than))
    try:
        yield
    finally:
        library.hostmoeSimulatedLimitCopies(c_size_t(-1))


def synchronize():
    """Waits for every stream. So does each allocation, be it a DeviceArray or hostmoe's first call of a size."""
    driver("cuCtxSynchronize")


class Event:
    """In a capture, waiting for one brings the waiting stream into the capture, which it must rejoin."""

    def __init__(self):
        self.handle = made_by("cuEventCreate", 2)

    def record(self, stream):
        driver("cuEventRecord", self.handle, stream.handle)

    def wait(self, stream):
        driver("cuStreamWaitEvent", stream.handle, self.handle, 0)

    def query(self):
        return library.cuEventQuery(self.handle) == 0

    def synchronize(self):
        driver("cuEventSynchronize", self.handle)


LEGACY_DEFAULT, PER_THREAD_DEFAULT = 0, 2


class Stream:
    """A new stream that ignores the default one, as PyTorch's do, or else the stream with that handle."""

    def __init__(self, handle=None):
        self.handle = made_by("cuStreamCreate", 1) if handle is None else c_void_p(handle)
        self.cuda_stream = self.handle.value or 0

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def is_capturing(self):
        status = ctypes.c_int()
        driver("cuStreamIsCapturing", self.handle, byref(status))
        return status.value != 0

    def copy(self, to, source):
        addresses = c_uint64(to.data_ptr()), c_uint64(source.data_ptr())
        driver("cuMemcpyAsync", *addresses, c_size_t(source.nbytes), self.handle)

    def synchronize(self):
        driver("cuStreamSynchronize", self.handle)

    @contextmanager
    def held(self):
        """Nothing that is enqueued meanwhile runs before the block ends."""
        flag = pinned(torch.zeros(1, dtype=torch.int32))
        driver("cuStreamWaitValue32", self.handle, c_uint64(flag.data_ptr()), 1, 0)
        try:
            yield
        finally:
            flag.fill_(1)
            self.synchronize()

    def capture(self, work):
        """Returns what `work` does, and a function that replays it."""
        driver("cuStreamBeginCapture", self.handle, 0)
        result, graph = work(), c_void_p()
        driver("cuStreamEndCapture", self.handle, byref(graph))
        instance = made_by("cuGraphInstantiateWithFlags", graph, c_uint64(0))

        def replay():
            driver("cuGraphLaunch", instance, self.handle)
            self.synchronize()

        return result, replay


class DeviceArray:
    """Memory that the CPU cannot touch, exported as CuPy and older PyTorch do."""

    def __init__(self, values, stream):
        self.mirror, self.stream = pinned(values), stream
        self.nbytes = self.mirror.nbytes
        self.address = made_by("cuMemAlloc", c_size_t(self.nbytes)).value
        self.export_streams = []
        stream.copy(self, self.mirror)

    def data_ptr(self):
        return self.address

    def download(self):
        self.stream.copy(self.mirror, self)
        self.stream.synchronize()
        return np.array(self.mirror.numpy())

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, max_version=None):
        self.export_streams.append(stream)
        capsule = self.mirror.numpy().__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (c_uint64 * 2).from_address(tensor)[:] = self.address, 2  # its data, and its device
        return capsule
