"""Action masks in each of the three conventions."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import FlattenObservation, TimeLimit, TransformAction

import msrl
from msrl.algorithms import PPOTrainer
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.make import make_envs, make_gymnasium
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.state import named_state
from tests.environments import kit

AUTO = EnvOptions(action_masks="auto")


class Shelves(gymnasium.Env):
    """One of four shelves is free, and nothing but the mask tells which."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3
        return self._deal(), self._info()

    def step(self, action):
        assert self.free[action], "a forbidden action"
        self.left -= 1
        return self._deal(), 1.0, False, not self.left, self._info()

    def _deal(self):
        self.free = np.arange(4) == self.np_random.integers(4)
        return np.float32([0])

    def _info(self):
        return {}


class InInfo(Shelves):
    def _info(self):
        return {"action_mask": self.free}


class ByMethod(Shelves):
    def action_masks(self):
        assert self.left, "there is no mask after the end"
        return self.free.tolist()


class InObservation(Shelves):
    observation_space = Dict(action_mask=MultiBinary(4), seen=Box(0, 1, (1,)))

    def _deal(self):
        return {"seen": super()._deal(), "action_mask": self.free.astype(np.int8)}


def flattened():
    return TimeLimit(FlattenObservation(InObservation()), 9)


@pytest.mark.parametrize(
    ("env", "how"),
    [
        *((env, {}) for env in (InInfo, ByMethod, InObservation, flattened, flattened())),
        (lambda: TimeLimit(ByMethod(), 9), {"frame_stack": 2}),
        (InObservation, {"frame_stack": 2}),
        (flattened, {"workers": 1}),
        (lambda: AsyncVectorEnv([InInfo] * 2), {}),
        (lambda: AsyncVectorEnv([InObservation] * 2, autoreset_mode="SameStep"), {}),
        (lambda: AsyncVectorEnv([ByMethod] * 2, autoreset_mode="SameStep"), {}),
    ],
)
def test_the_mask_is_the_present_one(env, how):
    envs = make_envs(env, 2, 0, options=AUTO, **how)
    obs, chosen = envs.obs.asnumpy(), set()
    for _ in range(12):
        assert obs[:, -4:].sum(1).tolist() == [1, 1]
        actions = obs[:, -4:].argmax(1).astype(np.int32)
        chosen.update(actions.tolist())
        obs = envs.runner.step(actions)[4]
    envs.close()
    assert chosen == {0, 1, 2, 3}


@pytest.mark.parametrize(("name", "env"), [("PPO", ByMethod), ("DQN", InObservation)])
def test_training_scoring_and_predicting_obey_it(name, env):
    cfg = getattr(kit, name) | {"normalize_observations": True, "total_steps": 128}
    with msrl.supported_algo[name](env=env, cfg=cfg) as agent:
        assert agent.train(progress=False).eval_return == 3
    assert agent.batch_evaluate().eval_value == agent.deploy().eval_value == 3
    own = env()
    observation, _ = own.reset(seed=1)
    if env is InObservation:
        assert own.free[agent.predict(observation)]
        return
    assert own.free[agent.predict(observation, own.action_masks())]
    with pytest.warns(EnvWarning, match=r"got none.*action_mask=env.action_masks\(\)"):
        agent.predict(observation)


@pytest.mark.parametrize("screen", [False, True])
def test_a_mask_changes_no_network(screen):
    class Seen(ByMethod):
        observation_space = Box(0, 255, (8, 8, 3), np.uint8) if screen else Box(0, 1, (1,))

        def _deal(self):
            return super()._deal()[0] * self.observation_space.sample()

    def layout(masks):
        trainer = PPOTrainer.build(Seen, {"action_masks": masks, "normalize_observations": True})
        assert trainer.msrl.env.observation_spec.mask_size == (4 if masks == "auto" else 0)
        shapes = {key: value.shape for key, value in named_state(trainer.policy).items()}
        return shapes, trainer.policy.actor.inputs.shape

    assert layout("auto") == layout("info")


@pytest.mark.parametrize("env", [ByMethod, InObservation])
def test_a_mask_follows_a_wrapper_that_changes_the_actions(env):
    doubled = TransformAction(env(), lambda action: 3 - (action - 1) % 4, Discrete(8, start=1))
    with make_gymnasium(doubled, options=AUTO) as played:
        for seed in range(4):
            allowed = np.flatnonzero(played.reset(seed=seed)[1]["action_mask"])
            assert len(allowed) == 2 and played.step(allowed[seed % 2] + 1)[1] == 1
    paired = TransformAction(env(), lambda pair: 2 * pair[0] + pair[1], MultiDiscrete([2, 2]))
    with pytest.warns(EnvWarning, match="TransformAction changes the actions"):
        assert not make_envs(paired, 1, 0, options=AUTO).observation_spec.mask_size


def test_a_nested_mask_is_read_as_the_space_is():
    def flags(space, mask):
        env = InInfo()
        env.action_space, env._info = space, lambda: {"action_mask": mask}
        return make_envs(env, 1, 0).obs.asnumpy()[0, 1:].tolist()

    keyed = Dict([("fire", Discrete(2)), ("move", Discrete(3))])
    assert flags(keyed, {"move": [1, 0, 0], "fire": [0, 1]}) == [0, 1, 1, 0, 0]
    with pytest.raises(EnvError, match=r"pieces of \[2, 3\] flags, for \[3, 2\]"):
        flags(MultiDiscrete([3, 2]), ([1, 0], [1, 0, 0]))


@pytest.mark.parametrize("other", [lambda self, player: [1, 0, 0, 0], {"first": [1, 0, 0, 0]}])
def test_something_else_of_that_name_is_no_mask(other):
    env = type("Other", (Shelves,), {"action_masks": other})
    assert not make_envs(env, 1, 0, options=AUTO).observation_spec.mask_size
