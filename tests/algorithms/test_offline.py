"""Learning from datasets: reading them, the losses, and runs that resume without storing them."""

import json
import shutil

import gymnasium
import h5py
import minari
import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from mindspore import Tensor
from scipy.special import log_softmax, logsumexp
from scipy.stats import norm

import msrl
from msrl.agent.export.onnx_model import outputs_of
from msrl.algorithms import BCTrainer, CQLTrainer, DQNTrainer, IQLTrainer, PPOTrainer, SACTrainer
from msrl.blocks.state import named_state
from msrl.cli.curves import plot
from msrl.errors import UsageError
from tests.algorithms.test_every_algorithm import GAMMA, REWARDS, ROOMS, VALUES, Levers, OneChoice
from tests.datasets import store


def corridor(folder, kind, scale=1):
    """Most actions are one bad habit. A quarter are the best, and a quarter are random."""
    rng, space, episodes = np.random.default_rng(0), kind.action_space, []
    space.seed(1)
    for start in np.arange(400) % 4:
        rooms, actions = np.arange(start, min(start + 2, 4)), []
        for best in kind.best[rooms]:
            habit = (best + 1) % 3 if kind is OneChoice else np.clip(best + 1.5, space.low, space.high)
            actions.append([habit, habit, best, space.sample()][rng.integers(4)])
        miss = np.reshape(actions - kind.best[rooms], (len(rooms), -1))
        penalty = (0.5 * (miss != 0) if kind is OneChoice else 0.25 * miss**2).sum(1)
        obs = np.append(rooms, min(rooms[-1] + 1, 3))
        episodes.append(
            (obs, np.array(actions, space.dtype), scale * (REWARDS[rooms] - penalty), rooms[-1] == 3)
        )
    return store(folder, Discrete(4), space, episodes)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {kind: corridor(tmp_path_factory.mktemp("data"), kind) for kind in (OneChoice, Levers)}


SMALL = {"gamma": GAMMA, "net_arch": [32], "batch_size": 64, "total_steps": 4000}
SMALL |= {"learning_rate": 0.005, "learning_rate_final": 0}
CASES = {
    "BC": (Levers, {}),
    "BC-discrete": (OneChoice, {}),
    "IQL": (Levers, {"tau": 0.05, "expectile": 0.95, "weight_temp": 5}),
    "CQL": (Levers, {"tau": 0.05, "conservative_weight": 0.01, "n_action_samples": 2, "ent_coef": 0.01}),
    "CQL-discrete": (OneChoice, {"tau": 0.05, "conservative_weight": 0.01}),
}


@pytest.fixture(scope="module")
def rig_of(make_rig, data):
    rigs = {}

    def get(case):
        if case not in rigs:
            env, settings = CASES[case]
            rigs[case] = make_rig(case.split("-")[0], env, SMALL | settings | {"dataset": data[env]})
        return rigs[case]

    return get


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_cloning_takes_the_habit_and_the_others_find_the_best_actions(rig_of, case):
    rig, env = rig_of(case), CASES[case][0]
    for seed in range(3):
        calls = rig.start(seed).run(4000)
        assert calls[-1, -1] == 4000 and rig.trainer.engine_used == "native"
        actions = rig.trainer.policy(ROOMS).asnumpy()
        if case == "BC-discrete":
            assert actions.tolist() == ((env.best + 1) % 3).tolist()
        elif case == "BC":
            space = env.action_space
            mean = (
                np.clip(env.best + 1.5, space.low, space.high) / 2
                + env.best / 4
                + (space.low + space.high) / 8
            )
            np.testing.assert_allclose(actions, mean, atol=0.2)
        else:
            np.testing.assert_allclose(actions, env.best, atol=0.4)
            values = values_of(rig.trainer) / float(rig.trainer.learning_rewards.moments.factor)
            np.testing.assert_allclose(values, VALUES, atol=0.15)  # no time limit is an end


