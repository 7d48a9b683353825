"""One run of `msrl train --seeds`, in a process of its own. It tells its parent how it goes."""

import multiprocessing
import os
import sys
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

from msrl.callbacks.callback import Callback, CallbackParam
from msrl.callbacks.loss import DivergedError
from msrl.cli.job import Job
from msrl.errors import MsrlError

_REPORT_SECONDS = 0.2


class _Report(Callback):
    def __init__(self, agent: Any, parent: Connection) -> None:
        self.agent, self.parent, self.due = agent, parent, 0.0

    def episode_end(self, params: CallbackParam) -> None:
        if (now := time.monotonic()) >= self.due:
            self.due = now + _REPORT_SECONDS
            self.parent.send(("steps", self.agent.steps))


def _end_with_parent() -> None:
    """After `kill -9` of the parent, the same command must find no run still locked."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def run(job: Job, parent: Connection, threads: int, only_json: bool) -> None:
    """Sends (kind, content) pairs. The last is "done", "diverged" or "error", unless it is stopped."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ["MSRL_THREADS"] = str(threads)
    sys.stdout = sys.stderr if only_json else sys.stdout
    warnings.showwarning = lambda message, *_, **__: parent.send(("warning", str(message)))
    try:
        job = job.continued()
        with job.agent() as agent:
            goal = agent.settings.total_steps if job.plan.steps is None else job.plan.steps
            parent.send(("begun", (job.beginning(agent), agent.steps, goal)))
            result = job.train(agent, [_Report(agent, parent)], progress=False)
            is_scored = result.eval_steps == result.steps
            score = result.eval_return if is_scored else float(agent.trainer.evaluate())
        parent.send(("done", job.report(agent, result) | {"final_return": score}))
    except KeyboardInterrupt:
        sys.exit(130)
    except MsrlError as error:
        parent.send(("diverged" if isinstance(error, DivergedError) else "error", str(error)))
    except Exception:
        parent.send(("error", traceback.format_exc().rstrip()))
