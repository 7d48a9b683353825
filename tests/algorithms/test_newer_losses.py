"""The targets and losses of TD7, TQC, CrossQ, discrete SAC, PQN, Rainbow, Munchausen and RND, run eagerly."""

import copy

import numpy as np
import pytest
from mindspore import nn
from scipy.special import log_softmax, logsumexp, softmax

import msrl
from msrl.algorithms.policy_checkpoints import Assessment
from msrl.algorithms.td7 import average_l1_norm
from msrl.algorithms.tqc import quantile_huber_loss
from msrl.blocks.layers import NoisyDense, RenormalizedDense
from msrl.blocks.random import RandomStream
from msrl.blocks.state import named_state, write
from msrl.errors import UsageError
from tests.algorithms.test_losses import (
    CHOICE,
    LEVERS,
    MASKS,
    ROWS,
    B,
    assert_first_step_follows,
    batch_of,
    build,
    close,
    forward,
    huber,
    learn,
    mlp,
    squashed_sample,
    tensor,
    weights_of,
)


def tensors(batch):
    return {name: tensor(value) for name, value in batch.items()}


def give_constant_outputs(network, outputs):
    write(network.last_layer().weight, np.zeros(network.last_layer().weight.shape))
    write(network.last_layer().bias, outputs)


def test_the_quantile_loss_by_hand():
    # The errors of the quantile at 1/4 are 0.5 and 3, and those of the one at 3/4 are -1.5 and 1.
    by_hand = (0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 1.0 + 0.75 * 0.5) / 4
    close(quantile_huber_loss(tensor([[0.0, 2.0]]), tensor([0.25, 0.75]), tensor([[0.5, 3.0]])), [by_hand])


def test_tqc_drops_the_highest_quantiles_of_the_pool_and_its_actor_climbs_the_mean_of_all():
    trainer = build("TQC", LEVERS, n_quantiles=3, top_quantiles_to_drop_per_net=1, ent_coef=0.3)
    learner, batch, actor = trainer.msrl.learner, batch_of(LEVERS), weights_of(trainer.policy)
    for net, quantiles in zip(learner.critic_target.net.nets, ([1, 9, 8], [4, 2, 3]), strict=True):
        give_constant_outputs(net, quantiles)
    noise = copy.deepcopy(learner.random).normal((2, B, 2)).asnumpy()
    soft = np.array([1, 2, 3, 4]) - 0.3 * squashed_sample(actor, batch["next_obs"], noise[0])[1][:, None]
    targets = batch["reward"][:, None] + batch["discount"][:, None] * soft

    def quantiles(action):
        return np.hstack([forward(net, batch["obs"], action) for net in learner.critics.nets])

    errors = targets[:, :, None] - quantiles(batch["action"])[:, None]
    losses = (abs(np.array([1, 3, 5, 1, 3, 5]) / 6 - (errors < 0)) * huber(errors)).mean((1, 2))
    close(learn(trainer, batch)["loss"], np.mean(losses * batch["weight"]))

    def actor_loss(weights):
        action, log_prob = squashed_sample(weights, batch["obs"], noise[1])
        return np.mean(0.3 * log_prob - quantiles(action).mean(1))

    assert_first_step_follows(learner.actor_optimizer, actor_loss, actor)


def test_renormalisation_by_hand():
    layer = RenormalizedDense(nn.Dense(1, 1, weight_init="ones", bias_init="zeros"), 0.5, 1, training=True)
    x = tensor([[1.0], [5.0]])  # the mean is 3, and the variance 4
    close(layer(x), [[-1], [1]], 1e-3)  # plain BatchNorm, while it warms up
    assert (float(layer.mean), float(layer.variance)) == (1.5, 2.5)
    close(layer(x), (np.array([[1], [5]]) - 1.5) / 2.5**0.5, 1e-3)  # as the running statistics give it
    write(layer.mean, -100), write(layer.variance, 0.01)
    close(layer(x), [[-3 + 5], [3 + 5]], 1e-3)  # r and d at their limits
    layer.uses_twin = False
    write(layer.mean, 1), write(layer.variance, 16)
    close(layer(x), [[0], [1]], 1e-3)
    assert float(layer.mean) == 1


