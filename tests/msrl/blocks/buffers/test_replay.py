"""The replay buffer against a plain list of everything that was added."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from mindspore import Tensor, nn

from msrl import jit
from msrl.blocks.buffers import frames
from msrl.blocks.buffers.priorities import SumTree
from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.random import RandomStream

GAMMA = 0.9
FIELDS = ("row", "obs", "action", "note", "reward", "discount", "next_obs", "weight")
SCREEN = Box(0, 255, (8, 8, 1), np.uint8)


class Recorded(nn.Cell):
    """A buffer that is fed random episodes, which `history` keeps as [step][environment]."""

    engine = "native"

    def __init__(self, space, n_envs, capacity, stack=1, batch=512, **options):
        super().__init__()
        if stack > 1:
            space = Box(0, 255, (stack, *space.shape), np.uint8)
        self.spec = ObservationSpec.of(space, frame_stack=stack)
        env = SimpleNamespace(
            observation_spec=self.spec, action_spec=ActionSpec.of(Discrete(9)), n_envs=n_envs
        )
        random = RandomStream(0, "replay")
        self.buffer = ReplayBuffer(env, capacity, batch, random, gamma=GAMMA, extras=("note",), **options)
        self.rng, self.history = np.random.default_rng(0), []

    @jit
    def add(self, transition):
        self.buffer.add(transition)
        return self.buffer.size + 0

    @jit
    def draw(self):
        batch = self.buffer.sample()
        return tuple([batch[name] for name in FIELDS])

    def sample(self):
        return {name: value.asnumpy() for name, value in zip(FIELDS, self.draw(), strict=True)}

    def observation(self, before=None):
        new = self.rng.integers(256, size=self.spec.shape).astype(self.spec.dtype)
        if self.spec.frame_stack == 1:
            return new
        return new[:1].repeat(len(new), 0) if before is None else np.concatenate([before[1:], new[:1]])

    def feed(self):
        steps = []
        for last in self.history[-1] if self.history else [None] * self.buffer.n_envs:
            first = last is None or last["terminated"] or last["truncated"]
            obs, end = self.observation() if first else last["next_obs"], self.rng.random()
            step = {"obs": obs, "next_obs": self.observation(obs), "first": first}
            step |= {"terminated": end < 0.15, "truncated": 0.1 < end < 0.3}
            reward, note = self.rng.normal(size=2).astype(np.float32)
            steps.append(step | {"action": np.int32(self.rng.integers(9)), "reward": reward, "note": note})
        self.history.append(steps)
        return int(self.add({key: np.array([step[key] for step in steps]) for key in steps[0]}))

    def expected(self):
        """What each row that may be drawn should give."""
        buffer, rows = self.buffer, {}
        for time in range(len(self.history))[-(buffer.capacity // buffer.n_envs) :]:
            for env, start in enumerate(self.history[time]):
                reward, discount = 0.0, 1.0
                for last in (steps[env] for steps in self.history[time : time + buffer.n_step]):
                    reward, discount = reward + discount * last["reward"], discount * GAMMA
                    if last["terminated"] or last["truncated"]:
                        break
                ends = {"reward": reward, "discount": discount * (not last["terminated"])}
                rows[(time * buffer.n_envs + env) % buffer.rows] = (
                    start | ends | {"next_obs": last["next_obs"]}
                )
        return rows


@pytest.mark.parametrize(
    ("space", "n_envs", "options"),
    [
        (Box(0, 255, (3,)), 3, {"n_step": 4}),
        (Dict({"screen": SCREEN, "speed": Box(0, 255, (2,))}), 2, {"n_step": 2}),
        (SCREEN, 1, {}),
        (SCREEN, 3, {"stack": 4, "n_step": 3}),
        (SCREEN, 2, {"stack": 3, "priority_exponent": 0.5}),
    ],
    ids=["n-step", "dict", "frames", "stacks", "stacks with priorities"],
)
def test_samples_are_the_newest_transitions_through_three_turns_of_the_ring(space, n_envs, options):
    recorded = Recorded(space, n_envs, 18, **options)
    for _ in range(60 // n_envs):
        size, batch, expected = recorded.feed(), recorded.sample(), recorded.expected()
        assert set(batch["row"]) == set(expected) and size == len(expected)
        assert batch["obs"].dtype == recorded.spec.dtype and batch["action"].dtype == np.int32
        assert (batch["weight"] == 1).all()
        rows, places = np.unique(batch["row"], return_index=True)
        for name in FIELDS[1:-1]:
            wanted = [expected[row][name] for row in rows]
            np.testing.assert_allclose(batch[name][places], wanted, atol=1e-5, err_msg=name)


def test_a_row_whose_final_frame_is_lost_has_no_weight(monkeypatch):
    monkeypatch.setattr(frames, "_FREE_BYTES_FOR_FINALS", 0)
    recorded, lost = Recorded(SCREEN, 2, 128, stack=2, batch=64), 0
    for _ in range(150):
        recorded.feed()
        batch, expected = recorded.sample(), recorded.expected()
        steps = [expected[row] for row in batch["row"]]
        right = (batch["next_obs"] == [step["next_obs"] for step in steps]).all((1, 2, 3))
        np.testing.assert_array_equal(batch["weight"], right | (batch["discount"] == 0))
        assert (right | [step["terminated"] or step["truncated"] for step in steps]).all()
        lost += (batch["weight"] == 0).sum()
    assert lost


def test_a_million_atari_steps_take_under_eight_gigabytes():
    spec = ObservationSpec.of(Box(0, 255, (4, 84, 84), np.uint8), frame_stack=4)
    assert (10**6 + frames.final_slots(spec, 10**6, 1)) * frames.frame_bytes(spec) < 8e9


def test_priorities_set_the_chances_and_the_weights():
    recorded = Recorded(Box(0, 255, (1,)), 1, 20, batch=40_000, priority_exponent=0.5)
    for _ in range(20):
        recorded.feed()
    errors = np.linspace(-9, 4, 20, dtype=np.float32)
    recorded.buffer.update_priorities(Tensor(np.arange(20, dtype=np.int32)), Tensor(errors))
    recorded.feed()
    recorded.feed()
    priorities = np.sqrt(np.abs(errors))
    priorities[:2] = 3  # new rows get the highest so far
    batch = recorded.sample()
    np.testing.assert_allclose(np.bincount(batch["row"]) / 40_000, priorities / priorities.sum(), atol=0.006)
    np.testing.assert_allclose(batch["weight"], (priorities.min() / priorities)[batch["row"]], rtol=1e-4)


@pytest.mark.parametrize("size", [1, 16, 17, 5000])
def test_the_sum_tree_never_draws_an_empty_row(size):
    rng, tree = np.random.default_rng(size), SumTree(size)
    rows = np.unique([0, size - 1, *rng.integers(size, size=8)]).astype(np.int32)
    tree.set(Tensor(rows), Tensor(np.full(len(rows), 1e6, np.float32)))
    priorities = np.zeros(size, np.float32)
    priorities[rows] = rng.uniform(
        1e-4, 1e-3, len(rows)
    )  # they would drown in a total that was only adjusted
    tree.set(Tensor(rows), Tensor(priorities[rows]))
    drawn, found = (x.asnumpy() for x in tree.sample(20_000, RandomStream(0, "tree")))
    assert set(drawn) == set(rows)
    np.testing.assert_array_equal(found, priorities[drawn])
    np.testing.assert_allclose(np.bincount(drawn) / 20_000, priorities / priorities.sum(), atol=0.015)
