"""Sampled actions, and many observations at once."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import msrl
from msrl.blocks.state import named_state
from msrl.engine.jit import compiled_methods
from msrl.errors import UsageError


class Alternate(gymnasium.Env):
    """Pays for a change of action, and shows nothing. So a greedy policy gets 0."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.last, self.left = None, 21
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward, self.last, self.left = float(self.last not in (None, action)), action, self.left - 1
        return np.zeros(1, np.float32), reward, False, self.left == 0, {}


class Spaces(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


def test_sampled_evaluation_repeats_and_changes_nothing():
    agent = msrl.PPOAgent(env=Alternate, cfg={"net_arch": [4]})
    before = {key: p.asnumpy().copy() for key, p in named_state(agent.trainer).items()}
    assert agent.batch_evaluate().eval_value == 0
    result = agent.batch_evaluate(4, 50, deterministic=False)
    assert result.eval_value == pytest.approx(10, abs=1.2) and len(set(result.returns)) > 3
    assert msrl.Evaluator(episodes=50, n_envs=1, deterministic=False).run(agent).returns == result.returns
    assert agent.batch_evaluate(4, 50, seed=1, deterministic=False).returns != result.returns
    assert np.mean([agent.predict([0], deterministic=False) for _ in range(400)]) == pytest.approx(
        0.5, abs=0.1
    )
    assert all(np.array_equal(p.asnumpy(), before[key]) for key, p in named_state(agent.trainer).items())
    with pytest.raises(UsageError, match="True or False"):
        agent.predict([0], deterministic="false")


def test_a_loaded_value_learner_samples_with_the_epsilon_that_it_had_reached(doorman, doors):
    player = msrl.load_policy(doorman.path, doors)
    seen, masks = np.tile([1, 0, 0], (4000, 1)), np.tile([1, 1, 0], (4000, 1))
    actions = player.predict_batch(seen, masks, deterministic=False)
    assert set(actions) == {10, 11} and np.mean(actions == 11) == pytest.approx(0.05 / 2, abs=0.01)


def test_continuous_samples_have_the_policys_spread_in_the_environments_units():
    env = Spaces(Box(-1, 1, (2,)), Box(0, 20, (1,)))
    agent = msrl.PPOAgent(env=env, cfg={"log_std_init": np.log(0.1), "action_limit": None})
    actions = agent.predict_batch(np.zeros((3000, 2)), deterministic=False)
    assert actions.shape == (3000, 1) and (actions.mean(), actions.std()) == pytest.approx((10, 1), abs=0.08)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (Box(0, 255, (10, 12, 3), np.uint8), Box(-1, 1, (2, 2))),
        (
            Dict(a=Tuple([Discrete(3, start=1), Box(-1, 1, (2,))]), b=Discrete(4)),
            Dict(x=MultiDiscrete([5, 5])),
        ),
    ],
)
def test_a_batch_in_any_form_gives_what_predict_does(observations, actions):
    agent = msrl.A2CAgent(env=Spaces(observations, actions), cfg={"net_arch": [8], "ortho_init": False})
    batched = gymnasium.vector.utils.batch_space(observations, 7)
    batched.seed(0)
    batch = batched.sample()
    rows = list(gymnasium.vector.utils.iterate(batched, batch))
    expected = np.array([gymnasium.spaces.flatten(actions, agent.predict(row)) for row in rows])
    for form in (batch, rows):
        found = agent.predict_batch(form)
        space = gymnasium.vector.utils.batch_space(actions, 7)
        assert found in space
        found = [
            gymnasium.spaces.flatten(actions, each) for each in gymnasium.vector.utils.iterate(space, found)
        ]
        assert np.array(found) == pytest.approx(expected, abs=1e-5)
        with pytest.raises(UsageError, match="give it to predict_batch"):
            agent.predict(form)
    with pytest.raises(UsageError, match="this is one observation"):
        agent.predict_batch(rows[0])


def test_a_bad_row_is_named_and_an_empty_batch_is_fine(unbroken):
    batch = np.zeros((5, 4))
    batch[3, 1] = np.nan
    with pytest.raises(UsageError, match="Row 3 of the batch: There is NaN"):
        unbroken.predict_batch(batch)
    assert unbroken.predict_batch([]).shape == (0,)


def test_a_greedy_action_is_that_of_all_outputs_and_needs_no_critic():
    agent = msrl.PPOAgent(env_id="Pendulum-v1", cfg={"net_arch": [4]})
    observation = np.array([0.6, 0.8, -1], np.float32)
    np.testing.assert_allclose(agent.predict(observation), agent.outputs_for(observation[None])["action"][0])
    greedy, whole = ({p.name for p in x.binding.parameters} for x in compiled_methods(agent._outputs))
    assert [any("critic" in name for name in names) for names in (greedy, whole)] == [False, True]
