"""results.json: a record for each measurement, with the machine and the versions that gave it.

Measuring something again replaces its whole record, so no ratio mixes two runs.
"""

import json
import math
import os
import platform
import subprocess
from datetime import date
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.speed.libraries import LIBRARIES, WARM, BenchmarkError

Record = dict[str, Any]


def load(path: Path) -> dict[str, Record]:
    try:
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    except ValueError as error:
        raise BenchmarkError(f"{path} is not JSON ({error}). Move it, or choose another --output.") from None


def save(path: Path, records: dict[str, Record]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(records, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    partial.replace(path)


def cpu_facts() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def circumstances(libraries: list[str]) -> Record:
    cpu = cpu_facts()
    flags = cpu.get("flags", "").split()
    compiler = subprocess.run(
        f"{os.environ.get('CC', 'cc')} --version", shell=True, capture_output=True, text=True
    )
    return {
        "date": date.today().isoformat(),
        "machine": {
            "cpu": cpu.get("model name", platform.machine()),
            "cores": os.cpu_count(),
            "vectors": "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else None,
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
            "compiler": compiler.stdout.partition("\n")[0],
        },
        "msrl_threads": os.environ.get("MSRL_THREADS"),
        "versions": {library: LIBRARIES[library].versions() for library in libraries},
    }


def typical_times(record: Record) -> dict[str, float]:
    """Each library's median. A seed that never solved the task counts as slower than any that did."""
    if record["kind"] == "solve":
        return {
            library: median(run["seconds"] if run["solved"] else math.inf for run in runs)
            for library, runs in record["sides"].items()
        }
    return {library: median(side["step_us"]) for library, side in record["sides"].items()}


def speed_ups(record: Record) -> dict[str, float]:
    """How many times faster msrl is than the "fastest" peer and than "sb3", where those were measured."""
    times = {library: time for library, time in typical_times(record).items() if math.isfinite(time)}
    pairs = {
        "fastest": ("msrl", "rejax", "rltools", "pufferlib", "sbx", "d3rlpy", "benchmarl", "jaxmarl"),
        "sb3": ("msrl", "sb3"),
        "sb3-warm": (WARM, "sb3"),
    }
    return {
        name: min(measured) / times[ours]
        for name, (ours, *rivals) in pairs.items()
        if ours in times and (measured := [times[library] for library in rivals if library in times])
    }


def figure(value: float) -> str:
    """Three significant digits, and every digit before the point."""
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def describe(machine: Record) -> str:
    return f"{machine['cores']} cores of {machine['cpu']}" + (
        f" ({machine['vectors']})" if machine["vectors"] else ""
    )
