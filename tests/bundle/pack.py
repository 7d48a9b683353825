"""Writes a bundle: cases, the product's launcher, NVIDIA's bindings, and run.py."""

import json
import lzma
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msrl
from msrl.engine.cuda import nvrtc

# They import nothing else of msrl's, and no MindSpore.
_LAUNCHER = ["errors.py", "engine/errors.py", "engine/cuda/driver.py", "engine/cuda/launcher.py"]
TOLERANCE, ROUNDING = 0.01, 1e-5  # for a run of updates, and for one operator


class Bundle:
    def __init__(self, folder):
        self.folder, self.contents = Path(folder), {"checks": {}, "workloads": {}}
        source, package = Path(msrl.__file__).parent, self.folder / "msrl"
        emulation = "engine/cuda/emulation"
        shutil.copytree(source / emulation, package / emulation, ignore=shutil.ignore_patterns("__pycache__"))
        for name in _LAUNCHER:
            shutil.copy(source / name, package / name)
        for each in (package, package / "engine", package / "engine/cuda"):
            (each / "__init__.py").touch()
        shutil.copy(Path(__file__).with_name("run.py"), self.folder)

    def _note(self, kind, name, about):
        self.contents[kind][name] = about
        (self.folder / "contents.json").write_text(json.dumps(self.contents, indent=1))

    def add_check(self, name, call, tolerance=TOLERANCE):
        call.save(self.folder / "checks" / name)
        self._note("checks", name, tolerance)

    def add_workload(self, name, training, evaluation, **about):
        keys = {}
        training.after = evaluation.after = {}  # they are only timed
        training.save(self.folder / "workloads" / name / "train", keys)
        evaluation.save(self.folder / "workloads" / name / "evaluate", keys)
        self._note("workloads", name, about)

    def compile(self, capabilities, run=map):
        def one(job):
            source, capability = job
            if capability < 80 and "#define TENSOR_CORES 1" in source.read_text():
                return
            image = nvrtc.compile_for(capability, source.read_text())
            source.with_name(f"sm_{capability}.cubin.xz").write_bytes(lzma.compress(image))

        list(
            run(one, [(source, each) for source in self.folder.rglob("program.cu") for each in capabilities])
        )

    def add_bindings(self, python):
        """NVIDIA's packages for that version of Python, on this kind of machine. xz saves a third."""
        options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--only-binary=:all:"]
        with tempfile.TemporaryDirectory() as site:
            options += [f"--python-version={python}", f"--target={site}"]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *options, "cuda-bindings==13.*"], check=True
            )
            shutil.make_archive(self.folder / "bindings" / python, "xztar", site)
