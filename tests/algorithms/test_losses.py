"""Each learner's targets, loss and update, against NumPy. The learners run eagerly here."""

import copy

import gymnasium
import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from mindspore import Tensor
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import norm

from msrl import COLLECT, EVAL, INIT, algorithms
from msrl.algorithms.actor_critic import Evaluated
from msrl.algorithms.c51 import project
from msrl.algorithms.soft_policies import squash
from msrl.algorithms.sql import soft_value
from msrl.blocks.state import write
from tests.former_defaults import as_before

B, ROWS = 6, np.arange(6)
MASKS = np.float32([[1, 1, 1], [1, 0, 0], [0, 1, 1], [0, 0, 1], [1, 1, 0], [0, 1, 0]])
CHOICE, CHOICES, LEVERS = Discrete(3), MultiDiscrete([2, 3]), Box(-2, 2, (2,))
NOW = {"learning_rate": Tensor(0.01, ms.float32), "clip_range": Tensor(0.2, ms.float32)}


class Spaces(gymnasium.Env):
    observation_space = Box(-9, 9, (4,))

    def __init__(self, actions, masked):
        self.action_space, self.info = actions, {"action_mask": np.ones(3, np.int8)} if masked else {}

    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.float32), self.info


def build(name, actions, masked=False, **settings):
    """A trainer in which every network, targets too, has large weights of its own."""
    settings = as_before(name, {"net_arch": [8], "activation": "tanh", "n_envs": 1} | settings)
    trainer = algorithms.trainer_class(name).build(lambda: Spaces(actions, masked), settings)
    rng = np.random.default_rng(0)
    for key, parameter in trainer.parameters_and_names():
        if key.endswith(("weight", "bias", "log_std")):
            write(parameter, rng.normal(0, 0.5, parameter.shape))
    return trainer


def batch_of(actions, masked=False):
    rng = np.random.default_rng(1)
    names = {"obs": (B, 4), "next_obs": (B, 4), "reward": B, "advantage": B, "return": B}
    batch = {name: rng.normal(0, 1.5, shape) for name, shape in names.items()}
    batch |= {"discount": np.array([0.9, 0.9, 0.81, 0.9, 0.9, 0.0]), "weight": rng.uniform(0.2, 1, B)}
    batch["action"] = {
        Discrete: np.int32([1, 0, 2, 2, 0, 1]),
        MultiDiscrete: rng.integers([2, 3], size=(B, 2), dtype=np.int32),
        Box: rng.uniform(-1, 1, (B, 2)),
    }[type(actions)]
    if masked:
        batch["obs"], batch["next_obs"] = (np.hstack([batch[key], MASKS]) for key in ("obs", "next_obs"))
    return batch


def tensor(array):
    array = np.asarray(array)
    return Tensor(array if array.dtype == np.int32 else array.astype(np.float32))


def learn(trainer, batch):
    return trainer.msrl.agent_learn({name: tensor(value) for name, value in batch.items()}, NOW)


def weights_of(network):
    return [parameter.asnumpy().astype(np.float64) for parameter in network.get_parameters()]


def mlp(weights, obs, *action):
    first, first_bias, second, second_bias = weights
    return np.tanh(np.hstack([obs[:, :4], *action]) @ first.T + first_bias) @ second.T + second_bias


def forward(network, obs, *action):
    return mlp(weights_of(network), obs, *action)


def close(found, expected, tolerance=1e-4):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found.asnumpy(), expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_first_step_follows(optimizer, loss_of, weights):
    """After one step, Adam's first moment is a tenth of the gradient: compare it with finite differences."""
    for weight, moments in zip(weights, optimizer.moments, strict=True):
        gradient = np.zeros_like(weight)
        for index in np.ndindex(weight.shape):
            for sign in (1, -1):
                weight[index] += sign * 1e-6
                gradient[index] += sign * loss_of(weights) / 2e-6
                weight[index] -= sign * 1e-6
        close(moments.first * 10, gradient, 1e-3)


def huber(error):
    return np.where(np.abs(error) <= 1, error**2 / 2, np.abs(error) - 0.5)