def test_crossq_takes_its_target_from_the_batch_of_both_pairs_and_gives_it_no_gradient():
    trainer, batch = build("CrossQ", LEVERS, critic_net_arch=[3], ent_coef=0.3), batch_of(LEVERS)
    learner, rng = trainer.msrl.learner, np.random.default_rng(2)
    next_action, bonus = rng.uniform(-1, 1, (B, 2)), rng.normal(size=B)
    pairs = np.block([[batch["obs"], batch["action"]], [batch["next_obs"], next_action]])
    weights = [each.asnumpy().astype(float) for each in learner.critics.trainable_params()]

    def values(weights):
        def layer(x, scale, shift, weight, bias):
            return ((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3) * scale + shift) @ weight.T + bias

        return np.hstack([layer(np.tanh(layer(pairs, *w[:4])), *w[4:]) for w in (weights[:8], weights[8:])])

    targets = batch["reward"] + batch["discount"] * (values(weights)[B:].min(1) + bonus)

    def loss_of(weights):
        return np.mean(((values(weights)[:B] - targets[:, None]) ** 2).sum(1) * batch["weight"])

    arguments = tensors(batch), tensor(next_action), tensor(bonus)
    found = learner.critic_optimizer.minimize(learner.joint_loss, *arguments, learning_rate=tensor(0.0))
    close(found["loss"], loss_of(weights))
    for moments in learner.critic_optimizer.moments:  # Adam's first beta is 0.5 here
        write(moments.first, moments.first.asnumpy() / 5)
    assert_first_step_follows(learner.critic_optimizer, loss_of, weights)
    assert not any("target" in key for key in named_state(trainer))


def test_crossq_changes_a_networks_statistics_in_its_own_loss_alone():
    trainer = build("CrossQ", LEVERS, critic_net_arch=[3])
    for _ in range(3):
        learn(trainer, batch_of(LEVERS))
    counts = {key: float(x) for key, x in named_state(trainer).items() if key.endswith(".batches")}
    assert sorted(counts.values()) == [1, 1, 3, 3, 3, 3]


@pytest.mark.parametrize("masked", [False, True])
def test_discrete_sac(masked):
    trainer, batch = build("SAC", CHOICE, masked, ent_coef_init=0.3), batch_of(CHOICE, masked)
    learner, actor = trainer.msrl.learner, weights_of(trainer.policy)
    allowed = MASKS > 0 if masked else np.ones((B, 3), bool)

    def soft_value(weights, critics, obs):
        log_p = log_softmax(np.where(allowed, mlp(weights, obs), -1e9), 1)
        lowest = np.minimum(*(forward(net, obs) for net in critics.nets))
        return (np.exp(log_p) * (lowest - 0.3 * log_p)).sum(1)

    next_value = soft_value(actor, learner.critic_target.net, batch["next_obs"])
    q = np.array([forward(net, batch["obs"])[ROWS, batch["action"]] for net in learner.critics.nets])
    errors = q - batch["reward"] - batch["discount"] * next_value
    values = learn(trainer, batch)
    close(values["loss"], np.mean((errors**2).sum(0) * batch["weight"]))
    assert_first_step_follows(
        learner.actor_optimizer, lambda w: -soft_value(w, learner.critics, batch["obs"]).mean(), actor
    )
    excess = float(values["entropy"]) - 0.3 * np.log(allowed.sum(1)).mean()
    close(values["ent_coef_loss"], np.log(0.3) * excess)


@pytest.mark.parametrize(
    ("name", "actions", "settings", "words"),
    [
        ("SAC", CHOICE, {"target_entropy": -3}, "between 0 and 1.1"),
        ("SAC", CHOICE, {"use_sde": True}, "use_sde is for continuous"),
        ("TQC", LEVERS, {"n_quantiles": 2}, "should be below n_quantiles"),
        ("CrossQ", LEVERS, {"tau": 0.1}, "unknown setting 'tau'"),
        ("PQN", CHOICE, {"cnn_arch": [32, 8, 4]}, r"\[filters, kernel, stride\] for each"),
    ],
)
def test_settings_that_cannot_work_are_refused(name, actions, settings, words):
    with pytest.raises(UsageError, match=words):
        build(name, actions, **settings)


