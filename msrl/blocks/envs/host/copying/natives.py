"""The settings inside the C objects of MuJoCo, Box2D and ALE, which are read and written in place."""

from typing import Any

import numpy as np

_LIBRARIES = ("mujoco._", "Box2D.", "ale_py._ale_py.")
_BOX2D = {"b2World": ("gravity",), "b2FixtureDef": ("density", "friction", "restitution")}
_ALE = {
    "repeat_action_probability": "Float",
    "frame_skip": "Int",
    "max_num_frames_per_episode": "Int",
    "color_averaging": "Bool",
}


def class_name(value: Any) -> str:
    module = getattr(type(value), "__module__", "")  # SWIG's pointers have none
    return f"{module}.{type(value).__name__}"


def is_native(value: Any) -> bool:
    """Whether it belongs to a simulator or a window. Others may point into it, so it is never replaced."""
    name = class_name(value)
    if name.startswith("pygame"):
        return name.endswith((".Surface", ".Clock"))
    return name.startswith(_LIBRARIES) and not hasattr(type(value), "__members__")  # an enum is a constant


def read(native: Any) -> dict[str, Any]:
    """What a user can set on it, and a reset leaves as it is."""
    kind = type(native).__name__
    if kind == "ALEInterface":
        return {name: getattr(native, f"get{unit}")(name) for name, unit in _ALE.items()}
    if kind in _BOX2D:
        values = {name: getattr(native, name) for name in _BOX2D[kind]}
        return {name: value if np.isscalar(value) else tuple(value) for name, value in values.items()}
    return _fields(native) if kind == "MjModel" else {}


def _fields(struct: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, member in vars(type(struct)).items():
        if isinstance(member, property) and not name.startswith("_"):
            value = getattr(struct, name)
            if name in ("opt", "stat"):
                fields[name] = _fields(value)
            elif isinstance(value, np.ndarray):
                fields[name] = value.copy()
            elif member.fset and isinstance(value, int | float):
                fields[name] = value
    return fields


def write(native: Any, settings: dict[str, Any]) -> None:
    """Give it what `read` found in another. Arrays of another shape are a ValueError."""
    for name, value in settings.items():
        if type(native).__name__ == "ALEInterface":
            getattr(native, f"set{_ALE[name]}")(name, value)
        elif isinstance(value, dict):
            write(getattr(native, name), value)
        elif not isinstance(value, np.ndarray):
            setattr(native, name, value)
        elif (array := getattr(native, name)).shape != value.shape:
            raise ValueError(f"its {type(native).__name__} is another one than its constructor makes")
        elif not np.array_equal(array, value):
            array[...] = value
