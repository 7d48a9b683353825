"""Checks msrl's CUDA programs against what its C target gave, and then times the workloads.

python3 run.py             # on a card: needs NVIDIA's driver 580 or later, and NumPy
python3 run.py --emulate   # the checks alone, on the CPU: needs a C++ compiler, and NumPy
"""

import argparse
import importlib.util
import json
import lzma
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from msrl.engine.cuda import emulation
from msrl.engine.cuda.driver import Card
from msrl.engine.cuda.launcher import FIRST_OWN, INCOMING, OUTGOING, Launcher, Manifest
from msrl.errors import MsrlError

HERE = Path(__file__).resolve().parent
SANITIZERS = {"address": ("address,undefined", "libasan.so"), "thread": ("thread", "libtsan.so")}
STEPS_TAKEN = 2  # its place among the results of a training call


class Differs(Exception):
    pass


class Case:
    """One program on the card, with the state and the inputs that it was recorded with."""

    def __init__(self, card, folder, image_of, shared=None):
        self.card, self.about = card, json.loads((folder / "case.json").read_text())
        with np.load(folder / "data.npz") as file:
            self.data = dict(file)
        manifest = Manifest(*self.about["manifest"])
        self.launcher = Launcher(card, manifest, image_of(folder), self.data["constants"].tobytes())
        keys, shared = {slot: key for slot, key, _ in self.about["state"]}, shared or {}
        self.slots = {}
        with card.held():
            for slot in range(FIRST_OWN, len(manifest.sizes)):
                self.slots[slot] = shared.get(keys.get(slot)) or card.allocate(manifest.sizes[slot], "state")
                self.launcher.bind(slot, self.slots[slot].handle)
        self.by_key = {key: self.slots[slot] for slot, key in keys.items()}
        self.own = [slot for slot, key in keys.items() if key not in shared]
        self.reset()

    def reset(self):
        with self.card.held():
            for slot in self.own:
                self.card.upload(self.slots[slot].handle, self.data[f"before {slot}"])

    def _give(self, launch):
        for k, start in enumerate(self.about["given"][launch]):
            value = np.frombuffer(self.data[f"given {launch} {k}"].tobytes(), np.uint8)
            self.launcher.host[INCOMING][start : start + value.size] = value

    def _take(self, launch):
        found = []
        for k, start in enumerate(self.about["expected"][launch]):
            like = self.data[f"expected {launch} {k}"]
            found.append(np.ndarray(like.shape, like.dtype, self.launcher.host[OUTGOING], start).copy())
        return found

    def run(self):
        """What each launch gave. Calls into Python get their recorded answers."""
        found, host_calls = [], self.about["host_calls"]

        def call_host(number):
            if host_calls[len(found) : len(found) + 1] != [number]:
                raise Differs(f"call {len(found)} into Python is not the one that was recorded")
            found.append(self._take(len(found)))
            self._give(len(found))

        self._give(0)
        self.launcher.run(call_host)
        if len(found) != len(host_calls):
            raise Differs(f"it made {len(found)} calls into Python, and not {len(host_calls)}")
        return [*found, self._take(len(found))]

    def outcome(self):
        """For each output and Parameter of one run: its value, the expected one, and what it was before."""
        self.reset()
        values = {
            f"output {k} of launch {launch}": (value, self.data[f"expected {launch} {k}"], 0)
            for launch, outputs in enumerate(self.run())
            for k, value in enumerate(outputs)
        }
        with self.card.held():
            for slot, _, name in self.about["state"]:
                before = self.data[f"before {slot}"]
                self.card.download(value := np.empty_like(before), self.slots[slot].handle)
                values[f"{name} (slot {slot})"] = value, self.data.get(f"after {slot}", before), before
        return values


def compare(name, found, expected, before, tolerance):
    """Floats may be off by `tolerance` of how far they moved: Adam makes whole steps of tiny gradients."""
    exact = ~np.isfinite(expected) if expected.dtype.kind == "f" else np.ones(expected.shape, bool)
    if not np.array_equal(found[exact], expected[exact], equal_nan=expected.dtype.kind == "f"):
        raise Differs(f"{name} has other whole numbers, infinities or NaNs")
    before = np.nan_to_num(np.broadcast_to(before, expected.shape), posinf=0, neginf=0)
    found, expected, before = (x[~exact].astype(float) for x in (found, expected, before))
    error, moved, size = map(np.linalg.norm, (found - expected, expected - before, expected))
    if not error <= tolerance * moved + 1e-5 * (size + expected.size**0.5):
        raise Differs(f"{name} is off by {error:.3g}, where it should have moved by {moved:.3g}")


