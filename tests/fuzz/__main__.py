"""Runs generated programs on the engine, and compares each with MindSpore's eager mode.

python -m tests.fuzz --count 10000 --jobs 2
MSRL_EMULATE_GPU=1 python -m tests.fuzz --engine cuda
python -m tests.fuzz --shrink 1234    # prints the few lines that make program 1234 go wrong
"""

import argparse
import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_BATCH = 200  # programs in a process: MindSpore keeps a little of each graph for ever


@contextlib.contextmanager
def _attempts(options):
    """Gives a function from a program to its outcome."""
    # Only here, so that the process that deals out the seeds does not load MindSpore.
    from tests.fuzz.faults import FAULTS
    from tests.fuzz.trial import attempt

    # The folder takes sources, builds, and the reports that MindSpore leaves in the working folder.
    with (
        tempfile.TemporaryDirectory() as name,
        FAULTS[options.fault]() if options.fault else contextlib.nullcontext(),
    ):
        os.environ["MSRL_CACHE_DIR"] = name
        os.chdir(name)
        yield lambda program: attempt(program, Path(name), options.engine)


def _work(options):
    from tests.fuzz.generate import generate

    with _attempts(options) as attempt:
        for seed in range(options.first, options.first + options.count):
            print(json.dumps([seed, *attempt(generate(seed))]), flush=True)


def _shrink(options):
    from tests.fuzz.generate import generate
    from tests.fuzz.trial import shrunk

    with _attempts(options) as attempt:
        program = generate(options.shrink)
        if attempt(program).kind == "wrong":
            program = shrunk(program, lambda twin: attempt(twin).kind == "wrong")
        print(program.source(), *attempt(program), sep="\n")


def _batch(seeds):
    """The kind of each outcome. A program that takes its process down is wrong, and the rest go on."""
    kinds = []
    while seeds:
        options = [*sys.argv[1:], "--worker", f"--first={seeds.start}", f"--count={len(seeds)}"]
        command = [sys.executable, "-m", "tests.fuzz", *options]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as worker:
            for seed, kind, message in (json.loads(line) for line in worker.stdout if line.startswith("[")):
                kinds.append(kind)
                seeds = range(seed + 1, seeds.stop)
                if kind != "right":
                    print(f"{seed} {kind}: {message}", flush=True)
        if seeds:
            print(f"{seeds.start} wrong: the process ended with status {worker.returncode}", flush=True)
            kinds.append("wrong")
            seeds = seeds[1:]
    return kinds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--engine", choices=["native", "graph", "cuda"], default="native")
    parser.add_argument("--fault", help="break the engine first, in a way that faults.py names")
    parser.add_argument("--shrink", type=int, metavar="SEED")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.setdefault("GLOG_v", "3")
    if options.shrink is not None:
        return _shrink(options)
    if options.worker:
        return _work(options)
    seeds, counts = range(options.first, options.first + options.count), collections.Counter()
    size = min(_BATCH, -(-options.count // options.jobs))
    with ThreadPoolExecutor(options.jobs) as pool:
        for kinds in pool.map(_batch, (seeds[k : k + size] for k in range(0, len(seeds), size))):
            counts.update(kinds)
            print(
                ", ".join(f"{counts[kind]:,} {kind}" for kind in ("right", "wrong", "refused", "invalid")),
                flush=True,
            )
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
