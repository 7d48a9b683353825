"""The fields of a step, declared once. The collector, the buffers and the checkpoints follow from them."""

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor
from numpy.typing import DTypeLike

from msrl.blocks.envs.agents.fields import AGENT_FIELDS
from msrl.blocks.envs.batch import EnvBatch
from msrl.errors import UsageError, suggestion

Source = Literal["environment", "policy", "trainer"]
_DTYPES = ("float32", "int32", "uint8", "bool")  # every device has these
_MADE_BY_BUFFERS = ("row", "weight", "discount", "advantage", "return", "age", "episode")


@dataclass(frozen=True)
class StepField:
    """A value of each step of each environment. `shape` leaves out the axis of the environments.

    The policy fills a field in `explore` and `warm_up`. The trainer fills one in `observe`.
    """

    name: str
    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float32
    source: Source = "policy"

    def __str__(self) -> str:
        return f"{self.name}: {_dtype_name(self.dtype)} {np.ravel(self.shape).tolist()}"


def as_fields(fields: Iterable[StepField | str]) -> tuple[StepField, ...]:
    """A name alone stands for a float32 scalar."""
    return tuple(StepField(field) if isinstance(field, str) else field for field in fields)


class Schema:
    """The fields that every step of `env` has, and then those that were `added`.

    With several agents, the environment adds AGENT_FIELDS, and each added field gets an axis of agents.
    """

    def __init__(self, env: EnvBatch, added: Iterable[StepField | str] = ()) -> None:
        obs, action = env.observation_spec, env.action_spec
        standard = [
            *(StepField(name, obs.shape, obs.dtype, "environment") for name in ("obs", "next_obs")),
            StepField("reward", source="environment"),
            *(StepField(name, (), bool, "environment") for name in ("first", "terminated", "truncated")),
            StepField("action", action.shape, action.dtype),
        ]
        self._fields = {field.name: field for field in standard}
        self._agent_axis = (env.agents.count,) if env.agents else ()
        own = [StepField(name, self._agent_axis, source="environment") for name in AGENT_FIELDS if env.agents]
        self._fields |= {field.name: field for field in own}
        self.added = (*own, *map(self._add, as_fields(added)))

    def _add(self, field: Any) -> StepField:
        if not isinstance(field, StepField) or not isinstance(field.name, str):
            raise UsageError(f"A step's field must be a StepField with a name, not {field!r}.")
        name = field.name
        if name in self._fields or name in _MADE_BY_BUFFERS:
            raise UsageError(f"Steps or batches already have a field {name!r}. Choose another name.")
        sizes = field.shape if isinstance(field.shape, tuple | list) else [0]
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise UsageError(f"The field {name!r} needs a shape such as () or (3,), not {field.shape!r}.")
        if (dtype := _dtype_name(field.dtype)) not in _DTYPES:
            raise UsageError(f"The field {name!r} cannot be {dtype}. Use one of {', '.join(_DTYPES)}.")
        if field.source not in ("policy", "trainer"):
            advice = suggestion(str(field.source), ("policy", "trainer"))
            raise UsageError(f"The field {name!r} cannot be filled by {field.source!r}. {advice}")
        shape = (*self._agent_axis, *map(int, sizes))
        self._fields[name] = StepField(name, shape, np.dtype(dtype), field.source)
        return self._fields[name]

    def __getitem__(self, name: str) -> StepField:
        return self._fields[name]

    def __iter__(self) -> Iterator[StepField]:
        return iter(self._fields.values())

    def filled_by(self, source: Source) -> tuple[StepField, ...]:
        return tuple(field for field in self if field.source == source)


def _dtype_name(dtype: Any) -> str:
    """Of a NumPy or a MindSpore dtype, or of Python's float, int or bool."""
    if isinstance(dtype, ms.Type):
        return str(dtype).lower()
    if dtype is float or dtype is int:
        return f"{dtype.__name__}32"
    try:
        return np.dtype(dtype).name
    except TypeError:
        return repr(dtype)


class FieldError(UsageError):
    """A field of a step is missing, or is not as it was declared."""


def check_fields(given: Any, fields: Iterable[StepField], rows: int, giver: str) -> None:
    """Refuse a missing or misshapen field by name. In a graph this happens while it compiles."""
    for field in fields:
        name, wanted, stored = field.name, [rows, *field.shape], _dtype_name(field.dtype)
        value = given.get(name) if isinstance(given, dict) else None
        declared = f"which is declared as {stored} {wanted[1:]}, or {wanted} with a row for each environment"
        if not isinstance(value, Tensor):
            raise FieldError(f"{giver} gives no tensor for the field {name!r}, {declared}.")
        shape, found = list(value.shape), _dtype_name(value.dtype)
        if [size for size in shape if size != 1] != [size for size in wanted if size != 1] or not shape:
            raise FieldError(f"{giver} gives the field {name!r} the shape {shape}, {declared}.")
        # A float32 holds any number, and the other dtypes would cut one short.
        if stored != "float32" and not np.can_cast(found, stored) and (found, stored) != ("int64", "int32"):
            raise FieldError(f"{giver} gives the field {name!r} as {found}, {declared}.")


def explain_missing_field(error: KeyError) -> None:
    """Raise a plainer error if this one is from compiled code that reads a field which a step lacks."""
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name == "record" for frame in frames):
        raise UsageError(
            f"The code at {frames[-1].filename}:{frames[-1].lineno} reads {error}, which is not there. "
            "Declare a field of a step in the trainer's step_fields, and a scheduled value in the settings' "
            "schedules."
        ) from error