def duel(out):
    return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "masked", "settings"),
    [
        ("DQN", False, {}),
        ("DQN", False, {"double_q": True}),
        ("DQN", False, {"dueling": True}),
        ("DQN", True, {}),
        ("DQN", True, {"double_q": True, "dueling": True}),
        ("SQL", False, {"alpha": 0.7}),
        ("SQL", True, {"alpha": 0.7}),
    ],
)
def test_q_learning(name, masked, settings):
    trainer, batch = build(name, CHOICE, masked, max_grad_norm=None, **settings), batch_of(CHOICE, masked)
    learner, head = trainer.msrl.learner, duel if settings.get("dueling") else np.asarray
    online, target = (
        np.where(MASKS > 0 if masked else True, head(forward(net, batch["next_obs"])), -np.inf)
        for net in (trainer.policy, learner.target)
    )
    assert (online.argmax(1) != target.argmax(1))[:-1].any()
    value = target[ROWS, online.argmax(1)] if settings.get("double_q") else target.max(1)
    if name == "SQL":
        value = 0.7 * logsumexp(target / 0.7, 1)
    weights = weights_of(trainer.policy)

    def errors_of(weights):
        q = head(mlp(weights, batch["obs"]))[ROWS, batch["action"]]
        return q - batch["reward"] - batch["discount"] * value

    def loss_of(weights):
        return np.mean(batch["weight"] * huber(errors_of(weights)))

    values = learn(trainer, batch)
    close(values["errors"], errors_of(weights))
    close(values["loss"], loss_of(weights))
    assert_first_step_follows(learner.optimizer, loss_of, weights)


def test_the_soft_value_does_not_overflow():
    close(soft_value(tensor([[500, 499.99, -1e9], [-500, -500, -600]]), 0.01), [500.0031, -499.9931], 1e-6)


def test_soft_q_learning_collects_by_softmax():
    policy = build("SQL", CHOICE, alpha=0.7).policy
    obs = batch_of(CHOICE)["obs"][:1]
    actions = policy.exploit(tensor(obs.repeat(20_000, 0)), build("SQL", CHOICE).msrl.actor.random)
    shares = np.bincount(actions.asnumpy()) / 20_000
    np.testing.assert_allclose(shares, softmax(forward(policy, obs)[0] / 0.7), atol=0.015)


def projected(probabilities, returns, atoms):
    """By the two neighbours of each return."""
    result = np.zeros_like(probabilities)
    for (row, i), mass in np.ndenumerate(probabilities):
        position = np.interp(returns[row, i], atoms, np.arange(len(atoms)))
        below = min(int(position), len(atoms) - 2)
        result[row, below : below + 2] += mass * np.array([below + 1 - position, position - below])
    return result


def test_the_projection_keeps_its_mass_on_an_atom_and_beyond_the_ends():
    returns = [[-1, 0, 1], [1, 1, 1], [-7, 0.25, 7], [0, 0, 0]]
    expected = [[0.2, 0.3, 0.5], [0, 0, 1], [0.2, 0.225, 0.575], [0, 1, 0]]
    close(project(tensor([[0.2, 0.3, 0.5]] * 4), tensor(returns), -1.0, 1.0), expected, 1e-6)


@pytest.mark.parametrize("options", [False, True], ids=["plain", "double-dueling-masked"])
def test_c51(options):
    atoms, batch = np.linspace(-2, 2, 5), batch_of(CHOICE, options)
    settings = {"double_q": options, "dueling": options, "max_grad_norm": None}
    trainer = build("C51", CHOICE, options, n_atoms=5, v_min=-2, v_max=2, **settings)
    learner, weights = trainer.msrl.learner, weights_of(trainer.policy)

    def logits(weights, obs):
        return (duel if options else np.asarray)(mlp(weights, obs).reshape(B, -1, 5))

    online, target = (softmax(logits(w, batch["next_obs"]), 2) for w in (weights, weights_of(learner.target)))
    action = (np.where(MASKS, online @ atoms, -np.inf) if options else target @ atoms).argmax(1)
    returns = batch["reward"][:, None] + batch["discount"][:, None] * atoms
    goal = projected(target[ROWS, action], returns, atoms)

    def errors_of(weights):
        return -(goal * log_softmax(logits(weights, batch["obs"])[ROWS, batch["action"]], 1)).sum(1)

    def loss_of(weights):
        return np.mean(batch["weight"] * errors_of(weights))

    values = learn(trainer, batch)
    close(values["errors"], errors_of(weights))
    close(values["loss"], loss_of(weights))
    assert_first_step_follows(learner.optimizer, loss_of, weights)


