"""PettingZoo's environments and compiled ones, as one environment with joint spaces."""

import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from mindspore import Tensor, ops
from mpe2 import simple_spread_v4

from examples.teams import Couriers, TwoStep
from msrl.blocks.envs.agents.rivals import rivals
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.prepare import prepare
from msrl.blocks.envs.host.random_play import random_actions
from msrl.blocks.envs.ids import canonical_id
from msrl.blocks.envs.make import make_envs
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.tasks.spread import Spread
from msrl.errors import UsageError
from tests.teams import Crew, Nim, Sacrifice, Shifts

TEAM = EnvOptions(several_agents=True, global_state=True, action_masks="auto")
FIELDS = ("active", "next_active", "agent_reward", "agent_terminated", "agent_truncated")


def steps(env, *actions, options=TEAM):
    envs = make_envs(env, 1, 0, options=options)
    found = [envs.step(Tensor(np.array([each], envs.action_spec.dtype))) for each in actions]
    return [{name: value.asnumpy()[0].tolist() for name, value in step.items()} for step in found]


def test_an_agent_that_has_left_gets_no_action_and_the_episode_goes_on():
    first, second = steps(Sacrifice, [1, 0], [0, 0])
    assert [first[name] for name in FIELDS] == [[1, 1], [0, 1], [0, 0], [1, 0], [0, 0]]
    assert [second[name] for name in FIELDS] == [[0, 1], [0, 0], [0, 4], [0, 1], [0, 0]]
    assert (first["terminated"], second["terminated"], second["truncated"]) == (False, True, False)
    assert second["reward"] == 2
    summed = EnvOptions(several_agents=True, reported_return="sum")
    assert steps(Sacrifice, [1, 0], [0, 0], options=summed)[1]["reward"] == 4


def test_one_agent_may_be_truncated_where_another_is_terminated():
    class Mixed(Sacrifice):
        def step(self, actions):
            observations, rewards, *_ = super().step(actions)
            return (
                observations,
                rewards,
                {"guard": True, "runner": False},
                {"guard": False, "runner": True},
                {},
            )

    (step,) = steps(Mixed, [0, 0])
    assert (step["agent_terminated"], step["agent_truncated"]) == ([1, 0], [0, 1])
    assert (step["terminated"], step["truncated"]) == (False, True)


def test_compiled_agents_join_and_leave_and_a_time_limit_truncates_those_that_are_there():
    found = steps(Shifts(junk=9.0), *[[0, 0]] * 4)
    assert [step["active"] for step in found] == [[1, 0], [1, 1], [1, 1], [0, 1]]
    assert [step["agent_terminated"] for step in found] == [[0, 0], [0, 0], [1, 0], [0, 1]]
    assert [step["terminated"] for step in found] == [False, False, False, True]
    assert found[0]["agent_reward"][1] == found[3]["agent_reward"][0] == 0
    limited = Shifts()
    limited.max_episode_steps = 3
    last = steps(limited, *[[0, 0]] * 3)[-1]
    assert [last[name] for name in FIELDS[3:]] == [[1, 0], [0, 1]] and last["next_active"] == [0, 0]


def breaking(change):
    class Broken(Sacrifice):
        def step(self, actions):
            result = list(super().step(actions))
            return change(self, result) or tuple(result)

    return Broken


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda env, result: tuple(result[:4]), "five dicts"),
        (lambda env, result: (result[0], 1.0, *result[2:]), "five dicts"),
        (lambda env, result: result[1].clear(), "'guard' has acted, so step.. must give it a reward"),
        (lambda env, result: result[1].update(runner=np.nan), "'runner' got the reward nan"),
        (lambda env, result: result[1].update(runner=[1, 2]), "not one finite number"),
        (lambda env, result: result[0].clear(), "'runner' got no observation"),
        (lambda env, result: result[0].update(runner=7), "'runner'.* is 7, outside its space"),
        (lambda env, result: result[2].update(guard=False), "'guard' left self.agents, but was neither"),
        (lambda env, result: env.agents.append("guard"), "must take them out of self.agents"),
        (lambda env, result: env.agents.append("ghost"), "'ghost' is in self.agents, but not in possible"),
        (lambda env, result: result[4].update(runner={"action_mask": [1, 0]}), "reset.. gave none"),
    ],
)
def test_a_step_that_breaks_the_contract_is_named(change, cause):
    envs = make_envs(breaking(change), 1, 0, options=TEAM)
    with pytest.raises(EnvError, match=cause):
        envs.runner.step(np.array([[1, 0]], np.int32))


