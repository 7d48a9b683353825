"""Every algorithm on a probe with known values and best actions: learning, engines and exact resume."""

import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from mindspore import Tensor, nn, ops
from scipy.special import logsumexp

from msrl import algorithms
from msrl.blocks.envs.compiled import CompiledEnv
from msrl.blocks.storage.checkpoint_folder import CheckpointFolder
from msrl.blocks.storage.run_record import load_state, state_parts

GAMMA = 0.5
REWARDS = np.array([0.5, 0.0, -1.5, 1.0])
VALUES = np.array([0.25, -0.5, -1.0, 1.0])
ROOMS = Tensor(np.eye(4, dtype=np.float32))


class Corridor(CompiledEnv):
    """Four rooms in a row. An episode starts in any, and has two steps; leaving the last room ends it.

    A room pays REWARDS, less a penalty for any action but its best, so under GAMMA it is worth VALUES.
    Taking the time limit for an end, bootstrapping from the next episode, or not stopping at the true end
    each moves a value by 0.2 or more.
    """

    observation_space = Discrete(4)
    state_size = 1
    max_episode_steps = 2

    def __init__(self):
        super().__init__()
        self.rewards, self.best_actions = Tensor(REWARDS, ms.float32), Tensor(self.best, ms.float32)

    def initial_state(self, uniform):
        return ops.floor(4.0 * uniform)

    def observation(self, state):
        return state.reshape(-1)

    def transition(self, state, action):
        room = state.reshape(-1).astype(ms.int32)
        miss = (action.astype(ms.float32) - ops.gather(self.best_actions, room, 0)).reshape(room.shape[0], -1)
        reward = ops.gather(self.rewards, room, 0) - self.penalty(miss).sum(1)
        return ops.minimum(state + 1.0, 3.0), reward, room == 3

    def penalty(self, miss):
        return 0.5 * ops.minimum(ops.abs(miss), 1.0)


class OneChoice(Corridor):
    action_space = Discrete(3)
    best = np.array([2, 0, 1, 2])


class TwoChoices(Corridor):
    action_space = MultiDiscrete([2, 3])
    best = np.array([[0, 2], [1, 0], [1, 1], [0, 2]])


class Levers(Corridor):
    action_space = Box(np.float32([0, -5]), np.float32([4, -1]))
    best = np.array([[1.0, -2.0], [3.0, -3.0], [2.0, -4.0], [3.0, -2.0]])

    def penalty(self, miss):
        return 0.25 * miss * miss


class UnboundedLevers(Levers):
    action_space = Box(-np.inf, np.inf, (2,))
    best = Levers.best - [2, -3]


class OwnCritic(nn.Cell):
    def __init__(self):
        super().__init__()
        self.of_obs, self.of_action, self.out = nn.Dense(4, 32), nn.Dense(2, 32), nn.Dense(32, 1)

    def construct(self, obs, action):
        return self.out(ops.relu(self.of_obs(obs) + self.of_action(action)))


def own_trunk(seed):
    ms.set_seed(seed)
    return nn.SequentialCell(nn.Dense(4, 12), nn.Tanh())


def own_networks(seed):
    ms.set_seed(seed)
    return {"policy": nn.Dense(4, 2), "critic": OwnCritic()}