def values_of(trainer):
    if hasattr(trainer.policy, "q_values"):
        return trainer.policy.q_values(ROOMS).asnumpy().max(1)
    return trainer.msrl.learner.critics.lowest(ROOMS, trainer.policy.greedy(ROOMS)).asnumpy()


def forward(net, obs, *action):
    """A Network of one hidden layer, in NumPy."""
    w1, b1, w2, b2 = (p.asnumpy().astype(float) for key, p in named_state(net).items() if "layers" in key)
    moments = net.normalizer.moments
    x = np.hstack([(obs - moments.mean.asnumpy()) / np.sqrt(moments.variance.asnumpy()), *action])
    return np.maximum(x @ w1.T + b1, 0) @ w2.T + b2


def learner_and_batch(rig):
    rig.start().run(30)
    batch = rig.trainer.msrl.buffer.sample()
    return rig.trainer.msrl.learner, batch, {name: value.asnumpy() for name, value in batch.items()}


RATE = {"learning_rate": Tensor(0.0, ms.float32)}


def assert_values(found, **expected):
    assert {name: float(found[name].mean()) for name in expected} == pytest.approx(
        expected, rel=1e-3, abs=1e-4
    )


def log_density(policy, b):
    spread = np.exp(policy.distribution.log_std.asnumpy())
    return norm(forward(policy.net, b["obs"]), spread).logpdf(b["action"]).sum(1)


def test_the_losses_of_bc(rig_of):
    learner, batch, b = learner_and_batch(rig_of("BC"))
    assert_values(learner.learn(batch, RATE), loss=-log_density(learner.policy, b).mean())
    learner, batch, b = learner_and_batch(rig_of("BC-discrete"))
    log_p = log_softmax(forward(learner.policy.net, b["obs"]), 1)
    assert_values(learner.learn(batch, RATE), loss=-log_p[np.arange(64), b["action"]].mean())


def test_the_losses_of_iql(rig_of):
    learner, batch, b = learner_and_batch(rig_of("IQL"))
    q, slow = (
        np.hstack([forward(net, b["obs"], b["action"]) for net in critics.nets])
        for critics in (learner.critics, learner.critic_target.net)
    )
    gap = slow.min(1) - forward(learner.value, b["obs"])[:, 0]
    target = b["reward"] + b["discount"] * forward(learner.value, b["next_obs"])[:, 0]
    assert_values(
        learner.learn(batch, RATE),
        critic_loss=((q - target[:, None]) ** 2).sum(1).mean(),
        value_loss=(np.where(gap > 0, 0.95, 0.05) * gap**2).mean(),
        actor_loss=-(
            np.minimum(np.exp(5 * (gap - gap.mean()) / gap.std(ddof=1)), 100) * log_density(learner.policy, b)
        ).mean(),
    )


def test_the_loss_of_discrete_cql(rig_of):
    learner, batch, b = learner_and_batch(rig_of("CQL-discrete"))
    q, rows = forward(learner.policy.net, b["obs"]), np.arange(64)
    best = forward(learner.policy.net, b["next_obs"]).argmax(1)
    target = b["reward"] + b["discount"] * forward(learner.target.net.net, b["next_obs"])[rows, best]
    error, penalty = (
        np.abs(q[rows, b["action"]] - target),
        (0.005 * logsumexp(q / 0.005, 1) - q[rows, b["action"]]).mean(),
    )
    loss = np.where(error < 1, error**2 / 2, error - 0.5).mean() + 0.01 * penalty
    assert_values(learner.learn(batch, RATE), loss=loss, conservative_loss=penalty)


