"""A quick slice of `python -m tests.fuzz`, and the proof that it has teeth."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from msrl.engine import native
from msrl.engine.c.build import FLAGS
from tests.fuzz.faults import FAULTS
from tests.fuzz.generate import generate
from tests.fuzz.program import load
from tests.fuzz.standalone import Standalone
from tests.fuzz.trial import attempt, shrunk

# A program that each fault makes wrong. After a change to the generator, find them again with
# `python -m tests.fuzz --fault NAME`.
CAUGHT_BY = {
    "reused_too_early": 276,
    "short_key": 1,
    "merged_reads": 38,
    "unordered_slices": 1,
    "lost_writes": 5,
    "trusted_strides": 16,
    "hidden_from_gradients": 41,
    "no_lock": 139,
}
SANITIZED = ["-fsanitize=address", "-O1"]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_programs_are_right(tmp_path):
    outcomes = {seed: attempt(generate(seed), tmp_path) for seed in range(60)}
    assert {seed: outcome for seed, outcome in outcomes.items() if outcome.kind == "wrong"} == {}
    assert [outcome.kind for outcome in outcomes.values()].count("right") >= 57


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


@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"no_lock"}))
def test_a_fault_that_is_put_back_is_caught(fault, tmp_path):
    program = generate(CAUGHT_BY[fault])
    assert attempt(program, tmp_path).kind == "right"
    with FAULTS[fault]():
        assert attempt(program, tmp_path).kind == "wrong"


def test_compiling_without_the_lock_is_caught():
    """In a process of its own, since this fault may take the process down."""
    options = ["--fault=no_lock", f"--first={CAUGHT_BY['no_lock']}", "--count=1"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.fuzz", *options],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert re.search("0 right, (1 wrong|0 wrong, 1 refused)", done.stdout)  # as the race falls out


def test_a_failure_shrinks_to_a_few_lines(tmp_path):
    program = generate(CAUGHT_BY["lost_writes"])
    with FAULTS["lost_writes"]():
        small = shrunk(program, lambda twin: attempt(twin, tmp_path).kind == "wrong")
    lines = small.source().partition("@msrl.jit")[2].strip().splitlines()
    assert len(lines) <= 5 < len(program.source().partition("@msrl.jit")[2].strip().splitlines())
    assert any("] = " in line or "] += " in line for line in lines)
