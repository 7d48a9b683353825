"""Tries generated programs in a process of their own, since a wrong one may crash, or hang in native code."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

TIME_LIMIT = 300  # seconds for one program, where most take one or two


class Outcome(NamedTuple):
    """`kind` is right, wrong (a crash or a hang too), refused, or invalid where eager mode fails."""

    kind: str
    message: str = ""


class Worker(contextlib.AbstractContextManager):
    """One process for many programs. After a crash or a hang, the next program gets a new one."""

    def __init__(self, folder, engine="native", **variables):
        """`folder` takes the sources, and the reports that MindSpore leaves in its working folder."""
        self._command = [sys.executable, "-m", "tests.fuzz.worker", str(folder), engine]
        self._variables, self._process = variables, None

    def attempt(self, program, fault=None, seconds=TIME_LIMIT):
        """The program's Outcome, with the engine broken by the `fault` of that name in faults.py."""
        if isinstance(found := self._ask(program, fault, seconds, is_eager=False), Outcome):
            return found
        if found == -signal.SIGALRM:
            return Outcome("wrong", f"it did not end within {seconds} s")
        if self._ask(program, None, seconds, is_eager=True) == found:
            return Outcome("invalid", f"eager mode alone ends the process with status {found}")
        return Outcome("wrong", f"the process ended with status {found}")

    def _ask(self, program, fault, seconds, is_eager):
        """An Outcome, or the status that the process has ended with."""
        self._process = self._process or subprocess.Popen(
            self._command,
            cwd=Path(__file__).parents[2],
            env=os.environ | self._variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            _send((program, fault, seconds, is_eager), self._process.stdin)
            return Outcome(*pickle.load(self._process.stdout))
        except (EOFError, BrokenPipeError):
            return self._end()
        except BaseException:
            self._end()
            raise

    def _end(self):
        """Ends the process and any compiler that it has started. Returns its exit status."""
        process, self._process = self._process, None
        with contextlib.suppress(BrokenPipeError, ProcessLookupError), process:
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def __exit__(self, *_):
        if self._process:
            self._end()


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def _serve(folder, engine):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a program prints is no answer

    from tests.fuzz.faults import FAULTS
    from tests.fuzz.trial import attempt, attempt_eagerly

    os.chdir(folder)
    # With no handler, the kernel ends the process: whoever holds the GIL, and even if the parent is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while sys.stdin.buffer.peek():
        program, fault, seconds, is_eager = pickle.load(sys.stdin.buffer)
        signal.alarm(seconds)
        with FAULTS[fault]() if fault else contextlib.nullcontext():
            found = (
                attempt_eagerly(program, Path(folder)) if is_eager else attempt(program, Path(folder), engine)
            )
        _send(tuple(found), answers)
        signal.alarm(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
