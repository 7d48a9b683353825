"""What `Runner.step` does for one environment, in the Python that the translator takes.

Anything amiss leaves the step to the Runner, which names the fault.
"""

import math
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from msrl.blocks.envs.host.episode_info import SUCCESS
from msrl.blocks.envs.host.layers import Tap, Transparent, layers
from msrl.blocks.envs.host.runner import Runner
from msrl.blocks.envs.host.wrappers.masks import MasksInInfo
from msrl.blocks.envs.host.wrappers.returns import GAME_OVER, RAW_REWARD
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY, flat_mask
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.envs.translator.operations.foreign import leave_to_python
from msrl.blocks.envs.translator.rules import from_, pure, stands_for


class Rows(NamedTuple):
    """A batch's arrays, or one environment's rows. From `next_obs` to `game_over`, a step's results."""

    action: Any
    next_obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    following_obs: Any
    raw_reward: Any
    game_over: Any
    sums: Any  # the episodes that have ended, and for each key of `info` a total and a count
    known: Any  # flags of the Runner's, which only it sets: see the indices below

    @classmethod
    def of(cls, runner: Runner) -> "Rows":
        n, spec, actions = len(runner.envs), runner.observation_spec, runner.action_spec
        next_obs, following_obs = np.zeros((2, n, *spec.shape), spec.dtype)
        reward, raw_reward, game_over = np.zeros((3, n), np.float32)
        terminated, truncated = np.zeros((2, n), np.bool_)
        results = next_obs, reward, terminated, truncated, following_obs, raw_reward, game_over
        sums = np.zeros((n, 1 + 2 * len({SUCCESS, *runner.info_keys})))
        return cls(np.zeros((n, *actions.shape), actions.dtype), *results, sums, np.zeros(3, np.bool_))

    def row(self, index: int) -> "Rows":
        """Flat views. All share `known`."""
        return Rows._make([*(each.reshape(len(each), -1)[index] for each in self[:-1]), self.known])


RESETS_FORBID, STEPS_HAVE_MASKS, HAS_LACKED_KEY = range(3)


class Part(NamedTuple):
    """A leaf of the observation, with its place in the encoded one."""

    keys: tuple[Any, ...]
    shape: tuple[int, ...]
    start: int
    size: int
    axes: tuple[int, ...] | None
    is_bytes: bool
    one_hot: tuple[tuple[int, int], ...]  # for each element, its first value and how many it has


class Plan(NamedTuple):
    """What the program needs of a Runner, as constants."""

    action: tuple[Any, ...]
    parts: tuple[Part, ...]
    choices: tuple[int, ...]
    mask_size: int
    masks_may_lapse: bool
    reports: bool
    info_keys: tuple[str, ...]  # SUCCESS first
    wants_success: bool

    @classmethod
    def of(cls, runner: Runner) -> "Plan":
        spec, parts, start = runner.observation_spec, [], 0
        for part in spec.parts:
            one_hot = tuple((each.start, len(each)) for each in part.one_hot)
            parts.append(Part(part.keys, part.shape, start, part.size, part.axes, part.bytes, one_hot))
            start += part.size
        keys, action = (
            tuple(dict.fromkeys((SUCCESS, *runner.info_keys))),
            _form(runner.action_spec.space, 0)[0],
        )
        masks = runner.action_spec.choices, spec.mask_size, spec.masks_may_lapse
        return cls(action, tuple(parts), *masks, runner.reports, keys, SUCCESS in runner.info_keys)


def _form(space: Any, start: int) -> tuple[tuple[Any, ...], int]:
    """How to make a member of `space` from the entries from `start` on, and where those end."""
    if isinstance(space, Discrete):
        return (int, start, int(space.start)), start + 1
    if isinstance(space, Dict | Tuple):
        members = []
        for key, child in space.items() if isinstance(space, Dict) else enumerate(space):
            form, start = _form(child, start)
            members.append((key, form))
        return (dict if isinstance(space, Dict) else tuple, tuple(members)), start
    end, is_clipped = start + math.prod(space.shape), isinstance(space, Box) and space.dtype != np.float32
    first = tuple(np.ravel(space.start).tolist()) if np.any(getattr(space, "start", 0)) else None
    bounds = (
        tuple(tuple(x.ravel().astype(float).tolist()) for x in (space.low, space.high))
        if is_clipped
        else None
    )
    return (np.ndarray, start, end, tuple(map(int, space.shape)), space.dtype, first, bounds), end


