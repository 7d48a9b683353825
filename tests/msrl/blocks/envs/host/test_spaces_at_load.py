"""A run stores its spaces, and meets others."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import msrl
from msrl.blocks.envs.make import make_gymnasium
from msrl.blocks.envs.space_record import difference, from_json, to_json
from msrl.blocks.envs.tasks import classic_control
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit

UNIT = Box(-1, 1, (1,))


def seek(keys="ga", moves="xy", seen=UNIT, move=UNIT):
    return kit.with_spaces(Dict([(key, seen) for key in keys]), Dict([(key, move) for key in moves]))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with msrl.PPOAgent(env=seek(), exp_name=tmp_path_factory.mktemp("run"), cfg=kit.PPO) as agent:
        agent.train(32, **kit.QUIET)
    return agent


@pytest.mark.parametrize("env", [seek("ag", "yx"), seek(seen=Box(-9, 9, (1,), np.float64))])
def test_spaces_that_mean_the_same_act_alike(run, env):
    observation = {"g": np.float32([0.4]), "a": np.float32([-0.9])}
    resumed = msrl.PPOAgent(env=env, exp_name=run.path, resume=True)
    for player in (msrl.load_policy(run.path, env), msrl.load(run.path, env), resumed):
        np.testing.assert_equal(player.predict(observation), run.predict(observation))
    assert len(msrl.Evaluator(env=env).run(run).returns) == 10


@pytest.mark.parametrize(
    ("env", "fault"),
    [
        (seek("gb"), "the observation has other parts"),
        (seek(seen=Box(-1, 1, (1, 1))), r"the observation\['g'\] has another shape"),
        (seek(seen=Discrete(1)), r"the observation\['g'\] has other values"),
        (seek(move=Box(-3, 3, (1,))), r"the action\['x'\] has other bounds"),
        (seek(move=Box(-1, 1, (1,), np.int64)), r"the action\['x'\] has another dtype"),
    ],
)
def test_others_are_refused_with_both(run, env, fault):
    for attempt in (
        lambda: msrl.load_policy(run.path, env),
        lambda: msrl.load(run.path, env),
        lambda: msrl.PPOAgent(env=env, exp_name=run.path, resume=True),
        lambda: msrl.Evaluator(env=env).run(run),
    ):
        with pytest.raises(UsageError, match=rf"The policy sees Dict.*this environment has Dict.*{fault}"):
            attempt()


def test_a_warm_start_is_refused_when_keys_have_moved(run):
    with pytest.raises(UsageError, match="another order"):
        msrl.PPOAgent(env=seek("ag"), cfg=kit.PPO).load_weights(run.path)


def test_bounds_count_where_a_network_scales_by_them(run):
    settings, screen = (
        run.settings.model_copy(update={"scale_observations": True}),
        Box(0, 255, (8, 8), np.uint8),
    )
    assert "other bounds" in difference((UNIT, UNIT), (Box(-2, 2, (1,)), UNIT), settings)
    assert "another range" in difference((screen, UNIT), (Box(0, 1, (8, 8)), UNIT), run.settings)
    for env_id, compiled in classic_control.BY_ID.items():
        pair = [(env.observation_space, env.action_space) for env in (compiled(), make_gymnasium(env_id))]
        assert difference(*pair, settings) is None


def test_every_space_comes_back_from_json():
    parts = [Box(np.float32([0, -np.inf]), np.inf), Box(0, 255, (2, 3), np.uint8), Box(0, 1, (), np.float64)]
    parts += [
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3]], start=[[1, 0]]),
        MultiBinary(2),
        MultiBinary([2, 2]),
    ]
    space = Dict(
        [("z", Tuple(parts)), ("a", Box(0, 1, (2,), bool)), ("m", Box(-np.inf, np.inf, (1,), np.int64))]
    )
    found = from_json(json.loads(json.dumps(to_json(space), allow_nan=False)))
    assert found == space and list(found) == list(space)
