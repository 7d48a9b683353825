"""Clears up after a sweep that was killed outright. Ray's agents would linger, and its files stay."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator

import psutil


def end(processes: Iterable[psutil.Process]) -> None:
    """psutil passes over a process whose id has gone to another."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def watching(processes: Iterable[psutil.Process], scratch: str) -> Iterator[None]:
    """If this process dies within the block, another ends `processes` and deletes `scratch`."""
    command = [sys.executable, "-m", __name__, scratch, *(f"{p.pid}:{p.create_time()}" for p in processes)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _main(scratch: str, *named: str) -> None:
    processes = []
    for pid, _, created in (name.partition(":") for name in named):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            if abs(process.create_time() - float(created)) < 2:
                processes.append(process)
    sys.stdin.buffer.read()  # returns when the sweep's end of the pipe closes
    end(processes)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