def _action(form: Any, values: Any) -> Any:
    if form[0] is int:
        return int(values[form[1]]) + form[2]
    if form[0] is tuple:
        return tuple(_action(member, values) for _, member in form[1])
    if form[0] is dict:
        return {key: _action(member, values) for key, member in form[1]}
    _, start, end, shape, dtype, first, bounds = form
    member = values[start:end] if first is None else values[start:end] + np.array(first)
    if bounds is not None:
        member = np.clip(member.astype(float) if dtype.kind == "f" else np.rint(member), *bounds)
    return np.array(member if len(shape) == 1 else member.reshape(shape), dtype)


def _write_part(part: Part, value: Any, out: Any, is_alone: bool) -> None:
    for key in part.keys:
        value = value[key]
    if len(part.one_hot) == 1 and isinstance(value, int | np.integer):
        first, count = part.one_hot[0]
        assert first <= value < first + count
        out[part.start : part.start + count] = 0
        out[part.start + value - first] = 1
        return
    value = np.asarray(value)
    assert value.shape == part.shape or value.size == 1 == math.prod(part.shape)
    place = out if is_alone else out[part.start : part.start + part.size]
    if len(part.one_hot):
        place[...], offset = 0, 0
        for number, (first, count) in zip(value.ravel(), part.one_hot, strict=False):
            assert first <= number < first + count and number == int(number)
            place[offset + int(number) - first] = 1
            offset += count
        return
    assert not part.is_bytes or value.dtype == np.uint8 or (value == value.astype(np.uint8)).all()
    value = value if part.axes is None else value.transpose(part.axes)
    (place if value.ndim <= 1 else place.reshape(value.shape))[...] = value
    if value.dtype.kind == "f":
        for number in place:
            assert abs(number) < math.inf


def _write_mask(plan: Plan, mask: Any, flags: Any, has_ended: bool) -> None:
    if isinstance(mask, np.ndarray | list) and np.ndim(mask) == 1:
        assert len(mask) == plan.mask_size
        flags[...] = mask
    else:  # a piece for each element of the action
        assert len(mask) == len(plan.choices) or len(mask) == plan.mask_size
        assert all(
            np.size(piece) == 1 or np.shape(piece) == (plan.choices[k],) for k, piece in enumerate(mask)
        )
        joined = np.concatenate([np.ravel(piece) for piece in mask])
        assert len(joined) == plan.mask_size
        flags[...] = joined
    start, is_stuck = 0, False
    for count in plan.choices:
        allowed = 0
        for k in range(start, start + count):
            assert flags[k] == 0 or flags[k] == 1
            allowed += int(flags[k])
        start, is_stuck = start + count, is_stuck or not allowed
    if is_stuck:
        assert has_ended
        flags[...] = 1


def _encode(plan: Plan, obs: Any, info: Any, out: Any, known: Any, is_first: bool, has_ended: bool) -> None:
    """As `Encoder` does."""
    assert isinstance(info, dict)
    for part in plan.parts:
        _write_part(part, obs, out, len(plan.parts) == 1 and not plan.mask_size)
    mask = info.get(MASK_KEY) if len(plan.choices) else None
    if not plan.mask_size:
        assert mask is None
        return
    flags = out[-plan.mask_size :]
    if mask is None:
        assert (
            plan.masks_may_lapse
            if is_first
            else has_ended or known[STEPS_HAVE_MASKS] or not known[RESETS_FORBID]
        )
        flags[...] = 1
        return
    _write_mask(plan, mask, flags, has_ended)
    assert (
        plan.masks_may_lapse or known[RESETS_FORBID] or flags.all() if is_first else known[STEPS_HAVE_MASKS]
    )


@pure
def _split(key: str) -> tuple[str, str, str]:
    return key.partition("/")


