"""Pack a bundle that checks and times the CUDA target on a machine with only a driver, Python and NumPy.

Copy the folder there, and run `python3 run.py` in it. `python3 run.py --emulate` does the checks on a CPU.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the cases are those of the tests

from msrl import MsrlError
from msrl.engine.cuda import nvrtc
from msrl.engine.threads import available_cores
from tests.bundle import cases
from tests.bundle.pack import ROUNDING, Bundle

_GENERATED = 20


def pack(folder: Path, scratch: Path, capabilities: list[int], pythons: list[str]) -> None:
    for capability in capabilities:  # says at once if NVRTC is missing, or knows no such card
        nvrtc.compile_for(capability, "")
    bundle = Bundle(folder)
    for python in pythons:
        bundle.add_bindings(python)
    for name, workload in cases.TIMED.items():
        print(f"Timing {name} on the CPU", flush=True)
        training, evaluation, about = cases.workload(*workload)
        bundle.add_workload(f"workload {name}", training, evaluation, **about)
    for case in cases.ALGORITHMS:
        print(f"Recording {case}", flush=True)
        bundle.add_check(case, cases.training_call(case, scratch))
    print("Recording single kernels and generated programs", flush=True)
    for name in cases.KERNELS:
        bundle.add_check(name, cases.kernel_call(name), ROUNDING)
    bundle.add_check("products in bfloat16", cases.kernel_call("products", bfloat16=True))
    for seed in range(_GENERATED):
        bundle.add_check(f"program {seed}", cases.generated_call(seed, scratch))
    print("Compiling for the cards", flush=True)
    with ThreadPoolExecutor(available_cores()) as pool:
        bundle.compile(capabilities, pool.map)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["pack"])
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--capability", type=int, nargs="+", default=[75, 80, 90], help="(default: 75 80 90)")
    parser.add_argument(
        "--python",
        nargs="*",
        default=["3.10", "3.11", "3.12", "3.13", "3.14"],
        help="the versions for which pip fetches NVIDIA's bindings (default: 3.10 to 3.14).\n"
        "With none, nothing is fetched, and the other machine must have cuda-bindings.",
    )
    options = parser.parse_args()
    folder = options.folder.expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # so that no half of a bundle is left
        pack(Path(scratch, "bundle"), Path(scratch), options.capability, options.python)
        Path(scratch, "bundle").replace(folder)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"Wrote {folder}: {size / 2**20:.1f} MiB.")


if __name__ == "__main__":
    try:
        main()
    except (MsrlError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
