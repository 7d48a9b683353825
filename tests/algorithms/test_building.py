"""The ways to make a built-in algorithm, and what it refuses before anything compiles."""

from types import SimpleNamespace

import gymnasium
import mindspore as ms
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from mindspore import Tensor, nn

from msrl import MSRL, algorithms
from msrl.algorithms import DDPGTrainer, DQNTrainer, PPOTrainer, TD3Trainer
from msrl.algorithms.dqn import DQNLearner
from msrl.blocks.state import named_state
from msrl.errors import UsageError

LARGEST = float(np.finfo(np.float32).max)


class Spaces(gymnasium.Env):
    observation_space = Box(-1, 1, (3,))

    def __init__(self, actions):
        self.action_space, self.closed = actions, False

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def close(self):
        self.closed = True


class Calls(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, obs):
        return self.function(obs)


def test_a_trainer_is_made_from_its_handler_or_in_one_step():
    class Mine(DQNTrainer):
        def __init__(self, msrl):
            super().__init__(msrl)
            self.note = "mine"

    direct = DQNTrainer(DQNTrainer.handler("CartPole-v1", {"gamma": 0.9}, seed=3), engine="graph")
    built = Mine.build("CartPole-v1", DQNTrainer.Settings(gamma=0.9), seed=3, engine="graph")
    assert (built.note, built.engine, built.seed, built.settings) == ("mine", "graph", 3, direct.settings)
    for key, parameter in named_state(direct).items():
        np.testing.assert_array_equal(named_state(built)[key].asnumpy(), parameter.asnumpy())


def test_anything_but_its_handler_is_refused_with_the_way_to_get_one():
    for wrong in ("CartPole-v1", None, MSRL(), PPOTrainer.handler("CartPole-v1")):
        with pytest.raises(UsageError, match=r"DQNTrainer\.handler\(env\).*DQNTrainer\.build\(env\)"):
            DQNTrainer(wrong)


@pytest.mark.parametrize(
    ("actions", "kind", "able"),
    [
        (Discrete(2), "discrete", "A2C, C51, DQN, PG, PPO, PPOOffPolicy, PQN, Rainbow, SAC, SQL"),
        (MultiDiscrete([2, 3]), "multi-discrete", "A2C, PPO"),
        (Box(-1, 1, (2,)), "continuous", "A2C, CrossQ, DDPG, PG, PPO, PPOOffPolicy, SAC, TD3, TD7, TQC"),
        (Box(0, np.inf, (2,)), "(unbounded|continuous)", "A2C, PG, PPO, PPOOffPolicy"),
        (Box(-LARGEST, LARGEST, (2,)), "(unbounded|continuous)", "A2C, PG, PPO, PPOOffPolicy"),
    ],
)
def test_a_space_that_cannot_be_served_names_the_algorithms_that_can(actions, kind, able):
    made = []

    def make():
        made.append(Spaces(actions))
        return made[-1]

    for name in set(algorithms.NAMES) - set(able.split(", ")):
        with pytest.raises(UsageError, match=rf"{name} cannot serve .* {kind} actions\. These can: {able}\."):
            algorithms.trainer_class(name).build(make)
    assert all(env.closed for env in made)