def test_the_loss_of_continuous_cql(rig_of):
    learner, batch, b = learner_and_batch(rig_of("CQL"))
    proposals = learner.proposals(batch)
    actions, densities = proposals["proposed"].asnumpy(), proposals["log_density"].asnumpy()
    actions = actions.reshape(6, 64, 2).astype(float)
    for k, obs in enumerate([b["obs"], b["next_obs"]] * 2):
        mean, log_std = np.split(forward(learner.policy.net, obs), 2, 1)
        expected = norm(mean, np.exp(log_std)).logpdf(np.arctanh(actions[k])) - np.log(1 - actions[k] ** 2)
        np.testing.assert_allclose(densities[k], expected.sum(1), atol=0.05)
    np.testing.assert_allclose(densities[4:], np.log(1 / 4), rtol=1e-5)
    expected = 0.0
    for net in learner.critics.nets:
        seen = forward(net, b["obs"], b["action"])[:, 0]
        unseen = np.stack([forward(net, b["obs"], action)[:, 0] for action in actions])
        scores = np.vstack([unseen / 0.005 - densities, seen / 0.005 - np.log(1 / 4)])
        expected += ((seen - b["reward"]) ** 2 + 0.01 * (0.005 * logsumexp(scores, 0, 1 / 6) - seen)).mean()
    assert float(learner.critic_loss(batch | proposals, batch["reward"])["loss"]) == pytest.approx(
        expected, rel=1e-3
    )


def test_cqls_actor_is_drawn_to_the_logged_actions_that_beat_its_own(rig_of):
    learner, batch, b = learner_and_batch(rig_of("CQL"))
    mean = forward(learner.policy.net, b["obs"])[:, :2]
    own, logged = (
        np.hstack([forward(net, b["obs"], action) for net in learner.critics.nets]).min(1)
        for action in (np.tanh(mean), b["action"])
    )
    pull = (logged - own).clip(0) * ((mean - np.arctanh(b["action"].clip(-0.995, 0.995))) ** 2).mean(1)
    assert 0 < (pull > 0).sum() < 64
    assert_values(learner.actor_loss(batch, 0 * batch["action"], Tensor(0.0)), loss=(pull - own).mean())


@pytest.mark.mostly_slow
@pytest.mark.parametrize("case", ["IQL", "CQL", "CQL-discrete"])
def test_the_unit_of_the_rewards_changes_nothing(case, tmp_path):
    kind, found = CASES[case][0], []
    for scale in (2.0**-10, 2.0**10):  # these round nothing
        settings = SMALL | {"dataset": corridor(tmp_path / str(scale), kind, scale)}
        trainer = msrl.algorithms.trainer_class(case.split("-")[0]).build(kind, settings)
        found.append(float(trainer.train_one_episode()[0]))
        trainer.close()
    assert found[0] == pytest.approx(found[1], rel=1e-4) and found[0] != 0


def test_a_rare_large_reward_keeps_its_size_beside_the_others(tmp_path):
    rewards = np.append(np.ones(4999), -1e5)
    log = store(
        tmp_path, Discrete(4), Discrete(3), [(np.zeros(5001, int), np.zeros(5000, int), rewards, True)]
    )
    trainer = CQLTrainer.build(OneChoice, {"dataset": log, "batch_size": 50_000, "net_arch": [2]})
    trainer._read_dataset()
    drawn = trainer.draw_batch({})["reward"].asnumpy()
    assert drawn.min() / drawn.max() == pytest.approx(-1e5) and drawn.min() < -10


def weights(agent):
    return {key: p.asnumpy().tobytes() for key, p in named_state(agent.trainer.msrl.learner).items()}


