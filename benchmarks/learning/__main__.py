"""Train recipes to the end, score them over 100 episodes in Gymnasium, and update the results page."""

import argparse
import math
import os
from pathlib import Path
from statistics import median

import msrl
from benchmarks.learning import record
from benchmarks.learning.tasks import SUITES, TASKS, Task


def _chosen(names: list[str]) -> list[Task]:
    known = SUITES | {f"{task.algorithm}:{task.env}": [task] for task in TASKS}
    for name in set(names) - set(known):
        raise SystemExit(f"{name} is no suite or pair. Choose from: {', '.join(known)}")
    return [task for name in names or SUITES for task in known[name]]


def _try_the_others() -> bool:
    from benchmarks.learning.measure import try_briefly

    measured, sound = {task[:2] for task in TASKS}, True
    for algorithm in msrl.supported_algo:
        for env in msrl.env_supported(algorithm):
            if (algorithm, env) not in measured:
                steps, loss = try_briefly(algorithm, env)
                sound &= math.isfinite(loss)
                print(f"{algorithm} on {env}: loss {loss:.4g} after {steps} steps", flush=True)
    return sound


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"suites ({', '.join(SUITES)}) or ALGO:ENV; all by default")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="the checkout to update")
    parser.add_argument("--brief", action="store_true", help="only check that every other recipe trains")
    parser.add_argument("--report", action="store_true", help="only rewrite the table and the chart")
    options = parser.parse_args()
    os.environ.setdefault("MSRL_THREADS", "1")
    if options.brief:
        return int(not _try_the_others())
    from benchmarks.learning.measure import measure

    missed = False
    for task in [] if options.report else _chosen(options.names):
        outcomes = []
        for seed, outcome in zip(task.seeds, measure(task.algorithm, task.env, task.seeds), strict=True):
            print(
                f"{task.algorithm} on {task.env}, seed {seed}: {outcome.score:.1f}",
                flush=True,
            )
            outcomes.append(outcome)
        record.save(options.root, task, outcomes)
        middle = median(outcome.score for outcome in outcomes)
        missed |= middle < task.target
        print(f"{task.algorithm} on {task.env}: median {middle:.1f}, target {task.target:g}", flush=True)
    record.write_table(options.root)
    record.draw(options.root)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