COMMON = {"gamma": GAMMA, "net_arch": [32], "learning_rate": 0.01, "learning_rate_final": 0}
REPLAY = {"total_steps": 6000, "buffer_size": 2000, "learning_starts": 60, "batch_size": 32}
Q = REPLAY | {"target_update_interval": 50, "exploration_fraction": 0.5}
CRITIC = REPLAY | {"tau": 0.05, "learning_rate": 0.003, "total_steps": 10_000}
ROLLOUT = {"total_steps": 40_000, "n_envs": 4, "n_steps": 15, "normalize_rewards": False}
RAINBOW = {"double_q": True, "dueling": True, "n_step": 2, "prioritized_replay": True, "n_envs": 3}
ATOMS = {"n_atoms": 17, "v_min": -2.5, "v_max": 1.5, "exploration_final_eps": 0.01}
REPLAYED_PPO = {"total_steps": 20_000, "n_envs": 2, "buffer_size": 128, "n_step": 2}
PPO = ROLLOUT | {"batch_size": 16, "n_epochs": 2, "clip_range_final": 0.1, "learning_rate": 0.003}
SOFT = CRITIC | {"ent_coef_init": 0.2}
WITHOUT_TAU = {name: value for name, value in CRITIC.items() if name != "tau"}
TD7 = {"embedding_dim": 16, "target_update_interval": 20, "action_noise": 0.3, "target_policy_noise": 0.05}
# Before BatchNorm, the bias of a ReLU that is always on has no gradient, and Adam would follow its rounding.
CROSSQ = {"activation": "tanh", "ent_coef_init": 0.2, "critic_net_arch": [32], "renorm_warmup_steps": 500}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}

# One case for each algorithm gets every test. Between them they use each option.
MAIN = {
    "DQN": (OneChoice, Q | {"exploration_final_eps": 0.3}),
    "C51": (OneChoice, Q | RAINBOW | ATOMS),
    "SQL": (OneChoice, Q | {"alpha": 0.3, "n_envs": 2, "tau": 0.5}, own_trunk),
    "PG": (OneChoice, ROLLOUT),
    "A2C": (TwoChoices, ROLLOUT | {"ent_coef": 0.001}),
    "PPO": (Levers, PPO | NORMALIZED),
    "PPOOffPolicy": (OneChoice, REPLAY | REPLAYED_PPO),
    "DDPG": (Levers, CRITIC | {"action_noise": 0.5, "action_noise_final": 0.2}, own_networks),
    "TD3": (Levers, CRITIC | {"action_noise": 0.3, "target_policy_noise": 0.05, "n_envs": 2}),
    "SAC": (Levers, CRITIC | {"ent_coef_init": 0.2, "max_grad_norm": 5}),
    "TQC": (Levers, SOFT | {"n_quantiles": 5, "top_quantiles_to_drop_per_net": 0, "policy_delay": 2}),
    "CrossQ": (
        Levers,
        WITHOUT_TAU | CROSSQ,
    ),
    "TD7": (Levers, WITHOUT_TAU | TD7),
    "PQN": (OneChoice, ROLLOUT | {"batch_size": 30, "n_epochs": 2, "q_lambda": 0.1}),
    "Rainbow": (OneChoice, Q | ATOMS),
}
OTHER_FORMS = {
    "PG-continuous": (UnboundedLevers, ROLLOUT),
    "A2C-continuous": (Levers, ROLLOUT),
    "PPO-multi-discrete": (TwoChoices, PPO | {"exploration_bonus": "rnd", "bonus_coef": 0.02}),
    "SAC-discrete": (OneChoice, CRITIC | {"ent_coef": 0.01}),
    "PPOOffPolicy-continuous": (Levers, REPLAY | REPLAYED_PPO | {"learning_rate": 0.001}),
}
ALL = MAIN | OTHER_FORMS
every_algorithm = pytest.mark.parametrize("case", algorithms.NAMES)


@pytest.fixture(scope="module")
def rig_of(make_rig):
    rigs = {}

    def get(case, engine="native"):
        if (case, engine) not in rigs:
            env, settings, *model = ALL[case]
            # Built from different seeds, so a seed that was compiled in would set the engines apart.
            how = {"seed": int(engine == "graph"), "engine": engine} | ({"model": model[0]} if model else {})
            rigs[case, engine] = make_rig(case.split("-")[0], env, COMMON | settings, **how)
        return rigs[case, engine]

    return get


def save(rig, folder):
    return CheckpointFolder(folder).save(
        1, rig.trainer.trainable_variables(), state_parts(rig.trainer, True), {}
    )