@pytest.mark.slow
def test_a_run_resumes_exactly_where_its_dataset_has_moved_and_acts_without_it(data, tmp_path):
    here = shutil.copytree(data[Levers], tmp_path / "my data")
    how = {"cfg": SMALL | CASES["IQL"][1], "exp_name": tmp_path / "run"}
    with msrl.IQLAgent(Levers, dataset=here, cfg=how["cfg"], exp_name=tmp_path / "unbroken") as unbroken:
        unbroken.train(700, progress=False)
    with msrl.IQLAgent(Levers, dataset=minari.MinariDataset(here / "data"), **how) as agent:
        agent.train(333, progress=False)
        assert not list(agent.path.glob("checkpoints/*/buffer*"))
        assert {"value_loss", "actor_loss", "q_value"} <= agent.trainer.logged_values().keys()
    _, (curve,) = plot([agent.path], tmp_path / "curve.png", ["return"], "steps", "iqm")
    assert curve.metric == "eval_return"
    moved = here.rename(tmp_path / "moved")
    policy = msrl.load_policy(agent.path, env=Levers)
    np.testing.assert_allclose(
        outputs_of(policy.export().read_bytes(), [np.eye(4, dtype="f")])[0][2], policy.predict(2), 1e-4
    )
    with msrl.load(agent.path, env=Levers) as lost, pytest.raises(UsageError, match="no Minari dataset in"):
        lost.train(700, progress=False)

    other = shutil.copytree(moved, tmp_path / "other")
    with h5py.File(other / "data" / "main_data.hdf5", "a") as file:
        file["episode_9/rewards"][0] += 1
    refused = pytest.raises(UsageError, match="other steps than this run began with")
    with msrl.IQLAgent(Levers, dataset=other, resume=True, **how) as agent, refused:
        agent.train(700, progress=False)
    with msrl.IQLAgent(Levers, dataset=moved, resume=True, **how) as agent:
        agent.train(700, progress=False)
        assert weights(agent) == weights(unbroken)
    with agent.fork(tmp_path / "fork", {"dataset": other}) as fork:
        assert fork.train(710, progress=False).steps == 710


class Counter(gymnasium.Env):
    observation_space = Dict(b=Box(-99, 99, (1,)), a=Discrete(2))
    action_space = Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        return {"a": 0, "b": np.float32([-1])}, {"action_mask": [1, 1, 1]}

    def step(self, action):
        return self.reset()[0], 0.0, False, True, self.reset()[1]


def counted(start, stop, ends):
    obs = {"a": np.ones(stop - start + 1, int), "b": np.arange(start, stop + 1, dtype=np.float32)[:, None]}
    masks = {"action_mask": np.tile(np.int8([0, 1, 1]), (stop - start + 1, 1))}
    return obs, np.full(stop - start, 7), np.ones(stop - start), ends, masks


