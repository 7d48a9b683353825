"""The build cache."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from msrl.engine.c import build as building
from msrl.engine.c.build import build
from msrl.engine.errors import NativeUnavailable

SOURCE = "int answer(void) { return 42; }"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MSRL_CACHE_DIR", str(tmp_path / "my cache; 缓存 $HOME"))
    return building.cache_folder()


def test_a_warm_cache_runs_no_compiler(monkeypatch):
    library = build(SOURCE)
    monkeypatch.setattr(subprocess, "run", None)
    assert build(SOURCE) == library
    assert ctypes.CDLL(str(library)).answer() == 42
    assert library.with_suffix(".c").read_text() == SOURCE


def test_the_key_has_the_content_the_compiler_and_the_cpu(monkeypatch):
    libraries = {build(SOURCE), build(SOURCE + "\n")}
    monkeypatch.setenv("CC", f"{shutil.which('cc')} -g")
    libraries.add(build(SOURCE))
    monkeypatch.setattr(building, "_cpu", lambda: "another")
    assert len(libraries | {build(SOURCE)}) == 4


def test_builds_at_once_share_one_compilation(monkeypatch):
    commands, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **how: commands.append(command) or run(command, **how)
    )
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(build, [SOURCE] * 4))
    assert ctypes.CDLL(str(library)).answer() == 42
    assert sum("-shared" in command for command in commands) == 1


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_a_long_source_is_compiled_in_a_piece_for_each_thread(threads, monkeypatch):
    commands, run = [], subprocess.run
    monkeypatch.setenv("MSRL_THREADS", str(threads))
    monkeypatch.setattr(
        subprocess, "run", lambda command, **how: commands.append(command) or run(command, **how)
    )
    padding = " " * building._SHORTEST_PIECE
    head = "#define STEP 7\nint f0(void), f1(void), f2(void);"
    functions = [f"int f{k}(void) {{{padding}return STEP + {f'f{k - 1}()' if k else 0}; }}" for k in range(3)]
    assert ctypes.CDLL(str(build(building.SEAM.join([head, *functions])))).f2() == 21
    assert sum("-c" in command for command in commands) == min(threads, 3)


def test_a_damaged_library_is_built_again():
    library = build(SOURCE)
    library.write_bytes(library.read_bytes()[:5000])
    assert ctypes.CDLL(str(build(SOURCE))).answer() == 42


def test_the_cache_is_private(cache):
    assert cache.stat().st_mode & 0o777 == 0o700
    os.chmod(cache, 0o777)
    with pytest.raises(NativeUnavailable, match="others can write"):
        build(SOURCE)


def test_a_compilers_error_names_the_source():
    with pytest.raises(NativeUnavailable, match=r"failed on .*\.c: .*error"):
        build("not C")
