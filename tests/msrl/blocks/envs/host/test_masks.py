"""Action masks in each of the three conventions."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import FlattenObservation, TimeLimit, TransformAction

import msrl
from msrl.algorithms import PPOTrainer
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.host.wrappers.masks import with_masks
from msrl.blocks.envs.make import make_envs, make_gymnasium
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.spaces.mask_flags import flat_mask
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.blocks.migrations import StoredRun, building_for
from msrl.blocks.state import named_state
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit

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
    for forgetful in (
        lambda: agent.predict(observation),
        lambda: agent.encode(observation),
        lambda: agent.begin_episode().predict(observation, deterministic=False),
        lambda: agent.predict_batch(observation[None]),
        lambda: agent.predict_batch([observation] * 2, [own.free, None]),
    ):
        with pytest.raises(UsageError, match=r"action_mask=env.action_masks\(\), or 4 ones"):
            forgetful()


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


@pytest.mark.parametrize("env", [InInfo, ByMethod, InObservation])
def test_a_mask_follows_a_wrapper_that_changes_the_actions(env):
    doubled = TransformAction(env(), lambda action: 3 - (action - 1) % 4, Discrete(8, start=1))
    with make_gymnasium(doubled, options=AUTO) as played:
        for seed in range(4):
            allowed = np.flatnonzero(played.reset(seed=seed)[1]["action_mask"])
            assert len(allowed) == 2 and played.step(allowed[seed % 2] + 1)[1] == 1


def paired(env):
    return TransformAction(env(), lambda pair: 2 * pair[0] + pair[1], MultiDiscrete([2, 2]))


def scored(env):
    return TransformAction(env(), np.argmax, Box(0, 1, (4,)))


class Short(Shelves):
    observation_space = Dict(action_mask=MultiBinary(3))

    def _deal(self):
        super()._deal()
        return {"action_mask": self.free[:3].astype(np.int8)}


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        *(
            (partial(wrap, env), "TransformAction changes the actions")
            for wrap in (paired, scored)
            for env in (InInfo, ByMethod, InObservation)
        ),
        (Short, "3 entries for 4 choices"),
    ],
)
def test_a_mask_that_cannot_be_used_is_refused_unless_the_run_began_without_it(make, fault):
    with pytest.raises(EnvError, match=f"{fault}.*action_masks: info"):
        make_envs(make, 1, 0, options=AUTO)
    with pytest.warns(EnvWarning, match="goes on as it began"):
        info = with_masks(make(), predates_checks=True).reset(seed=0)[1]
    assert info.keys() == make().reset(seed=0)[1].keys()


class Translating(gymnasium.ActionWrapper):
    """Turns the mask round itself, in place."""

    def action(self, action):
        return 3 - action

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        info["action_mask"][:] = info["action_mask"][::-1].copy()
        return observation, info


class Slipping(gymnasium.ActionWrapper):
    def action(self, action):
        return int(self.np_random.integers(4)) if self.np_random.random() < 0.3 else action


class PairedWithMasks(TransformAction):
    def action_masks(self):
        return np.eye(2)[list(divmod(self.unwrapped.free.argmax(), 2))]


def test_a_mask_that_fits_the_outer_actions_stays_as_it_is():
    def mask_of(env, seed):
        return np.ravel(with_masks(env).reset(seed=seed)[1]["action_mask"]).tolist()

    class ShortWithInfo(Short, InInfo):
        pass

    for seed in range(6):
        plain, slipping, geared = InInfo(), Slipping(InInfo()), InInfo()
        free = mask_of(plain, seed)
        assert mask_of(Translating(InInfo()), seed) == free[::-1]
        assert mask_of(ShortWithInfo(), seed) == mask_of(slipping, seed) == free
        assert slipping.np_random.random() == plain.np_random.random()
        geared.action_space = Dict(gear=Discrete(4), throttle=Box(0, 9))
        scaled = TransformAction(geared, lambda action: action | {"throttle": action["throttle"] / 2}, None)
        assert mask_of(scaled, seed) == free
        own = PairedWithMasks(InInfo(), lambda pair: 2 * pair[0] + pair[1], MultiDiscrete([2, 2]))
        assert mask_of(own, seed) == own.action_masks().ravel().tolist()


def test_only_a_mask_of_the_policys_own_actions_is_read_from_an_observation():
    turned = make_envs(lambda: TransformAction(InObservation(), lambda a: 3 - a, None), 1, 0, options=AUTO)
    assert turned.observation_spec.mask_in(InObservation().reset()[0]) is None
    stacked = make_envs(InObservation, 1, 0, options=AUTO, frame_stack=2).observation_spec
    assert stacked.mask_in({"action_mask": np.eye(4)[:2]}).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (Discrete(3), [0.5, 0.5, 0]),
        (Discrete(3), [0, 0, -np.inf]),
        (Discrete(3), [0, 1]),
        (Discrete(3), [0, 1, 2]),
        (Discrete(3), {0, 1}),
        (MultiDiscrete([3, 3]), np.ones((3, 2))),
        (Dict(a=Discrete(3), b=Discrete(2)), [[1, 0], [0, 1, 1]]),
    ],
)
def test_what_only_looks_like_a_mask_is_refused(space, mask):
    with pytest.raises(EnvError, match="The action mask"):
        flat_mask(mask, sum(ActionSpec.of(space).choices), space)


def test_flags_by_number_may_come_in_any_order():
    assert flat_mask({2: True, 0: False, 1: False}, 3, Discrete(3)) == [0, 0, 1]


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


@pytest.mark.parametrize("env", [Short, lambda: AsyncVectorEnv([Short] * 2)])
def test_a_stored_run_opens_in_spite_of_a_mask_that_cannot_be_used(env):
    with pytest.raises(EnvError, match="3 entries for 4 choices"):
        PPOTrainer.build(env, {"n_envs": 2})
    with building_for(StoredRun(None)), pytest.warns(EnvWarning, match="goes on as it began"):
        PPOTrainer.build(env, {"n_envs": 2}).close()


class SafetyNet(gymnasium.ActionWrapper):
    def action(self, action):
        return action if self.unwrapped.free[action] else int(self.unwrapped.free.argmax())


class Strict(gymnasium.ActionWrapper):
    def action(self, action):
        assert self.unwrapped.free[action]
        return action


class Diary(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.history, self.file = [], Path("diary").open("w")  # noqa: SIM115

    def action(self, action):
        self.history.append(action)
        print(action, file=self.file, flush=True)
        return action


@pytest.mark.parametrize("wrapper", [SafetyNet, Strict, Diary])
def test_a_wrapper_that_only_watches_the_actions_keeps_the_mask(wrapper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = with_masks(given := wrapper(InInfo()))
    first = env.reset(seed=0)[1]["action_mask"]
    assert np.array_equal(first, env.unwrapped.free)
    assert np.array_equal(env.step(first.argmax())[4]["action_mask"], env.unwrapped.free)
    if wrapper is Diary:
        given.file.close()
        assert given.history == [first.argmax()] and Path("diary").read_text() == f"{first.argmax()}\n"


class AtResetAlone(InInfo):
    def step(self, action):
        return self._deal(), 1.0, False, False, {}


def test_a_stored_run_goes_on_with_a_mask_from_reset_alone():
    envs = make_envs(AtResetAlone, 1, 0, options=EnvOptions(predates_checks=True))
    assert envs.runner.step(np.int32([0]))[4][0, -4:].all()
