"""Every algorithm compiles for real cards, and agrees with the C target under the bundle's own run.py."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from msrl.algorithms.registry import BUILT_IN
from msrl.engine import ir
from msrl.engine.cuda import costs, nvrtc, render, spreading
from tests.bundle import cases
from tests.bundle.pack import ROUNDING, Bundle
from tests.devices.turns import in_turns

ROOT = Path(__file__).parents[4]


def run(bundle, *arguments, python=(sys.executable,), **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    command = [*python, "run.py", *arguments]
    return subprocess.run(command, cwd=bundle.folder, env=environment, capture_output=True, text=True)


def assert_passes(bundle, *arguments, **more):
    done = run(bundle, "--emulate", *arguments, **more)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert done.stdout.count("\nok ") == len(bundle.contents["checks"])


def test_the_cases_have_every_algorithm():
    assert {case.split()[0] for case in cases.CASES} == set(BUILT_IN)


@pytest.mark.slow
@pytest.mark.parametrize("case", in_turns(0))
def test_an_algorithm_compiles_for_cards_and_agrees_with_the_c_target(case, tmp_path):
    bundle = Bundle(tmp_path / "bundle")
    bundle.add_check(case, cases.training_call(case, tmp_path))
    bundle.compile([75, 90])
    assert len(list(bundle.folder.rglob("sm_*.cubin.xz"))) == 2
    assert_passes(bundle)


@pytest.mark.parametrize("name", ["chains", "scatters"])
def test_kernels_keep_their_values_in_registers(name, monkeypatch):
    """A value on the stack is fetched from far away after each barrier."""
    strict = ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"]
    options = [each for each in nvrtc._OPTIONS if each != "--disable-warnings"]
    monkeypatch.setattr(nvrtc, "_OPTIONS", options + strict)
    assert nvrtc.compile_for(90, cases.kernel_call(name).rendered.source).startswith(b"\x7fELF")


def stages_of(call):
    return [statement for statement in ir.walk(call.program.body) if isinstance(statement, ir.Stage)]


def test_layers_need_no_barrier_between_them_and_agree_with_the_c_target(tmp_path):
    bundle, call = Bundle(tmp_path / "bundle"), cases.kernel_call("chains")
    chains = [chain for stage in stages_of(call) for chain in stage.chains]
    by_rows = max(chains, key=lambda chain: len(chain.steps))
    assert [getattr(step, "routine", "check") for step in by_rows.steps].count("matmul") == 2
    assert len(by_rows.parts) == 1 and any(len(chain.parts) == 2 for chain in chains)
    bundle.add_check("chains", call, ROUNDING)
    assert_passes(bundle)


@pytest.mark.slow
def test_scans_are_cut_and_agree_with_the_c_target(tmp_path):
    bundle, call = Bundle(tmp_path / "bundle"), cases.kernel_call("scans")
    loops = [statement for statement in ir.walk(call.program.body) if isinstance(statement, ir.Loop)]
    assert len(loops) >= 5 and all(loop.is_cut for loop in loops)
    bundle.add_check("scans", call, ROUNDING)
    assert_passes(bundle)


@pytest.mark.slow
def test_generated_programs_are_right_when_all_that_can_be_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(spreading, "is_small", lambda kernel, _: kernel.size == 1)
    monkeypatch.setattr(costs, "BARRIER", 1e9)
    monkeypatch.setattr(costs, "time_in_one_block", lambda *_: 1e12)
    bundle, cut = Bundle(tmp_path / "bundle"), 0
    for seed in range(100, 110):
        bundle.add_check(f"program {seed}", call := cases.generated_call(seed, tmp_path))
        cut += sum(bool(chain.parts) for stage in stages_of(call) for chain in stage.chains)
    assert cut >= 10
    assert_passes(bundle)


@pytest.fixture(scope="module")
def without_an_arena(tmp_path_factory):
    """Each temporary is an allocation of its own, so that a sanitizer sees any overrun."""
    scratch = tmp_path_factory.mktemp("sanitized")
    bundle = Bundle(scratch / "bundle")
    with mock.patch.object(render, "plan_arena", lambda *_: ({}, 0)):
        for name in cases.KERNELS:
            bundle.add_check(name, cases.kernel_call(name), ROUNDING)
        bundle.add_check("bfloat16", cases.kernel_call("products", bfloat16=True))
        bundle.add_check("DQN", cases.training_call("DQN", scratch))
        for seed in range(60, 64):
            bundle.add_check(f"program {seed}", cases.generated_call(seed, scratch))
    return bundle


@pytest.mark.slow
@pytest.mark.thorough
def test_kernels_are_clean_under_the_address_and_undefined_sanitizers(without_an_arena):
    assert_passes(without_an_arena, "--sanitize", "address")


@pytest.mark.slow
@pytest.mark.thorough
def test_no_threads_race(tmp_path):
    bundle = Bundle(tmp_path / "bundle")
    for name in ("sums", "scatters", "sorts", "chains", "scans"):
        bundle.add_check(name, cases.kernel_call(name), ROUNDING)
    bundle.add_check("bfloat16", cases.kernel_call("products", bfloat16=True))
    bundle.add_check("A2C", cases.training_call("A2C with gSDE", tmp_path))
    assert_passes(bundle, "--sanitize", "thread")


@pytest.mark.slow
def test_cards_use_tensor_cores_and_no_cache_that_a_barrier_leaves_stale(without_an_arena):
    for name in ("bfloat16", "DQN"):
        source = (without_an_arena.folder / "checks" / name / "program.cu").read_text()
        ptx = nvrtc.compile_for(80, source, "PTX")
        assert (b"wmma.mma" in ptx) == (name == "bfloat16")
        assert not re.search(rb"ld\.\S*\.nc", ptx)
        assert nvrtc.compile_for(90, source).startswith(b"\x7fELF")


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("old", "new", "arguments", "words"),
    [
        ("    GRID_BARRIER();\n    stage", "    stage", [], "FAILED"),
        ("    if (blocks > 1) GRID_BARRIER();", "    if (blocks > 1) __syncthreads();", [], "FAILED"),
        ("if (blockIdx.x) {", "if (blockIdx.x) { if (blockIdx.x > 1) return;", [], "LAUNCH_FAILED"),
        ("else __syncthreads();", "", ["--sanitize", "thread"], "data race"),
        ("if (j < N)", "if (j <= N)", ["--sanitize", "address"], "heap-buffer-overflow"),
    ],
    ids=["no barriers", "too small a barrier", "blocks that part ways", "a race", "an overrun"],
)
def test_a_fault_that_is_put_in_is_caught(old, new, arguments, words, without_an_arena):
    file = without_an_arena.folder / "checks/sorts/program.cu"
    source = file.read_text()
    assert old in source
    try:
        file.write_text(source.replace(old, new))
        done = run(without_an_arena, "--emulate", *arguments, "sorts")
    finally:
        file.write_text(source)
    assert done.returncode != 0 and words in done.stdout + done.stderr


@pytest.mark.slow
def test_a_bundle_needs_only_numpy_and_times_a_workload(tmp_path):
    bundle, site = Bundle(tmp_path / "bundle"), tmp_path / "site"
    settings = {
        "net_arch": [8],
        "n_envs": 4,
        "n_steps": 8,
        "batch_size": 32,
        "n_epochs": 1,
        "eval_episodes": 2,
    }
    training, evaluation, about = cases.workload("PPO", "CartPole-v1", settings, 2, "none")
    bundle.add_workload("small", training, evaluation, **about)
    site.mkdir()
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (site / folder.name).symlink_to(folder)
    bare = {"python": (sys.executable, "-S"), "PYTHONPATH": str(site)}
    assert "Pack it with --python 3." in run(bundle, "--emulate", "small", **bare).stderr
    (bundle.folder / "bindings").mkdir()
    with tarfile.open(
        bundle.folder / "bindings/{}.{}.tar.xz".format(*sys.version_info), "w:xz", preset=0
    ) as archive:
        for package in ("cuda-bindings", "cuda-pathfinder"):
            for file in importlib.metadata.files(package):
                if file.locate().exists():
                    archive.add(file.locate(), file)
    done = run(bundle, "--emulate", "small", **bare)
    assert re.search(r"small: [\d,]+ steps a second .* after 64 steps is \d", done.stdout), done.stderr


def test_packing_leaves_a_folder_with_files_alone(tmp_path):
    (tmp_path / "mine").write_text("kept")
    command = [sys.executable, ROOT / "scripts/gpu_check.py", "pack", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "not an empty folder" in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["mine"]
