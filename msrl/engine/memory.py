"""Follows the memory of a graph's Parameters, which Python may move, reshape or share between two calls."""

import ctypes
import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from msrl.engine import private
from msrl.engine.errors import Refused


def make_contiguous(parameter: Parameter) -> Parameter:
    """Gives a Parameter row-major memory of its own if it has none, as after `set_data(x.T)`."""
    # `is_contiguous` overlooks the stride of an axis of size 1, but `asnumpy` does not, and gives a copy.
    row_major = [math.prod(parameter.shape[axis + 1 :]) for axis in range(parameter.ndim)]
    if (parameter.size and list(parameter.stride()) != row_major) or parameter.storage_offset():
        parameter.set_data(Tensor(parameter.asnumpy()))
    return parameter


def _address(tensor: Tensor) -> int:
    """Reading a tensor that is still lazy zeros gives it memory."""
    return int(tensor.data_ptr() or tensor.asnumpy().ctypes.data)


def memory_of(tensor: Tensor) -> np.ndarray:
    """The bytes of a row-major tensor on the CPU, as a flat array that must not outlive it.

    `asnumpy` gives a copy where the tensor is a view, as is a Parameter after `set_data(x.reshape(...))`.
    """
    return np.frombuffer((ctypes.c_uint8 * tensor.nbytes).from_address(_address(tensor)), np.uint8)


_held: weakref.WeakValueDictionary[tuple[Any, ...], Tensor] = weakref.WeakValueDictionary()


def held_memory(parameter: Parameter) -> Tensor:
    """A Tensor on the Parameter's present memory. The engine has only this one, so any other is a view."""
    key = id(parameter), _address(parameter), parameter.dtype, parameter.shape
    return _held.setdefault(key, Tensor(parameter))


class Binding:
    """The Parameters of a graph, with the dtypes and shapes that it was compiled for."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = list({id(parameter): parameter for parameter in parameters}.values())
        self._types = self._present_types()

    def _present_types(self) -> list[tuple[Any, ...]]:
        return [(parameter.dtype, parameter.shape) for parameter in self.parameters]

    def refresh(self) -> bool:
        """Gets ready for a call. False if the graph no longer fits its Parameters."""
        return self._present_types() == self._types


class _CpuBinding(Binding):
    """Every call passes here, so while addresses and strides stay the same it looks at nothing else."""

    _places: Any = None
    _memory: list[Tensor]  # the Parameters' own, held so that no other tensor can come to have its address

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        super().__init__(parameters)
        self._arrays = [parameter for parameter in self.parameters if parameter.size > 1]

    def _present_places(self) -> tuple[list[int], list[Any]]:
        return list(map(private.address_of, self.parameters)), list(map(private.strides_of, self._arrays))

    def refresh(self) -> bool:
        private.finish_eager_work()
        if self._present_places() == self._places:
            return True
        if not super().refresh():
            return False
        self._moved([_address(make_contiguous(parameter)) for parameter in self.parameters])
        self._places, self._memory = self._present_places(), list(map(held_memory, self.parameters))
        return True

    def _moved(self, addresses: list[int]) -> None:
        raise NotImplementedError


class GraphBinding(_CpuBinding):
    """The graph engine keeps to the memory of the first call, so a Parameter that has moved is taken back."""

    def _moved(self, addresses: list[int]) -> None:
        if self._places is not None:
            for parameter, home, address in zip(self.parameters, self._memory, addresses, strict=True):
                if address != home.data_ptr():
                    memory_of(home)[:] = memory_of(parameter)
                    parameter.assign_value(home)


class NativeBinding(_CpuBinding):
    """Keeps the Parameters' entries in a program's table of pointers up to date."""

    def __init__(
        self, parameters: Iterable[Parameter], table: Any, slots: dict[int, int], written: set[int]
    ) -> None:
        """`slots` and `written` know a Parameter by its id. One without a slot is never touched."""
        super().__init__(parameters)
        self._table, self._slots, self._written = table, slots, written

    def _moved(self, addresses: list[int]) -> None:
        used = [(x, p) for x, p in zip(addresses, self.parameters, strict=True) if id(p) in self._slots]
        self._refuse_sharing(sorted(used, key=lambda place: place[0]))
        for address, parameter in used:
            self._table[self._slots[id(parameter)]] = address

    def _refuse_sharing(self, places: list[tuple[int, Parameter]]) -> None:
        """The program counts on a write to one Parameter leaving all others as they are."""
        for k, (start, first) in enumerate(places):
            for address, second in places[k + 1 :]:
                if address >= start + first.nbytes:
                    break
                if self._written & {id(first), id(second)}:
                    raise Refused(
                        f"The Parameters {first.name} and {second.name} share their memory, so a write to "
                        "one would change both. `set_data` does not copy: use `set_data(value.copy())`."
                    )
