"""Tells whether anything but a Parameter itself can reach its memory on the host.

A read or a write through a view cannot be seen, and MindSpore has no list of views. But it counts the
references to each link between a Parameter and its bytes, and a view holds one of them:

    Tensor (C++)     `p.astype(p.dtype)`, and what an in-place operator returns
    DeviceAddress    `p.asnumpy()`, `p.data`, a slice, a DLPack capsule, another Parameter after `set_data`
    DevicePointer    a graph of MindSpore's
    TensorData, and the NumPy array behind it after `Tensor.from_numpy`

Python has no interface to those counts, so they are read in memory, as the headers in MindSpore's wheel lay
them out on Linux.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import mindspore
import numpy as np
from mindspore import Parameter, Tensor
from mindspore._c_expression import TensorPy
from mindspore.graph.api import _pynative_executor

from msrl.engine import private

_TENSOR_PY_SIZE, _TENSOR_OFFSET = 112, 72  # of `PyType<TensorPy>`, and of its `tensor_`
_ACCESSORS = {
    "device_address": "_ZNK9mindspore6tensor6Tensor14device_addressEv",
    "device_pointer": "_ZNK9mindspore6device13DeviceAddress14device_pointerEv",
    "data": "_ZNK9mindspore6device13DeviceAddress4dataEv",
}


def _word(address: int, index: int = 0) -> int:
    return ctypes.c_size_t.from_address(address + 8 * index).value


class _SharedPtr(ctypes.Structure):
    """`std::shared_ptr`, as libstdc++ has it."""

    _fields_ = (("target", ctypes.c_size_t), ("control", ctypes.c_size_t))

    def use_count(self) -> int:
        return ctypes.c_int.from_address(self.control + 8).value

    def member(self, name: str) -> "_SharedPtr":
        return _SharedPtr.from_address(_accessor(name)(self.target))


@functools.cache
def _accessor(name: str) -> Callable[[int], int]:
    library = ctypes.PyDLL(str(Path(mindspore.__file__).parent / "lib" / "libmindspore_core.so"))
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)((_ACCESSORS[name], library))


def _inner(tensor: Tensor) -> _SharedPtr:
    return _SharedPtr.from_address(id(tensor) + _TENSOR_OFFSET)


@functools.cache
def _numpy_vtable() -> int:
    """The first word of every `TensorDataNumpy`."""
    tensor = Tensor.from_numpy(np.zeros(1, np.float32))
    return _word(_inner(tensor).member("device_address").member("data").target)


def _array_is_shared(data: _SharedPtr) -> bool:
    """Whether anything else holds the array of a `TensorDataNumpy`, or one that it is a view of."""
    py_buffer = _word(_word(data.target, 1), 12)  # `buffer_->m_view`
    array = ctypes.cast(_word(py_buffer, 1), ctypes.py_object).value  # its `obj`
    while sys.getrefcount(array) == 3:  # the link before it, this name, and the argument
        if not isinstance(array, np.ndarray):
            return not isinstance(array, bytes)  # a mapped file, for one, is open to others
        if array.flags.owndata:
            return False
        array = array.base
    return True


def has_views(parameter: Parameter) -> bool:
    """Other than the one Tensor that the engine holds. In doubt, True. It looks up no attribute."""
    if TensorPy.__basicsize__ != _TENSOR_PY_SIZE or not (tensor := _inner(parameter)).target:
        return True
    address = tensor.member("device_address")
    pointer, data = address.member("device_pointer"), address.member("data")
    if address.use_count() > 2 or pointer.use_count() > 1:
        return True
    if not data.target:
        if not ctypes.c_bool.from_address(pointer.target + 8).value:  # `from_mem_pool_`
            return True  # memory that another library has lent
    elif data.use_count() > 2 or (_word(data.target) == _numpy_vtable() and _array_is_shared(data)):
        return True  # the address holds the data, and so does the pointer's deleter
    if tensor.use_count() > 1 and not _pynative_executor.requires_grad():
        private.reset_eager_mode()  # its cache of operators keeps the first inputs of each
    return tensor.use_count() > 1
