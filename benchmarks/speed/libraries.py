"""The libraries that are measured, and the virtual environments that hold the peers."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

import platformdirs


class BenchmarkError(Exception):
    """A library could not be installed, or failed in a measurement."""


@dataclass(frozen=True)
class Library:
    name: str
    title: str
    seconds: float  # the length of one timed run
    compiles: bool
    packages: tuple[str, ...]  # for a peer, the pins to install; their versions go into the results

    @property
    def folder(self) -> Path:
        return platformdirs.user_cache_path("msrl") / "peers" / self.name

    @property
    def python(self) -> str:
        return sys.executable if self.name == "msrl" else str(self.folder / "bin" / "python")

    def install(self) -> None:
        """Make a peer's environment, unless it is there with these very pins."""
        receipt, pins = self.folder / "pins.txt", "\n".join(self.packages)
        if self.name == "msrl" or (receipt.exists() and receipt.read_text() == pins):
            return
        print(f"Installing {self.title} into {self.folder}", flush=True)
        venv.create(self.folder, with_pip=True, symlinks=True)
        self._install_packages()
        receipt.write_text(pins)

    def _install_packages(self) -> None:
        self._pip(*self.packages)

    def _pip(self, *arguments: str, **variables: str) -> None:
        command = [self.python, "-m", "pip", "install", *arguments]
        pip = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
        if pip.returncode:
            raise BenchmarkError(f"pip could not install {self.title}:\n{pip.stderr[-3000:]}")

    def versions(self) -> dict[str, str]:
        script = (
            "import importlib.metadata as m, json, sys;"
            "print(json.dumps({name: m.version(name) for name in sys.argv[1:]}))"
        )
        names = [package.partition("==")[0] for package in self.packages]
        return json.loads(subprocess.check_output([self.python, "-c", script, *names]))


class PufferLib(Library):
    """Built for the CPU, and without its games, whose build would download two libraries from GitHub."""

    def _install_packages(self) -> None:
        own, *others = self.packages
        self._pip(*others, "setuptools<80", "wheel")
        with tempfile.TemporaryDirectory() as folder:
            # With NO_OCEAN, its setup.py reads a name that it has not set.
            Path(folder, "sitecustomize.py").write_text("import builtins\nbuiltins.c_extension_paths = []\n")
            without_nvcc = {"NO_OCEAN": "1", "PYTHONPATH": folder, "PATH": os.defpath}
            self._pip("--no-build-isolation", "--no-deps", own, **without_nvcc)


LIBRARIES = {
    library.name: library
    for library in (
        # Its runs are longer, because every call of Agent.train also opens logs and saves the run.
        Library("msrl", "msrl", 3.0, True, ("msrl", "mindspore", "gymnasium", "numpy")),
        Library(
            "rejax",
            "rejax",
            1.5,
            True,
            (
                "rejax==0.1.3",
                "gymnax==0.0.9",
                "jax==0.10.2",
                "jaxlib==0.10.2",
                "flax==0.12.8",
                "optax==0.2.9",
                "distrax==0.1.9",
                "numpy==2.4.6",
            ),
        ),
        # It compiles with g++, and links to Python's shared library.
        Library(
            "rltools",
            "RLtools",
            1.5,
            True,
            ("rltools==2.2.1", "pybind11==3.1.0", "scipy-openblas32==0.3.34.481.6"),
        ),
        # PyPI's torch for Linux is a CUDA build of several GB. It works, on the CPU. For the small CPU build,
        # set PIP_EXTRA_INDEX_URL to the CPU index in PyTorch's install guide: the pin matches 2.13.0+cpu.
        Library(
            "sb3",
            "Stable-Baselines3",
            2.0,
            False,
            (
                "stable-baselines3==2.9.2",
                "sb3-contrib==2.9.2",
                "torch==2.13.0",
                "gymnasium==1.4.0",
                "numpy==2.4.6",
                "box2d==2.3.10",
                "pygame-ce==2.5.8",
                "mujoco==4.2.0",
                "imageio==2.39.0",
                "ale-py==0.12.1",
                "opencv-python-headless==4.11.0.86",
            ),
        ),
        Library(
            "sbx",
            "SBX",
            2.0,
            True,
            (
                "sbx-rl==0.28.0",
                "stable-baselines3==2.9.2",
                "torch==2.13.0",
                "jax==0.10.2",
                "jaxlib==0.10.2",
                "flax==0.12.8",
                "optax==0.2.9",
            ),
        ),
        PufferLib(
            "pufferlib",
            "PufferLib",
            2.0,
            False,
            (
                "pufferlib==3.0.0",
                "torch==2.13.0",
                "numpy==1.26.4",
                "gymnasium==1.4.0",
                "gym==0.26.2",
                "psutil==7.0.0",
                "pynvml==12.0.0",
                "pyro-ppl==1.9.1",
                "rich-argparse==1.7.1",
            ),
        ),
        Library("d3rlpy", "d3rlpy", 2.0, False, ("d3rlpy==2.8.1", "torch==2.13.0")),
        Library(
            "benchmarl",
            "BenchMARL",
            6.0,
            False,
            ("benchmarl==1.5.2", "torchrl==0.11.1", "torch==2.13.0", "pettingzoo==1.28.0", "mpe2==1.2.0"),
        ),
        Library(
            "jaxmarl",
            "JaxMARL",
            1.5,
            True,
            ("jaxmarl==0.2.0", "jax==0.10.2", "jaxlib==0.10.2", "flax==0.12.8", "optax==0.2.9"),
        ),
    )
}
WARM = "msrl-warm"  # a side of its own where starting counts
TITLES = {name: library.title for name, library in LIBRARIES.items()} | {WARM: "msrl, warm cache"}
