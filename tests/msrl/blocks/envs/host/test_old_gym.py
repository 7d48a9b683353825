"""Environments of the old gym package, in the forms that people wrote them."""

import gymnasium
import numpy as np
import pytest

from msrl.blocks.envs.host import protocol
from msrl.blocks.envs.make import make_gymnasium
from msrl.errors import MsrlError

gym = pytest.importorskip("gym")


class Plain(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def look(self):
        return np.float32([self.np_random.random()])

    def reset(self):
        return self.look()

    def step(self, action):
        return self.look(), 1.0, True, {"TimeLimit.truncated": action == 1}


class SeedMethod(Plain):
    def seed(self, seed=None):
        self.np_random = np.random.default_rng(seed)


class SeedIsANumber(Plain):
    seed = 7


class IgnoresItsOptions(SeedMethod):
    def reset(self, **options):
        return self.look()


class NewResetOldStep(Plain):
    def reset(self, seed=None):
        gym.Env.reset(self, seed=seed)
        return self.look(), {}


class GymnasiumsSpaces(Plain):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)


class OldWrapper(gym.Wrapper):
    def __init__(self):
        super().__init__(NewResetOldStep())

    def reset(self):
        return self.env.reset()[0]


@pytest.mark.parametrize(
    "form",
    [Plain, SeedMethod, SeedIsANumber, IgnoresItsOptions, NewResetOldStep, GymnasiumsSpaces, OldWrapper],
)
def test_it_is_seeded_and_tells_a_time_limit_from_an_end(form):
    env = make_gymnasium(form)
    first, again, other = (env.reset(seed=seed)[0] for seed in (1, 1, 2))
    assert first in env.observation_space and first == again != other
    assert [env.step(action)[1:4] for action in (0, 1)] == [(1, True, False), (1, False, True)]


def test_the_newer_api_keeps_its_time_limit():
    env = make_gymnasium(lambda: gym.make("Pendulum-v1"))
    env.reset(seed=0)
    assert protocol.time_limit(env) == 200 and len(env.step(np.float32([0]))) == 5


def test_one_that_the_user_has_converted_with_shimmy():
    shimmy = pytest.importorskip("shimmy")
    env = make_gymnasium(lambda: shimmy.GymV26CompatibilityV0(env=gym.make("CartPole-v1")))
    assert protocol.name_of(env) == "CartPole-v1"


def test_refusals_name_the_cause(monkeypatch):
    swapped = type("Swapped", (Plain,), {"action_space": gym.spaces.Box(np.ones(2), -np.ones(2))})
    with pytest.raises(MsrlError, match=r"action_space of Swapped: .* low bound above its high one"):
        make_gymnasium(swapped)
    monkeypatch.setitem(gym.envs.registry, "Old-v0", gym.envs.registration.EnvSpec("Old-v0", Plain))
    with pytest.raises(MsrlError, match="registry of the old gym package"):
        make_gymnasium("Old-v0")
    with pytest.raises(MsrlError, match=r"returns 4 values, and a wrapper of gym 0\.26 takes 5"):
        make_gymnasium(lambda: gym.wrappers.TimeLimit(Plain(), 5)).step(0)
