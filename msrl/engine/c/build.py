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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from msrl.engine.cache_folder import cache_folder, note_use, trim, unusable_cache
from msrl.engine.errors import NativeUnavailable
from msrl.engine.threads import thread_count

# No flag here lets the compiler reorder sums or assume that NaN does not occur.
FLAGS = [
    "-std=gnu11", "-O2", "-fopenmp-simd", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math",
    "-fwrapv", "-fno-strict-aliasing", "-fPIC", "-pthread", "-w",
]  # fmt: skip
_THIS_CPU = {
    "x86_64": ["-march=native", "-mprefer-vector-width=512"],
    "aarch64": ["-mcpu=native"],
}
#: A source may be cut at this line, and compiled in pieces. Each piece gets all that is before the first.
SEAM = "\n/* ---- */\n"
_SHORTEST_PIECE = 12_000  # characters; a shorter one takes less time than starting a compiler does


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


def _pieces(source: str) -> list[str]:
    """Of about one length, and at most one for each thread."""
    head, *functions = source.split(SEAM)
    pieces = [head] * min(max(sum(map(len, functions)) // _SHORTEST_PIECE, 1), thread_count())
    for text in sorted(functions, key=len, reverse=True):
        pieces[pieces.index(min(pieces, key=len))] += f"\n{text}"
    return pieces


def _compile(command: list[str], source: str, library: Path) -> None:
    """Builds apart and renames, so that nobody sees half a library."""

    def run(*arguments: str | Path, output: Path) -> Path:
        whole = [*command, "-o", output, *arguments]
        done = subprocess.run(whole, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode or not output.exists():
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            reason = next((line for line in lines if "error" in line), lines[0])
            raise NativeUnavailable(f"{command[0]} failed on {library.with_suffix('.c')}: {reason}")
        return output

    with tempfile.TemporaryDirectory(dir=library.parent) as scratch, ThreadPoolExecutor() as pool:

        def written(name: str, text: str) -> Path:
            (file := Path(scratch, name)).write_text(text, encoding="utf-8")
            return file

        written("program.c", source).replace(library.with_suffix(".c"))
        files = [written(f"piece{k}.c", piece) for k, piece in enumerate(_pieces(source))]
        objects = pool.map(lambda file: run("-c", file, output=file.with_suffix(".o")), files)
        output = run("-shared", *objects, "-lm", output=Path(scratch, "program.so"))
        library.with_suffix(".sha256").write_bytes(_digest(output))
        output.replace(library)
