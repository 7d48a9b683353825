"""The workers of one run, as `msrun` starts them: joining up, averaging, and agreeing.

Without `msrun` there is one worker, and nothing here costs anything. With it, `gather`, `share`,
`copy_from_first` and `Average` wait for all workers, so each must make the same calls in the same order.
"""

import atexit
import contextlib
import json
import os
import socket
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, communication, nn, ops
from numpy.typing import ArrayLike

from msrl.blocks.random import seed_sequence
from msrl.blocks.state import write
from msrl.engine import private
from msrl.engine.threads import thread_count
from msrl.errors import MsrlError, first_line

_DEFAULTS = {
    "MS_NODE_TIMEOUT": "30",  # seconds without a heartbeat after which a worker counts as dead
    # The CPU's collectives would give up as soon, but a live worker may be evaluating or saving for long.
    "MS_CPU_COMM_OP_TIMEOUT": "3600",
}
_FIRST_BYTES = 1024  # of a shared value; only a longer one takes a second broadcast
_rank, _size, _joined = 0, 1, False


class ClusterError(MsrlError):
    """The workers cannot reach each other."""


def rank() -> int:
    """This worker's number, from 0."""
    return _rank


def size() -> int:
    """The number of workers."""
    return _size


def worker_seed(seed: int) -> int:
    """The seed of what each worker draws for itself. Worker 0 draws what a lone worker would."""
    return int(seed_sequence(seed, f"worker {_rank}").generate_state(1)[0]) if _rank else seed


def join() -> None:
    """Meet the other workers, if `msrun` started this process. Choose the device first, and make Cells after.

    `msrun` starts the same program once more as its scheduler. That process ends in here, with the job.
    """
    global _rank, _size, _joined
    if _joined or "MS_ROLE" not in os.environ:
        return
    if sys.platform != "linux":
        raise ClusterError("Several workers need Linux.")
    scheduler = os.environ["MS_SCHED_HOST"], int(os.environ["MS_SCHED_PORT"])
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        # MindSpore would listen on the first network interface, which may be a bridge that leads nowhere.
        os.environ.setdefault("MS_WORKER_IP", _address_towards(scheduler))
        communication.init()
    except (OSError, RuntimeError) as error:
        private.mark_worker_failed()
        raise ClusterError(f"The job at {scheduler[0]}:{scheduler[1]} failed: {first_line(error)}") from error
    if os.environ["MS_ROLE"] == "MS_SCHED":
        raise SystemExit
    _rank, _size, _joined = communication.get_rank(), communication.get_group_size(), True
    _end_with(scheduler)
    if ms.get_context("device_target") == "CPU" and _size > 1:
        ms.runtime.launch_blocking()  # handing an eager collective to another thread costs more than it does
        hosts = gather(zlib.crc32(socket.gethostname().encode()) >> 1, np.int32)
        neighbours = np.count_nonzero(hosts == hosts[_rank])
        os.environ["MSRL_THREADS"] = str(thread_count(sharers=neighbours))


def _address_towards(scheduler: tuple[str, int]) -> str:
    """This host's address on the way to the scheduler. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(*scheduler, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _end_with(scheduler: tuple[str, int]) -> None:
    """End this process when the scheduler ends, which it does when a worker has died.

    MindSpore sends SIGTERM then. But training puts that off until the episode's end, which never comes.
    """
    line, leaving = socket.create_connection(scheduler), threading.Event()
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a host without power closes nothing
    tenth = min(max(int(os.environ["MS_NODE_TIMEOUT"]) // 10, 1), 3600)  # Linux takes 32,767 s at most
    for option, value in (
        (socket.TCP_KEEPIDLE, 4 * tenth),
        (socket.TCP_KEEPINTVL, tenth),
        (socket.TCP_KEEPCNT, 6),
    ):
        line.setsockopt(socket.IPPROTO_TCP, option, value)

    def watch() -> None:
        with line, contextlib.suppress(OSError):
            line.recv(1)
        if not leaving.is_set():
            message = "Another worker or the scheduler has died; see their logs. Checkpoints so far are kept."
            print(f"error: {message}", file=sys.stderr, flush=True)
            os._exit(1)  # the main thread is waiting in a collective

    atexit.register(leaving.set)
    threading.Thread(target=watch, name="msrl scheduler watch", daemon=True).start()


@contextlib.contextmanager
def failing_together(kind: type[BaseException] = Exception) -> Iterator[None]:
    """After an error in here, this worker's exit counts as a death, so that no other waits for it."""
    try:
        yield
    except kind:
        if _size > 1:
            private.mark_worker_failed()
        raise


def gather(values: ArrayLike, dtype: Any = np.float32) -> np.ndarray:
    """Every worker's `values`, stacked by rank. `dtype` is float32 or int32."""
    array = np.asarray(values, dtype)
    if _size == 1:
        return array[None]
    return ops.AllGather()(Tensor(array.reshape(-1))).asnumpy().reshape(_size, *array.shape)


def _broadcast(data: bytes, length: int) -> bytes:
    """The first `length` bytes of worker 0's `data`. They travel as int32, which every back end has."""
    words = np.frombuffer(data[:length].ljust(length + -length % 4), np.int32)
    return ops.Broadcast(0)((Tensor(words.copy()),))[0].asnumpy().tobytes()[:length]


def share(value: Any = None) -> Any:
    """Worker 0's `value`, as JSON carries it."""
    text = json.dumps(None if _rank else value).encode()
    if _size > 1:
        first = _broadcast(len(text).to_bytes(4, "little") + text, _FIRST_BYTES)
        length = int.from_bytes(first[:4], "little")
        text = first[4 : 4 + length] if length <= _FIRST_BYTES - 4 else _broadcast(text, length)
    return json.loads(text)


def copy_from_first(parameters: Iterable[Parameter]) -> None:
    """Give `parameters` the values that they have on worker 0."""
    arrays = [(parameter, parameter.asnumpy()) for parameter in parameters]
    data = b"".join(array.tobytes() for _, array in arrays)
    if _size == 1 or not data:
        return
    data, start = _broadcast(data, len(data)), 0
    for parameter, array in arrays if _rank else ():
        write(parameter, np.frombuffer(data, array.dtype, array.size, start))
        start += array.nbytes


_each = ops.Map()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)


class Average(nn.Cell):
    """The mean of each float32 tensor over all workers, in one AllReduce. A lone worker gets them back."""

    def __init__(self) -> None:
        super().__init__()
        self.workers = _size
        self.sum: Any = ops.AllReduce() if _size > 1 else None

    def construct(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self.workers == 1:
            return tensors
        mean = self.sum(ops.concat(_each(_flat, tensors))) * (1.0 / self.workers)
        means: tuple[Tensor, ...] = ()
        start = 0
        for tensor in tensors:
            means += (mean[start : start + tensor.size].reshape(tensor.shape),)
            start += tensor.size
        return means
