"""An NVIDIA card, through NVIDIA's Python bindings. MindSpore is not imported here."""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from msrl.engine.errors import CardError

EXTRA = "Install it with: pip install 'msrl[cuda]'"
_LEAST_DRIVER, _LEAST_CAPABILITY = 13000, 75  # CUDA 13.0; Turing
_NEEDS_DRIVER = "The native engine needs NVIDIA's driver 580 or later."


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"


class Resource:
    """Memory or a module on a card, which lasts as long as this object."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Card:
    """Everything but making one is done `with card.held():`, so one thread at a time has the card."""

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise CardError(f"The native engine needs the extra 'cuda' for a GPU. {EXTRA}") from error
        self._api, self._lock, self.name = driver, threading.RLock(), f"GPU {index}"
        try:
            version = driver.cuDriverGetVersion()[1] or 0
        except RuntimeError as error:
            raise CardError(f"There is no NVIDIA driver here (libcuda.so.1). {_NEEDS_DRIVER}") from error
        if version < _LEAST_DRIVER:
            raise CardError(
                f"The driver is for CUDA {version // 1000}.{version % 1000 // 10}. {_NEEDS_DRIVER}"
            )
        (status,) = driver.cuInit(0)
        if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
            raise CardError("The NVIDIA driver finds no card. See nvidia-smi, and CUDA_VISIBLE_DEVICES.")
        self._check("cuInit", status)
        self.card_count = count = int(self._call("cuDeviceGetCount"))  # of this machine
        if index >= count:
            raise CardError(f"There is no GPU {index}: the driver finds {count}, numbered from 0.")
        self._device = self._call("cuDeviceGet", index)
        title = self._call("cuDeviceGetName", 256, self._device).partition(b"\0")[0]
        self.name += f" ({title.decode(errors='replace')})"
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        if self.capability < _LEAST_CAPABILITY:
            raise CardError(
                f"{self.name} has compute capability {major}.{minor}; the native engine needs 7.5."
            )
        if not self._attribute("COOPERATIVE_LAUNCH"):
            raise CardError(
                f"{self.name} allows no cooperative launch here, and the native engine needs one."
            )
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80

    def _check(self, name: str, status: Any) -> None:
        if status != self._api.CUresult.CUDA_SUCCESS:
            raise CardError(f"{self.name} failed in {name}: {status.name}.")

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        self._check(name, status)
        return results[0] if len(results) == 1 else results

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._device))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._call("cuCtxPushCurrent", self._context)
            try:
                yield
            finally:
                self._api.cuCtxPopCurrent()

    def _ends_with(self, owner: Any, name: str, handle: Any) -> None:
        """Garbage is collected on any thread and at any time, so this takes no lock and raises nothing."""

        def release() -> None:
            self._api.cuCtxPushCurrent(self._context)
            getattr(self._api, name)(handle)
            self._api.cuCtxPopCurrent()

        weakref.finalize(owner, release).atexit = False

    def allocate(self, size: int, purpose: str) -> Resource:
        """Its handle is the address."""
        status, address = self._api.cuMemAlloc(max(size, 1))
        if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            free, total = self._call("cuMemGetInfo")
            raise CardError(
                f"{self.name} has too little memory for {purpose}: that takes {_size(size)}, "
                f"and {_size(free)} of {_size(total)} are free. Make it smaller, or end other programs there."
            )
        self._check("cuMemAlloc", status)
        memory = Resource(int(address))
        self._ends_with(memory, "cuMemFree", memory.handle)
        return memory

    def pinned(self, size: int) -> tuple[np.ndarray, int]:
        """Bytes of the host's that the card can reach, and their address there."""
        address = self._call("cuMemHostAlloc", max(size, 1), self._api.CU_MEMHOSTALLOC_DEVICEMAP)
        memory: Any = (ctypes.c_uint8 * max(size, 1)).from_address(address)
        self._ends_with(memory, "cuMemFreeHost", address)
        return np.frombuffer(memory, np.uint8), int(self._call("cuMemHostGetDevicePointer", address, 0))

    def upload(self, address: int, array: np.ndarray) -> None:
        if array.size:
            self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def upload_pinned(self, address: int, array: np.ndarray) -> None:
        """Returns at once. The next launch comes after the copy."""
        if array.size:
            self._call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, 0)

    def download(self, array: np.ndarray, address: int) -> None:
        if array.size:
            self._call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def load(self, image: bytes, name: str, variable: str) -> tuple[Resource, int]:
        """The kernel of that name, as a handle, and the address of a variable of the same module."""
        module = self._call("cuModuleLoadData", image)
        kernel = Resource(self._call("cuModuleGetFunction", module, name.encode()))
        self._ends_with(kernel, "cuModuleUnload", module)
        return kernel, int(self._call("cuModuleGetGlobal", module, variable.encode())[0])

    def most_blocks(self, kernel: Resource, threads: int) -> int:
        """Those that can run at once, as all must that wait for each other."""
        each = self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", kernel.handle, threads, 0)
        return int(min(each, 2) * self._attribute("MULTIPROCESSOR_COUNT"))  # more would slow every barrier

    def run(self, kernel: Resource, blocks: int, threads: int, argument: np.ndarray) -> None:
        """Launch a kernel of one argument, with these bytes, and wait for its end."""
        pointers = ctypes.c_void_p(argument.ctypes.data)
        shape = (blocks, 1, 1, threads, 1, 1)
        self._call("cuLaunchCooperativeKernel", kernel.handle, *shape, 0, 0, ctypes.addressof(pointers))
        self._call("cuStreamSynchronize", 0)