@pytest.mark.mostly_slow
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_dataset_fills_the_buffer_of_several_environments(data_format, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [counted(0, 4, True), counted(10, 14, False), counted(20, 25, True)]
    store(
        tmp_path / "mine" / "count-v0", Counter.observation_space, Counter.action_space, episodes, data_format
    )
    settings = {
        "dataset": "mine/count-v0",
        "n_envs": 2,
        "n_step": 3,
        "gamma": 0.5,
        "normalize_observations": True,
    }
    trainer = DQNTrainer.build(Counter, settings)
    trainer.stop_at(2)
    trainer.train_one_episode()
    assert trainer.msrl.buffer.size.asnumpy() == 14
    batch = trainer.msrl.buffer.read(Tensor(np.arange(12, dtype=np.int32).reshape(6, 2).T.ravel()))
    obs, next_obs = (batch[name].asnumpy() for name in ("obs", "next_obs"))
    place = list(Counter.observation_space).index("b") * 2
    assert obs[:, place].tolist() == [0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23]
    assert next_obs[:, place].tolist() == [3, 4, 4, 4, 12, 12, 14, 14, 23, 24, 24, 24]
    assert batch["discount"].asnumpy().tolist() == [
        1 / 8,
        0,
        0,
        0,
        1 / 4,
        1 / 2,
        1 / 4,
        1 / 2,
        1 / 8,
        1 / 8,
        1 / 4,
        1 / 2,
    ]
    assert (batch["action"].asnumpy() == 2).all() and (obs[:, 3:] == [0, 1, 1]).all()
    mean = trainer.policy.net.normalizer.moments.mean.asnumpy()[place]
    assert mean == pytest.approx((obs[:, place].sum() - 2) / 14)
    trainer.close()


class Screen(gymnasium.Env):
    observation_space, action_space = Box(0, 255, (36, 36, 1), np.uint8), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(256, size=(36, 36, 1), dtype=np.uint8)
        return frame, 1.0, False, bool(frame[0, 0, 0] < 60), {}


def test_recorded_frames_come_back_as_they_were(tmp_path):
    with msrl.DQNAgent(Screen, cfg={"frame_stack": 2, "buffer_size": 9}, exp_name=tmp_path / "run") as agent:
        recorded = agent.collect_data(n_sample=30)
    trainer = BCTrainer.build(Screen, {"dataset": recorded, "frame_stack": 2})
    trainer._read_dataset()
    batch = trainer.msrl.buffer.read(Tensor(np.arange(30, dtype=np.int32)))
    for name, kept in (("obs", slice(-1)), ("next_obs", slice(1, None))):
        expected = np.concatenate([episode.observations[kept, ..., 0] for episode in recorded])
        np.testing.assert_array_equal(batch[name].asnumpy(), expected)
    trainer.close()


def described_as(data, tmp_path, **changes):
    """A description without the steps, so that reading them would fail."""
    folder = shutil.copytree(data, tmp_path / "copy") / "data"
    (folder / "main_data.hdf5").write_bytes(b"")
    (folder / "metadata.json").write_text(
        json.dumps(json.loads((folder / "metadata.json").read_text()) | changes)
    )
    return folder


@pytest.mark.parametrize(
    ("kind", "env", "changes", "message"),
    [
        (IQLTrainer, "Pendulum-v1", {}, r"has Discrete\(4\) .* but the environment has Box"),
        (BCTrainer, OneChoice, {}, "the action has other values"),
        (CQLTrainer, Levers, {"total_steps": 10**13}, "10,000,000,000,000 steps, would need .* of memory"),
        (BCTrainer, Levers, {"total_steps": 0}, "has no steps"),
        (SACTrainer, Levers, {"total_steps": 10**6}, "buffer_size=100,000"),
        (PPOTrainer, Levers, {}, "a setting of C51, .* BC, CQL and IQL"),
    ],
)
def test_a_dataset_that_cannot_serve_is_refused_before_it_is_read(
    data, tmp_path, kind, env, changes, message
):
    with pytest.raises(UsageError, match=message):
        kind.build(env, {"dataset": described_as(data[Levers], tmp_path, **changes)})


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (([0, 1], [3], [0.0]), "in episode 0: An action lies outside"),
        (([0, 1], [1], [np.nan]), "A reward is NaN"),
        (([0], [1], [0.0]), "1 observations for 1 steps"),
        (([0, 4], [1], [0.0]), "outside its space"),
    ],
)
def test_a_fault_in_the_steps_names_its_episode(episode, message, tmp_path):
    folder = store(tmp_path, Discrete(4), Discrete(3), [(*map(np.array, episode), True)])
    with pytest.raises(UsageError, match=message):
        BCTrainer.build(OneChoice, {"dataset": folder}).train_one_episode()


def test_parts_of_other_lengths_are_noticed(tmp_path):
    obs, *others = counted(0, 4, True)
    episode = obs | {"a": np.ones(9, int)}, *others
    folder = store(tmp_path / "lengths", Counter.observation_space, Counter.action_space, [episode])
    with pytest.raises(UsageError, match="9 observations for 4 steps"):
        BCTrainer.build(Counter, {"dataset": folder})._read_dataset()


def test_a_missing_dataset_says_where_it_was_sought(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(UsageError, match="as dataset= or --dataset"):
        BCTrainer.build(Levers)
    with pytest.raises(UsageError, match="minari download"):
        BCTrainer.build(Levers, {"dataset": "pendulum/absent-v0"})
