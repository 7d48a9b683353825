"""What the harness and a side say to each other. It runs in every environment: standard library only.

The job is the side's one argument. Then a request is a line of JSON on its standard input, the name of a
method and its arguments, and the reply is a line of JSON on its standard output.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


@dataclass(frozen=True)
class Job:
    algorithm: str
    env: str
    settings: dict[str, Any]  # the work, under Stable-Baselines3's names
    unit: int  # steps are always asked for in multiples of this
    options: dict[str, Any]  # how this library does the work best
    seed: int
    folder: str  # empty, and removed afterwards


def serve(build: Callable[[Job], Any]) -> None:
    """Build a side's learner and time its methods on request, until the input ends."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the library prints goes to the log

    def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, dict[str, Any]]:
        start, before = time.perf_counter(), os.times()
        result = function(*arguments)
        seconds, after = time.perf_counter() - start, os.times()
        return result, {
            "seconds": seconds,
            "child_cpu_seconds": after.children_user - before.children_user,
            "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAXRSS_PER_MIB,
        }

    learner, reply = timed(build, Job(**json.loads(sys.argv[1])))
    print(json.dumps(reply), file=replies)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        result, reply = timed(getattr(learner, method), *arguments)
        print(json.dumps({**reply, "result": result}), file=replies)
