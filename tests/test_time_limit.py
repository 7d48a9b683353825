"""A test that hangs ends, wherever it is stuck."""

import subprocess
import sys

import pytest

IN_PYTHON = """
import threading

def test_stuck():
    threading.Event().wait()

def test_next():
    pass
"""
# PyDLL keeps the GIL, and no signal ends the wait for a mutex.
IN_C = """
import ctypes

def deadlock():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)
"""
IN_A_TEST = f"""{IN_C}
def test_stuck():
    deadlock()
"""
AFTER_A_FAILURE = f"""{IN_C}
def test_stuck(request):
    request.addfinalizer(deadlock)
    assert False
"""


@pytest.fixture
def run(tmp_path, pytestconfig):
    def run(source, *options):
        (tmp_path / "test_it.py").write_text(source)
        options = ["-c", pytestconfig.inipath, "-p", "no:cacheprovider", "--timeout=1", *options]
        command = [sys.executable, "-m", "pytest", *options, tmp_path / "test_it.py"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 1
        return done.stdout + done.stderr

    return run


def test_every_test_has_a_limit(pytestconfig):
    assert float(pytestconfig.getini("timeout")) > 0


def test_a_test_that_is_stuck_in_python_fails_and_the_rest_go_on(run):
    assert "1 failed, 1 passed" in run(IN_PYTHON)


@pytest.mark.mostly_slow
@pytest.mark.skipif(sys.platform != "linux", reason="a mutex of zeros is Linux's")
@pytest.mark.parametrize(
    ("source", "options"),
    [(IN_A_TEST, []), (AFTER_A_FAILURE, []), (IN_A_TEST, ["--numprocesses=1", "--dist=loadfile"])],
    ids=["alone", "in a teardown", "under xdist"],
)
def test_a_test_that_is_stuck_in_c_ends_with_its_stack(run, source, options):
    if options:
        pytest.importorskip("xdist")
    assert run(source, *options).count(" in deadlock\n") == 1
