"""Runs generated programs on the engine, and compares each with MindSpore's eager mode.

python -m tests.fuzz --count 10000 --jobs 2
python -m tests.fuzz --kind python
MSRL_EMULATE_GPU=1 python -m tests.fuzz --engine cuda
python -m tests.fuzz --shrink 1234    # prints the few lines that make program 1234 go wrong
"""

import argparse
import collections
import contextlib
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.fuzz import generate, python
from tests.fuzz.faults import FAULTS
from tests.fuzz.trial import shrunk
from tests.fuzz.worker import TIME_LIMIT, Worker

_KINDS = {"tensors": generate.generate, "python": python.generate}
_BATCH = 200  # programs in a process: MindSpore keeps a little of each graph for ever


@contextlib.contextmanager
def _attempts(options):
    """Gives a function from a program to its outcome."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(folder, options.engine, MSRL_CACHE_DIR=folder) as worker,
    ):
        yield partial(worker.attempt, fault=options.fault, seconds=options.seconds)


def _shrink(options):
    with _attempts(options) as attempt:
        program = _KINDS[options.kind](options.shrink)
        if attempt(program).kind == "wrong":
            program = shrunk(program, lambda twin: attempt(twin).kind == "wrong")
        print(program.source(), *attempt(program), sep="\n")


def _batch(options, interrupted, seeds):
    """The kind of each outcome."""
    kinds = []
    with _attempts(options) as attempt:
        for seed in seeds:
            if interrupted.is_set():
                break
            kind, message = attempt(_KINDS[options.kind](seed))
            kinds.append(kind)
            if kind != "right":
                print(f"{seed} {kind}: {message}", flush=True)
    return kinds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--kind", choices=_KINDS, default="tensors", help="what the programs dwell on")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--engine", choices=["native", "graph", "cuda"], default="native")
    parser.add_argument("--fault", choices=FAULTS, help="break the engine first, in this way")
    parser.add_argument("--seconds", type=int, default=TIME_LIMIT, help="a slower program counts as wrong")
    parser.add_argument("--shrink", type=int, metavar="SEED")
    options = parser.parse_args()
    os.environ.setdefault("GLOG_v", "3")
    if options.shrink is not None:
        return _shrink(options)
    seeds, counts = range(options.first, options.first + options.count), collections.Counter()
    size, interrupted = min(_BATCH, -(-options.count // options.jobs)), threading.Event()
    batches = [seeds[k : k + size] for k in range(0, len(seeds), size)]
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            for kinds in pool.map(partial(_batch, options, interrupted), batches):
                counts.update(kinds)
                totals = (f"{counts[kind]:,} {kind}" for kind in ("right", "wrong", "refused", "invalid"))
                print(", ".join(totals), flush=True)
        finally:
            interrupted.set()  # Ctrl-C reaches this thread alone
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