@pytest.mark.parametrize(
    "members, cause",
    [
        ({"reset": lambda self, seed=None, options=None: {"guard": 0}}, "two dicts by agent"),
        ({"reset": lambda self: None}, "must define reset.self, seed=None, options=None."),
        ({"reset": lambda self, seed=None, options=None: ({}, {})}, "list the agents .* in self.agents"),
        ({"__init__": lambda self: None}, "possible_agents, but it has none"),
        ({"action_space": Discrete(2)}, "action_space.'guard'. must be a method"),
        ({"observation_space": lambda self, agent: Text(3)}, "The agent 'guard': .* not supported"),
    ],
)
def test_a_definition_that_breaks_the_contract_is_named(members, cause):
    with pytest.raises((EnvError, UsageError), match=cause):
        make_envs(type("Broken", (Sacrifice,), members), 1, 0, options=TEAM)


def test_random_play_keeps_to_each_agents_mask_and_info_is_the_mean_of_those_that_have_it():
    options = EnvOptions(several_agents=True, action_masks="auto", info_keys=("fuel",))
    envs, rng = make_envs(Crew, 2, 0, options=options), np.random.default_rng(0)
    runner = envs.runner
    obs = runner.restart([0, 1])
    for _ in range(30):
        obs = runner.step(random_actions(runner, obs, rng))[4]
    assert runner.take_info().totals == {"fuel": (1.5 * 20, 20)}


@pytest.mark.parametrize("arguments", [{}, {"N": 4, "continuous_actions": True, "local_ratio": 0.2}])
def test_the_compiled_spread_task_has_the_rules_of_mpe2(arguments):
    ours, theirs = Spread(**arguments), simple_spread_v4.parallel_env(max_cycles=99, **arguments)
    world, bumps = theirs.unwrapped.world, 0
    theirs.reset(seed=1)
    for agent in world.agents:
        agent.state.p_pos *= 0.3
        theirs.action_space(agent.name).seed(len(agent.name) + world.agents.index(agent))
    for _ in range(12):
        parts = [[each.state.p_pos for each in world.agents], [each.state.p_vel for each in world.agents]]
        parts.append([each.state.p_pos for each in world.landmarks])
        state = {key: Tensor(np.float32([part])) for key, part in zip(ours.state_fields, parts, strict=True)}
        actions = {agent: theirs.action_space(agent).sample() for agent in theirs.agents}
        joint = np.array([list(actions.values())], np.float32 if arguments else np.int32)
        state, reward, _ = ours.transition(state, Tensor(joint))
        observations, rewards, *_ = theirs.step(actions)
        np.testing.assert_allclose(ours.observation(state).asnumpy()[0], [*observations.values()], atol=1e-4)
        np.testing.assert_allclose(ours.global_state(state).asnumpy()[0], theirs.state(), atol=1e-4)
        np.testing.assert_allclose(reward.asnumpy()[0], [*rewards.values()], atol=1e-4)
        bumps += len(set(rewards.values())) > 1
    assert bumps


@pytest.mark.slow
@pytest.mark.parametrize("env", [TwoStep, Couriers, Crew])
def test_a_numpy_environment_compiles_and_steps_as_in_python(env):
    compiled, python = (
        make_envs(env, 2, 0, backend=each, options=TEAM) for each in ("compiled", "gymnasium")
    )
    obs, rng = python.obs.asnumpy(), np.random.default_rng(0)
    with compiled.playing():
        for _ in range(200):
            actions = random_actions(python.runner, obs, rng)
            expected = python.steps(actions)
            np.testing.assert_equal(tuple(compiled.steps(actions)), expected)
            obs = expected[4]
    assert compiled.backend == "compiled"