@pytest.mark.parametrize("on", [False, True])
def test_droq_has_dropout_in_its_targets_and_a_delayed_actor(on):
    trainer = build("SAC", LEVERS, critic_dropout_rate=0.5, target_dropout=on, policy_delay=2)
    learner, batch = trainer.msrl.learner, tensors(batch_of(LEVERS))
    one, other = (learner.critic_target.net.lowest(batch["obs"], batch["action"]).asnumpy() for _ in range(2))
    assert (one != other).any() == on
    assert [bool(learn(trainer, batch_of(LEVERS))["actor_loss"][1]) for _ in range(4)] == [False, True] * 2


def test_munchausen_by_hand():
    trainer = build("DQN", CHOICE, munchausen=True, munchausen_temperature=2, munchausen_clip=3)
    learner, batch = trainer.msrl.learner, batch_of(CHOICE)
    give_constant_outputs(learner.target.net.net, 2 * np.log([1, 2, 5]))  # its policy is 1/8, 2/8 and 5/8
    penalty = np.array([-3, 2 * np.log(2 / 8), 2 * np.log(5 / 8)])[batch["action"]]  # the first is clipped
    close(
        learner.targets(tensors(batch)), batch["reward"] + 0.9 * penalty + batch["discount"] * 2 * np.log(8)
    )


@pytest.mark.parametrize("double_q", [False, True])
def test_munchausens_next_value_keeps_to_the_mask(double_q):
    trainer = build("DQN", CHOICE, True, munchausen=True, munchausen_temperature=0.5, double_q=double_q)
    learner, obs = trainer.msrl.learner, batch_of(CHOICE, True)["next_obs"]
    online, target = (
        np.where(MASKS > 0, forward(net, obs), -1e9) for net in (trainer.policy, learner.target)
    )
    log_p = log_softmax(online / 0.5, 1)
    expected = (
        (np.exp(log_p) * (target - 0.5 * log_p)).sum(1) if double_q else 0.5 * logsumexp(target / 0.5, 1)
    )
    close(learner.next_value(tensor(obs)), expected)


def test_pqn_learns_pengs_returns_by_hand():
    trainer = build("PQN", CHOICE, n_steps=3, gamma=0.5, q_lambda=0.25)
    give_constant_outputs(trainer.policy.net, [1, 8, 2])
    rollout = tensors(
        {"reward": [1, 2, 3], "value": [7, 6, 4], "final_value": [0] * 3, "discounted": [0] * 3}
    )
    rollout |= {"terminated": tensor([1, 0, 0]) > 0, "truncated": tensor([0, 0, 0]) > 0}
    last = 3 + 0.5 * 8
    returns = np.array([1, 2 + 0.5 * (0.25 * last + 0.75 * 4), last])
    batch = trainer.credit.batch(rollout, trainer.estimate_advantages(rollout))
    close(batch["return"], returns)
    batch |= {"obs": tensor(np.zeros((3, 4))), "action": tensor(np.int32([0, 2, 1]))}
    close(trainer.msrl.learner.loss(batch)["loss"], 0.5 * np.mean((returns - [1, 2, 8]) ** 2))


def test_a_noisy_layer_by_hand():
    layer = NoisyDense(nn.Dense(4, 2, weight_init="ones", bias_init="zeros"), 0.5)  # its spreads are 1/4
    normal = RandomStream(0, "noise").normal((6,)).asnumpy()
    noise, x = np.sign(normal) * np.sqrt(abs(normal)), np.array([[1.0, 2, 3, 4]])
    close(layer(tensor(x)), [[10, 10]])
    close(layer(tensor(x), RandomStream(0, "noise")), [10 + noise[:2] * (x[0] @ noise[2:] + 1) / 4])


