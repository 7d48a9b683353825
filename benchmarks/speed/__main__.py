"""Time the same training work on msrl and its peers. Keep the machine idle."""

import argparse
import importlib.util
import sys
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks import pages
from benchmarks.speed import measure, results, tables
from benchmarks.speed.arithmetic import operations
from benchmarks.speed.libraries import LIBRARIES, BenchmarkError
from benchmarks.speed.measure import Plan
from benchmarks.speed.results import Record
from benchmarks.speed.studies import STUDIES
from benchmarks.speed.workloads import SOLVE, SOLVED, WORKLOADS

COMPARISONS = {**WORKLOADS, "solve": SOLVE}
NAMES = [*COMPARISONS, *STUDIES]
GROUPS = {"steady": list(WORKLOADS), "studies": list(STUDIES), "all": NAMES}
STORED, PAGE = Path(__file__).parent / "results", Path(__file__).parents[2] / "docs" / "benchmarks.md"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1, not {text!r}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="*",
        choices=[*NAMES, *GROUPS],
        metavar="NAME",
        help=f"steady ({', '.join(WORKLOADS)}), solve, studies ({', '.join(STUDIES)}) or all. "
        "Default: steady solve. With no name, the tables and the chart are only written again.",
    )
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--repeats", type=count, default=3, help="timed runs of each side (default: 3)")
    parser.add_argument("--seeds", type=count, default=5, help="runs of each side for solve (default: 5)")
    parser.add_argument(
        "--output",
        type=Path,
        help="the folder of results.json, results.md and results.png. By default benchmarks/speed/results, "
        "and the tables go to docs/benchmarks.md. Results are kept until their workload is measured again.",
    )
    parser.add_argument(
        "--smoke",
        action="store_true",
        help="check msrl's side with a few steps (default: of A). Writes nothing without --output.",
    )
    arguments = parser.parse_args()
    if arguments.workloads is None:
        arguments.workloads = ["A"] if arguments.smoke else ["steady", "solve"]
    if arguments.output is None and not arguments.smoke:
        arguments.output = STORED
    if arguments.output and not importlib.util.find_spec("matplotlib"):
        parser.error('the chart needs matplotlib: pip install ".[plot]"')
    return arguments


def libraries_for(name: str, plan: Plan) -> list[str]:
    offered = COMPARISONS[name].options if name in COMPARISONS else ["msrl", *STUDIES[name].peers]
    return [library for library in offered if library in plan.libraries]


def record_of(name: str, plan: Plan) -> Record:
    if name in STUDIES:
        study = STUDIES[name]
        record = {"kind": "study", "title": study.title, "rows": study.measure(plan)}
    else:
        workload = COMPARISONS[name]
        record = asdict(workload)
        if workload is SOLVE:
            record |= {"kind": "solve", "solved": SOLVED, "sides": measure.time_to_solve(plan)}
        else:
            record |= {"kind": "steady", "sides": measure.steady_state(workload, plan)}
            record["operations"] = operations(workload)
        record["speed_ups"] = results.speed_ups(record)
    return record | results.circumstances(libraries_for(name, plan))


def run(arguments: argparse.Namespace) -> None:
    if arguments.smoke:
        plan = Plan(("msrl",), repeats=1, seeds=1, length=0)
    else:
        plan = Plan(tuple(arguments.libraries), arguments.repeats, arguments.seeds, length=1)
    asked = {name for given in arguments.workloads for name in GROUPS.get(given, [given])}
    names = [name for name in NAMES if name in asked and libraries_for(name, plan)]
    if asked and not names:
        raise BenchmarkError(f"None of those workloads runs on {', '.join(plan.libraries)}.")
    output, records, failed = arguments.output, {}, []
    if output:
        output.mkdir(parents=True, exist_ok=True)
        records = results.load(output / "results.json")
    if not names and not records:
        raise BenchmarkError("There are no results yet. Name a workload to measure.")
    for library in dict.fromkeys(library for name in names for library in libraries_for(name, plan)):
        LIBRARIES[library].install()

    for name in names:
        print(f"Measuring {name} on {', '.join(libraries_for(name, plan))}", end=": ", flush=True)
        start = time.perf_counter()
        try:
            records[name] = record_of(name, plan)
        except BenchmarkError as error:
            print(f"failed\n{error}", flush=True)
            failed.append(name)
            continue
        print(f"{time.perf_counter() - start:.0f} s", flush=True)
        records = {known: records[known] for known in NAMES if known in records}
        if output:
            results.save(output / "results.json", records)

    if records:
        text = tables.markdown(records)
        print(f"\n{text}")
        if output == STORED:
            pages.fill(PAGE, text)
        elif output:
            (output / "results.md").write_text(text, encoding="utf-8")
    if output and (comparisons := [records[name] for name in COMPARISONS if name in records]):
        from benchmarks.speed import chart  # late: a child's peak memory starts from this process's

        chart.draw(comparisons, output / "results.png")
    if failed:
        raise BenchmarkError(f"These failed, and any earlier results of theirs stand: {', '.join(failed)}.")


if __name__ == "__main__":
    try:
        run(parse())
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
