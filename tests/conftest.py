import os
import signal
import tempfile

import pytest

os.environ.setdefault("MSRL_VERIFY", "1")  # every program of every test, after each pass

# The names that tests give must not become names that their user trusts.
DATA_HOME = tempfile.TemporaryDirectory()
os.environ["XDG_DATA_HOME"] = DATA_HOME.name

# A shell starts a background job with SIGINT ignored, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


# These watch the compiler at work, or put faults into it. All other tests share their programs.
COMPILING_ANEW = ("msrl/engine/test_", "test_operator_count", "test_first_update", "test_quiet")
CHOSEN_CACHE_MODE = os.environ.get("MSRL_PROGRAM_CACHE", "on")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    compiles_anew = any(name in item.nodeid for name in COMPILING_ANEW)
    os.environ["MSRL_PROGRAM_CACHE"] = "off" if compiles_anew else CHOSEN_CACHE_MODE


@pytest.fixture(autouse=True)
def _default_signals():
    """Whatever an earlier test, or MindSpore's runtime, has left."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def own_catalogue():
    """Forgets the algorithms that a test registers."""
    from msrl.algorithms.registry import entries

    before = dict(entries)
    yield
    entries.clear()
    entries.update(before)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("mostly_slow") and item.function in seen:
            item.add_marker("slow")
        seen.add(item.function)
