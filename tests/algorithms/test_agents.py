"""IPPO, MAPPO, VDN and QMIX: who sees what, whose reward is whose, and what they learn."""

import numpy as np
import pytest
from mindspore import Tensor, nn

from examples.teams import TwoStep
from msrl.algorithms import trainer_class
from msrl.blocks.losses import explained_variance, standardize
from msrl.blocks.normalizers import RunningMoments
from msrl.blocks.state import named_state, write
from msrl.errors import UsageError
from tests.teams import Crew, Duel, Nim, Sacrifice, Shifts

SMALL = {"net_arch": [16], "n_envs": 4, "gamma": 0.9}
ON_POLICY = SMALL | {"n_steps": 16, "batch_size": 32, "n_epochs": 2, "learning_rate": 0.01}
OFF_POLICY = SMALL | {
    "batch_size": 32,
    "learning_starts": 100,
    "target_update_interval": 100,
    "buffer_size": 2000,
}
MEMORY = {"recurrent": "gru", "lstm_hidden_size": 8, "sequence_length": 4, "normalize_observations": True}


def tensors(**columns):
    return {
        name: Tensor(np.array(rows, bool if name.endswith("ed") and "_" not in name else np.float32))
        for name, rows in columns.items()
    }


def sacrifice_advantages(algorithm, last_reward=4, **settings):
    """The guard leaves in the first step, and the runner's second has a time limit."""
    settings |= {"n_envs": 1, "n_steps": 2, "gamma": 0.5, "gae_lambda": 1}
    credit = trainer_class(algorithm).build(Sacrifice, settings).credit
    rollout = tensors(
        value=[[1, 2], [99, 6]],
        active=[[1, 1], [0, 1]],
        next_active=[[0, 1], [0, 0]],
        agent_reward=[[0, last_reward - 4], [0, 4]],
        agent_terminated=[[1, 0], [0, 0]],
        agent_truncated=[[0, 0], [0, 1]],
    )
    next_value = Tensor(np.float32([[99, 6], [99, 10]]))
    return credit.advantages(rollout, credit.rewards(rollout), next_value).asnumpy().tolist()


def test_advantages_of_agents_by_hand():
    # The runner: 4 + 10 / 2 - 6 = 3, and before that 0 + 6 / 2 - 2 + 3 / 2.
    assert sacrifice_advantages("IPPO") == [[0 - 1, 2.5], [0, 3]]
    assert sacrifice_advantages("MAPPO") == [[6 / 2 - 1, 2.5], [0, 3]]
    assert sacrifice_advantages("MAPPO", last_reward=5) == [[0 - 1, 3.5], [0, 3]]  # so they are no team
    assert sacrifice_advantages("IPPO", 6, team_reward="all") == [[1 + 6 / 2 - 1, 2.5], [0, 1]]
    apart = {"team_reward": "group", "agent_groups": "separate"}
    assert sacrifice_advantages("MAPPO", **apart) == sacrifice_advantages("IPPO")


def test_advantages_of_a_game_by_hand():
    """North, south and north move, and north has won. In the next game the rollout ends after two moves."""
    settings = {"n_envs": 1, "n_steps": 5, "gamma": 0.5, "gae_lambda": 0.5}
    credit = trainer_class("PPO").build(Nim, settings).credit
    rollout = tensors(
        value=[[2, 2], [3, 3], [4, 4], [5, 5], [6, 6]],
        active=[[1, 0], [0, 1], [1, 0], [1, 0], [0, 1]],
        next_active=[[0, 1], [1, 0], [0, 0], [0, 1], [1, 0]],
        agent_terminated=[[0, 0], [0, 0], [1, 1], [0, 0], [0, 0]],
        agent_truncated=np.zeros((5, 2)),
        terminated=[0, 0, 1, 0, 0],
        truncated=np.zeros(5),
    )
    reward = Tensor(np.float32([[0, 0], [10, 0], [1, -1], [0, 0], [0, 0]]))
    next_value = Tensor(np.float32([[3, 3], [4, 4], [5, 5], [6, 6], [8, 99]]))
    found = credit.advantages(rollout, reward, next_value).asnumpy().tolist()
    assert found == [[10 + 4 / 2 - 2 + (1 - 4) / 4, 0], [0, -1 - 3], [1 - 4, 0], [8 / 2 - 5, 0], [0, 0]]


def test_statistics_leave_out_rows_of_no_weight():
    x, weight = np.float32([1e30, 1, 2, 6, -1e30, 3]), np.float32([0, 1.5, 1.5, 1.5, 0, 1.5])
    kept = x[weight > 0]
    found = standardize(Tensor(x), Tensor(weight)).asnumpy()[weight > 0]
    np.testing.assert_allclose(found * np.sqrt(6 / 5), (kept - 3) / kept.std(), atol=1e-5)
    assert explained_variance(Tensor(x / 2), Tensor(x), Tensor(weight))[0].asnumpy() == pytest.approx(0.75)
    moments = RunningMoments(())
    for counted in (0 * weight, np.sign(weight)):
        moments.add(Tensor(x), Tensor(counted))
    assert [float(each) for each in (moments.count, moments.mean, moments.std)] == pytest.approx(
        [4, 3, kept.std()]
    )


