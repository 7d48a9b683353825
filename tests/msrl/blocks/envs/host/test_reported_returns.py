"""A reported return is the environment's own, from the policy's own actions, on the reported seeds."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import ClipReward, TimeLimit

import msrl
from msrl.algorithms import DQNTrainer
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.make import make_envs, make_gymnasium
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.migrations import StoredRun, building_for
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit

RAW = EnvOptions(raw_returns=True)


class Runner(gymnasium.Env):
    """Shows noise and forbids an action at random. It notes its episodes, and pays their length."""

    observation_space, action_space = Box(-9, 9, (4,)), Discrete(4)

    def __init__(self, length=3):
        self.length, self.episodes = length, []

    def _show(self):
        mask = (np.arange(4) != self.np_random.integers(4)).astype(np.int8)
        self.shown = self.np_random.uniform(-9, 9, 4).astype(np.float32), mask
        return self.shown[0], {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes.append([])
        return self._show()

    def step(self, action):
        self.episodes[-1].append((*self.shown, action))
        obs, info = self._show()
        ended = len(self.episodes[-1]) == self.length
        return obs, float(ended * self.length), ended, False, info


class Relay(SyncVectorEnv):
    """A vector that msrl cannot take apart."""

    def __init__(self, mode):
        super().__init__([lambda n=n: Runner(n) for n in (7, 2, 3)], autoreset_mode=mode)
        self.seeds = []

    def reset(self, *, seed=None, options=None):
        self.seeds += [] if seed is None else [seed]
        return super().reset(seed=seed, options=options)

    def check_actions(self, agent):
        for member in self.envs:
            assert any(member.episodes)
            for steps in member.episodes:
                episode = agent.begin_episode()
                assert [episode.predict(obs, mask) for obs, mask, _ in steps] == [step[2] for step in steps]
            member.episodes.clear()


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    relay, cfg = Relay(AutoresetMode.NEXT_STEP), kit.PPO | {"recurrent": "gru"}
    with msrl.PPOAgent(env=Runner, eval_env=relay, cfg=cfg, exp_name=tmp_path_factory.mktemp("run")) as agent:
        yield agent, relay


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_slot_gets_the_policys_action_and_a_turn_at_being_scored(recurrent, mode):
    agent, relay = recurrent[0], Relay(mode)
    result = msrl.Evaluator(env=relay, episodes=6).run(agent)
    assert result.returns == result.lengths == [7, 2, 3] * 2
    assert result.seeds == relay.seeds and max(result.seeds) + 3 < 2**31
    relay.check_actions(agent)


def test_and_so_in_the_evaluations_of_training(recurrent):
    agent, relay = recurrent
    assert float(agent.trainer.evaluate()) == (7 + 2 + 3) / 3
    relay.check_actions(agent)
    assert agent.deploy(seed=[2**30 + 1, 2**32 - 1]).seeds == relay.seeds[-2:] == [2**30 + 1, 2**30 - 1]


@pytest.mark.parametrize("wrap", [lambda vector: vector, VectorWrapper])
def test_the_scored_member_has_the_reported_seed(recurrent, wrap):
    def actions(env):
        result = msrl.Evaluator(env=env, episodes=5, n_envs=1, outputs="action").run(recurrent[0])
        return result.seeds, [each["action"].tolist() for each in result.outputs]

    assert actions(wrap(SyncVectorEnv([Runner] * 3))) == actions(Runner)


def test_masks_that_a_policy_does_not_expect_or_does_not_get_are_refused(recurrent):
    class Unmasked(Runner):
        def _show(self):
            return super()._show()[0], {}

    class MaskedAtFirst(Runner):
        def step(self, action):
            return *super().step(action)[:4], {}

    for env, cause in [(Unmasked, r"reset\(\) gave none"), (MaskedAtFirst, r"step\(\) gives no mask")]:
        with pytest.raises(EnvError, match=cause):
            msrl.Evaluator(env=env).run(recurrent[0])
    envs = make_envs(MaskedAtFirst, 1, 0)
    with pytest.raises(EnvError, match="no mask"):
        envs.runner.step(np.int32([0]))
    with pytest.raises(EnvError, match="the policy takes none"):
        msrl.Evaluator(env=Runner).run(msrl.DQNAgent(env=Unmasked))


def test_a_final_mask_that_is_lost_is_not_learned_from():
    class ByMethod(kit.Steps):
        length = 1

        def action_masks(self):
            return [1, 0]

    vector = VectorWrapper(SyncVectorEnv([ByMethod], autoreset_mode=AutoresetMode.SAME_STEP))
    handler = DQNTrainer.handler(vector, kit.DQN)
    with pytest.raises(EnvError, match="learn from forbidden actions"):
        handler.env.runner.step(np.int32([0]))


def halved():
    return ClipReward(kit.Steps(), 0, 0.5)


def test_reward_wrappers_within_a_vector_are_seen_through_or_refused():
    vector = gymnasium.wrappers.vector.TransformReward(SyncVectorEnv([halved, kit.Steps]), lambda r: 10 * r)
    envs = make_envs(vector, 1, 0, options=RAW)
    _, reward, *_, raw_reward, _ = envs.runner.step(np.int32([0, 0]))
    assert (reward.tolist(), raw_reward.tolist()) == ([5, 10], [1, 1])
    vector = AsyncVectorEnv([kit.Steps, halved])
    with pytest.raises(UsageError, match=r"ClipReward changes rewards.*env_workers.*raw_returns: false"):
        DQNTrainer.handler(vector, kit.DQN)
    DQNTrainer.handler(vector, kit.DQN | {"raw_returns": False}).close()
    stored = StoredRun((vector.single_observation_space, vector.single_action_space))
    with building_for(stored), pytest.warns(EnvWarning, match="as it began"):
        DQNTrainer.handler(vector, kit.DQN).close()
    with pytest.raises(UsageError, match="ClipReward changes rewards"):
        msrl.Evaluator(env=vector).run(msrl.DQNAgent(env=kit.Steps))
    vector.close()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "reward_clipping=False"),
        ({"reward_clipping": False, "life_loss_info": True}, "life_loss_info=False"),
        ({"reward_clipping": False, "episodic_life": True}, "episodic_life=False"),
        ({"reward_clipping": False, "batch_size": 1}, "Leave out batch_size"),
    ],
)
def test_an_ale_vector_that_hides_the_score_is_refused(settings, cause):
    pytest.importorskip("ale_py")
    with pytest.raises(UsageError, match=cause):
        DQNTrainer.handler(gymnasium.make_vec("ALE/Alien-v5", 2, num_threads=1, **settings), kit.DQN)


def test_envpool_takes_seeds_and_reports_whole_games():
    envpool = pytest.importorskip("envpool")
    with make_gymnasium(lambda: VectorWrapper(envpool.make_gymnasium("CartPole-v1", num_envs=2))) as env:
        starts = [env.reset(seed=seed)[0].tolist() for seed in (1, 9, 1)]
    assert starts[0] == starts[2] != starts[1]
    assert starts[1] == envpool.make_gymnasium("CartPole-v1", seed=9).reset()[0][0].tolist()

    pool = envpool.make_gymnasium("SpaceInvaders-v5", reward_clip=True, episodic_life=True)
    envs, lives, hits, over = make_envs(pool, 1, 0, options=RAW), 0, 0, False
    while not over:
        _, reward, terminated, _, _, score, over = envs.runner.step(np.int32([1]))
        lives, hits = lives + terminated.item(), hits + reward.item()
    assert lives == 3 and score >= 5 * hits > 0


def test_a_vectors_episodes_have_their_true_time_limit():
    assert (
        make_envs(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=900), 1, 0).max_episode_steps == 900
    )
    members = [lambda n=n: TimeLimit(kit.Steps(), n) for n in (2, 40_000)]
    assert make_envs(VectorWrapper(SyncVectorEnv(members)), 1, 0).max_episode_steps == 40_000


def test_an_episode_that_is_cut_is_followed_by_the_others():
    class StuckAtFirst(kit.Steps):
        def reset(self, *, seed=None, options=None):
            self.length = 2 if seed is None else None
            return super().reset(seed=seed)

    with msrl.DQNAgent(env=StuckAtFirst, cfg=kit.DQN | {"eval_max_steps": 8}) as agent:
        assert float(agent.trainer.evaluate()) == (8 + 2 + 2) / 3
        with pytest.warns(EnvWarning, match="1 of 1 episodes.*raise eval_max_steps"):
            assert agent.deploy().returns == [8]
