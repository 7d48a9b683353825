"""A buffer's transitions, moved into one of another shape, against a plain list of all that was added."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mindspore import Tensor

from msrl.blocks.buffers import frames
from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.buffers.transfer import refill
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.random import RandomStream
from msrl.blocks.state import named_state

SPECS = {
    "vector": ObservationSpec.of(Box(0, 255, (3,))),
    "image": ObservationSpec.of(Box(0, 255, (8, 8, 1), np.uint8)),
    "stack": ObservationSpec.of(Box(0, 255, (3, 8, 8), np.uint8), frame_stack=3),
}


def buffer_for(spec, n_envs, capacity, **options):
    env = SimpleNamespace(observation_spec=spec, action_spec=ActionSpec.of(Discrete(9999)), n_envs=n_envs)
    return ReplayBuffer(env, capacity, 4, RandomStream(0, "replay"), gamma=0.5, n_step=2, **options)


def feed(buffer, spec, steps, known, last=None):
    """A step's action is its place in `known`."""
    rng, last = np.random.default_rng(len(known)), last or [None] * buffer.n_envs

    def observation(before=None):
        new = rng.integers(256, size=spec.shape).astype(spec.dtype)
        if spec.frame_stack == 1:
            return new
        return new[:1].repeat(len(new), 0) if before is None else np.concatenate([before[1:], new[:1]])

    for _ in range(steps):
        for env, before in enumerate(last):
            first, end = before is None or before["ended"], rng.random()
            obs = observation() if first else before["next_obs"]
            step = {"obs": obs, "next_obs": observation(obs), "first": first, "action": np.int32(len(known))}
            last[env] = step | {
                "terminated": end < 0.1,
                "ended": end < 0.25,
                "reward": np.float32(rng.normal()),
            }
            known.append(last[env])
            if not first:
                before["following"] = last[env]
        buffer.add({key: Tensor(np.array([step[key] for step in last])) for key in last[0]})
    return last


def check(buffer, known):
    """Returns the steps that can be drawn. Each is a true transition of one step or two, or has no weight."""
    rows = (int(buffer.cursor) - 1 - np.arange(int(buffer.size))) % buffer.rows
    batch = {key: value.asnumpy() for key, value in buffer.read(Tensor(rows.astype(np.int32))).items()}
    for i, step in enumerate(known[action] for action in batch["action"]):
        assert np.array_equal(batch["obs"][i], step["obs"])
        one_step = batch["reward"][i] == step["reward"]
        last = step if one_step else step["following"]
        assert batch["reward"][i] == pytest.approx(
            step["reward"] + 0.5 * last["reward"] * (not one_step), abs=1e-6
        )
        assert batch["discount"][i] == (0.5 if one_step else 0.25) * (not last["terminated"])
        assert (
            last["terminated"]
            or not batch["weight"][i]
            or np.array_equal(batch["next_obs"][i], last["next_obs"])
        )
    return batch["action"][batch["weight"] > 0].tolist()


def arrays(buffer):
    return {key: parameter.asnumpy() for key, parameter in named_state(buffer).items()}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", SPECS)
@pytest.mark.parametrize(("n_envs", "capacity"), [(3, 300), (3, 21), (1, 300), (5, 300), (2, 20)])
def test_the_newest_transitions_move_over_and_stay_true(kind, n_envs, capacity):
    spec, known = SPECS[kind], []
    old, new = buffer_for(spec, 3, 60), buffer_for(spec, n_envs, capacity)
    last = feed(old, spec, 27, known)
    refill(new, arrays(old), 3, 0.6)
    kept, newest = check(new, known), set(range(81)[-min(60, capacity + 2) :])
    assert len(set(kept)) == len(kept) and set(kept) <= newest
    assert len(kept) > len(newest) - n_envs - 2 or (
        kind == "stack" and n_envs != 3 and len(kept) > len(newest) / 2
    )
    feed(new, spec, 4, known, last if n_envs == 3 else None)
    assert set(range(81, len(known))) <= set(check(new, known))


def test_a_final_frame_that_was_lost_stays_lost(monkeypatch):
    spec, known = SPECS["stack"], []
    new = buffer_for(spec, 2, 200)
    monkeypatch.setattr(frames, "_FREE_BYTES_FOR_FINALS", 0)
    old = buffer_for(spec, 2, 64)
    feed(old, spec, 40, known)
    refill(new, arrays(old), 2, 0.6)
    assert check(new, known) == check(old, known) and len(check(old, known)) < 64


@pytest.mark.parametrize("had_priorities", [True, False])
def test_priorities_follow_their_rows(had_priorities):
    spec, known = SPECS["vector"], []
    old = buffer_for(spec, 2, 40, priority_exponent=0.5 if had_priorities else None)
    new = buffer_for(spec, 4, 500, priority_exponent=1.0)
    feed(old, spec, 15, known)
    old.update_priorities(Tensor(np.arange(30, dtype=np.int32)), Tensor(np.arange(1, 31, dtype=np.float32)))
    refill(new, arrays(old), 2, 0.5)
    rows, priorities = new.priorities.sample(200, new.random)
    errors = new.read(rows)["action"].asnumpy() + 1
    assert priorities.asnumpy() == pytest.approx(errors if had_priorities else 1, rel=1e-4)
    assert len(set(errors)) > 20
