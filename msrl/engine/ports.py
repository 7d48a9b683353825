"""Python's side of a program's Ports: its arguments, its result and its calls into Python."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from msrl.engine import private
from msrl.engine.ir import Buffer, HostCall, Port
from msrl.errors import UsageError

DICT = "<dict>"  # a result (DICT, keys, *values) is given back as a dict

Memory = Mapping[Buffer, np.ndarray]


def array(port: Port, memory: Memory) -> np.ndarray:
    return memory[port.buffer].reshape(port.shape)


def reader(result: Any, memory: Memory) -> Callable[[], Any]:
    """A function that gives the present values of a program's result."""
    if isinstance(result, tuple) and result[:1] == (DICT,):
        keys, values = reader(result[1], memory), reader(result[2:], memory)
        return lambda: dict(zip(keys(), values(), strict=True))
    if isinstance(result, tuple):
        readers = [reader(item, memory) for item in result]
        return lambda: tuple([read() for read in readers])
    if not isinstance(result, Port):
        return lambda: result
    place = array(result, memory)
    return place.item if result.is_number else lambda: private.from_numpy(place.copy())


def caller(call: HostCall, memory: Memory) -> Callable[[], None]:
    """A function that calls Python with the present inputs, and stores the outputs."""
    function, inputs = call.function, [array(port, memory) for port in call.inputs]
    outputs = [array(port, memory) for port in call.outputs]
    shapes = [output.shape for output in outputs]

    def run() -> None:
        results = function(*[each.copy() for each in inputs])
        if not outputs:
            return
        results = results if type(results) is tuple else (results,)
        found = [getattr(result, "shape", ()) for result in results]
        if found != shapes:
            raise UsageError(f"A PyFunc was declared to return shapes {shapes}, but returned {found}.")
        for output, result in zip(outputs, results, strict=True):
            output[...] = result

    return run
