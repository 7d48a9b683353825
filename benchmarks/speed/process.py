"""A side's process, as the harness sees it."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.speed.libraries import LIBRARIES, BenchmarkError
from benchmarks.speed.protocol import Job
from benchmarks.speed.workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC")  # last: JAX


class Side:
    """One library on one workload. Entering starts the process, with empty caches, and builds the learner.

    Between requests it sleeps on its input, so several sides can take turns and still compile only once.
    """

    def __init__(self, library: str, workload: Workload, seed: int = 0, cache: str | None = None) -> None:
        self.library, self.workload, self.seed, self.cache = library, workload, seed, cache

    def __enter__(self) -> "Side":
        workload, options = self.workload, self.workload.options[self.library]
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="msrl-speed-"))
            self._log = Path(folder, "log.txt")
            job = Job(
                workload.algorithm, workload.env, workload.settings, workload.unit, options, self.seed, folder
            )
            variables = {
                **os.environ,
                "PYTHONDONTWRITEBYTECODE": "",  # as an installed library, a checkout gets bytecode
                "TMPDIR": folder,  # RLtools keeps its builds there
                "MSRL_CACHE_DIR": self.cache or str(Path(folder, "cache")),
                **{name: str(options["threads"]) for name in THREAD_VARIABLES if "threads" in options},
            }
            module = f"benchmarks.speed.sides.on_{self.library}"
            self.started = time.perf_counter()
            self._process = subprocess.Popen(
                [LIBRARIES[self.library].python, "-m", module, json.dumps(asdict(job))],
                cwd=ROOT,
                env=variables,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._log.open("w")),
            )
            stack.callback(self._stop)
            self.built = self.receive()
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _stop(self) -> None:
        self._process.kill()
        self._process.communicate()

    def send(self, method: str, *arguments: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # receive() says why it died
            print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        assert self._process.stdout
        while line := self._process.stdout.readline():
            if line.startswith("{"):  # a library may print while it is imported
                return json.loads(line)
        status = self._process.wait()
        log = self._log.read_text(errors="replace")[-3000:]
        raise BenchmarkError(f"{self.library} ended with status {status} on '{self.workload.title}':\n{log}")

    def call(self, method: str, *arguments: Any) -> dict[str, Any]:
        self.send(method, *arguments)
        return self.receive()
