"""Has Numba compile a program, keeps it in the cache, and links it to the functions that it calls."""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import sys
import threading
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding

from msrl.blocks.envs.translator.code import Source
from msrl.blocks.envs.translator.errors import Place, Refusal
from msrl.blocks.envs.translator.machine import arrays, batch, layout, memory
from msrl.engine.cache_folder import cache_folder, note_use, trim, write_atomically

_PREAMBLE = f"""\
import numba
import numpy as np
from {__package__} import arrays, batch, memory
from {__package__}.intrinsics import *

def function(signature):
    return numba.njit(signature, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""
_ENTRY = """
def entry({0}):
    try:
        return {1}({0})
    except Exception:
        return 0
"""
# Taken now, since the files may change while this process goes on.
_MACHINE = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_lock = threading.RLock()
_linked: dict[str, Any] = {}  # by symbol, whatever keeps its address alive


def _file(text: str) -> Path:
    key = hashlib.sha256(_MACHINE + repr((text, numba.__version__, np.__version__, sys.version)).encode())
    return cache_folder() / "environments" / f"msrl_env_{key.hexdigest()[:32]}.py"


def note_of(source: Source) -> Path:
    """A file beside the program's, for what its user wants to remember about it."""
    return _file(source.text).with_suffix(".note")


@functools.cache
def _compiled(definitions: str, name: str, count: int) -> Any:
    """The function `name` of `count` integers as a C function, which gives 0 if it raises."""
    entry = _ENTRY.format(", ".join(f"a{k}" for k in range(count)), name)
    file, head = _file(definitions + entry), _PREAMBLE + entry
    if not file.exists():  # Numba's cache goes by a file's time, so it is written once
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, (head + definitions).encode())
        trim()
    note_use(file.with_suffix(".used"))
    module = sys.modules[file.stem] = types.ModuleType(file.stem)
    exec(compile(head, file, "exec"), vars(module))
    build = numba.cfunc(numba.int64(*[numba.int64] * count), cache=True)
    # From the cache it needs no definitions, each of which Numba would compile at once.
    with contextlib.suppress(numba.TypingError):
        try:
            return build(module.entry)
        except numba.TypingError:
            raise
        except Exception:  # the cache is damaged
            for damaged in file.parent.glob(f"__pycache__/{file.stem}*"):
                damaged.unlink(missing_ok=True)
    exec(compile("\n" * head.count("\n") + definitions, file, "exec"), vars(module))
    return build(module.entry)


def routine(name: str) -> Any:
    """One of this package's, as a C function."""
    module = next(each for each in (memory, arrays, batch) if hasattr(each, name))
    count = len(inspect.signature(getattr(module, name)).parameters)
    with _lock:
        return _compiled("", f"{module.__name__.rpartition('.')[2]}.{name}", count)


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, in NumPy's C API."""

    _fields_ = (
        ("object", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.POINTER(ctypes.c_int64)),
    )


def _loop(ufunc: Any, signature: str) -> np.ndarray:
    """As `layout` has it."""
    operands, result = ([np.dtype(letter) for letter in side] for side in signature.split("->"))
    if ufunc is np.where:
        function, data = routine("choose").address, result[0].itemsize
    else:
        inside, k = _Ufunc.from_address(id(ufunc)), ufunc.types.index(signature)
        function, data = inside.functions[k], inside.data[k] if inside.data else 0
    return np.array([function, data, *map(layout.dtype_code, result + operands), 0, 0])


def _bridge(text: str, name: str, count: int, place: Place) -> Any:
    try:
        return _compiled(text, name, count)
    except numba.core.errors.NumbaError as error:
        way = "Convert them to float64, or leave out an option."
        raise Refusal("Numba does not have this function for such arguments", way, place) from error


def _link(symbols: Mapping[str, tuple[Any, ...]]) -> None:
    for symbol, (kind, *about) in symbols.items():
        if symbol in _linked:
            continue
        found: Any
        if kind == "loop":
            address = (found := _loop(*about)).ctypes.data
        elif kind in ("routine", "numba"):
            address = (found := routine(*about) if kind == "routine" else _bridge(*about)).address
        else:  # the interpreter has C's mathematics, and NumPy exports its distributions for this use
            library = ctypes.CDLL(np.random._generator.__file__ if kind == "random" else None)
            address = ctypes.cast(found := library[about[0]], ctypes.c_void_p).value or 0
        binding.add_symbol(symbol, address)
        _linked[symbol] = found


def build(source: Source) -> int:
    """The address of its `main(h)`, which gives 0 if it leaves the work to Python."""
    with _lock:
        _link(source.symbols)
        return int(_compiled(source.text, "main", 1).address)