@pytest.fixture(scope="module")
def shifts(make_rig):
    rigs = {}

    def rig(name):
        settings = (ON_POLICY if "PPO" in name else OFF_POLICY | {"burn_in": 2, "n_step": 2}) | MEMORY
        return rigs.get(name) or rigs.setdefault(
            name, make_rig(name, Shifts, settings | {"total_steps": 12_000})
        )

    return rig


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["MAPPO", "QMIX"])
def test_an_agent_that_is_away_adds_nothing_to_what_is_learnt(shifts, name):
    rig, found = shifts(name), []
    for junk in (0.0, 50.0):
        rig.start()
        write(rig.trainer.msrl.env.rules.env.env.junk, junk)
        rig.trainer.msrl.env.reseed(0)
        calls = rig.run(600)
        logged = {key: value or 0 for key, value in rig.trainer.logged_values().items()}
        found.append((calls, logged, rig.state(rig.trainer.policy)))
    assert found[0][0][-1][-1] > 10 and rig.trainer.engine_used == "native"
    np.testing.assert_allclose(found[0][0], found[1][0], rtol=1e-3, atol=1e-5)
    assert found[0][1] == pytest.approx(found[1][1], rel=1e-3, abs=1e-5)
    for key, value in found[0][2].items():
        np.testing.assert_allclose(found[1][2][key], value, atol=1e-4, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MAPPO", "QMIX"])
def test_each_agent_remembers_from_when_it_joined(shifts, name):
    for seed in range(3):
        shifts(name).start(seed).run(12_000)
        assert shifts(name).trainer.evaluate().asnumpy() == 3


@pytest.mark.slow
def test_agents_that_differ_each_learn_their_part_within_their_own_actions(make_rig):
    rig = make_rig("MAPPO", Crew, ON_POLICY | {"gamma": 0.0, "total_steps": 16_000, "learning_rate_final": 0})
    for seed in range(3):
        rig.start(seed).run(16_000)
        logged = rig.trainer.logged_values()
        assert rig.trainer.evaluate().asnumpy() > 0.7  # of 1. Pilots that could not tell who they are get 0.
        assert logged["team_return"] == pytest.approx(
            2 * logged["return/pilot"] + logged["return/signaller"], abs=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("name, best", [("IPPO", 1), ("MAPPO", 2)])
def test_only_a_team_gives_an_agent_up(make_rig, name, best):
    rig = make_rig(name, Sacrifice, ON_POLICY | {"ent_coef": 0.1})
    for seed in range(3):
        rig.start(seed).run(3000)
        assert rig.trainer.evaluate().asnumpy() == best


@pytest.mark.slow
@pytest.mark.parametrize("name, best", [("QMIX", 8), ("VDN", 7)])
def test_the_two_step_game(make_rig, name, best):
    rig = make_rig(name, TwoStep, "examples/settings/two_step.yaml")
    for seed in range(3):
        rig.start(seed).run(rig.trainer.settings.total_steps)
        assert rig.trainer.evaluate().asnumpy() == best


def test_a_central_critic_sees_the_others_and_an_actor_does_not():
    for name, is_central in (("IPPO", False), ("MAPPO", True)):
        trainer = trainer_class(name).build(Crew, SMALL)
        agents, policy, obs = trainer.msrl.env.agents, trainer.policy, trainer.msrl.env.obs.asnumpy()
        changed = obs.copy()
        changed[:, agents.columns("agents", "pilot_1", "observation")] += 1
        (action, value), (other_action, other_value) = (
            (policy(Tensor(each)).asnumpy(), policy.value(Tensor(each)).asnumpy()) for each in (obs, changed)
        )
        assert (action != other_action).any(0).tolist() == [False, False, True]
        assert (value != other_value).any(0).tolist() == [is_central, is_central, True]


def test_the_mix_rises_with_each_value_and_leaves_out_who_is_gone():
    trainer = trainer_class("QMIX").build(Shifts, SMALL)
    obs, values = trainer.msrl.env.obs, np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)

    def mixed(change, present):
        return trainer.policy.mix(
            Tensor(values + np.float32(change)), Tensor(np.float32([present] * 4)), obs
        ).asnumpy()

    assert (mixed([0, 1], [1, 1]) > mixed([0, 0], [1, 1])).all() and (
        mixed([1, 0], [1, 0]) > mixed(0, [1, 0])
    ).all()
    assert (mixed([0, 1], [1, 0]) == mixed(0, [1, 0])).all()


def test_groups_follow_the_spaces_or_the_setting_and_take_their_own_models():
    def groups(**settings):
        policy = trainer_class("IPPO").build(Crew, settings).policy
        return {group.name: (group.places, group.own.shape) for group in policy.groups}

    assert groups() == {"pilot": ([0, 2], (1 + 2,)), "signaller": ([1], (6 + 3,))}
    assert list(groups(agent_groups="separate")) == ["pilot_0", "signaller", "pilot_1"]
    assert list(groups(agent_groups={"left": "*_0"})) == ["left", "signaller", "pilot_1"]
    assert trainer_class("IPPO").Settings(agent_groups={7: [0, (1, 2)]}).agent_groups == {
        "7": ["0", "(1, 2)"]
    }
    models = {"pilot/policy": nn.Dense(3, 4), "signaller/critic": nn.Dense(6, 1)}
    pilot, signaller = trainer_class("IPPO").build(Crew, model=models).policy.members
    assert (pilot.actor.model, signaller.critic.model) == tuple(
        models.values()
    ) and pilot.critic.model is None
    both = (
        trainer_class("VDN")
        .build(Sacrifice, {"agent_groups": "separate"}, model=nn.Dense(2, 2))
        .policy.members
    )
    assert not {*map(id, named_state(both[0]).values())} & {*map(id, named_state(both[1]).values())}


@pytest.mark.parametrize(
    "name, env, settings, cause",
    [
        (
            "PPO",
            Sacrifice,
            {},
            "PPO is for one agent, and this environment has 2 .* IPPO, MAPPO, VDN or QMIX",
        ),
        ("SAC", Shifts, {}, "SAC is for one agent"),
        ("MAPPO", "CartPole-v1", {}, "MAPPO is for several agents"),
        ("MAPPO", Nim, {}, "MAPPO does not serve players who take turns. PPO"),
        ("DQN", Nim, {}, "DQN does not serve players"),
        ("PPO", Nim, {"recurrent": "gru"}, "neither recurrent nor use_sde"),
        ("PPO", Nim, {"eval_opponent": "rnadom"}, "There is no folder .*rnadom"),
        ("PPO", "CartPole-v1", {"eval_opponent": "."}, "eval_opponent is for a game"),
        ("QMIX", Crew, {}, "QMIX cannot serve pilot_0's continuous actions. These can: IPPO, MAPPO"),
        ("IPPO", Crew, {"frame_stack": 2}, "frame_stack is for a single agent"),
        ("IPPO", Crew, {"agent_groups": {"all": "*"}}, "'pilot_0' and 'signaller' share networks, but their"),
        ("IPPO", Crew, {"agent_groups": {"a": "pilot0"}}, "no such agent. Did you mean pilot_0"),
        ("IPPO", Crew, {"agent_groups": {"a": "pilot_*", "b": "*_1"}}, "puts 'pilot_1' into both a and b"),
        ("VDN", Sacrifice, {"recurrent": "gru", "prioritized_replay": True}, "does not go with recurrent"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_cause(name, env, settings, cause):
    with pytest.raises(UsageError, match=cause):
        trainer_class(name).build(env, settings)


@pytest.mark.slow
def test_one_team_with_opposing_rewards_is_refused_at_once(make_rig):
    with pytest.raises(UsageError, match=r"VDN .* 'guard' and 'runner' oppose each other. Use IPPO or MAPPO"):
        make_rig("VDN", Duel, OFF_POLICY).trainer.train_one_episode()
    assert len(make_rig("VDN", Duel, OFF_POLICY | {"team_reward": "all"}).run(1000)) == 2


@pytest.mark.slow
def test_self_play_learns_a_game_and_keeps_its_earlier_selves(make_rig):
    settings = ON_POLICY | {"total_steps": 12_000, "opponent_pool": 3, "ent_coef": 0.05}
    rig = make_rig("PPO", Nim, settings | {"eval_opponent": "tests.teams:perfect_nim"})
    for seed in range(3):
        first = rig.start(seed).state(rig.trainer.policy)
        rig.run(12_000)
        assert rig.trainer.evaluate().asnumpy() == 0  # with perfect play on both sides, the first player wins
        rates = rig.trainer.evaluation_values()
        assert (rates["eval/win_rate_first"], rates["eval/loss_rate_second"]) == (1, 1)
    pool = rig.trainer.credit.pool
    kept = dict(zip(first, (each.values.asnumpy() for each in pool.snapshots), strict=True))
    key = next(key for key in first if key.endswith("weight"))
    assert pool.count == 3 and (kept[key][0] == first[key]).all() and (kept[key][1] != kept[key][2]).any()
    assert rig.trainer.settings.eval_episodes == 100
