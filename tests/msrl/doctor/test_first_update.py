"""`msrl train --check`."""

from pathlib import Path

import pytest

from msrl.blocks.storage.run_folder import RunFolder
from msrl.cli import main
from msrl.engine.operators import RULES, table

TQC = f"{Path(__file__).parents[3]}/examples/tqc.py:TQCTrainer"
RUNS = {
    "DQN": ["DQN", "CartPole-v1", "--set=learning_starts=100", "--set=prioritized_replay=true"],
    "PPO": ["PPO", "Pendulum-v1", "--set=n_envs=2", "--set=n_steps=64", "--set=normalize_rewards=true"],
    "TQC": [TQC, "Pendulum-v1", "--set=learning_starts=350", "--set=n_critics=2"],
}


def train(name, folder, *options):
    return main(
        ["train", *RUNS[name], "--no-recipe", "--steps=384", "--eval-every=0", f"--out={folder}", *options]
    )


def state(folder):
    newest = max((folder / "checkpoints").glob("[0-9]*"))
    return (newest / "state.bin").read_bytes()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_it_checks_once_and_changes_nothing(name, tmp_path, capsys):
    assert train(name, tmp_path / "plain") == train(name, tmp_path / "checked", "--check") == 0
    assert capsys.readouterr().out.count("Checked the first update. The native engine agrees") == 1
    assert state(tmp_path / "plain") == state(tmp_path / "checked")


def test_a_users_algorithm_is_checked(tmp_path, capsys):
    assert train("TQC", tmp_path / "run", "--check", "--engine=native") == 0
    assert "The native engine agrees" in capsys.readouterr().out


def test_a_wrong_gradient_stops_the_run_before_it_is_saved(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(RULES, "ReluGrad", table.Rule(lambda op, dy, y: dy * 0, 0))
    assert train("DQN", tmp_path / "run", "--check") == 1
    assert "differs from eager mode in result['grad_norm']" in capsys.readouterr().err
    assert RunFolder(tmp_path / "run").checkpoints.newest().extras["steps"] <= 100  # before any update
