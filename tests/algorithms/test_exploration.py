"""Each kind of noise changes the action, also in the states where it could vanish."""

import gymnasium
import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from mindspore import Tensor, nn

from msrl import algorithms
from msrl.blocks.noise import Drift, drifted, lengthen
from msrl.blocks.state import named_state, write
from msrl.blocks.storage.network_file import load_model

ROWS = 2000
AT_REST = Tensor(np.zeros((ROWS, 3), np.float32))
UNIT = Box(-1, 1, (2,))


class Still(gymnasium.Env):
    """Always shows zeros, and ends after one step."""

    observation_space = Box(-1, 1, (3,))

    def __init__(self, actions, taken):
        self.action_space, self.taken = actions, taken

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.taken.append(action)
        return np.zeros(3, np.float32), 0.0, True, False, {}


def build(name, actions=UNIT, model=None, taken=None, **settings):
    kind = algorithms.trainer_class(name)
    return kind.build(lambda: Still(actions, taken), {"net_arch": [8], **settings}, model=model)


def sampled(trainer):
    """What `deterministic=False` gives at rest, in the environment's units."""
    actor = trainer.msrl.actor
    return actor.policy.to_env(
        actor.policy.explore(AT_REST, actor.random, actor.commander())["action"]
    ).asnumpy()


def dead():
    return nn.SequentialCell(nn.Dense(3, 5, bias_init=Tensor(np.full(5, -9, np.float32))), nn.ReLU())


@pytest.mark.parametrize(
    ("name", "model", "settings"),
    [
        ("PPO", None, {}),
        ("A2C", None, {"activation": "relu", "normalize_observations": True}),
        ("PPO", dead, {}),
        ("SAC", None, {"net_arch": []}),
        ("SAC", dead, {}),
    ],
)
def test_gsde_has_its_spread_where_the_features_are_zero(name, model, settings):
    trainer = build(name, model=model and model(), use_sde=True, log_std_init=-2, **settings)
    net = trainer.policy.net if name == "SAC" else trainer.policy.actor
    draws = np.random.default_rng(0).normal(size=(ROWS, *net.log_std.shape))
    held = net.standard_noise(AT_REST, Tensor(draws, ms.float32)).asnumpy()
    np.testing.assert_allclose(held.std(0), 1, rtol=0.1)
    actions = sampled(trainer)
    np.testing.assert_allclose(
        (np.arctanh(actions) if name == "SAC" else actions).std(0), np.exp(-2), rtol=0.1
    )


def test_short_features_get_a_length_of_one_and_a_finite_gradient():
    features = Tensor(np.float32([[0, 0], [1e-4, 0], [-0.3, 0.1], [-0.5, -0.5], [0.6, -0.8], [2, -2]]))
    found = lengthen(features).asnumpy()
    np.testing.assert_allclose(np.linalg.norm(found[:5], axis=1), 1, rtol=1e-5)
    assert found[5].tolist() == [2, -2]
    assert np.isfinite(ms.grad(lengthen)(features).asnumpy()).all()


def test_a_drift_has_its_spread_from_an_episodes_first_step_and_lasts():
    drift, rng = Drift(ROWS, 1), np.random.default_rng(0)
    ends = np.arange(ROWS) % 2 == 0
    firsts = [np.zeros(ROWS, bool), ends]  # the first call comes within an episode, as after a warm-up

    def step(first):
        noise = drifted(*drift(Tensor(first)), Tensor(rng.normal(size=(ROWS, 1)), ms.float32), floor=True)
        drift.keep({"next_state": noise})
        return noise.asnumpy()

    one, two = map(step, firsts)
    np.testing.assert_allclose([one.std(), two[ends].std()], 1, rtol=0.1)
    assert (two - one)[~ends].std() == pytest.approx(0.1, rel=0.1)
    assert (two - one)[ends].std() == pytest.approx(2**0.5, rel=0.1)


def test_drifting_noise_in_the_warm_up_and_in_episodes_of_one_step():
    taken, noise = [], {"noise_type": "ornstein-uhlenbeck", "action_noise": 0.2, "noise_at_warmup": True}
    trainer = build("DDPG", taken=taken, n_envs=4, learning_starts=1024, train_freq=10**6, **noise)
    trainer.train(4)
    warm_up, later = np.reshape(taken, (2, -1, 4, 2))
    assert (np.abs(warm_up) == 1).mean() == pytest.approx(0.2 / (2 * np.pi) ** 0.5, abs=0.03)
    np.testing.assert_allclose(later.std(0), 0.2, rtol=0.25)
    assert np.abs(np.corrcoef(later.reshape(-1, 8).T) - np.eye(8)).max() < 0.3  # each has its own


@pytest.mark.parametrize("output", [-20, 20])
def test_noise_changes_a_saturated_action_even_if_it_is_rounded(output):
    actions = Dict(a=Box(0, 1, (1,), int), b=Box(-2, 1, (1,), np.int8), c=Box(-1, 1, (1,)))
    trainer = build("TD3", actions)
    write(trainer.policy.net.last_layer().bias, [output] * 3)
    moves = np.abs(sampled(trainer) - trainer.policy(AT_REST).asnumpy())
    np.testing.assert_allclose((moves[:, :2] > 0.5).mean(0), 0.106, atol=0.03)  # beyond 1.25 spreads
    assert moves[:, 2].mean() == pytest.approx(0.1 / (2 * np.pi) ** 0.5, rel=0.15)


ONE_SIDED = Box(np.float32([7, -np.inf, 0, -np.inf]), np.float32([np.inf, -30, np.inf, np.inf]))


@pytest.mark.parametrize(
    ("name", "actions"), [("PPOOffPolicy", ONE_SIDED), ("PPO", Dict(a=ONE_SIDED, b=Discrete(2)))]
)
def test_a_gaussian_begins_at_a_lone_bound_that_excludes_zero(name, actions):
    found = sampled(build(name, actions))[:, :4]
    np.testing.assert_allclose(np.median(found, 0), [7, -30, 0, 0], atol=0.1)
    np.testing.assert_allclose(found.std(0), [0.584, 0.584, 0.584, 1], rtol=0.1)  # half is clipped


def test_weights_from_before_that_act_as_they_did(tmp_path):
    policy, outputs = build("PPO", ONE_SIDED).policy, Tensor(np.float32([[9, -31, 2, 2]]))
    assert policy.to_env(outputs).asnumpy().tolist() == [[16, -61, 2, 2]]
    old = named_state(build("PPO", Box(-np.inf, np.inf, (4,))).policy)
    ms.save_checkpoint([{"name": key, "data": x} for key, x in old.items()], str(tmp_path / "old.ckpt"))
    load_model(policy, tmp_path / "old.ckpt")
    assert policy.to_env(outputs).asnumpy().tolist() == [[9, -31, 2, 2]]


@pytest.mark.parametrize("name", ["DQN", "SQL"])
def test_epsilon_reaches_every_action_however_sure_the_values_are(name):
    trainer = build(name, Discrete(4), exploration_initial_eps=0.2)
    write(trainer.policy.net.last_layer().bias, [0, 1e6, -1e6, 0])
    np.testing.assert_allclose(np.bincount(sampled(trainer)) / ROWS, [0.05, 0.85, 0.05, 0.05], atol=0.03)
