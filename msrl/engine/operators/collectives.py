"""Operators that join the workers of a job. The program calls out to MindSpore's own back end for them."""

import numpy as np
from mindspore import Tensor, ops

from msrl.engine.array import Array
from msrl.engine.operators.effects import call_host
from msrl.engine.operators.table import Operation, rule


def _call(op: Operation, operator: ops.Primitive, x: Array) -> Array:
    """All workers run the same program, so they meet these calls in the same order."""

    def exchange(array: np.ndarray) -> np.ndarray:
        return operator(Tensor.from_numpy(array)).asnumpy().reshape(op.shape)

    return call_host(op, exchange, [x], [op.result])[0]


@rule("AllReduce")
def _all_reduce(op: Operation, x: Array) -> Array:
    return _call(op, ops.AllReduce(op["op"], op["group"]), x)


@rule("AllGather")
def _all_gather(op: Operation, x: Array) -> Array:
    return _call(op, ops.AllGather(op["group"]), x)