def test_actions_are_scaled_where_they_have_bounds():
    actions = Box(np.float32([0, 1, -LARGEST, 3]), np.float32([4, np.inf, LARGEST, 3]))
    policy = PPOTrainer.build(lambda: Spaces(actions)).policy
    found = policy.to_env(Tensor(np.float32([[0.5, 7, -7, 0.5], [-3, -3, 0, -3]])))
    assert found.asnumpy().tolist() == [[3, 8, -7, 3], [0, 1, 0, 3]]  # from its lone bound of 1


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("DQN", {"buffer_size": 1e12}, r"buffer_size=1,000,000,000,000 would need 43\.7 TiB"),
        ("DQN", {"batch_size": 1e6, "n_step": 1000}, r"batch_size=1,000,000 .*n_step=1000 would need"),
        ("DQN", {"batch_size": 1e6, "net_arch": [8192]}, r"net_arch=\[8192\] on 1,000,000 rows.* would need"),
        ("DQN", {"batch_size": 1e9}, "batch_size should be less than"),
        ("DQN", {"net_arch": [16384] * 8}, r"net_arch=.* would need 28\.\d GiB"),
        ("DQN", {"net_arch": [1e6]}, "net_arch should have at most 32 layers, of at most 16,384 units"),
        ("DQN", {"net_arch": [1] * 1000}, "net_arch should have at most 32 layers"),
        ("DQN", {"n_envs": 8, "buffer_size": 4}, "buffer_size should be at least n_envs"),
        ("C51", {"batch_size": 1e5, "n_atoms": 1000}, "n_atoms=1000 for batch_size=100,000 would need"),
        ("C51", {"v_min": 1, "v_max": 1}, "v_min should be below v_max"),
        ("PPO", {"n_steps": 1e6, "n_envs": 4096}, "n_steps=1,000,000 and n_envs=4,096 would need"),
        ("PPO", {"n_steps": 1e9}, "n_steps should be less than"),
        ("A2C", {"n_steps": 1e6, "n_envs": 32}, "on 32,000,000 rows at once would need"),
        ("PPO", {"normalize_observations": True, "scale_observations": True}, "turn one off"),
        ("SAC", {"ent_coef": 0}, "ent_coef should be auto or above 0"),
    ],
)
def test_settings_out_of_reach_are_refused(name, settings, message, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 << 30))
    with pytest.raises(UsageError, match=message):
        algorithms.trainer_class(name).build("CartPole-v1", settings)


@pytest.mark.parametrize("seed", [-1, 1.5, "3", True, None])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(UsageError, match="seed must be a whole number"):
        DQNTrainer.build("CartPole-v1", seed=seed)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Dense, "must be a mindspore.nn.Cell, not type"),
        (lambda: nn.Dense(5, 2), r"must turn float32 \['batch', 4\] into one tensor, but: \w"),
        (nn.Cell, "must turn float32"),
        (lambda: Calls(lambda obs: obs[:, 9]), "must turn float32"),
        (lambda: Calls(lambda obs: (obs, obs)), "it returned a tuple"),
        (lambda: Calls(lambda obs: obs.sum(1)), r"must return \[batch, width\], but gave \(2,\)"),
        (lambda: Calls(lambda obs: obs.astype(ms.float16)), "must return float32"),
        (lambda: {"polcy": nn.Dense(4, 2)}, "no 'polcy' model. Did you mean policy"),
        (lambda: {"critic": nn.Dense(4, 1)}, "no 'critic' model"),
    ],
)
def test_a_bad_model_is_refused(model, message):
    with pytest.raises(UsageError, match=message):
        DQNTrainer.build("CartPole-v1", model=model())


def test_bad_critics_are_refused():
    critic = nn.Dense(3, 1)
    with pytest.raises(UsageError, match=r"\['batch', 3\] and \['batch', 1\]"):
        DDPGTrainer.build("Pendulum-v1", model={"critic": critic})
    with pytest.raises(UsageError, match="must be two Cells"):
        TD3Trainer.build("Pendulum-v1", model={"critic": critic, "critic2": critic})


def test_the_seed_sets_the_weights_of_a_learners_own_layers():
    class Learner(DQNLearner):
        def __init__(self, policy, setup):
            super().__init__(policy, setup)
            self.own = nn.Dense(3, 3)

    kind = type("Own", (DQNTrainer,), {"learner_class": Learner})
    weights = [
        kind.build("CartPole-v1", seed=k).msrl.learner.own.weight.asnumpy().tolist() for k in (0, 0, 1)
    ]
    assert weights[0] == weights[1] != weights[2]
