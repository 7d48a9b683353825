import ctypes
import sys

import pytest

from msrl.engine.cuda import emulation


@pytest.fixture(autouse=True)
def _emulated(monkeypatch, tmp_path):
    if sys.platform != "linux":
        pytest.skip("the emulation needs Linux")
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("MSRL_EMULATE_GPU", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def driver():
    """The emulated driver's settings and counters, by name. A setting is put back after the test."""
    library = emulation.install()
    found = {"multiprocessors": ctypes.c_int.in_dll(library, "emulated_multiprocessors")}
    for name in ("memory", "launches", "barriers", "uploaded", "downloaded", "downloads"):
        found[name] = ctypes.c_uint64.in_dll(library, f"emulated_{name}")
    before = {name: found[name].value for name in ("multiprocessors", "memory")}
    yield found
    for name, value in before.items():
        found[name].value = value