def test_a_players_reward_is_what_came_between_its_own_moves():
    class Tolls(Nim):
        """Each move costs its maker 1, and gives the other 10."""

        def step(self, action):
            self.rewards = {name: -1 if name == self.agent_selection else 10 for name in self.agents}
            super().step(action)

    found = steps(Tolls, *[[1, 1]] * 3, [0, 0], options=EnvOptions())
    assert [step["active"] for step in found] == [[1, 0], [0, 1]] * 2
    assert [step["agent_reward"] for step in found] == [[0, 10], [9, 0], [0, 9], [-1 - 1, 1]]
    assert found[-1]["agent_terminated"] == [1, 1]


def test_a_game_whose_rewards_do_not_add_up_is_refused():
    forgetful = type("Forgetful", (Nim,), {"_accumulate_rewards": lambda self: None})
    with pytest.raises(EnvError, match=r"'north' gets 0 from last.., but self\.rewards gave it -1"):
        steps(forgetful, *[[1, 1]] * 3, [0, 0], options=EnvOptions())


def test_compiled_agents_may_each_have_their_own_spaces():
    class Unlike(Shifts):
        action_space = Dict(early=Discrete(2), late=Box(0, 9, (1,)))

        def transition(self, state, action):
            reward = ops.stack((action["early"].astype(ms.float32), action["late"][:, 0]), 1)
            return state + Tensor([1.0, 0.0, 0.0]), reward, state[:, 0] < 0

    assert [step["agent_reward"] for step in steps(Unlike, [1, 2.5], [1, 2.5])] == [[1, 0], [1, 2.5]]


def test_a_compiled_agents_mask_must_allow_something_while_it_is_to_act():
    class Masked(Shifts):
        def action_mask(self, state):
            return ops.stack([self.active(state), self.active(state)], 2)

    class Stuck(Shifts):
        observation_space = Dict(action_mask=Box(0, 1, (2,)))

        def observation(self, state):
            return {"action_mask": ops.zeros((state.shape[0], 2, 2))}

    with make_envs(Masked, 1, 0, options=TEAM).playing():
        pass
    with pytest.raises(EnvError, match="mask of Stuck allows nothing"), make_envs(Stuck, 1, 0).playing():
        pass


def test_a_game_needs_two_players_who_are_alike():
    with pytest.raises(UsageError, match="3 players who take turns"):
        prepare(simple_spread_v4.env(), 1)
    unequal = type(
        "Unequal", (Nim,), {"action_space": lambda self, agent: Discrete(len(agent) + ord(agent[0]))}
    )
    with pytest.raises(UsageError, match="need the same spaces"):
        prepare(unequal(), 1)


def test_rivals_are_those_of_whom_one_loses_when_the_other_gains():
    rng = np.random.default_rng(0)
    gain, turn = rng.normal(size=500), rng.random(500) < 0.5
    rare = gain * (rng.random(500) < 0.1)

    def found(*columns):
        return rivals("abc", np.stack(columns, 1))

    assert found(gain, gain, -gain) == ("a", "c") and found(rare, -rare) == ("a", "b")
    assert found(turn, ~turn) == ("a", "b")  # a prize that only one can win
    assert found(gain, gain) is found(gain, rng.normal(size=500)) is found(0 * gain, 0 * gain) is None
    assert found(turn * abs(gain), ~turn * abs(gain)) is None  # each step's work pays whoever did it


def test_tasks_go_by_their_short_names():
    assert canonical_id("simple_spread_v4") == "mpe2.simple_spread_v4:parallel_env"
    assert canonical_id("classic/tictactoe-v3") == "pettingzoo.classic.tictactoe_v3:env"
    assert canonical_id("Foraging-8x8-2p-2f-coop-v3") == "lbforaging:Foraging-8x8-2p-2f-coop-v3"
    with pytest.raises(UsageError, match="Did you mean simple_spread_v4"):
        canonical_id("simple_spread_v3")
