"""Starting Ray on this machine, or joining a cluster. Import Ray only inside `connected`.

Left to its defaults, Ray listens on every interface and reaches for outside addresses. One that is
started here uses 127.0.0.1 alone.
"""

import contextlib
import logging
import os
import re
import shlex
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from msrl.cli.sweep import watchdog
from msrl.errors import UsageError

_SWITCHES = {
    # Despite its name it acts on Linux too. Without it Ray finds its address by connecting to a public
    # DNS server, and even replaces a given 127.0.0.1 with that. A cluster's own addresses are not affected.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # as `msrl train` has; at Ray's 15, a run starves on a busy machine
    "RAY_TRAIN_ENABLE_V2_MIGRATION_WARNINGS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # it prints a banner at any verbosity
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # each run keeps its own metrics
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",  # the sweep's state is in its folder, not in Tune's pickles
}
_CARDS = {"GPU": "GPU", "Ascend": "NPU"}  # as Ray names them
_OBJECT_STORE_BYTES = 80 * 2**20  # near Ray's least; only scores pass through it


@dataclass(frozen=True)
class Resources:
    """Where the runs go. None of it changes their results."""

    address: str | None = None
    jobs: int | None = None
    cores: int = 1
    device: str = "CPU"

    def __post_init__(self) -> None:
        if self.jobs == 0 or self.cores == 0:
            raise UsageError("--jobs and --cores must be at least 1.")

    @property
    def of_a_run(self) -> dict[str, float]:
        return {"CPU": self.cores, **({_CARDS[self.device]: 1} if self.device in _CARDS else {})}

    def check_reachable(self) -> None:
        """Ray would try a wrong address for minutes."""
        if self.address is None:
            return
        match = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", self.address)
        if not match or int(match[2]) > 65535:
            raise UsageError(f"--address takes HOST:PORT of a Ray cluster's head, not {self.address!r}.")
        try:
            socket.create_connection((match[1], int(match[2])), timeout=5).close()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"No Ray cluster answers at {self.address} ({error}).") from None


@contextlib.contextmanager
def connected(resources: Resources) -> Iterator[Path]:
    """Gives a scratch folder. However the block ends, the processes that Ray started here end too."""
    ours = psutil.Process()
    earlier = set(ours.children(recursive=True))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with (
        _switches_set(),
        # Not $TMPDIR: Ray's sockets go here, and their paths may have about 100 bytes.
        tempfile.TemporaryDirectory(
            prefix="msrl-", dir=os.environ.get("RAY_TMPDIR", "/tmp"), ignore_cleanup_errors=True
        ) as scratch,
    ):
        import ray

        try:
            options: Any = {"logging_level": logging.CRITICAL, "log_to_driver": False}
            if (python := shlex.quote(sys.executable)) != sys.executable:
                # Ray gives the path to a shell as it is, and then waits for ever for its workers.
                options["runtime_env"] = {"py_executable": python}
            if resources.address is None:
                _start(ray, resources, scratch, options)
            else:
                _join(ray, resources.address, options)
            signal.signal(signal.SIGINT, handlers[signal.SIGINT])  # a graph call may have taken it
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            with watchdog.watching(set(ours.children(recursive=True)) - earlier, scratch):
                yield Path(scratch)
        finally:
            for number in handlers:  # a second Ctrl-C must not cut the clearing up short
                signal.signal(number, signal.SIG_IGN)
            started = set(ours.children(recursive=True)) - earlier
            try:
                ray.shutdown()
            finally:
                watchdog.end(started)
                psutil.wait_procs(started, timeout=1)
                for number, handler in handlers.items():
                    signal.signal(number, handler)


def _start(ray: Any, resources: Resources, scratch: str, options: dict[str, Any]) -> None:
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise UsageError("Ray was imported before the sweep could keep it to 127.0.0.1. Use a new process.")
    with _without_api_server_and_autoscaler():
        ray.init(
            address="local",  # whatever $RAY_ADDRESS says
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            num_cpus=resources.jobs * resources.cores if resources.jobs else _usable_cores(),
            num_gpus=None if resources.device == "GPU" else 0,
            resources={"TPU": 0},  # a TPU that Ray finds, it looks up on a metadata server
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=scratch,
            **options,
        )


@contextlib.contextmanager
def _switches_set() -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(_SWITCHES)
    try:
        yield
    finally:
        os.environ.clear()  # Ray sets variables of its own, too
        os.environ.update(before)


@contextlib.contextmanager
def _without_api_server_and_autoscaler() -> Iterator[None]:
    """Even with the dashboard and usage statistics off, Ray starts its API server, which asks the metadata
    servers of three clouds where it is. It has no switch, and nothing here needs it or the autoscaler.
    """
    from ray._private.node import Node

    # If Ray renames these methods, this raises before anything has started.
    starters = {name: getattr(Node, name) for name in ("start_api_server", "start_monitor")}
    try:
        for name in starters:
            setattr(Node, name, lambda *_, **__: None)
        yield
    finally:
        for name, starter in starters.items():
            setattr(Node, name, starter)


def _usable_cores() -> int | None:
    """Ray heeds a container's quota, but not the cores that a batch system has bound this process to."""
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return bound if bound != os.cpu_count() else None


def _join(ray: Any, address: str, options: dict[str, Any]) -> None:
    try:
        ray.init(address=address, **options)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise UsageError(
            f"Cannot join the Ray cluster at {address}: {error.__cause__ or error}. "
            "Run the sweep on one of its nodes, with the same versions of Ray and Python."
        ) from error