def true_q_values(alpha):
    """Of OneChoice, with a soft maximum at temperature `alpha`."""
    q, following = REWARDS[:, None] - 0.5 * (np.arange(3) != OneChoice.best[:, None]), 0.0
    for room in (3, 2, 1, 0):
        q[room] += GAMMA * following
        following = alpha * logsumexp(q[room] / alpha)
    return q


def critics_value(learner, policy):
    action = policy.greedy(ROOMS) if policy.continuous else policy.outputs(ROOMS)[1]
    if hasattr(learner, "value_for_actor"):
        return learner.value_for_actor(ROOMS, action)
    if hasattr(learner, "fixed"):
        zs = learner.fixed.zs(ROOMS)
        return learner.critics(ROOMS, action, zs, learner.fixed.zsa(zs, action))[0]
    return learner.critics.lowest(ROOMS, action)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("case", ALL)
def test_learns_the_best_actions_and_the_true_values(rig_of, case):
    rig, env = rig_of(case), ALL[case][0]
    trainer, policy = rig.trainer, rig.trainer.policy
    for seed in range(3):
        rig.start(seed).run(trainer.settings.total_steps)
        found = dict(zip(policy.output_names, (x.asnumpy() for x in policy.outputs(ROOMS)), strict=True))
        np.testing.assert_allclose(found["action"], env.best, atol=0.4)
        if case in ("DQN", "SQL"):
            expected = true_q_values(getattr(trainer.settings, "alpha", 1e-6))
            np.testing.assert_allclose(found["q_values"], expected, atol=0.03)
            continue
        if "value" not in found:
            found["value"] = critics_value(trainer.msrl.learner, policy).asnumpy()
        if getattr(trainer, "rewards", None) is not None:
            found["value"] = found["value"] * np.sqrt(trainer.learning_rewards.moments.variance.asnumpy())
        np.testing.assert_allclose(found["value"], VALUES, atol=0.1)
    assert trainer.engine_used == "native"


@pytest.mark.mostly_slow
@every_algorithm
def test_the_engines_agree(rig_of, case):
    native, graph = rig_of(case).start(), rig_of(case, "graph").start()
    steps = 360 if case == "DQN" else 128
    calls = native.run(steps)
    np.testing.assert_allclose(graph.run(steps), calls, rtol=1e-3, atol=1e-4)
    assert calls[-1, -1] >= (300 if case == "DQN" else 3)
    graph.assert_learned(native.learned(), rtol=1e-3, atol=2e-4)
    assert graph.trainer.engine_used == "graph"


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("case", "engine"), [*((name, "native") for name in algorithms.NAMES), ("C51", "graph"), ("PPO", "graph")]
)
def test_a_stopped_and_resumed_run_ends_with_the_same_bits(rig_of, case, engine, tmp_path):
    rig = rig_of(case, engine)
    stop, end = (2500, 4800) if engine == "native" else (90, 240)  # the long run has wrapped its buffer
    rig.start().run(end)
    unbroken = rig.learned()

    rig.start().run(stop)
    while rig.trainer.msrl.env.first.asnumpy().all():  # stop in the middle of an episode
        rig.run(rig.trainer.steps + 1)
    saved = save(rig, tmp_path)
    assert rig.trainer.steps < end
    rig.start(1).run(70)
    load_state(rig.trainer, saved)
    rig.run(end)
    rig.assert_learned(unbroken)


@pytest.mark.mostly_slow
@every_algorithm
@pytest.mark.parametrize("engines", [("native", "graph"), ("graph", "native")], ids="-to-".join)
def test_a_checkpoint_goes_on_on_the_other_engine(rig_of, case, engines, tmp_path):
    first, second = (rig_of(case, engine) for engine in engines)
    first.start(1).run(72)
    load_state(second.start().trainer, save(first, tmp_path))
    end = first.trainer.steps + 12
    first.run(end)
    second.run(end)
    second.assert_learned(first.learned(), rtol=1e-3, atol=2e-4)