def test_rainbow_has_noise_when_it_explores_and_learns_and_none_when_it_is_greedy():
    trainer, batch = build("Rainbow", CHOICE, n_atoms=5, noisy_std=5), batch_of(CHOICE)
    policy, learner, obs = trainer.policy, trainer.msrl.learner, tensor(batch["obs"])
    random = RandomStream(0, "test")
    assert len({policy.exploit(obs, random).asnumpy().tobytes() for _ in range(5)}) > 1
    assert len({policy.greedy(obs).asnumpy().tobytes() for _ in range(3)}) == 1
    logits = policy.noisy(obs, copy.deepcopy(learner.random)).asnumpy()[ROWS, batch["action"]]
    targets = softmax(np.arange(30.0).reshape(B, 5) % 4, 1)
    values = learner.optimizer.minimize(
        learner.loss, tensors(batch), tensor(targets), learning_rate=tensor(0.1)
    )
    close(values["errors"], -(targets * log_softmax(logits, 1)).sum(1))
    assert policy.net.layers[0].weight_std.asnumpy().std() > 0, "the noise's size is learnt"


def test_the_embeddings_norm_by_hand():
    close(average_l1_norm(tensor([[1.0, -3.0], [0.0, 0.0]])), [[0.5, -1.5], [0, 0]])


def td7_parts():
    def normed(x):
        return x / abs(x).mean(1, keepdims=True)

    def layers(cell, *inputs):
        first, first_bias, second, second_bias = weights_of(cell)
        return np.tanh(np.hstack(inputs) @ first.T + first_bias) @ second.T + second_bias

    def embed(encoder, obs, action):
        zs = normed(layers(encoder.of_state, obs))
        return zs, layers(encoder.of_action, zs, action)

    def head(net, inputs, *embeddings):
        weight, bias = weights_of(net.first)
        return layers(net.layers, normed(np.hstack(inputs) @ weight.T + bias), *embeddings)

    def values(critics, encoder, obs, action):
        zs, zsa = embed(encoder, obs, action)
        return np.hstack([head(net, (obs, action), zsa, zs) for net in critics.nets])

    def act(actor, obs):
        return np.tanh(head(actor.own, (obs,), embed(actor.encoder, obs, obs[:, :2])[0]))

    return embed, values, act


def test_td7():
    settings = {"embedding_dim": 5, "critic_activation": "tanh", "target_policy_noise": 0}
    trainer = build("TD7", LEVERS, **settings, policy_delay=1, target_update_interval=2)
    (embed, values, act), b = td7_parts(), batch_of(LEVERS)
    learner, policy, target = trainer.msrl.learner, trainer.policy, trainer.msrl.learner.actor_target.net
    next_q = values(learner.critic_target.net, target.encoder, b["next_obs"], act(target, b["next_obs"])).min(
        1
    )
    least, most = np.sort(next_q)[[1, -2]]
    write(learner.critic_target.net.least, least), write(learner.critic_target.net.most, most)
    targets = b["reward"] + b["discount"] * next_q.clip(least, most)
    errors = values(learner.critics, policy.fixed.net, b["obs"], b["action"]) - targets[:, None]
    missed = (
        embed(policy.encoder, b["obs"], b["action"])[1] - embed(policy.encoder, b["next_obs"], b["action"])[0]
    )
    action, fixed = act(policy.net, b["obs"]), weights_of(policy.fixed.net)

    found = learn(trainer, b)
    close(found["encoder_loss"], np.mean((missed**2).mean(1) * b["weight"]))
    close(found["loss"], np.mean(huber(errors).sum(1) * b["weight"]))
    close(found["errors"], np.maximum(abs(errors).max(1), 1))
    close(found["actor_loss"][0], -values(learner.critics, policy.fixed.net, b["obs"], action).mean())
    close(learner.critics.most, targets.max())

    learn(trainer, b)  # each copy of the encoder is now a generation younger
    for cell, expected in ((target.encoder, fixed), (policy.fixed.net, weights_of(policy.encoder))):
        assert all(map(np.array_equal, weights_of(cell), expected))
    assert float(learner.critic_target.net.most) == float(learner.critics.most)


