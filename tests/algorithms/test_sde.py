"""State-dependent exploration: its distribution, and how long its noise is held."""

import numpy as np
import pytest
from mindspore import Tensor
from scipy.stats import norm

from msrl.algorithms import PPOTrainer
from msrl.blocks.state import write
from msrl.blocks.storage.run_record import load_state
from msrl.errors import UsageError
from tests.algorithms.test_every_algorithm import COMMON, CRITIC, PPO, ROOMS, Levers, save

SDE = {"use_sde": True, "sde_sample_freq": 6}


@pytest.fixture(scope="module", params=["PPO", "SAC", "SAC after a warm-up"])
def rig(request, make_rig):
    own = {"PPO": PPO | {"log_std_init": -1.5}, "SAC": CRITIC | {"ent_coef": 0.02, "use_sde_at_warmup": True}}
    own["SAC after a warm-up"] = own["SAC"] | {
        "use_sde_at_warmup": False,
        "learning_starts": 0,
        "gradient_steps": 13,
        "train_freq": 13,
    }
    return make_rig(request.param[:3], Levers, COMMON | own[request.param] | SDE)


def test_the_density_is_that_of_the_noise_over_its_draws():
    policy, rng = PPOTrainer.build(Levers, {"net_arch": [5], **SDE}).policy, np.random.default_rng(0)
    write(policy.actor.log_std, log_std := rng.normal(size=(5, 2)))
    w1, b1, w2, b2 = (parameter.asnumpy() for parameter in policy.actor.net.trainable_params())
    features, draws = np.tanh(w1.T + b1), rng.normal(size=(4, 5, 2)).astype(np.float32)
    mean, spread = features @ w2.T + b2, np.sqrt(features**2 @ np.exp(2 * log_std))
    action = mean + np.einsum("bf,bfd->bd", features, np.exp(log_std) * draws)
    choice = policy.explore(ROOMS, None, {}, Tensor(draws))
    np.testing.assert_allclose(choice["action"].asnumpy(), action, atol=2e-3)
    np.testing.assert_allclose(
        choice["log_prob"].asnumpy(), norm(mean, spread).logpdf(action).sum(1), atol=2e-3
    )
    entropy = policy.distribution.entropy(policy.head(ROOMS)).asnumpy()
    np.testing.assert_allclose(entropy, norm(mean, spread).entropy().sum(1), atol=2e-3)


@pytest.mark.mostly_slow
def test_an_environment_acts_alike_in_one_state_until_the_next_draw(rig):
    rig.start().run(12 * rig.trainer.n_envs)
    table, n_envs = rig.trainer.msrl.buffer.table, rig.trainer.n_envs
    rows = table.read(Tensor(np.arange(12 * n_envs, dtype=np.int32)))
    actions = {}
    for row, (obs, action) in enumerate(zip(rows["obs"].asnumpy(), rows["action"].asnumpy(), strict=True)):
        actions.setdefault((row % n_envs, row // n_envs // 6, obs.argmax()), set()).add(tuple(action))
    assert {len(each) for each in actions.values()} == {1}
    assert len(set().union(*actions.values())) == len(actions)


@pytest.mark.mostly_slow
def test_it_learns_the_best_actions(rig):
    for seed in range(3):
        rig.start(seed).run(rig.trainer.settings.total_steps)
        np.testing.assert_allclose(rig.trainer.policy(ROOMS).asnumpy(), Levers.best, atol=0.4)


def test_it_resumes_exactly_while_a_draw_is_held(rig, tmp_path):
    rig.start().run(600)
    unbroken = rig.learned()
    rig.start().run(299)
    assert rig.state()["held_draws.left"] > 0
    saved = save(rig, tmp_path)
    load_state(rig.start(1).trainer, saved)
    rig.run(600)
    rig.assert_learned(unbroken)


def test_discrete_actions_are_refused():
    with pytest.raises(UsageError, match="use_sde is for continuous actions"):
        PPOTrainer.build("CartPole-v1", SDE)