@pytest.mark.parametrize(
    ("name", "actions", "masked"),
    [
        ("PG", CHOICE, True),
        ("PG", LEVERS, False),
        ("A2C", CHOICE, False),
        ("A2C", CHOICES, False),
        ("PPO", CHOICE, True),
        ("PPO", CHOICES, False),
        ("PPO", LEVERS, False),
        ("PPOOffPolicy", CHOICE, False),
        ("PPOOffPolicy", LEVERS, False),
    ],
)
def test_policy_gradients(name, actions, masked):
    trainer = build(name, actions, masked, ent_coef=0.3, vf_coef=0.7, max_grad_norm=None)
    batch, weights = batch_of(actions, masked), weights_of(trainer.policy)

    def log_prob_and_entropy(weights):
        head = mlp(weights[-8:-4], batch["obs"])
        if actions is LEVERS:
            normal = norm(head, np.exp(weights[0]))
            return normal.logpdf(batch["action"]).sum(1), normal.entropy().sum(1)
        head = np.where(MASKS, head, -1e4) if masked else head
        parts = [log_softmax(part, 1) for part in (np.split(head, [2], 1) if actions is CHOICES else [head])]
        chosen = batch["action"].reshape(B, -1).T
        log_prob = sum(part[ROWS, action] for part, action in zip(parts, chosen, strict=True))
        return log_prob, -sum((np.exp(part) * part).sum(1) for part in parts)

    batch["log_prob"] = log_prob_and_entropy(weights)[0] + [0.5, -0.5, 0.1, -0.4, 0.4, -0.1]
    returns, advantage = batch["return"], batch["advantage"]
    if name == "PPOOffPolicy":
        returns = batch["reward"] + batch["discount"] * mlp(weights[-4:], batch["next_obs"])[:, 0]
        advantage = returns - mlp(weights[-4:], batch["obs"])[:, 0]
    if name != "A2C":
        advantage = (advantage - advantage.mean()) / advantage.std(ddof=1)

    def loss_of(weights):
        log_prob, entropy = log_prob_and_entropy(weights)
        ratio = np.exp(log_prob - batch["log_prob"])
        clipped = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        gain = clipped if name.startswith("PPO") else log_prob * advantage
        value_loss = (mlp(weights[-4:], batch["obs"])[:, 0] - returns) ** 2
        return np.mean(batch["weight"] * (0.7 * value_loss - gain - 0.3 * entropy))

    close(learn(trainer, batch)["loss"], loss_of(weights))
    assert_first_step_follows(trainer.msrl.learner.optimizer, loss_of, weights)


def test_the_clipped_loss_has_no_gradient_beyond_its_bound_and_no_nan():
    log_ratio = np.array([*np.log([1.5, 0.5, 1.1, 1.5, 0.5, 0.9, 1.5]), 200])
    advantage = np.array([2, 2, 2, -2, -2, -2, 0, 2])

    learner, zeros = build("PPO", CHOICE).msrl.learner, tensor(np.zeros(8))
    batch = {"log_prob": zeros, "return": zeros, "weight": zeros + 8}

    def total(log_prob):
        learner.policy.evaluate_actions = lambda _: Evaluated(log_prob, zeros, zeros, None)
        return learner.loss(batch, tensor(advantage), NOW)["loss"]

    loss, gradient = ms.value_and_grad(total)(tensor(log_ratio))
    close(loss, -2.4 - 1 - 2.2 + 3 + 1.6 + 1.8 - 2.4)
    close(gradient, [0, -1, -2.2, 3, 0, 1.8, 0, 0])


