"""The results as Markdown."""

import math
from collections.abc import Callable, Iterable
from statistics import median

from benchmarks.speed.libraries import LIBRARIES, TITLES, WARM
from benchmarks.speed.results import Record, describe, figure, speed_ups, typical_times


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] + ["---:"] * (len(head) - 1), *rows])


def speed_up(record: Record, rival: str) -> str:
    ratio = speed_ups(record).get(rival)
    return "" if ratio is None else f"{figure(ratio)}x"


def share_of_limit(record: Record, records: list[Record]) -> str:
    """A busy host lowers what one measurement finds, so the limit is the best of the day."""
    if not (side := record["sides"].get("msrl", {})).get("limit_gflops"):
        return ""
    alike = [each for each in records if all(each[key] == record[key] for key in ("date", "machine"))]
    limit = max(each["sides"].get("msrl", {}).get("limit_gflops") or 0 for each in alike)
    return f"{record['operations'] / median(side['step_us']) / 1e3 / limit:.0%} of {limit:.0f} GFLOP/s"


def steady_state(records: list[Record]) -> list[str]:
    libraries = [name for name in LIBRARIES if any(name in record["sides"] for record in records)]
    head = ["Workload", *(LIBRARIES[name].title for name in libraries)]

    def row(record: Record, cell: Callable[[Record], str]) -> list[str]:
        sides = record["sides"]
        return [record["title"], *(cell(sides[name]) if name in sides else "" for name in libraries)]

    def step(side: Record) -> str:
        samples = side["step_us"]
        return f"{figure(median(samples))} ({figure(min(samples))}-{figure(max(samples))})"

    def compiling(side: Record) -> str:
        return "" if side["compile_seconds"] is None else f"{side['compile_seconds']:.1f}"

    return [
        "## Time for a step",
        "Microseconds for one environment step with its learning: the median (fastest-slowest) of the runs. "
        "Each peer has its best settings. rejax slows down with its replay buffer's size, so it gets a tiny "
        "one. Stable-Baselines3, PufferLib and BenchMARL step environments in Python, and the others "
        "compiled ones. The last column is the rate of msrl's matrix products over a whole step, as a share "
        "of the best rate at 256x256x256 on all threads in the same run.",
        table(
            [*head, "Over the fastest peer", "Over Stable-Baselines3", "Of the product limit"],
            (
                [*row(r, step), speed_up(r, "fastest"), speed_up(r, "sb3"), share_of_limit(r, records)]
                for r in records
            ),
        ),
        "## Compile time",
        "Seconds from the end of the imports to the end of the first steps, with empty caches. Each peer has "
        "the threads that make it train fastest.",
        table(head, (row(record, compiling) for record in records)),
        "## Peak memory",
        "MiB resident in the training process, its framework included.",
        table(head, (row(record, lambda side: figure(side["peak_mib"])) for record in records)),
    ]


def solve(record: Record) -> list[str]:
    def seed(run: Record) -> str:
        return f"{run['seconds']:.1f} ({run['steps']:,}{'' if run['solved'] else ', not solved'})"

    rows = [
        [
            TITLES[library],
            figure(seconds) if math.isfinite(seconds) else "not solved",
            ", ".join(seed(run) for run in record["sides"][library]),
            speed_up(record, {"msrl": "sb3", WARM: "sb3-warm"}.get(library, "")),
        ]
        for library, seconds in typical_times(record).items()
    ]
    solved = record["solved"]
    return [
        f"## {record['title']}",
        f"Solved is a mean of {solved['target']} over {record['settings']['eval_episodes']} greedy episodes, "
        f"tried every {solved['every']:,} steps up to {solved['limit']:,}. "
        "Caches are empty, or warm from another seed. "
        "msrl uses its recipe, and Stable-Baselines3 the RL Zoo's settings.",
        table(["Library", "Median, s", "Each seed, s (steps)", "Over Stable-Baselines3"], rows),
    ]


def study(record: Record) -> list[str]:
    if not (rows := record["rows"]):
        return [f"## {record['title']}", "Not measured: this machine cannot run it."]
    columns = list(next(iter(rows.values())))
    return [
        f"## {record['title']}",
        table(["", *columns], ([label, *map(figure, row.values())] for label, row in rows.items())),
    ]


def provenance(records: dict[str, Record]) -> list[str]:
    machines: dict[str, list[str]] = {}
    versions: dict[str, None] = {}
    for name, record in records.items():
        machine = record["machine"]
        text = (
            f"{describe(machine)}, {machine['memory_gib']} GiB, {machine['system']}, "
            f"Python {machine['python']}, {machine['compiler']}, {record['date']}"
        )
        machines.setdefault(text, []).append(name)
        for packages in record["versions"].values():
            versions[", ".join(f"{package} {version}" for package, version in packages.items())] = None
    lines = [f"{text}: {', '.join(names)}" for text, names in machines.items()] + list(versions)
    return ["## Hardware and versions", "\n".join(f"- {line}" for line in lines)]


def markdown(records: dict[str, Record]) -> str:
    steady = [record for record in records.values() if record["kind"] == "steady"]
    parts = steady_state(steady) if steady else []
    for record in records.values():
        if record["kind"] != "steady":
            parts += solve(record) if record["kind"] == "solve" else study(record)
    return "\n\n".join(parts + provenance(records)) + "\n"
