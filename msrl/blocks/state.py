"""State as Parameters: making it, naming it, and reading and writing it from Python."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer
from numpy.typing import ArrayLike, DTypeLike

from msrl.engine.memory import make_contiguous, memory_of
from msrl.engine.private import finish_eager_work

CheckpointKeys = dict[str, Any]  # what a Cell's `checkpoint_keys()` returns
_assign_add = ops.AssignAdd()
_serial_numbers = itertools.count()  # a graph tells Parameters apart by name


def variable(value: ArrayLike, dtype: DTypeLike = np.float32) -> Parameter:
    """A Parameter that is state, not a weight: no optimiser changes it."""
    return Parameter(Tensor.from_numpy(np.array(value, dtype, order="C")), requires_grad=False)


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Parameter:
    """A `variable` full of zeros. A large one takes memory only as it is written."""
    return Parameter(initializer("zeros", shape, Tensor(np.zeros(1, dtype)).dtype), requires_grad=False)


def numpy_dtype(tensor: Tensor) -> np.dtype:
    """Without reading the tensor. `mindspore.dtype_to_nptype` would log a warning each time."""
    return np.dtype(str(tensor.dtype).lower())


def unstored(value: ArrayLike, dtype: DTypeLike = np.float32) -> Parameter:
    """A Parameter that no checkpoint holds. Give it to a Cell with `borrow`."""
    parameter = variable(value, dtype)
    parameter.name, parameter.is_unstored = f"unstored{next(_serial_numbers)}", True
    return parameter


def borrow(cell: nn.Cell, **members: Any) -> None:
    """Give `cell` attributes that are not its own state. An assignment would adopt and rename Parameters."""
    for name, member in members.items():
        object.__setattr__(cell, name, member)


class Derived(NamedTuple):
    """A hyperparameter that is `function(source)`. Where `source` may be None, `setting` must name it."""

    function: Callable[[Any], ArrayLike]
    source: Any
    setting: str | None = None


def follow(parameter: Parameter, rule: Derived) -> None:
    """If `rule.source` is a setting, have `parameter` change with that: see `Steering`."""
    parameter.follows = rule


def set_hyperparameters(cell: nn.Cell, **numbers: ArrayLike | Derived | None) -> None:
    """Give `cell` attributes that a graph reads when it runs, so that other values need no other code.

    They come from the settings, so they are not stored, and a copy of the Cell shares them. None stays None.
    One that is a setting itself, such as `s.gamma`, or is Derived from one, follows that setting's changes.
    """
    for name, number in numbers.items():
        rule = number if isinstance(number, Derived) else Derived(np.asarray, number)
        parameter = None if number is None else unstored(rule.function(rule.source))
        if parameter is not None:
            parameter.__deepcopy__ = lambda memo, itself=parameter: itself
            follow(parameter, rule)
        borrow(cell, **{name: parameter})


def set_counts(cell: nn.Cell, **counts: int) -> None:
    """Likewise for whole numbers that change no shape, as int32. They are fixed when a run is built."""
    borrow(
        cell,
        **{name: unstored(min(count, np.iinfo(np.int32).max), np.int32) for name, count in counts.items()},
    )


def hyperparameters(cell: nn.Cell) -> Iterator[Parameter]:
    """The Parameters under `cell` that `follow` something."""
    for _, each in cell.cells_and_names():
        members = (*vars(each).values(), *each.get_parameters(expand=False))
        yield from (x for x in members if isinstance(x, Parameter) and hasattr(x, "follows"))


def freeze_hyperparameters(cell: nn.Cell) -> None:
    """Make the hyperparameters of `cell` and its children constants, which MindSpore's exporters need."""
    for _, each in cell.cells_and_names():
        found = {
            k: v for k, v in vars(each).items() if isinstance(v, Parameter) and hasattr(v, "is_unstored")
        }
        borrow(each, **{name: Tensor(value.asnumpy().copy()) for name, value in found.items()})


def clear(*parameters: Parameter) -> None:
    """Set Parameters to zero, in a graph or outside one."""
    for parameter in parameters:
        ops.assign(parameter, ops.zeros_like(parameter))


def increase(parameter: Parameter, amount: Tensor | float) -> Tensor:
    """`parameter += amount` in one operator. A tensor must have the Parameter's shape and dtype."""
    return _assign_add(parameter, amount)


def tick(age: Parameter, period: Tensor | int) -> Tensor:
    """Count a call in the int32 `age`. Returns whether `period` of them have passed since it last said so."""
    ops.assign(age, (age + 1) % period)
    return age == 0


def snapshot(value: Tensor) -> Tensor:
    """A Parameter's present value. The bare Parameter is an alias, which shows later assignments."""
    return ops.logical_or(value, value) if value.dtype == ms.bool_ else ops.maximum(value, value)


def named_state(cell: nn.Cell) -> dict[str, Parameter]:
    """Every stored Parameter under `cell`, once, by the key that checkpoints know it by.

    A key is a path. A Cell's method `checkpoint_keys()` gives the steps to its own Parameters and Cells, as
    {key: member}; a member that it leaves out goes by its attribute's name. The first path to a member wins.
    `Parameter.name` is no key to store: MindSpore rewrites it whenever the Cell gets another parent.
    """
    return dict(_keyed(cell, "", set()))


def _keyed(cell: nn.Cell, prefix: str, seen: set[int]) -> Iterator[tuple[str, Parameter]]:
    declared = cell.checkpoint_keys() if hasattr(type(cell), "checkpoint_keys") else {}
    keys = {id(member): key for key, member in declared.items()}
    members = [*cell.parameters_and_names(expand=False), *cell.name_cells().items()]
    for name, member in members:
        if id(member) in seen or getattr(member, "is_unstored", False):
            continue
        seen.add(id(member))
        key = keys.get(id(member), name)
        if isinstance(member, Parameter):
            yield prefix + key, member
        else:  # the key "" adds no step
            yield from _keyed(member, f"{prefix}{key}." if key else prefix, seen)


def free(*cells: nn.Cell | None) -> None:
    """Make all state of these Cells zeros that take no memory until they are written."""
    for cell in cells:
        for parameter in named_state(cell).values() if cell is not None else ():
            parameter.assign_value(Tensor.from_numpy(np.zeros(parameter.shape, numpy_dtype(parameter))))


def in_place(parameter: Parameter) -> np.ndarray:
    """On the CPU, an array on the Parameter's own memory, to write at once and not to keep."""
    finish_eager_work()
    return memory_of(make_contiguous(parameter)).view(numpy_dtype(parameter)).reshape(parameter.shape)


def write(parameter: Parameter, value: ArrayLike) -> None:
    """Overwrite a Parameter in place. On a GPU or Ascend, compiled graphs do not see `set_data`."""
    array = np.asarray(value, numpy_dtype(parameter)).reshape(parameter.shape)
    if ms.get_context("device_target") == "CPU":
        in_place(parameter)[...] = array
    else:
        ops.assign(parameter, Tensor(array))  # `copy_` is documented for Ascend alone


def write_rows(parameter: Parameter, source: np.ndarray, rows: np.ndarray) -> None:
    """Begin a Parameter full of zeros with these rows of `source`. On the CPU, the rest takes no memory."""
    on_cpu = ms.get_context("device_target") == "CPU"
    array = in_place(parameter) if on_cpu else np.zeros(parameter.shape, source.dtype)
    source.take(rows, 0, out=array[: len(rows)], mode="clip")  # the default mode would go through a copy
    if not on_cpu:
        write(parameter, array)
