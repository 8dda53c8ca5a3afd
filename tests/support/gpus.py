"""One interface to a GPU for tests: a real one, or CPU tensors behind the fake CUDA driver."""

import ctypes
import threading
import weakref
from contextlib import contextmanager, nullcontext
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint64
from functools import cache
from pathlib import Path

import pytest
import torch

from support.native import PLAIN
from tierctl.engine.state.devices import gpu

OUT_OF_MEMORY, ILLEGAL_ADDRESS = 2, 700

REAL = pytest.param(
    "real", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
)

_SIGNATURES = {
    "allocate": (None, c_int, c_uint64, c_uint64, c_size_t),
    "free": (None, c_uint64),
    "producer": (c_uint64, c_int, c_int),
    "fill": (None, c_int, c_int, c_uint64, c_int, c_size_t),
    "synchronize": (None, c_int),
    "hold": (None, c_uint64),
    "release": (None,),
    "fail": (None, c_char_p, c_int, c_int),
    "ignore": (None, c_char_p),
    "count": (c_int64, c_char_p),
    "violations": (c_char_p,),
    "reset": (None,),
}


@cache
def _library():
    return ctypes.CDLL(str(PLAIN.build("fake_cuda") / "libcuda.so.1"))


def driver(name, *arguments):
    """Call `fake_cuda_<name>`, which tests/native/fake_cuda/fake_cuda.h documents."""
    function = getattr(_library(), f"fake_cuda_{name}")
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function(*[a.encode() if isinstance(a, str) else a for a in arguments])


class FakeGpu(gpu.Accelerators):
    """Takes the place of torch, which sees no GPU: the tensors given to `put` are reported to be on one."""

    def __init__(self):
        super().__init__()
        self.library = _library()._name
        self.pci_devices = Path("/dev/null")  # The fake GPUs are not in this machine's sysfs.
        self._devices = {}
        self._pinned = []
        self._stream = 0

    def put(self, tensor, index=0):
        storage = tensor.untyped_storage()
        if storage.nbytes() and (address := storage.data_ptr()) not in self._devices:
            self._devices[address] = torch.device("cuda", index)
            driver("allocate", index, address, address, storage.nbytes())
            weakref.finalize(storage, self._free, address).atexit = False
        return tensor

    def move(self, module):
        for tensor in module.state_dict().values():
            self.put(tensor)
        return module

    def fill_late(self, tensor, byte):
        driver("fill", 0, self._stream, tensor.data_ptr(), byte, tensor.nbytes)

    @contextmanager
    def side_stream(self):
        self._stream = 1
        yield
        self._stream = 0

    def hold(self, tensors):
        """Blocks the copies of those tensors that are on the GPU until `driver("release")`."""
        for tensor, device in zip(tensors, self.devices_of(tensors), strict=True):
            if device:
                driver("hold", tensor.data_ptr())

    @contextmanager
    def stuck(self, tensor):
        """Stalls the current stream during the block. The tensor may be overwritten."""
        driver("hold", tensor.data_ptr())
        self.fill_late(tensor, 0)
        with _threads_joined():
            try:
                yield
            finally:
                driver("release")

    def devices_of(self, tensors):
        return [self._devices.get(tensor.untyped_storage().data_ptr()) for tensor in tensors]

    def pinned(self, tensor):
        self._pinned.append(self.put(tensor))
        self._devices[tensor.untyped_storage().data_ptr()] = None
        return tensor

    def offload_late(self, tensor, byte):
        self.fill_late(tensor, byte)

    def offloading_devices(self, tensors):
        is_offloaded = any(tensor is pinned for tensor in tensors for pinned in self._pinned)
        return [torch.device("cuda", 0)] if is_offloaded else []

    def stream_after_caller(self, device):
        return self._synchronized(device)

    def current_stream(self, device):
        return driver("producer", device.index, self._stream)

    def synchronize(self, device):
        driver("synchronize", device.index)

    def upload(self, tensor, device):
        return self.put(tensor.clone(), device.index)

    def _free(self, address):
        del self._devices[address]
        driver("free", address)


class RealGpu(gpu.Accelerators):
    """The interface of `FakeGpu` on hardware."""

    def put(self, tensor, index=0):
        return tensor.to(f"cuda:{index % torch.cuda.device_count()}")

    def move(self, module):
        return module.cuda()

    def fill_late(self, tensor, byte):
        torch.cuda._sleep(1 << 30)
        tensor.view(torch.uint8).fill_(byte)

    @contextmanager
    def stuck(self, tensor):
        """Stalls the current stream for about two seconds, within which the block must end."""
        torch.cuda._sleep(1 << 32)
        with _threads_joined():
            yield
        torch.cuda.synchronize()

    def pinned(self, tensor):
        return tensor.pin_memory()

    def offload_late(self, tensor, byte):
        self.fill_late(source := tensor.cuda(), byte)
        tensor.copy_(source, non_blocking=True)

    def side_stream(self):
        torch.cuda.synchronize()
        return torch.cuda.stream(torch.cuda.Stream())


@contextmanager
def installed(kind):
    """Installs a "real" or a "fake" GPU as the only one that tierctl knows."""
    with nullcontext() if kind == "real" else _checking_driver_rules(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "accelerators", RealGpu() if kind == "real" else FakeGpu())
        yield gpu.accelerators


@contextmanager
def _threads_joined():
    """Joins the threads that a timeout has abandoned, so that they do not run into the next test."""
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        thread.join(60)


@contextmanager
def _checking_driver_rules():
    driver("reset")
    try:
        yield
    finally:
        driver("release")
    violations = driver("violations").decode()
    assert not violations, violations
