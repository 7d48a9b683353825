"""MindSpore's real GPU plugin, over CUDA libraries that compute nothing: see mock_cuda.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import mock_cuda
from tests.devices.turns import in_turns

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not mock_cuda.is_available(), reason="needs the GPU plugin, gcc and nm")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    python = {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    return os.environ | mock_cuda.install(tmp_path_factory.mktemp("cuda")) | python


@pytest.fixture(scope="module")
def found(environment, tmp_path_factory, request):
    """One process serves all chosen cases. If a case crashes it, another goes on with the rest."""
    tests = [
        item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")
    ]
    cases = [item.callspec.params["case"] for item in tests]
    folder, found = tmp_path_factory.mktemp("gpu"), {}
    (folder / "found").touch()
    while left := [case for case in (*cases, "operators", "without a kernel") if case not in found]:
        command = [sys.executable, "-m", "tests.devices.gpu_job", *left]
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800
        )
        found.update(map(json.loads, (folder / "found").read_text().splitlines()))
        for crashed in [case for case in left if case not in found][:1]:
            found[crashed] = {"error": f"status {done.returncode}: {done.stderr[-2000:]}"}
    return found


@pytest.mark.slow
@pytest.mark.parametrize("case", in_turns(1))
def test_an_algorithm_trains_evaluates_predicts_saves_and_loads(found, case):
    assert "error" not in found[case], found[case]["error"]
    assert (found[case]["device"], found[case]["engine"]) == ("GPU", "graph")
    assert found[case]["steps"] >= 8


@pytest.mark.slow
def test_the_doctors_trials_have_kernels_and_see_that_nothing_is_computed(found):
    assert {name: fault for name, fault in found["operators"].items() if not fault.startswith("gave")} == {}
    assert "division of large numbers" in found["operators"]


@pytest.mark.slow
def test_an_operator_without_a_kernel_is_an_error(found):
    assert "Unsupported op [Eig] on GPU" in found["without a kernel"]["eig"]


def test_run_dqn(environment, tmp_path):
    command = ["bash", ROOT / "scripts" / "run_dqn.sh", "--device", "GPU", "--steps", "20", "--out", "run"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Engine: graph" in done.stdout
    assert "Evaluate result is" in done.stdout
