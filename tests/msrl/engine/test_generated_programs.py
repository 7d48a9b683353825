"""A quick slice of `python -m tests.fuzz`, and the proof that it has teeth."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from msrl.engine import native
from msrl.engine.c.build import FLAGS
from tests.fuzz import python
from tests.fuzz.faults import FAULTS
from tests.fuzz.generate import generate
from tests.fuzz.program import Line, Method, Program, load
from tests.fuzz.standalone import Standalone
from tests.fuzz.trial import shrunk
from tests.fuzz.worker import Worker

# A program that each fault makes wrong. After a change to the generator, find them again with
# `python -m tests.fuzz --fault NAME`.
UNLOCKED = 139
PADDING = Method([], [Line("ops.pad(x @ x, (0, 0, 0, 0)) @ x", "x")], ["x"], is_compiled=True)
CAUGHT_BY = {
    "reused_too_early": Program(threads=1, methods={"run": PADDING}, inputs={"x": "data(0, 256, 256)"}),
    "short_key": generate(1),
    "merged_reads": generate(340),
    "unnoticed_changes": python.generate(0),
    "unjoined_containers": python.generate(0),
    "trusted_strides": generate(84),
    "hidden_from_gradients": generate(41),
}
SANITIZED = ["-fsanitize=address", "-O1"]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Worker(tmp_path_factory.mktemp("programs")) as worker:
        yield worker


def assert_right(worker, kind, seeds):
    outcomes = {seed: worker.attempt(kind(seed)) for seed in seeds}
    assert {seed: outcome for seed, outcome in outcomes.items() if outcome.kind == "wrong"} == {}
    assert [outcome.kind for outcome in outcomes.values()].count("right") >= 0.9 * len(seeds)


@pytest.mark.parametrize("kind", [generate, python.generate], ids=["tensors", "python"])
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 60), marks=pytest.mark.slow)], ids=str)
def test_programs_are_right(kind, seeds, worker):
    assert_right(worker, kind, seeds)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["graph", "cuda"])
def test_python_is_right_on_the_other_engines(engine, tmp_path):
    with Worker(tmp_path, engine, MSRL_EMULATE_GPU="1") as worker:
        assert_right(worker, python.generate, range(60, 70))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_programs_are_clean_under_the_address_sanitizer(tmp_path, monkeypatch):
    (tmp_path / "runtime.c").write_text(native.runtime_source())
    subprocess.run(["gcc", *FLAGS, *SANITIZED, "-c", "runtime.c"], check=True)
    monkeypatch.setenv("MSRL_ENGINE", "native")
    for seed in range(60, 84):
        module = load(generate(seed).source(), tmp_path)
        monkeypatch.setenv("MSRL_THREADS", str(module.THREADS))
        Standalone(tmp_path, module.Case().run, *module.ARGUMENTS).assert_same(
            "gcc", SANITIZED, runtime="runtime.o"
        )


@pytest.mark.mostly_slow
@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"no_lock"}))
def test_a_fault_that_is_put_back_is_caught(fault, worker):
    program = CAUGHT_BY[fault]
    assert worker.attempt(program).kind == "right"
    assert worker.attempt(program, fault).kind == "wrong"


@pytest.mark.slow
def test_a_program_that_hangs_in_native_code_is_wrong_and_leaves_nothing_behind(tmp_path):
    def counting_to(end):
        """Adding 1 to a float32 gets no further than 2**24."""
        loop = Line(f"while x.sum() < {end}:", blocks=[[Line("x + 1", "x")]])
        run = Method([], [loop], ["x"], is_compiled=True)
        return Program(threads=1, methods={"run": run}, inputs={"x": "data(0, 1)"})

    before = set(psutil.Process().children(recursive=True))
    with Worker(tmp_path) as worker:
        assert worker.attempt(counting_to(5)).kind == "right"
        assert worker.attempt(counting_to(1e9), seconds=4) == ("wrong", "it did not end within 4 s")
        assert set(psutil.Process().children(recursive=True)) <= before
        assert worker.attempt(counting_to(5)).kind == "right"
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
@pytest.mark.thorough
def test_compiling_without_the_lock_is_caught():
    """Through the command. As the race falls out, the program is wrong, crashes, hangs or is refused."""
    options = ["--fault=no_lock", f"--first={UNLOCKED}", "--count=1", "--seconds=60"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.fuzz", *options],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert re.search("0 right, (1 wrong|0 wrong, 1 refused)", done.stdout)


@pytest.mark.slow
def test_a_failure_shrinks_to_a_few_lines(worker):
    program = CAUGHT_BY["short_key"]
    small = shrunk(program, lambda twin: worker.attempt(twin, "short_key").kind == "wrong")
    lines = small.source().partition("@msrl.jit")[2].strip().splitlines()
    assert len(lines) <= 5 < len(program.source().partition("@msrl.jit")[2].strip().splitlines())
    assert "Conv2d" in small.source()
