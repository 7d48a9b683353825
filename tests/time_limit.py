"""Backs pytest-timeout up. Its signal fails a test and lets it clean up, but only once Python runs again.

Code that is stuck in C never gets there, and may hold the GIL. So a little after the limit, faulthandler's
thread, which needs no GIL, prints every stack and ends the process.
"""

import faulthandler
import os

import pytest
from pytest_timeout import is_debugging

_STDERR, _SECONDS = pytest.StashKey[int](), pytest.StashKey[float]()
_SECONDS_TO_FAIL, _SECONDS_TO_EXIT = 5, 120


def _end_process_after(seconds, config):
    if not is_debugging():
        faulthandler.dump_traceback_later(seconds, file=config.stash[_STDERR], exit=True)


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(2)  # the terminal's: later on, pytest captures it
    # xdist would give the stuck test to one new worker after another.
    if getattr(config.option, "maxworkerrestart", "0") is None:
        config.option.maxworkerrestart = "0"


def pytest_timeout_set_timer(item, settings):
    """Returns None, so pytest-timeout sets its own timer too."""
    item.stash[_SECONDS] = settings.timeout + _SECONDS_TO_FAIL
    _end_process_after(item.stash[_SECONDS], item.config)


def pytest_timeout_cancel_timer():
    faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """A failure cancels the timers, and a fixture may then wait for whatever was stuck."""
    if _SECONDS in item.stash:
        _end_process_after(item.stash[_SECONDS], item.config)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """On its way out, Python waits for any thread that a failed test has left."""
    _end_process_after(_SECONDS_TO_EXIT, config)
