"""Python's side of a program's Ports: its arguments, its result and its calls into Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from msrl.engine import private
from msrl.engine.ir import Buffer, HostCall, Port
from msrl.errors import UsageError

Memory = Mapping[Buffer, np.ndarray]


def array(port: Port, memory: Memory) -> np.ndarray:
    return memory[port.buffer].reshape(port.shape)


def reader(result: Sequence[Port], memory: Memory) -> Callable[[], Any]:
    """A function that gives the present values of a program's outputs."""
    places = [array(port, memory) for port in result]
    return lambda: [private.from_numpy(place.copy()) for place in places]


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
