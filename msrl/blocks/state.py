"""State as Parameters: making it, naming it, and reading and writing it from Python."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer
from numpy.typing import ArrayLike, DTypeLike

from msrl.engine.memory import make_contiguous


def variable(value: ArrayLike, dtype: DTypeLike = np.float32) -> Parameter:
    """A Parameter that is state, not a weight: no optimiser changes it."""
    return Parameter(Tensor.from_numpy(np.array(value, dtype, order="C")), requires_grad=False)


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Parameter:
    """A `variable` full of zeros. A large one takes memory only as it is written."""
    return Parameter(initializer("zeros", shape, Tensor(np.zeros(1, dtype)).dtype), requires_grad=False)


def _clear_one(parameter: Parameter) -> Tensor:
    return ops.assign(parameter, ops.zeros_like(parameter))


def clear(*parameters: Parameter) -> tuple[Tensor, ...]:
    """Set Parameters to zero, in a graph or outside one."""
    return tuple(map(_clear_one, parameters))


def snapshot(value: Tensor) -> Tensor:
    """A Parameter's present value. The bare Parameter is an alias, which shows later assignments."""
    return ops.maximum(value, value)


def named_state(cell: nn.Cell) -> dict[str, Parameter]:
    """Every Parameter under `cell`, once, by its attribute path.

    `Parameter.name` is no key to store: MindSpore rewrites it whenever the Cell gets another parent.
    """
    return dict(cell.parameters_and_names())


def write(parameter: Parameter, value: ArrayLike) -> None:
    """Overwrite a Parameter in place. On a GPU or Ascend, compiled graphs do not see `set_data`."""
    array = np.asarray(value, str(parameter.dtype).lower()).reshape(parameter.shape)
    if ms.get_context("device_target") == "CPU":
        make_contiguous(parameter).asnumpy()[...] = array
    else:
        ops.assign(parameter, Tensor(array))  # `copy_` is documented for Ascend alone
