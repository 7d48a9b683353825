"""The command round its training: what it refuses, its folder and its report. Nothing trains here."""

import csv
import json
import socket
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from msrl.cli import main, sweep
from msrl.errors import UsageError
from msrl.jobs import ray_pool

COMMAND = ["sweep", "PPO", "CartPole-v1", "--space", "space.yaml", "--rounds", "1", "--out", "out"]
SCORES = {0: [1.0, 2.0, 3.0], 1: [10.0, 20.0, 30.0], 2: [9.0, 18.5, 29.0]}


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """Training gives SCORES, and fails for configuration 3. The list has the runs that were asked for."""
    asked = []

    def run(folder, *_):
        while jobs := folder.halving.due():
            index, seed, length = jobs[0]
            asked.append(jobs[0])
            if index in SCORES:
                folder.halving.returns[index, seed] = [SCORES[index][seed]] * length
            else:
                folder.halving.failures[index] = 'It "diverged", badly.'
        folder.save_scores()

    monkeypatch.setattr(sweep, "_run", run)
    monkeypatch.chdir(tmp_path)
    Path("space.yaml").write_text("net_arch: [[8], [8, 8], [4], [2]]\n")
    return asked


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(list(arguments)) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def test_help_imports_neither_ray_nor_mindspore():
    code = "import sys, msrl.cli; msrl.cli.main(['sweep', '--help']); print(sorted(sys.modules))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--space" in printed
    assert not [name for name in ("'ray'", "'mindspore'", "'matplotlib'") if name in printed]


def test_the_report_has_students_interval_and_a_paired_comparison(capsys):
    assert main([*COMMAND, "--seeds", "0", "1", "2", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [row["id"] for row in summary["configurations"]] == [1, 2, 0, 3]
    assert summary["best"]["ci95"] == pytest.approx([20 - 24.8414, 20 + 24.8414], abs=1e-3)
    # The gaps to #2 are 1, 1.5 and 1, which is steady. Those to #0 are 9, 18 and 27: 18 +- 22.4.
    assert summary["not_told_from_best"] == [0]
    with open("out/results.csv", newline="") as file:
        best, *_, failed = csv.DictReader(file)
    assert (best["net_arch"], best["mean"], best["seed_2"]) == ("[8,8]", "20.0", "30.0")
    assert (failed["status"], failed["mean"], failed["error"]) == ("failed", "", 'It "diverged", badly.')


def test_one_seed_has_no_interval_and_a_finished_sweep_only_reports(runs, capsys):
    assert main([*COMMAND, "--seeds", "1"]) == 0
    first = capsys.readouterr().out
    assert next(line for line in first.splitlines() if line.startswith("1 ")).split()[-2:] == ["10.00", "-"]
    runs.clear()
    assert main([*COMMAND, "--seeds", "1", "--resume"]) == 0
    assert (runs, capsys.readouterr().out) == ([], first)


def test_a_folder_is_guarded(refusal):
    assert main(COMMAND) == 0
    Path("out/notes.txt").write_text("mine")
    assert "--resume" in refusal(*COMMAND)
    assert "--seeds is [0, 1, 2] there and [0, 1] here" in refusal(*COMMAND, "--resume", "--seeds", "2")
    assert "gamma is not given there and 0.5 here" in refusal(*COMMAND, "--resume", "--set", "gamma=0.5")
    with filelock.FileLock("out/.lock"):
        assert "in use" in refusal(*COMMAND, "--overwrite")
    assert "unknown setting" in refusal(*COMMAND, "--overwrite", "--set", "gama=0.5")
    assert Path("out/best.yaml").exists()

    Path("out/scores.json").write_text("{")
    assert "Delete it and resume" in refusal(*COMMAND, "--resume")
    assert main([*COMMAND, "--overwrite", "--seeds", "2"]) == 0
    assert Path("out/notes.txt").read_text() == "mine"

    plan = Path("out/sweep.json")
    plan.write_text(json.dumps({**json.loads(plan.read_text()), "format": 2}))
    assert "from a newer msrl" in refusal(*COMMAND, "--overwrite")
    plan.unlink()
    assert "is not empty" in refusal(*COMMAND, "--overwrite")


def test_when_all_fail_a_resume_tries_them_again(refusal, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SCORES", {})
        assert "diverged" in refusal(*COMMAND)
    assert main([*COMMAND, "--resume"]) == 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--rounds", "0"], "--rounds"),
        (["--keep", "nan"], "--keep"),
        (["--score", "maen"], "Did you mean mean"),
        (["--jobs", "0"], "--jobs"),
        (["--steps", "0"], "--steps: total_steps"),
        (["--engine", "fast"], "fast"),
        (["--device", "Ascend"], "finds no Ascend"),
        (["--address", "127.0.0.1"], "HOST:PORT"),
        (["other.yaml"], "after --space"),
    ],
)
def test_a_bad_option_is_refused_before_there_is_a_folder(refusal, more, message):
    assert message in refusal(*COMMAND, *more)
    assert not Path("out").exists()


def test_an_algorithm_that_cannot_serve_the_environment_is_refused(refusal):
    assert "cannot serve" in refusal("sweep", "DQN", "Pendulum-v1")
    assert not Path("runs").exists()


def test_an_address_where_nothing_listens_is_refused(refusal):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        assert "No Ray cluster answers" in refusal(
            *COMMAND, "--address", f"127.0.0.1:{ours.getsockname()[1]}"
        )


def test_only_a_cluster_needs_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(COMMAND) == 0
    with pytest.raises(UsageError, match="pip install ray"), ray_pool.joined("127.0.0.1:1", None, 1, "CPU"):
        pass


def test_a_cut_before_learning_starts_is_named(capsys):
    command = ["sweep", "DQN", "CartPole-v1", "--space", "space.yaml", "--no-recipe"]
    assert main([*command, "--steps", "4000", "--out", "early"]) == 0
    assert "first compared at step 1,000, before learning_starts=1,000" in capsys.readouterr().err
    assert main([*command, "--steps", "4000", "--rounds", "2", "--out", "late"]) == 0
    assert "first compared" not in capsys.readouterr().err
    assert "dueling: false" in Path("late/best.yaml").read_text()
