"""A card emulated on the CPU, to check programs where there is none. It needs Linux and a C++ compiler.

driver.cpp stands in for NVIDIA's driver, so the bindings and the launcher run as they do with a card.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from msrl.engine.errors import CardError

_HERE = Path(__file__).parent
# Without -fwrapv, which NVRTC lacks too: the sanitizer then reports a signed integer that overflows.
_FLAGS = ["-std=gnu++17", "-fno-strict-aliasing", "-fvisibility=hidden", "-fPIC", "-shared", "-w"]


def is_requested() -> bool:
    return os.environ.get("MSRL_EMULATE_GPU") == "1"


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def identity() -> list[Any]:
    """All that a build depends on, beside its source."""
    return [compiler(), _FLAGS, *((_HERE / name).read_bytes() for name in ("platform.h", "interface.h"))]


def compile_source(source: str, *flags: str) -> bytes:
    """A program's CUDA as a library for this CPU, which the emulated driver can load."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "program.so")
        command = [*compiler(), *_FLAGS, "-O1", *flags, f"-I{_HERE}", "-x", "c++", "-", "-o", str(output)]
        try:
            done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise CardError(
                f"Emulating a GPU needs a C++ compiler ({error}): install g++, or set CXX."
            ) from error
        if done.returncode:
            raise CardError(f"{command[0]} cannot compile for the emulated GPU: {done.stderr[:2000]}")
        return output.read_bytes()


@functools.cache
def install() -> ctypes.CDLL:
    """From now on, this process finds the emulated driver under the name of NVIDIA's."""
    source = (_HERE / "driver.cpp").read_text(encoding="utf-8")
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(compile_source(source, "-O2", "-Wl,-soname,libcuda.so.1"))
        file.flush()
        return ctypes.CDLL(file.name, ctypes.RTLD_GLOBAL)
