"""Values as JSON that gives them back with their types. Reading one runs no code, unlike a pickle."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

_MOST_BYTES = 1 << 18  # a checkpoint's manifest holds them, and is read often
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def to_text(value: Any) -> str | None:
    """None for what is large, or not made of numbers, text, paths, arrays and Python's containers."""
    try:
        text = json.dumps(_tagged(value))
    except (TypeError, ValueError, RecursionError):
        return None
    return text if len(text) <= _MOST_BYTES else None


def from_text(text: str) -> Any:
    return _untagged(json.loads(text))


def _tagged(value: Any) -> Any:
    kind = type(value)  # a subclass, such as an IntEnum, would not come back as itself
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is dict and len(value) <= _MOST_BYTES:
        return ["dict", [_tagged(item) for item in value.items()]]
    if kind in _SEQUENCES.values() and len(value) <= _MOST_BYTES:
        return [kind.__name__, [_tagged(item) for item in value]]
    if isinstance(value, Path):
        return ["path", str(value)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.nbytes <= _MOST_BYTES:
        np.save(stream := io.BytesIO(), value, allow_pickle=False)
        return ["array" if kind is np.ndarray else "scalar", base64.b64encode(stream.getvalue()).decode()]
    raise TypeError(kind)


def _untagged(tagged: Any) -> Any:
    if not isinstance(tagged, list):
        return tagged
    tag, content = tagged
    if tag in ("array", "scalar"):
        array = np.load(io.BytesIO(base64.b64decode(content)), allow_pickle=False)
        return array if tag == "array" else array[()]
    return Path(content) if tag == "path" else {"dict": dict, **_SEQUENCES}[tag](map(_untagged, content))