def test_a_version_becomes_the_checkpoint_by_its_worst_episode():
    settings = {"checkpoint_episodes": 2, "checkpoint_episodes_from": 100, "learning_starts": 10}
    trainer = build("TD7", LEVERS, embedding_dim=2, policy_checkpoints=True, **settings)
    policy, assess, seen = trainer.policy, Assessment(trainer.settings), []
    marks = [
        net.own.first.last_layer().bias for net in (policy.net, policy.candidate.net, policy.checkpoint.net)
    ]
    write(marks[1], [-1, -1]), write(marks[2], [-2, -2])
    yes = tensor([1]) > 0
    episodes = [(5, 99), (20, -10), (30, -11), (100, -10.5), (110, -12), (120, -10.5), (130, -3), (140, -11)]
    for version, (step, reward) in enumerate(episodes):
        write(marks[0], [version, version])
        ends = {"first": yes, "terminated": yes, "truncated": yes, "reward": tensor([reward])}
        assess(policy, ends, tensor(np.int32(step)))
        seen.append(tuple(int(mark[0]) for mark in marks[1:]))
    # A random episode does not count, and until one does both follow.
    # From step 100 two are needed, and -11 would do at first.
    assert seen == [(0, 0), (1, 1), (2, 1), (2, 1), (4, 1), (4, 1), (6, 4), (7, 4)]


def test_the_bonus_has_its_own_scale_and_value_and_stays_out_of_the_return():
    settings = {"n_steps": 3, "gamma": 0.5, "gae_lambda": 1, "bonus_gamma": 0.8, "bonus_coef": 0.25}
    trainer = build("PPO", CHOICE, exploration_bonus="rnd", **settings)
    rnd, obs = trainer.msrl.learner.rnd, np.vstack([batch_of(CHOICE)["obs"][:3], np.zeros(4)])
    rollout = tensors({"obs": obs[:3], "value": [0, 0, 0]})
    rollout |= {"terminated": tensor([1, 0, 1]) > 0, "truncated": tensor([0, 0, 0]) > 0}
    write(rnd.rewards.discounted, [2])
    x = ((obs - obs[:3].mean(0)) / obs[:3].std(0)).clip(-5, 5)

    def outputs(net):
        first, first_bias, second, second_bias = weights_of(net)
        return np.maximum(x @ first.T + first_bias, 0) @ second.T + second_bias

    novelty, value = ((outputs(rnd.predictor) - outputs(rnd.target)) ** 2).mean(1), outputs(rnd.value)[:, 0]
    sums = [first := 0.8 * 2 + novelty[1], second := 0.8 * first + novelty[2], 0.8 * second + novelty[3]]
    bonus = novelty[1:] / max(np.std(sums), np.mean(sums) / 5)
    returns = np.array([np.polyval([value[3], *bonus[k:][::-1]], 0.8) for k in range(3)])  # past any end

    batch = trainer.credit.batch(
        rollout, trainer.credit.advantages(rollout, tensor([1, 2, 4]), tensor([0] * 3))
    )
    close(batch["return"], [1, 4, 4])
    close(batch["bonus_return"], returns, 1e-3)
    close(batch["advantage"], [1, 4, 4] + 0.25 * (returns - value[:3]), 1e-3)
    close(rnd.loss(batch)["loss"], np.mean(novelty[:3] + (value[:3] - returns) ** 2), 1e-3)


def test_a_fork_of_td7_keeps_its_record_in_the_same_task_and_what_its_weights_mean(tmp_path):
    cfg = {"net_arch": [4], "embedding_dim": 2, "policy_checkpoints": True, "buffer_size": 64}
    agent = msrl.TD7Agent("Pendulum-v1", cfg=cfg, exp_name=tmp_path / "old")
    write(agent.trainer.assessment.record, -7)
    assert float(agent.fork(tmp_path / "seed", seed=5).trainer.assessment.record) == -7
    assert float(agent.fork(tmp_path / "g", cfg={"env_kwargs": {"g": 5}}).trainer.assessment.record) < -1e29
    for name, value in {"critic_activation": "relu", "policy_checkpoints": False}.items():
        with pytest.raises(UsageError, match=f"cannot change what the weights .* mean: {name} is"):
            agent.fork(tmp_path / name, cfg={name: value})