@pytest.mark.mostly_slow
@every_algorithm
def test_evaluation_repeats_itself_and_changes_nothing(rig_of, case):
    rig = rig_of(case)
    rig.start().run(600)
    undisturbed = rig.learned()
    rig.start()
    for steps in (30, 301, 600):
        rig.run(steps)
        before = rig.learned()
        assert float(rig.trainer.evaluate()) == float(rig.trainer.evaluate())
        rig.assert_learned(before)
    rig.assert_learned(undisturbed)


def test_evaluation_counts_one_whole_episode_of_each_environment(rig_of):
    rig = rig_of("DQN").start()
    rig.run(2000)
    rig.trainer.msrl.eval_env.restart()
    rooms = rig.trainer.msrl.eval_env.obs.asnumpy().argmax(1)
    assert 3 in rooms and min(rooms) < 3, "episodes of both lengths"
    assert float(rig.trainer.evaluate()) == pytest.approx(np.mean([REWARDS[r : r + 2].sum() for r in rooms]))


@every_algorithm
def test_seeds_differ_in_weights_and_in_every_random_stream(rig_of, case):
    one, other = rig_of(case).start(0).state(), rig_of(case).start(1).state()
    for key in one:
        if key.endswith((".weight", ".salt")):
            assert (one[key] != other[key]).any(), key
    salts = [int(value) for key, value in one.items() if key.endswith(".salt")]
    assert len(set(salts)) == len(salts)


@pytest.mark.parametrize("case", ["DQN", "C51", "SAC"])
def test_a_run_without_its_buffer_refills_it_before_learning_again(rig_of, case, tmp_path):
    rig = rig_of(case).start()
    updates = rig.run(300)[-1, -1]
    saved = save(rig, tmp_path)
    load_state(rig.start(1).trainer, saved, buffer=False)
    assert rig.run(357)[-1, -1] == updates
    calls = rig.run(420)
    assert calls[-1, -1] > updates and np.isfinite(calls).all()


def test_an_on_policy_run_needs_no_buffer_to_resume_exactly(rig_of, tmp_path):
    rig = rig_of("PPO").start()
    rig.run(120)
    saved = save(rig, tmp_path)
    calls, unbroken = rig.run(240), rig.learned()
    load_state(rig.start(1).trainer, saved, buffer=False)
    np.testing.assert_array_equal(rig.run(240), calls)
    rig.assert_learned(unbroken)


@pytest.mark.parametrize("case", ["DQN", "DDPG", "TD3", "SAC"])
def test_targets_start_as_copies_and_follow_loaded_networks(rig_of, case, tmp_path):
    rig = rig_of(case)

    def gaps():
        targets = [cell for _, cell in rig.trainer.cells_and_names() if type(cell).__name__ == "Target"]
        pairs = [pair for target in targets for pair in zip(target.sources, target.copies, strict=True)]
        return [np.abs(source.asnumpy() - copy.asnumpy()).max() for source, copy in pairs]

    rig.start()
    assert max(gaps()) == 0
    rig.run(290)
    assert min(gaps()) > 0
    saved = save(rig, tmp_path)
    rig.start(1).trainer.train(0, ckpt_path=saved.path)
    assert max(gaps()) == 0


def test_observation_statistics_are_saved_with_the_policy(rig_of, tmp_path):
    rig = rig_of("PPO").start()
    rig.run(6000)
    moments = rig.trainer.policy.normalizer.moments
    mean, score = moments.mean.asnumpy().copy(), float(rig.trainer.evaluate())
    np.testing.assert_allclose(mean, np.array([1, 2, 2, 2]) / 7, atol=0.02)  # how often each room is seen
    assert moments.count.asnumpy() == 6000
    saved = save(rig, tmp_path)
    assert rig.start(0).trainer.load_and_eval(saved.path) == score
    np.testing.assert_array_equal(moments.mean.asnumpy(), mean)


def test_a_call_at_the_step_limit_does_nothing(rig_of):
    for case in ("DQN", "PPO"):
        rig = rig_of(case).start()
        rig.run(120)
        before = rig.learned()
        assert int(rig.trainer.train_one_episode()[2]) == 0
        rig.assert_learned(before)
