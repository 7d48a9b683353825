import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import msrl
from msrl.agent.acting.statistics import STATISTICS


def by_hand(agent, env, seed):
    observation, info = env.reset(seed=seed)
    rewards, ended = [], False
    while not ended:
        action = agent.predict(observation, info.get("action_mask"))
        observation, reward, terminated, truncated, info = env.step(action)
        rewards.append(reward)
        ended = terminated or truncated
    return sum(rewards), len(rewards)


def test_scores_are_those_of_a_plain_loop_in_gymnasium(unbroken):
    result, env = unbroken.batch_evaluate(env_num=1, n_evaluator_episode=3), gymnasium.make("CartPole-v1")
    assert result.returns == [by_hand(unbroken, env, seed)[0] for seed in result.seeds]
    assert (result.eval_value, result.eval_value_std) == (np.mean(result.returns), np.std(result.returns))
    assert unbroken.deploy(seed=[4, 5]).returns == [by_hand(unbroken, env, seed)[0] for seed in (4, 5)]


def test_the_episodes_follow_from_name_and_seed_and_not_from_the_environments(doorman, doors):
    one, four = doorman.batch_evaluate(1, 10), doorman.batch_evaluate(4, 10)
    assert one.lengths == four.lengths == [by_hand(doorman, doors(), seed)[1] for seed in one.seeds]
    assert four.returns == four.lengths and len(set(four.lengths)) > 1  # it has learnt, and none was dropped
    others = [msrl.Evaluator("other").run(doorman), doorman.batch_evaluate(seed=1)]
    assert len({seed for result in [one, *others] for seed in result.seeds}) == 30


def test_predict_keeps_to_the_mask_and_to_the_spaces_start(doorman):
    assert [doorman.predict(row, [1, 1, 1]) for row in np.eye(3)] == [10, 11, 12]
    assert doorman.predict([1, 0, 0], action_mask=[0, 0, 1]) == 12
    for observation, mask, cause in [
        ([1, 0, 0], [0, 0, 0], "allows no action"),
        ([1, 0, 0], [1, 1], "3 zeros and ones"),
        ([1, 0], None, "shape"),
        ([np.nan, 0, 0], None, "NaN"),
        ((np.zeros(3), {}), None, "without the info"),
    ]:
        with pytest.raises(ValueError, match=cause):
            doorman.predict(observation, mask)


def test_outputs_have_a_row_for_each_step(doorman):
    result = msrl.Evaluator(episodes=5, stats=None, outputs=["action", "value", "q_values"]).run(doorman)
    assert result.stats == {}
    for outputs, length in zip(result.outputs, result.lengths, strict=True):
        assert outputs["q_values"].shape == (length, 3)
        assert (outputs["action"] == 10 + outputs["q_values"].argmax(1)).all()
        assert outputs["value"] == pytest.approx(np.ones(length), abs=0.1)


def test_rewards_by_hand():
    stats = STATISTICS["rewards"]()([1.0, 2.0, 6.0], [10, 20, 60])
    half = 4.302653 * (7 / 3) ** 0.5  # Student's t for 2 degrees of freedom; the sample variance is 7
    assert stats.pop("ci95") == pytest.approx([3 - half, 3 + half])
    assert list(stats.values()) == pytest.approx([3, (14 / 3) ** 0.5, 1, 6, 30])
    assert STATISTICS["rewards"]()([1.0], [1])["ci95"] is None


def test_win_rates_by_hand():
    winrate = STATISTICS["winrate"]()
    winrate([1.0, 1.5, 1.0, -1.0], [])
    assert winrate([1.0, 0.0, -1.0, -1.0], []) == {
        "wins": 1,
        "losses": 2,
        "draws": 1,
        "win_rate": 0.25,
        "overall_win_rate": 0.5,
        "best_win_rate": 0.75,
    }


def test_winrate_on_blackjack():
    agent = msrl.PPOAgent("Blackjack-v1")
    evaluator = msrl.Evaluator("table", episodes=200, n_envs=1, stats="winrate", outputs="probabilities")
    result, env = evaluator.run(agent), gymnasium.make("Blackjack-v1")
    signs = [np.sign(by_hand(agent, env, seed)[0]) for seed in result.seeds]
    assert [result.stats[key] for key in ("wins", "draws", "losses")] == [signs.count(s) for s in (1, 0, -1)]
    assert result.outputs[0]["probabilities"].sum(1) == pytest.approx(1)


class Endless(gymnasium.Env):
    observation_space, action_space = Box(-1, 1, (4,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.float32), {}

    def step(self, action):
        return np.zeros(4, np.float32), 2.0, False, False, {}


def test_an_endless_episode_is_cut(unbroken, monkeypatch):
    monkeypatch.setattr(unbroken, "settings", unbroken.settings.model_copy(update={"eval_max_steps": 30}))
    assert msrl.Evaluator(env=Endless, episodes=1).run(unbroken).returns == [60]


def test_mistakes_name_their_cause(unbroken):
    for attempt, cause in [
        (lambda: msrl.Evaluator(stats="winrat"), "Did you mean winrate"),
        (lambda: msrl.Evaluator(episodes=0), "number of episodes"),
        (lambda: msrl.Evaluator(outputs="q_value").run(unbroken), "Did you mean q_values"),
        (lambda: msrl.Evaluator(env="Acrobot-v1").run(unbroken), "this environment has"),
        (lambda: msrl.Evaluator().run("runs/dqn"), "an agent, a loaded policy or a function"),
        (lambda: unbroken.predict([0, 0, 0, 0], action_mask=[1, 0]), "takes no action_mask"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attempt()
