"""Python's side of a program's Ports: its arguments, its result and its calls into Python."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from mindspore import Tensor

from msrl.engine import private
from msrl.engine.ir import Buffer, HostCall, Port
from msrl.errors import UsageError

Memory = Mapping[Buffer, np.ndarray]


def array(port: Port, memory: Memory) -> np.ndarray:
    return memory[port.buffer].reshape(port.shape)


class Runnable:
    """A built Program with its memory. Refresh its `binding`, and call it with its arguments as Tensors."""

    def __init__(self, arguments: Sequence[Port], result: Sequence[Port], memory: Memory) -> None:
        self._arguments = [array(port, memory) for port in arguments]
        self._results = [array(port, memory) for port in result]
        self._lock = threading.Lock()

    def _run(self) -> None:
        raise NotImplementedError

    def on_arrays(self, arguments: Iterable[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            for memory, argument in zip(self._arguments, arguments, strict=True):
                memory[...] = argument
            self._run()
            return list(map(np.ndarray.copy, self._results))

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        return list(map(private.from_numpy, self.on_arrays([each.asnumpy() for each in arguments])))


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
