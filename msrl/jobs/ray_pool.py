"""The pool's interface over the nodes of a Ray cluster that someone else has started."""

import contextlib
import gc
import logging
import os
import re
import shlex
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from msrl.blocks import extras
from msrl.errors import UsageError
from msrl.jobs.pool import Listener

_SWITCHES = {
    # Despite its name it acts on Linux too. Without it Ray finds its address by connecting to a public
    # DNS server, and even replaces a given 127.0.0.1 with that. A cluster's own addresses are not affected.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_CARDS = {"GPU": "GPU", "Ascend": "NPU"}  # as Ray names them
_QUEUED = 200  # tasks that the cluster sees, so that its autoscaler can answer
_TASKS_A_WORKER = 12  # MindSpore keeps what it has compiled, tens of MB a run, until its process ends


def check_reachable(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise UsageError(f"--address takes HOST:PORT of a Ray cluster's head, not {address!r}.")
    try:
        socket.create_connection((match[1], int(match[2])), timeout=5).close()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"No Ray cluster answers at {address} ({error}).") from None


def _call(function: Callable[[], Any], threads: int) -> Any:
    os.environ["MSRL_THREADS"] = str(threads)
    gc.collect()  # the last run in this process may have left a replay buffer
    return function()


class RayPool:
    """Like `Pool`, but a task cannot `tell`. Each gets `cores` cores, and a card of `device`, if any."""

    def __init__(self, ray: Any, at_once: int | None, cores: int, device: str) -> None:
        self.waiting: dict[Any, Callable[..., Any]] = {}
        self._ray, self._at_once, self._cores = ray, at_once or _QUEUED, cores
        needs = {"CPU": cores, **({_CARDS[device]: 1} if device in _CARDS else {})}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(all(node.get(name, 0) >= amount for name, amount in needs.items()) for node in nodes):
            listed = " and ".join(f"{amount} {name}" for name, amount in needs.items())
            warnings.warn(f"No node has {listed} for a run. Waiting for one to join.", stacklevel=2)
        options = {"num_cpus": needs.pop("CPU"), "num_gpus": needs.pop("GPU", 0), "resources": needs}
        calls = _TASKS_A_WORKER if device == "CPU" else 1  # a process keeps its first card
        self._task = ray.remote(max_calls=calls, max_retries=0, **options)(_call)

    def run(self, hear: Listener) -> None:
        ray, running = self._ray, dict[Any, Any]()
        while self.waiting or running:
            while self.waiting and len(running) < self._at_once:
                key = next(iter(self.waiting))
                running[self._task.remote(self.waiting.pop(key), self._cores)] = key
            for done in ray.wait(list(running), timeout=1)[0]:
                try:
                    message = "result", ray.get(done)
                except ray.exceptions.RayTaskError as error:
                    message = "exception", str(error)
                except ray.exceptions.RayError as error:
                    message = "died", str(error)
                hear(running.pop(done), *message)


@contextlib.contextmanager
def joined(address: str, at_once: int | None, cores: int, device: str) -> Iterator[RayPool]:
    """Leaving the block ends our tasks, and not the cluster."""
    variables = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    os.environ.update(_SWITCHES)  # Ray reads them as it is imported
    with contextlib.ExitStack() as on_exit:
        on_exit.callback(os.environ.update, variables)
        on_exit.callback(os.environ.clear)  # Ray sets variables of its own, too
        ray = extras.require("ray", "sweep", "A sweep on a cluster")
        on_exit.callback(ray.shutdown)
        options: Any = {"logging_level": logging.CRITICAL, "log_to_driver": False}
        if (python := shlex.quote(sys.executable)) != sys.executable:
            # Ray gives the path to a shell as it is, and then waits for ever for its workers.
            options["runtime_env"] = {"py_executable": python}
        try:
            ray.init(address=address, **options)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise UsageError(
                f"Cannot join the Ray cluster at {address}: {error.__cause__ or error}. "
                "Run the sweep on one of its nodes, with the same versions of Ray and Python."
            ) from error
        for number, handler in handlers.items():
            signal.signal(number, handler)
        yield RayPool(ray, at_once, cores, device)
