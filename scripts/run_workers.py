"""Train one run on several workers, with MindSpore's msrun. On several hosts, start this once on each.

ALGO, ENV and any option that is not listed here go to `msrl train`. Ctrl-C or SIGTERM lets the workers save
and stop; a second one ends them at once.
"""

import argparse
import contextlib
import errno
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.1
_LAST_LINES = 12
_NOISE = b"[INFO] DISTRIBUTED"  # MindSpore prints this at its exit, at any log level


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        usage="bash scripts/run_workers.sh ALGO ENV [OPTION]...", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--workers", type=int, default=2, metavar="N", help="on each host, one for each card (default: 2)")
    add("--hosts", type=int, default=1, metavar="N", help="default: 1")
    add("--host-rank", type=int, metavar="N", help="this host's number; the master is 0")
    add("--master", metavar="ADDRESS", help=f"of host 0 (default on one host: {_LOOPBACK})")
    add("--port", type=int, metavar="N", help="of the scheduler (default on one host: a free one)")
    add("--logs", type=Path, metavar="DIR", help="for each process's output (default: new in runs/logs)")
    add("--wait", type=int, default=600, metavar="SECONDS", help="for all workers to start (default: 600)")
    options, passed = parser.parse_known_args()
    if sys.platform != "linux":
        parser.error("several workers need Linux")
    if len(passed) < 2:
        parser.error("name an algorithm and an environment, such as: PPO CartPole-v1")
    if min(options.workers, options.hosts, options.wait) < 1:
        parser.error("--workers, --hosts and --wait must be at least 1")
    if options.hosts > 1 and None in (options.host_rank, options.master, options.port):
        parser.error("several hosts need --host-rank, --master and --port")
    if not 0 <= (options.host_rank or 0) < options.hosts:
        parser.error(f"--host-rank must be from 0 to {options.hosts - 1}")
    if options.port is not None and not 1024 <= options.port <= 65535:
        parser.error("--port must be from 1024 to 65535")
    if options.workers > 1 and any(word.partition("=")[0] == "--device-id" for word in passed):
        parser.error("a host's worker n takes card n, so --device-id needs --workers 1")
    return options, passed


def master_address(name: str, hosts: int) -> str:
    try:
        address = str(socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM)[0][4][0])
    except socket.gaierror as error:
        raise OSError(f"no address was found for --master {name}: {error.strerror}") from error
    if hosts > 1 and ipaddress.ip_address(address).is_loopback:
        raise OSError(
            f"--master {name} is {address} here, which other hosts cannot reach. "
            "Give host 0's address on their network."
        )
    return address


def free_port(address: str, wanted: int | None) -> int:
    """Raises if `wanted` is taken, where msrun would have its workers call on whatever listens there."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.create_server((address, wanted or 0), family=family) as server:
            return int(server.getsockname()[1])
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        raise OSError(f"--host-rank 0 is the master, but {address} is not an address of this host") from error


def start(options: argparse.Namespace, passed: list[str], logs: Path) -> subprocess.Popen[bytes]:
    master = master_address(options.master or _LOOPBACK, options.hosts)
    settings = {
        "worker_num": options.workers * options.hosts,
        "local_worker_num": options.workers,
        "node_rank": options.host_rank or 0,
        "master_addr": master,
        "master_port": options.port if options.host_rank else free_port(master, options.port),
        "cluster_time_out": options.wait,
        "log_dir": logs,
        "join": True,
        "tail_worker_log": -2,  # no worker: msrun's own display drops the last lines
    }
    msrun = [sys.executable, "-m", "mindspore.parallel.cluster.run"]
    # msrun takes one of these two names and no path, so this interpreter's folder goes first on the PATH.
    folder = Path(sys.executable).parent
    python = "python" if Path(sys.executable).name == "python" else "python3"
    path = os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])
    command = [*msrun, *(f"--{key}={value}" for key, value in settings.items()), python, "-m", "msrl"]
    with (logs / "msrun.log").open("wb") as log:
        return subprocess.Popen(
            [*command, "train", *passed],
            env={"GLOG_v": "3", **os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # msrun answers Ctrl-C by killing the workers, and reports success
        )


class Job:
    """msrun and what it has started. It puts each worker in a session of its own."""

    def __init__(self, msrun: subprocess.Popen[bytes], n_workers: int, log: Path) -> None:
        self.msrun, self.n_workers, self.log = msrun, n_workers, log
        self.workers: set[psutil.Process] = set()
        self.signals: list[int] = []

    def look(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            children = psutil.Process(self.msrun.pid).children()
            self.workers.update(child for child in children if os.getsid(child.pid) == child.pid)

    def has_failed(self) -> bool:
        """msrun knows at once, but then waits for its scheduler to miss a heartbeat."""
        return b"exit with exception" in self.log.read_bytes()

    def interrupt(self, number: int, _: object) -> None:
        self.signals.append(number)
        if len(self.signals) > 1 or len(self.workers) < self.n_workers:
            raise SystemExit(128 + number)
        self._signal_workers(signal.SIGTERM)

    def kill(self) -> None:
        if self.msrun.poll() is None:
            self.look()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.msrun.pid, signal.SIGKILL)  # with the scheduler
        self._signal_workers(signal.SIGKILL)
        self.msrun.wait()

    def _signal_workers(self, number: int) -> None:
        for worker in self.workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.send_signal(number)


def show(log: Path, shown: int, only_json: bool) -> int:
    """Print the whole lines that `log` has after its first `shown` bytes. Returns where they end."""
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(shown)
        while (line := file.readline()).endswith(b"\n"):
            shown += len(line)
            if not line.startswith(_NOISE):
                stream = sys.stderr if only_json and not line.startswith(b'{"algorithm"') else sys.stdout
                stream.buffer.write(line)
                stream.buffer.flush()
    return shown


def main() -> int:
    options, passed = parse()
    parent = options.logs or Path("runs", "logs")
    parent.mkdir(parents=True, exist_ok=True)
    logs = (
        options.logs or Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    ).absolute()
    ranks = [(options.host_rank or 0) * options.workers + k for k in range(options.workers)]
    first, *others = [logs / f"worker_{rank}.log" for rank in ranks]
    for log in (first, *others):
        log.unlink(missing_ok=True)
    print(f"Starting {options.workers} workers here. Their logs are in {logs}", file=sys.stderr, flush=True)

    job, shown = Job(start(options, passed, logs), options.workers, logs / "msrun.log"), 0
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, job.interrupt)
        while job.msrun.poll() is None and not job.has_failed():
            job.look()
            shown = show(first, shown, "--json" in passed)
            time.sleep(_POLL_SECONDS)
        failed = job.msrun.poll() != 0
    finally:
        job.kill()
        show(first, shown, "--json" in passed)
    if job.signals:
        return 128 + job.signals[0]
    if failed:
        for log in others if first.exists() else [job.log]:
            lines = log.read_bytes().splitlines() if log.exists() else []
            for line in [line for line in lines if not line.startswith(_NOISE)][-_LAST_LINES:]:
                print(f"{log.stem}: {line.decode(errors='replace')}", file=sys.stderr)
        print(f"error: The job failed; see {logs}. Checkpoints so far are kept.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"error: {error}")
