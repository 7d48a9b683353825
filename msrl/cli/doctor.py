"""`msrl doctor`."""

import importlib.metadata
import json as json_format
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

import msrl
from msrl.cli import options
from msrl.cli.output import only_json, print_json
from msrl.errors import UsageError

_PACKAGES = ("mindspore", "numpy", "gymnasium")
_ENGINES = {"CPU": ("native",), "GPU": ("graph", "native"), "Ascend": ("graph",)}
_SECONDS = 3600  # for one device; an Ascend card compiles for minutes
_TOLERANCE = 0.05  # of the distance that training moved the weights. Cards multiply with fewer bits.


def command(
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check only this one, and fail if it is missing.")
    ] = None,
    device_id: options.DeviceId = None,
    json: options.Json = False,
    env: Annotated[
        str | None, typer.Option("--env", metavar="ENV", help="Check an environment, and not the machine.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="With --env: a setting, such as env_kwargs.NAME."),
    ] = None,
) -> None:
    """Report versions, the compiler and the devices, and check each device against the CPU.

    A check tries every operator that msrl uses against NumPy, and starts every algorithm.
    With --env, it says how msrl reads that environment, and tries what often goes wrong with one.
    """
    if env is not None:
        if device is not None or device_id is not None:
            raise UsageError("--env checks an environment, and --device a device. Give one of them.")
        raise typer.Exit(0 if _check_environment(env, assignments or [], json) else 1)
    if assignments:
        raise UsageError("--set goes with --env.")

    from msrl.agent.device import DEVICES, device_name

    devices = DEVICES if device is None else (device_name(device),)
    if device_id and devices == ("CPU",):
        raise UsageError("--device-id chooses a GPU or an Ascend card, but the device is CPU.")

    def say(label: str, text: str) -> None:
        print(f"{label:<13}{text}", file=sys.stderr if json else sys.stdout, flush=True)

    found = versions()
    for name, version in found.items():
        say(name, version)
    checks: list[dict[str, Any]] = []
    reference = None
    for name, engine in [("CPU", "graph"), *((d, engine) for d in devices for engine in _ENGINES[d])]:
        # The algorithms start where they would train. On a CPU that is the native engine, if it can be had.
        thorough = bool(checks) or ("CPU" in devices and found["compiler"].startswith("none"))
        if sys.stderr.isatty():
            print("Checking; this takes a minute or more.", end="\r", file=sys.stderr, flush=True)
        outcome = run_check(name, engine, None if name == "CPU" else device_id, thorough)
        if not checks:
            reference = outcome.get("trials")
        status, detail = judge(outcome, reference, is_reference=not checks)
        faults = outcome.get("faults", {})
        checks.append(
            {"device": name, "engine": engine, "status": status, "detail": detail, "faults": faults}
        )
        say(f"{name} {engine}" if name != "Ascend" else name, f"{status}: {detail}")
        for trial, fault in faults.items():
            say("", f"{trial}: {fault}")
    # A device that was asked for needs one of its engines.
    is_there = device is None or any(c["status"] != "missing" for c in checks if c["device"] in devices)
    healthy = is_there and not any(check["status"] == "failed" for check in checks)
    if json:
        print_json({"healthy": healthy, "versions": found, "checks": checks})
    raise typer.Exit(0 if healthy else 1)


def _check_environment(env: str, assignments: list[str], json: bool) -> bool:
    """Print the findings, and return whether none is a problem."""
    from msrl.blocks.envs.ids import canonical_id
    from msrl.config.yaml_file import parse_assignments

    env, layer = canonical_id(env), parse_assignments(assignments)

    from msrl.doctor.env_checks import examine, settings_for

    findings = []
    with only_json(json):
        for finding in examine(env, settings_for([layer])):
            findings.append(finding)
            print(f"{finding.topic:<13}{finding.status}: {finding.text}", flush=True)
    healthy = all(finding.status != "problem" for finding in findings)
    if json:
        print_json({"healthy": healthy, "env": env, "findings": [vars(finding) for finding in findings]})
    return healthy


def versions() -> dict[str, str]:
    from msrl.engine.c.build import compiler
    from msrl.engine.errors import NativeUnavailable

    found = {"msrl": msrl.__version__, "python": platform.python_version(), "system": platform.platform()}
    for package in _PACKAGES:
        installed = next(iter(importlib.metadata.distributions(name=package)), None)
        found[package] = installed.version if installed else "not installed"
    try:
        cc = compiler()
        done = subprocess.run([*cc, "--version"], capture_output=True, text=True, errors="replace")
        found["compiler"] = f"{cc[0]}: {next(iter(done.stdout.splitlines()), 'of unknown version')}"
    except (NativeUnavailable, OSError) as error:
        found["compiler"] = f"none: {error}"
    if smi := shutil.which("nvidia-smi"):
        query = [smi, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        cards = subprocess.run(query, capture_output=True, text=True, errors="replace").stdout
        found["cards"] = "; ".join(cards.strip().splitlines())
    return found


def run_check(device: str, engine: str, device_id: int | None, thorough: bool = True) -> dict[str, Any]:
    """What `checkup` finds. A process has one device, and a wrong driver may crash it: each gets its own."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "outcome.json")
        arguments = [json_format.dumps([device, engine, device_id, thorough]), str(file)]
        try:
            done = subprocess.run(
                [sys.executable, "-m", "msrl.doctor.device_checks", *arguments],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS,
            )
            code = done.returncode
            end = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            reason = " ".join([f"its process ended ({end}).", *done.stderr.strip().splitlines()[-1:]])
        except subprocess.TimeoutExpired:
            reason = f"no result after {_SECONDS // 60} minutes"
        if not file.exists():
            return {"failed": reason}
        outcome = dict(json_format.loads(file.read_bytes()))
    if "stage" in outcome:
        return {"failed": f"at {outcome['stage']}, {reason}", "faults": outcome["faults"]}
    return outcome


def judge(outcome: dict[str, Any], reference: Any, is_reference: bool = False) -> tuple[str, str]:
    """The status ("ok", "missing" or "failed") of a check, and the reason."""
    import numpy as np

    for status in ("missing", "failed"):
        if status in outcome:
            return status, outcome[status]
    tried = outcome.get("tried", "the trials")
    if outcome.get("faults"):
        return "failed", f"of {tried}, {len(outcome['faults'])} went wrong"
    if not reference:
        return "failed", "it ran, but the CPU gave nothing to compare it with"
    worst = 0.0
    for name, expected in reference.items():
        trial = outcome["trials"][name]
        if trial["integers"] != expected["integers"]:
            return "failed", f"{name} drew other random numbers or took other actions than on the CPU"
        moved = np.linalg.norm(expected["change"])
        difference = float(np.linalg.norm(np.subtract(trial["change"], expected["change"])))
        if not difference < _TOLERANCE * moved:
            return (
                "failed",
                f"{name}'s weights moved by {moved:.3g} on the CPU, and differ by {difference:.3g}",
            )
        worst = max(worst, difference / float(moved))
    if is_reference:
        return "ok", f"{tried} pass; the checks below are compared with it"
    return "ok", f"{tried} pass, and training differs from the CPU's graph engine by {worst:.1e}"
