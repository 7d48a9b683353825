"""Train recipes to the end, score them over 100 episodes in Gymnasium, and update the results page."""

import argparse
import math
import multiprocessing
import os
import signal
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from statistics import median

import msrl
from benchmarks.learning import record
from benchmarks.learning.measure import measure, try_briefly
from benchmarks.learning.tasks import SUITES, TASKS, Task


def _chosen(names: list[str]) -> list[Task]:
    known = SUITES | {f"{task.algorithm}:{task.env}": [task] for task in TASKS}
    for name in set(names) - set(known):
        raise SystemExit(f"{name} is no suite or pair. Choose from: {', '.join(known)}")
    return list(dict.fromkeys(task for name in names or SUITES for task in known[name]))


def _measure_all(workers: Executor, tasks: list[Task], root: Path) -> bool:
    """Stores each row as it is finished. Returns whether all reached their targets."""
    runs, reached = root / "runs" / "results", True
    due = {task: [workers.submit(measure, *task[:2], seed, runs) for seed in task.seeds] for task in tasks}
    for task, seeds in due.items():
        outcomes = [seed.result() for seed in seeds]
        record.save(root, task, outcomes)
        scores = [outcome.score for outcome in outcomes]
        reached &= task.target is None or median(scores) >= task.target
        print(
            f"{task.algorithm} on {task.env}: {', '.join(f'{score:.1f}' for score in scores)}; "
            f"median {median(scores):.1f}, target {task.target or 'none'}",
            flush=True,
        )
    return reached


def _try_the_others(workers: Executor) -> bool:
    """Returns whether each recipe outside the table gave a finite loss."""
    recipes = {(algorithm, env) for algorithm in msrl.supported_algo for env in msrl.env_supported(algorithm)}
    due = {pair: workers.submit(try_briefly, *pair) for pair in sorted(recipes - {t[:2] for t in TASKS})}
    sound = True
    for (algorithm, env), result in due.items():
        steps, loss = result.result()
        sound &= math.isfinite(loss)
        print(f"{algorithm} on {env}: loss {loss:.4g} after {steps} steps", flush=True)
    return sound


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"suites ({', '.join(SUITES)}) or ALGO:ENV; all by default")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on one core")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="the checkout to update")
    parser.add_argument("--brief", action="store_true", help="only check that every other recipe trains")
    parser.add_argument("--report", action="store_true", help="only rewrite the table and the chart")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error(f"--jobs should be 1 or more, not {options.jobs}")
    tasks = [] if options.report else _chosen(options.names)
    os.environ.setdefault("MSRL_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the workers would outlive this process
    workers = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    try:
        if options.brief:
            return int(not _try_the_others(workers))
        reached = _measure_all(workers, tasks, options.root)
    finally:
        workers.shutdown(cancel_futures=True)
    record.write_table(options.root)
    record.draw(options.root)
    return int(not reached)


if __name__ == "__main__":
    raise SystemExit(main())
