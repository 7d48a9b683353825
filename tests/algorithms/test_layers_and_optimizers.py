"""LayerNorm, dropout, a critic's own layers, Adam's betas and weight decay."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mindspore import Parameter, Tensor, nn

import msrl
from msrl.algorithms import A2CTrainer, DQNTrainer, PPOTrainer, SACTrainer
from msrl.blocks.optimizers import Adam, RMSprop
from msrl.blocks.state import named_state
from msrl.errors import UsageError

ONES = Tensor(np.ones((500, 3), np.float32))
SMALL = {"net_arch": [8], "learning_starts": 10, "batch_size": 8, "eval_episodes": 1}
DROQ = SMALL | {"critic_net_arch": [6, 5], "critic_layer_norm": True, "critic_dropout_rate": 0.2}


def shapes(network):
    return [each.shape for each in network.trainable_params()]


def test_adam_with_other_betas_and_weight_decay_is_adamw():
    weight = Parameter(np.float32([1, -2]))
    optimizer = Adam([weight], betas=(0.5, 0.9), weight_decay=0.3)
    expected, first, second = np.array([1.0, -2.0]), 0.0, 0.0
    for step, gradient in enumerate(np.float32([[1, 3], [-2, 0.5], [0.1, 4]]), 1):
        optimizer((Tensor(gradient),), Tensor(np.float32(0.1)))
        first, second = 0.5 * first + 0.5 * gradient, 0.9 * second + 0.1 * gradient**2
        expected = 0.97 * expected - 0.1 * first / (1 - 0.5**step) / np.sqrt(second / (1 - 0.9**step))
    np.testing.assert_allclose(weight.asnumpy(), expected, rtol=1e-5)


def test_the_settings_reach_each_networks_optimizer_and_not_the_temperature():
    learner = SACTrainer.build("Pendulum-v1", {"adam_beta1": 0.5, "weight_decay": 0.25}).msrl.learner
    for optimizer in (learner.actor_optimizer, learner.critic_optimizer):
        assert (float(optimizer.beta1), float(optimizer.weight_decay)) == (0.5, 0.25)
    assert learner.temperature_optimizer.weight_decay is None
    optimizer = A2CTrainer.build(
        "CartPole-v1", {"optimizer": "rmsprop", "weight_decay": 0.25}
    ).msrl.learner.optimizer
    assert isinstance(optimizer, RMSprop) and float(optimizer.weight_decay) == 0.25
    with pytest.raises(UsageError, match="are for adam"):
        A2CTrainer.build("CartPole-v1", {"optimizer": "rmsprop", "adam_beta1": 0.5})


def test_layer_norm_comes_before_the_activation():
    net = DQNTrainer.build("CartPole-v1", {"net_arch": [8], "layer_norm": True}).policy.net
    w1, b1, _, _, w2, b2 = (each.asnumpy() for each in net.trainable_params())
    obs = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    hidden = obs @ w1.T + b1
    hidden = (hidden - hidden.mean(1, keepdims=True)) / np.sqrt(hidden.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(net(Tensor(obs)).asnumpy(), hidden.clip(0) @ w2.T + b2, atol=1e-5)


def test_critics_have_their_own_layers_and_drop_units_only_in_their_own_loss():
    trainer = SACTrainer.build("Pendulum-v1", DROQ)
    learner = trainer.msrl.learner
    assert shapes(trainer.policy) == [(8, 3), (8,), (2, 8), (2,)]
    assert shapes(learner.critics.nets[1]) == [(6, 4), *[(6,)] * 3, (5, 6), *[(5,)] * 3, (1, 5), (1,)]
    noisy, *steady = (
        critics(ONES, ONES[:, :1])[0].asnumpy()
        for critics in (learner.critics, learner.steady_critics, learner.critic_target.net)
    )
    assert noisy.std() > 0.01 and np.ptp(steady) < 1e-6


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_a_policy_acts_without_dropout_and_learns_with_it(recurrent):
    trainer = PPOTrainer.build("Pendulum-v1", {"dropout_rate": 0.5, "recurrent": recurrent})
    state = trainer.policy.greedy_state(500).memory()
    acting, learning = (
        each.value(ONES, *state).asnumpy() for each in (trainer.policy, trainer.msrl.learner.policy)
    )
    assert np.ptp(acting) < 1e-6 and learning.std() > 0.001


class Screen(gymnasium.Env):
    observation_space, action_space = Box(0, 255, (8, 8, 1), np.uint8), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros((8, 8, 1), np.uint8), {}


@pytest.mark.parametrize(("critic", "shared"), [([8, 3], 8), ([5], 4)])
def test_a_first_layer_is_shared_only_if_both_sides_have_it(critic, shared):
    settings = {"net_arch": [8], "critic_net_arch": critic, "layer_norm": True, "n_envs": 1}
    policy = PPOTrainer.build(Screen, settings | {"share_features_extractor": True}).policy
    of_actor, of_critic = ({*map(id, net.trainable_params())} for net in (policy.actor, policy.critic))
    assert len(of_actor & of_critic) == shared
    obs = Tensor(np.random.default_rng(0).integers(256, size=(3, 1, 8, 8), dtype=np.uint8))
    np.testing.assert_allclose(
        policy.head_and_value(obs)[1].asnumpy(), policy.value(obs).asnumpy(), atol=1e-6
    )


@pytest.mark.slow
def test_such_a_run_resumes_exactly_forks_and_is_exported(tmp_path):
    def state(agent):
        return {
            key: value.asnumpy().tobytes() for key, value in named_state(agent.trainer.msrl.learner).items()
        }

    cfg = DROQ | {"layer_norm": True, "dropout_rate": 0.1, "weight_decay": 0.01}
    with msrl.SACAgent("Pendulum-v1", cfg=cfg, exp_name=tmp_path / "whole") as whole:
        whole.train(400, progress=False)
        with msrl.SACAgent("Pendulum-v1", cfg=cfg, exp_name=tmp_path / "halves") as half:
            half.train(200, progress=False)
        with msrl.load(tmp_path / "halves") as resumed:
            resumed.train(400, progress=False)
            assert state(resumed) == state(whole)
        assert whole.export().stat().st_size and whole.export(tmp_path / "policy.mindir").stat().st_size
        with whole.fork(tmp_path / "plain", {"dropout_rate": 0, "critic_dropout_rate": 0}) as plain:
            plain.train(420, progress=False)
            with plain.fork(tmp_path / "again", {"dropout_rate": 0.2}) as again:
                assert again.train(440, progress=False).steps == 440
        with pytest.raises(UsageError, match="layer_norm"):
            whole.fork(tmp_path / "other", {"layer_norm": False})


def test_a_setting_that_no_optimizer_takes_is_refused():
    class Learner(DQNTrainer.learner_class):
        def __init__(self, policy, setup):
            super().__init__(policy, setup)
            self.optimizer = Adam(policy.trainable_params())

    with pytest.raises(UsageError, match=r"weight_decay is set.*setup\.adam"):
        type("Own", (DQNTrainer,), {"learner_class": Learner}).build("CartPole-v1", {"weight_decay": 0.1})


@pytest.mark.parametrize(
    ("settings", "role"),
    [
        ({"layer_norm": True, "net_arch": []}, None),
        ({"critic_dropout_rate": 0.1}, "critic"),
        ({"critic_net_arch": [4]}, "critic"),
    ],
)
def test_a_setting_for_layers_that_do_not_exist_is_refused(settings, role):
    with pytest.raises(UsageError, match=f"{next(iter(settings))} is for the built-in hidden layers"):
        PPOTrainer.build("CartPole-v1", settings, model=role and {role: nn.Dense(4, 1)})
    assert PPOTrainer.build("CartPole-v1", {"layer_norm": True}, model={"critic": nn.Dense(4, 1)})