def check(card, folder, image_of, tolerance):
    """The second run has half the blocks, and must give the same bits."""
    case = Case(card, folder, image_of)
    first = case.outcome()
    for name, values in first.items():
        compare(name, *values, tolerance)
    case.launcher.blocks = -(-case.launcher.blocks // 2)
    for name, (value, _, _) in case.outcome().items():
        if value.tobytes() != first[name][0].tobytes():
            raise Differs(f"{name} has other bits in a second run")


def measure(card, folder, image_of, calls, cpu_rate, cpu_cores, target):
    """Trains from the recorded state five times over, and evaluates the policy that the last leaves."""
    training, rates = Case(card, folder / "train", image_of), []
    for _ in range(5):
        training.reset()
        started = time.perf_counter()
        steps = sum(int(training.run()[-1][STEPS_TAKEN]) for _ in range(calls))
        rates.append(steps / (time.perf_counter() - started))
    score = float(Case(card, folder / "evaluate", image_of, training.by_key).run()[-1][0])
    rate = statistics.median(rates)
    return (
        f"{rate:,.0f} steps a second ({min(rates):,.0f} to {max(rates):,.0f}) on {training.launcher.blocks} "
        f"blocks, {rate / cpu_rate:.3g} times {cpu_cores} cores of the machine that packed this. "
        f"Its return after {steps:,} steps is {score:.1f}. Target: {target}."
    )


def machine_code(card, folder):
    """A card runs code for its own generation, up to its own minor version."""
    for capability in range(card.capability, card.capability // 10 * 10 - 1, -1):
        if (file := folder / f"sm_{capability}.cubin.xz").exists():
            return lzma.decompress(file.read_bytes())
    sys.exit(f"error: The bundle has no code for {card.name}. Pack it with --capability {card.capability}.")


def restart_with(library):
    """A sanitizer's runtime must be the first library of a process."""
    asked = [*emulation.compiler(), f"-print-file-name={library}"]
    path = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()
    if not os.path.isabs(path):
        sys.exit(f"error: {asked[0]} has no {library}. Set CXX to a g++ that has the sanitizers.")
    if os.environ.get("LD_PRELOAD") != path:
        options = {"LD_PRELOAD": path, "ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
        os.execve(sys.executable, sys.orig_argv, os.environ | options)


def main(scratch, options):
    python = "{}.{}".format(*sys.version_info)
    if (bindings := HERE / f"bindings/{python}.tar.xz").exists():
        shutil.unpack_archive(bindings, scratch)
    sys.path.insert(0, scratch)
    if not importlib.util.find_spec("cuda"):
        sys.exit(f"error: The bundle has no bindings for Python {python}. Pack it with --python {python}.")
    flags = (
        [f"-fsanitize={SANITIZERS[options.sanitize][0]}", "-fno-sanitize-recover=all"]
        if options.sanitize
        else []
    )
    if options.emulate:
        emulation.install()
    card = Card(options.device_id)
    print(card.name, flush=True)

    def image_of(folder):
        if options.emulate:
            return emulation.compile_source((folder / "program.cu").read_text(), *flags)
        return machine_code(card, folder)

    def is_chosen(name):
        return not options.names or name in options.names

    contents, failures = json.loads((HERE / "contents.json").read_text()), 0
    if unknown := set(options.names) - {*contents["checks"], *contents["workloads"]}:
        sys.exit(f"error: The bundle has no {', '.join(unknown)}. See contents.json.")
    for name in filter(is_chosen, contents["checks"]):
        if not card.has_bfloat16 and "TENSOR_CORES 1" in (HERE / "checks" / name / "program.cu").read_text():
            print(f"skipped {name}: this card has no bfloat16", flush=True)
            continue
        try:
            check(card, HERE / "checks" / name, image_of, contents["checks"][name])
            print(f"ok      {name}", flush=True)
        except (Differs, MsrlError) as error:
            failures += 1
            print(f"FAILED  {name}: {error}", flush=True)
    for name, about in contents["workloads"].items():
        if name in options.names or not (options.names or options.emulate):
            print(
                f"timed   {name}: {measure(card, HERE / 'workloads' / name, image_of, **about)}", flush=True
            )
    print(f"{failures} checks failed." if failures else "No check failed.")
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these checks and workloads of contents.json")
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--sanitize", choices=SANITIZERS, help="with --emulate")
    parser.add_argument("--device-id", type=int, default=0)
    options = parser.parse_args()
    if options.sanitize and not options.emulate:
        parser.error("--sanitize goes with --emulate. On a card, run this under compute-sanitizer.")
    try:
        if options.sanitize:
            restart_with(SANITIZERS[options.sanitize][1])
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(main(scratch, options))
    except (MsrlError, OSError) as error:
        sys.exit(f"error: {error}")