@pytest.mark.parametrize("name", ["PG", "PPO", "PPOOffPolicy"])
def test_a_batch_of_one_gives_no_nan(name):
    trainer = build(name, CHOICE)
    learn(trainer, {key: value[:1] for key, value in (batch_of(CHOICE) | {"log_prob": -np.ones(B)}).items()})
    assert all(np.isfinite(weight).all() for weight in weights_of(trainer.policy))
    assert trainer.msrl.learner.optimizer.moments[3].first.asnumpy().any(), "the policy still learns"


def check_critics(trainer, batch, next_value):
    """Make an update, and check the critics' part of it. `next_value` is from before."""
    learner, weights = trainer.msrl.learner, weights_of(trainer.msrl.learner.critics)
    targets = batch["reward"] + batch["discount"] * next_value

    def errors_of(weights):
        nets = [weights[i : i + 4] for i in range(0, len(weights), 4)]
        return np.array([mlp(net, batch["obs"], batch["action"])[:, 0] - targets for net in nets])

    def loss_of(weights):
        return np.mean(batch["weight"] * (errors_of(weights) ** 2).sum(0))

    values = learn(trainer, batch)
    close(values["loss"], loss_of(weights))
    close(values["errors"], errors_of(weights)[0])
    assert_first_step_follows(learner.critic_optimizer, loss_of, weights)


def lowest(critics, obs, action):
    return np.min([forward(net, obs, action)[:, 0] for net in critics.nets], 0)


def assert_moved_a_quarter(target, before):
    for now, old, source in zip(target.copies, before, target.sources, strict=True):
        close(now, 0.75 * old + 0.25 * source.asnumpy(), 1e-6)


@pytest.mark.parametrize("name", ["DDPG", "TD3"])
def test_deterministic_policy_gradients(name):
    td3 = {"policy_delay": 1, "target_policy_noise": 0.6, "target_noise_clip": 0.5} if name == "TD3" else {}
    trainer, batch = build(name, LEVERS, tau=0.25, **td3), batch_of(LEVERS)
    learner, actor = trainer.msrl.learner, weights_of(trainer.policy)
    targets = {target: weights_of(target) for target in (learner.actor_target, learner.critic_target)}
    action = np.tanh(forward(learner.actor_target, batch["next_obs"]))
    if td3:
        noise = copy.deepcopy(learner.random).normal((B, 2)).asnumpy()
        action = (action + (0.6 * noise).clip(-0.5, 0.5)).clip(-1, 1)
    check_critics(trainer, batch, lowest(learner.critic_target.net, batch["next_obs"], action))

    def actor_loss(weights):
        return -forward(learner.critics.nets[0], batch["obs"], np.tanh(mlp(weights, batch["obs"]))).mean()

    assert_first_step_follows(learner.actor_optimizer, actor_loss, actor)
    for target, before in targets.items():
        assert_moved_a_quarter(target, before)


def test_td3_draws_target_noise_for_each_sample():
    learner = build("TD3", LEVERS).msrl.learner
    for parameter in learner.actor_target.copies:
        write(parameter, np.zeros(parameter.shape))
    noise = learner.next_action(tensor(np.zeros((20_000, 4)))).asnumpy()
    np.testing.assert_allclose(noise.std(0), 0.198, atol=0.005)  # 0.2, less what the limit takes
    assert (noise.min(), noise.max()) == (-0.5, 0.5) and abs(np.corrcoef(noise.T)[0, 1]) < 0.03


def test_td3_delays_the_actor_and_both_targets():
    trainer = build("TD3", LEVERS, policy_delay=3)
    learner = trainer.msrl.learner
    networks = (learner.critics, trainer.policy, learner.actor_target, learner.critic_target)
    for update in range(1, 7):
        before = [weights_of(network)[0] for network in networks]
        learn(trainer, batch_of(LEVERS))
        moved = [(weights_of(net)[0] != old).any() for net, old in zip(networks, before, strict=True)]
        assert moved == [True] + [update % 3 == 0] * 3


