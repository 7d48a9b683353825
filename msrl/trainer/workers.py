"""What an algorithm does between its compiled calls when a run has several workers."""

import zlib
from typing import Any

import numpy as np
from mindspore import Parameter, nn

from msrl.blocks import cluster
from msrl.blocks.normalizers import RunningMoments
from msrl.blocks.random import RandomStream
from msrl.blocks.state import named_state
from msrl.errors import UsageError
from msrl.trainer.collector import Report
from msrl.trainer.update_log import Totals


def _identities(cells: list[nn.Cell]) -> set[int]:
    return {id(parameter) for cell in cells for parameter in named_state(cell).values()}


def shared_state(trainer: Any) -> list[Parameter]:
    """What is the same on every worker: networks, targets, optimisers, normalisers and counters."""
    cells: list[nn.Cell] = [cell for _, cell in trainer.cells_and_names()]
    handler = trainer.msrl
    shared = [handler.actor, handler.learner, *(cell for cell in cells if isinstance(cell, RunningMoments))]
    streams = [cell for cell in cells if isinstance(cell, RandomStream)]
    chosen = _identities(shared) - _identities(streams)
    return [trainer.step_limit, *(p for p in named_state(trainer).values() if id(p) in chosen)]


def check_alike(trainer: Any) -> None:
    """Workers that differ in any of these would come to wait for each other in different places."""
    facts = {
        "algorithm": type(trainer).__name__,
        "settings": trainer.steering.first.model_dump(exclude={"env_workers", "env_kwargs"}),
        "networks": [parameter.shape for parameter in shared_state(trainer)],
        "number of stored steps": int(trainer.msrl.buffer.size.asnumpy()),
    }
    codes = cluster.gather([zlib.crc32(str(fact).encode()) >> 1 for fact in facts.values()], np.int32)
    for worker, fact in np.argwhere(codes != codes[0]):
        raise UsageError(
            f"Worker {worker} differs from worker 0 in its {list(facts)[fact]}. "
            "Start all workers with the same command and the same files."
        )


def pooled_totals(totals: Totals) -> Totals:
    """The sums behind each logged value, over all workers."""
    sums = cluster.gather(list(totals.values())).sum(0).tolist()
    return {name: (total, weight) for name, (total, weight) in zip(totals, sums, strict=True)}


def pooled(report: Report) -> Report:
    """Over the updates and the episodes of all workers."""
    own = report.loss, report.counts.episodes, report.mean_return, report.counts.mean_length
    losses, episodes, returns, lengths = cluster.gather([value.asnumpy() for value in own]).T
    weights = episodes if episodes.any() else None
    mean_return, mean_length = (float(np.average(values, weights=weights)) for values in (returns, lengths))
    counts = report.counts._replace(episodes=float(episodes.sum()), mean_length=mean_length)
    return report._replace(loss=float(losses.mean()), mean_return=mean_return, counts=counts)
