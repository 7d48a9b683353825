"""What this release stores, every later one must read. See tests/fixtures/README.md."""

import csv
import json
import shutil
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from mindspore import Tensor

import msrl
from msrl import algorithms
from msrl.blocks.state import named_state
from tests.datasets import random_dataset
from tests.former_defaults import as_before
from tests.teams import Nim, Shifts

FIXTURES = Path(__file__).parent.parent / "fixtures"
SCREEN = Box(0, 255, (8, 8, 1), np.uint8)


class Shows(gymnasium.Env):
    def __init__(self, space, actions=None):
        self.observation_space, self.action_space = space, actions or Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


SIZES = {"net_arch": [4], "n_envs": 2, "eval_episodes": 3, "n_steps": 5, "buffer_size": 20}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
LAYOUTS = {
    **{
        name: ("CartPole-v1", {})
        for name in ("DQN", "C51", "SQL", "PG", "A2C", "PPOOffPolicy", "PQN", "Rainbow")
    },
    **{name: ("Pendulum-v1", {}) for name in ("DDPG", "TD3", "SAC", "TQC", "CrossQ")},
    "TD7": ("Pendulum-v1", {"embedding_dim": 2, "policy_checkpoints": True}),
    "SAC with choices": ("CartPole-v1", {"policy_delay": 2}),
    "PPO with a bonus": ("CartPole-v1", {"exploration_bonus": "rnd"}),
    "PPO": ("Pendulum-v1", NORMALIZED),
    "DQN with frames and priorities": (lambda: Shows(SCREEN), {"frame_stack": 2, "prioritized_replay": True}),
    "PPO with a memory": ("CartPole-v1", {"recurrent": "lstm", "lstm_hidden_size": 3}),
    "A2C with mixed actions": (lambda: Shows(Discrete(2), Dict(a=Discrete(2), b=Box(0, 1, (1,)))), {}),
    "SAC with gSDE": ("Pendulum-v1", {"use_sde": True}),
    "TD3 with drift": ("Pendulum-v1", {"noise_type": "ornstein-uhlenbeck"}),
    **{name: ("Pendulum-v1", {"dataset": True, "n_envs": 1}) for name in algorithms.OFFLINE},
    "CQL with choices": ("CartPole-v1", {"dataset": True, "n_envs": 1}),
    "DQN with a memory": ("CartPole-v1", {"recurrent": "gru", "lstm_hidden_size": 3, "sequence_length": 2}),
    "PPO in a game": (Nim, {"opponent_pool": 2}),
    **{name: (Shifts, NORMALIZED) for name in algorithms.MULTI_AGENT},
    "DQN with centered rewards": ("CartPole-v1", {"normalize_rewards": "centered"}),
    "PPO with a Dict": (lambda: Shows(Dict({"screen": SCREEN, "sign": Discrete(2)})), {}),
}


def build(case):
    kind, (env, settings) = algorithms.trainer_class(case.split()[0]), LAYOUTS[case]
    sizes = {key: value for key, value in SIZES.items() if key in kind.Settings.model_fields}
    with tempfile.TemporaryDirectory() as folder:
        if "dataset" in settings:
            made = gymnasium.make(env)
            settings = settings | {
                "dataset": random_dataset(Path(folder), made.observation_space, made.action_space)
            }
        trainer = kind.build(env, as_before(case.split()[0], sizes | settings))
    trainer.close()
    return trainer


def layout(trainer):
    return {key: f"{p.asnumpy().dtype} {list(p.shape)}" for key, p in named_state(trainer).items()}


@pytest.mark.parametrize("case", dict.fromkeys([*algorithms.NAMES, *LAYOUTS]))
def test_the_keys_and_shapes_of_the_state_stay(case):
    trainer, stored = build(case), json.loads((FIXTURES / "state-keys.json").read_text())[case]
    assert layout(trainer) == stored


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "steps", "obs", "outputs", "score", "updates_by_640"),
    [
        ("dqn", 300, [0.1, -0.5, 0.05, 1], [0, 0.798601, 0.798601, -0.021105], 9.0, 148),
        ("ppo", 448, [0.1, -0.5, 0.05], [-0.057238, 0.139502], -1382.81, 80),
    ],
)
def test_a_stored_run_opens_evaluates_and_resumes(name, steps, obs, outputs, score, updates_by_640, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / name, tmp_path / name)
    before = (folder / "metrics.csv").read_text()
    with msrl.load(folder) as agent:
        assert agent.steps == steps
        found = [output.asnumpy().ravel() for output in agent.policy.outputs(Tensor(np.float32([obs])))]
        np.testing.assert_allclose(np.concatenate(found), outputs, atol=1e-5)
        assert float(agent.trainer.evaluate()) == pytest.approx(score, rel=0.01)
        assert agent.train(step=640, eval_every=0, progress=False).steps == 640
    after = (folder / "metrics.csv").read_text()
    rows = list(csv.DictReader(after.splitlines()))
    assert after.startswith(before) and [int(row["episode"]) for row in rows] == list(range(1, len(rows) + 1))
    assert int(rows[-1]["updates"]) == updates_by_640, (
        "it learnt from the first step, so the buffer came back"
    )
    assert all(np.isfinite(float(row["loss"])) for row in rows)


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cut_config_is_refused_where_the_run_has_no_copy_of_it(share, tmp_path):
    config = shutil.copytree(FIXTURES / "format-1" / "dqn", tmp_path / "run") / "config.yaml"
    lines = config.read_text().splitlines(keepends=True)
    config.write_text("".join(lines[: int(share * len(lines))]))
    for opener in (msrl.load, msrl.load_policy):
        with pytest.raises(ValueError, match=r"config\.yaml is cut short: it lacks"):
            opener(config.parent)


if __name__ == "__main__":
    (FIXTURES / "state-keys.json").write_text(
        json.dumps({c: layout(build(c)) for c in LAYOUTS}, indent=1) + "\n"
    )
