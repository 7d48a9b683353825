"""Compiles C into shared libraries, in a cache that is the user's own."""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from msrl.engine.cache_folder import cache_folder, note_use, trim, unusable_cache
from msrl.engine.errors import NativeUnavailable

# No flag here lets the compiler reorder sums or assume that NaN does not occur.
FLAGS = [
    "-std=gnu11", "-O2", "-fopenmp-simd", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math",
    "-fwrapv", "-fno-strict-aliasing", "-fPIC", "-pthread", "-w",
]  # fmt: skip
_THIS_CPU = {
    "x86_64": ["-march=native", "-mprefer-vector-width=512"],
    "aarch64": ["-mcpu=native"],
}


def compiler() -> list[str]:
    """`$CC`, which may have arguments, or else `cc`."""
    if sys.platform == "win32":
        raise NativeUnavailable("it needs POSIX threads, which Windows lacks: use WSL")
    name, *arguments = shlex.split(os.environ.get("CC", "")) or ["cc"]
    path = shutil.which(name)
    if path is None:
        raise NativeUnavailable(f"there is no C compiler {name!r}: install gcc or clang, or set CC")
    return [path, *arguments]


@functools.cache
def _cpu() -> str:
    """What tells this CPU from another that shares the cache, as cluster nodes do through a home folder."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text(errors="replace").split("\n\n")[0].splitlines() if info.exists() else []
    telling = [line for line in lines if line.startswith(("model", "flags", "Features", "CPU "))]
    return "\n".join([platform.system(), platform.machine(), *platform.libc_ver(), *telling])


def build(source: str) -> Path:
    """The library for `source`. The C lies beside it, under the same name with `.c`."""
    command = compiler()
    # The compiler's file stands for its version, so that a warm cache starts no process.
    binary = os.stat(command[0])
    command[1:1] = [*FLAGS, *_THIS_CPU.get(platform.machine(), [])]
    identity = [source, *command, str(binary.st_size), str(binary.st_mtime_ns), _cpu()]
    try:
        library = cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.so"
        if not _is_whole(library):
            with contextlib.ExitStack() as held:
                # Runs that start together wait for one build. On a mount without locks, each builds.
                with contextlib.suppress(OSError):
                    held.enter_context(FileLock(library.with_suffix(".lock"), fallback_to_soft=False))
                if not _is_whole(library):
                    _compile(command, source, library)
                    trim()
        note_use(library)
    except OSError as error:
        raise unusable_cache(error) from error
    return library


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).digest()


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short would crash. Its digest lies apart, since macOS signs one."""
    digest = library.with_suffix(".sha256")
    return library.exists() and digest.exists() and digest.read_bytes() == _digest(library)


def _compile(command: list[str], source: str, library: Path) -> None:
    """Builds apart and renames, so that nobody sees half a library."""
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        c_file, output = Path(scratch, "program.c"), Path(scratch, "program.so")
        c_file.write_text(source, encoding="utf-8")
        arguments = [*command, "-shared", str(c_file), "-o", str(output), "-lm"]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
        c_file.replace(library.with_suffix(".c"))
        if done.returncode or not output.exists():
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            reason = next((line for line in lines if "error" in line), lines[0])
            raise NativeUnavailable(f"{command[0]} failed on {library.with_suffix('.c')}: {reason}")
        library.with_suffix(".sha256").write_bytes(_digest(output))
        output.replace(library)