def _look_up(info: Any, key: str) -> Any:
    if not isinstance(info, dict):
        return None
    outer, slash, inner = _split(key)
    return _look_up(info.get(outer), inner) if slash and key not in info else info.get(key)


def _count(plan: Plan, info: Any, rows: Rows) -> None:
    """As `InfoSums.add` does."""
    rows.sums[0] += 1
    for k, key in enumerate(plan.info_keys):
        value = _look_up(info, key)
        if value is not None:
            number = np.asarray(value).item() if k or plan.wants_success else np.mean(value)
            rows.sums[1 + 2 * k] += float(number)
            rows.sums[2 + 2 * k] += 1
        elif k:
            assert rows.known[HAS_LACKED_KEY]


def _one_number(value: Any) -> Any:
    """A reward or a flag may be an array of one element."""
    return value.item() if isinstance(value, np.ndarray) else value


@stands_for()
def play(env: Any, rows: Rows, plan: Plan) -> None:
    obs, reward, terminated, truncated, info = env.step(_action(plan.action, rows.action))
    rows.reward[0] = _one_number(reward)
    rows.terminated[0], rows.truncated[0] = _one_number(terminated), _one_number(truncated)
    assert abs(rows.reward[0]) < math.inf
    is_over = has_ended = bool(rows.terminated[0] or rows.truncated[0])
    _encode(plan, obs, info, rows.next_obs, rows.known, False, has_ended)
    if plan.reports:
        rows.raw_reward[0] = _one_number(info.get(RAW_REWARD, reward))
        rows.game_over[0] = is_over = bool(info.get(GAME_OVER, has_ended))
    if not has_ended:
        rows.following_obs[...] = rows.next_obs
        return
    if is_over:
        _count(plan, info, rows)
    result = env.reset()
    assert isinstance(result, tuple)
    obs, info = result
    _encode(plan, obs, info, rows.following_obs, rows.known, True, False)


# Wrappers whose own code cannot be translated.


def taps_of(env: Any) -> list[Tap]:
    taps = (getattr(layer, "_tap", None) for layer in layers(env) if isinstance(layer, Transparent))
    return [tap for tap in taps if tap is not None and tap._above is not None]


def tapped(taps: list[Tap], action: Any, *arguments: Any) -> Any:
    """A Tap listens only during a step. `action` sees the layers as they are then."""
    if not taps:
        return action(*arguments)
    with taps[0].listening():
        return tapped(taps[1:], action, *arguments)


@stands_for(Tap.through, whole=from_(0))
def _through(tap: Tap, method: Any, *arguments: Any) -> Any:
    return tap.note(method(*arguments)) if tap._above is None else method(*arguments)


@stands_for(MasksInInfo._call, whole=from_(0))
def _call(wrapper: MasksInInfo, method: Any, *arguments: Any, **keywords: Any) -> Any:
    result = method(*arguments, **keywords)
    if wrapper._tap is not None and wrapper._tap._above is None:
        wrapper._tap.note(result)
    if wrapper._mappings and result[-1].get(MASK_KEY) is not None:
        leave_to_python(
            "a mask has to be renumbered for an action wrapper", "Give the wrapper action_masks()."
        )
    return result


@stands_for(ObservationSpec.encode, whole=from_(0))
def _check_frame(_: Any, __: Any) -> None:
    """For a frame stack. What comes out of that is checked too."""


@stands_for(gymnasium.wrappers.PassiveEnvChecker.step, whole=(1,))
def _checked_step(checker: Any, action: Any) -> Any:
    is_done = checker.checked_step and getattr(checker, "checked_data_reuse", True)
    if not is_done:
        leave_to_python("Gymnasium checks the first steps", "")
    checker.checked_step = checker.checked_data_reuse = True
    return checker.env.step(action)


@stands_for(gymnasium.wrappers.PassiveEnvChecker.reset, whole=from_(1))
def _checked_reset(checker: Any, *, seed: Any = None, options: Any = None) -> Any:
    """It has been reset in Python before."""
    return checker.env.reset(seed=seed, options=options)


@stands_for(flat_mask, whole=from_(0))
def _nested_mask(*_: Any) -> None:
    leave_to_python("an agent's mask is not flat", "Give one array, with a flag for each choice.")