def squashed_sample(weights, obs, noise):
    mean, log_std = np.split(mlp(weights, obs), 2, 1)
    std = np.exp(log_std.clip(-20, 2))
    x = mean + std * noise
    return np.tanh(x), (norm.logpdf(x, mean, std) + 2 * np.log(np.cosh(x))).sum(1)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("settings", "direction"),
    [
        ({"ent_coef_init": 0.3, "target_entropy": 5}, 1),
        ({"ent_coef_init": 0.3, "target_entropy": -50}, -1),
        ({"ent_coef": 0.3}, 0),
    ],
    ids=["too little entropy", "too much", "fixed"],
)
def test_sac(settings, direction):
    trainer, batch = build("SAC", LEVERS, tau=0.25, **settings), batch_of(LEVERS)
    learner, actor = trainer.msrl.learner, weights_of(trainer.policy)
    noise, before = (
        copy.deepcopy(learner.random).normal((2, B, 2)).asnumpy(),
        weights_of(learner.critic_target),
    )
    action, log_prob = squashed_sample(actor, batch["next_obs"], noise[0])
    check_critics(
        trainer, batch, lowest(learner.critic_target.net, batch["next_obs"], action) - 0.3 * log_prob
    )

    def actor_loss(weights):
        action, log_prob = squashed_sample(weights, batch["obs"], noise[1])
        return np.mean(0.3 * log_prob - lowest(learner.critics, batch["obs"], action))

    assert_first_step_follows(learner.actor_optimizer, actor_loss, actor)
    assert_moved_a_quarter(learner.critic_target, before)
    close(learner.log_temperature, [np.log(0.3) + 0.01 * direction], 1e-5)


def test_the_squashed_density_integrates_to_one_and_is_finite_in_the_tails():
    noise = np.linspace(-6, 6, 4001)[:, None]
    action, log_density = squash(tensor(noise * 0 + 0.4), tensor(noise * 0 - 0.3), tensor(noise))
    assert np.trapz(np.exp(log_density.asnumpy()), action.asnumpy()[:, 0]) == pytest.approx(1, abs=1e-3)
    far = squash(tensor([[-60.0]]), tensor([[0.0]]), tensor([[0.0]]))[1]
    close(far, [norm.logpdf(0) + 120 - np.log(4)])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["DQN", "C51", "SQL", "PG", "A2C", "PPO", "PPOOffPolicy", "Rainbow", "SAC"])
def test_no_phase_chooses_a_forbidden_action(name):
    trainer = build(name, CHOICE, True)
    obs = np.tile(batch_of(CHOICE, True)["obs"], (300, 1))
    for steps in (0, 10**6):  # all exploration, and almost none
        write(trainer.msrl.actor.commander.steps, steps)
        for phase in (INIT, COLLECT, EVAL):
            action = trainer.msrl.agent_act(phase, tensor(obs))["action"].asnumpy()
            assert obs[np.arange(len(obs)), 4 + action].all()


def test_epsilon_is_the_chance_of_a_random_action():
    trainer = build("DQN", CHOICE, total_steps=1000, exploration_fraction=1, exploration_final_eps=0.2)
    obs = tensor(np.ones((20_000, 4)))
    write(trainer.msrl.actor.commander.steps, 500)
    actions = trainer.msrl.agent_act(COLLECT, obs)["action"].asnumpy()
    expected = 0.6 / 3 + 0.4 * (np.arange(3) == trainer.policy(obs).asnumpy()[0])
    np.testing.assert_allclose(np.bincount(actions) / 20_000, expected, atol=0.015)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("PPO", {"clip_range_final": 0.1}, {"clip_range": 0.175}),
        ("TD3", {"action_noise": 0.4, "action_noise_final": 0}, {"action_noise": 0.3, "beta": 0.55}),
        ("DQN", {"exploration_fraction": 0.5, "exploration_schedule": "exponential"}, {"epsilon": 0.145}),
    ],
)
def test_settings_become_schedules(name, settings, expected):
    rates = {"total_steps": 400, "learning_rate": 0.8, "learning_rate_final": 0}
    commander = build(name, CHOICE if name == "DQN" else LEVERS, **settings, **rates).msrl.actor.commander
    write(commander.steps, 100)
    for key, value in (expected | {"learning_rate": 0.6}).items():
        close(commander()[key], value)
