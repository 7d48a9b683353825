"""An Evaluator with functions, and paired differences."""

import gymnasium
import numpy as np
import pytest
from scipy import stats

import msrl
from msrl.errors import UsageError


def test_a_function_plays_the_agents_episodes(unbroken):
    evaluator = msrl.Evaluator("test", episodes=6, outputs="action")
    own, copied = evaluator.run(unbroken), evaluator.run(unbroken.predict, env="CartPole-v1")
    assert own.returns == copied.returns and len(set(own.returns)) > 1
    assert np.array_equal(own.outputs[3]["action"], copied.outputs[3]["action"])


def test_the_difference_is_paired(unbroken):
    found = msrl.Evaluator(episodes=12).compare(unbroken, lambda observation: observation[2] > 0)
    paired = stats.ttest_rel(found.result.returns, found.baseline.returns)
    assert found.ci95 == pytest.approx(list(paired.confidence_interval()))
    assert found.difference == pytest.approx(found.result.eval_value - found.baseline.eval_value)
    assert f"over 12 episodes: {found.difference:+.4g} (95%: " in str(found)
    with pytest.raises(UsageError, match="other episodes"):
        found.result - msrl.Evaluator("other", episodes=12).run(unbroken)


def test_a_controller_sees_one_episode_at_a_time_with_its_masks(doors):
    class Counting:
        def __init__(self):
            self.counts = []

        def reset(self):
            self.counts.append(0)

        def __call__(self, observation, action_mask):
            self.counts[-1] += 1
            return 10 + np.argmax(action_mask)

    result = msrl.Evaluator(env=doors, episodes=8, n_envs=2).run(controller := Counting())
    assert controller.counts == result.lengths[::2] + result.lengths[1::2]


def test_a_random_function_repeats_and_is_clipped_like_an_agent():
    evaluator = msrl.Evaluator(env=lambda: gymnasium.make("Pendulum-v1"), episodes=2, outputs="action")
    first, second = (evaluator.run(lambda _: np.random.normal(0, 9)) for _ in range(2))
    assert first.returns == second.returns and first.outputs[0]["action"].shape == (200, 1)
    assert np.abs(first.outputs[0]["action"]).max() == 2


@pytest.mark.parametrize("action", [None, 2, 0.5, [0, 1], "left", np.nan])
def test_what_is_no_action_is_refused(action):
    with pytest.raises(UsageError, match=r"which is no action of Discrete\(2\)"):
        msrl.Evaluator().run(lambda _: action, env="CartPole-v1")


def test_a_function_needs_an_environment():
    with pytest.raises(UsageError, match=r"run\(function, env=...\)"):
        msrl.Evaluator().run(lambda _: 0)


def test_results_from_two_environments_are_not_subtracted():
    agent = msrl.PPOAgent("Pendulum-v1", cfg={"env_kwargs": {"g": 2.0}})
    evaluator = msrl.Evaluator(env="Pendulum-v1", episodes=2)
    alone, beside = evaluator.run(lambda _: 0), evaluator.compare(agent, lambda _: 0)
    assert (
        beside.baseline.returns
        == evaluator.run(lambda _: 0, lambda: gymnasium.make("Pendulum-v1", g=2)).returns
    )
    with pytest.raises(UsageError, match=r"from Pendulum-v1\{'g': 2.0\} and from Pendulum-v1\."):
        beside.result - alone
