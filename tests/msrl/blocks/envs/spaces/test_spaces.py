import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.errors import UsageError


def image(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "observation", "encoded"),
    [
        (Box(-9, 9, (2, 2), np.float64), np.array([[1.0, 2], [3, 4]]), [1, 2, 3, 4]),
        (Box(-9, 9, ()), 2.5, [2.5]),
        (Box(0, 255, (3,), np.uint8), [7, 8, 255], [7, 8, 255]),
        (Box(0, 1, (2, 2), np.uint8), np.eye(2, dtype=np.uint8), [1, 0, 0, 1]),
        (Discrete(3, start=-1), 0, [0, 1, 0]),
        (MultiDiscrete([2, 3], start=[0, 5]), np.array([1, 5]), [0, 1, 1, 0, 0]),
        (MultiDiscrete([[2], [2]]), np.array([[1], [0]]), [0, 1, 1, 0]),
        (MultiBinary((1, 2)), np.array([[1, 0]], np.int8), [1, 0]),
        (
            Dict(a=Tuple((Discrete(2), Dict(c=Box(0, 9, (1,))))), b=MultiBinary(1)),
            {"b": [1], "a": (0, {"c": [7]})},
            [1, 0, 7, 1],
        ),
    ],
)
def test_vectors(space, observation, encoded):
    spec = ObservationSpec.of(space)
    assert (spec.shape, spec.dtype, spec.images) == ((len(encoded),), np.float32, ())
    assert spec.encode(observation).dtype == np.float32
    assert spec.encode(observation).tolist() == encoded


@pytest.mark.parametrize(
    ("shape", "frames", "channels_first"),
    [
        ((8, 6), 1, lambda x: x[None]),
        ((8, 6, 3), 1, lambda x: np.moveaxis(x, 2, 0)),
        ((3, 8, 6), 1, lambda x: x),
        ((7, 8, 6), 7, lambda x: x),
        ((2, 8, 6, 3), 2, lambda x: np.concatenate([np.moveaxis(frame, 2, 0) for frame in x])),
        ((2, 3, 8, 6), 2, np.concatenate),
    ],
)
def test_a_lone_image_is_channels_first(shape, frames, channels_first):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    spec, expected = ObservationSpec.of(image(*shape), frame_stack=frames), channels_first(pixels)
    assert (spec.shape, spec.images, spec.frame_stack) == (expected.shape, (expected.shape,), frames)
    np.testing.assert_array_equal(spec.encode(pixels), expected, strict=True)


def test_pixels_come_first_and_the_mask_last():
    spec = ObservationSpec.of(Dict(a=Discrete(2), z=image(2, 2, 2)), mask_size=3, frame_stack=4)
    observation = {"a": 1, "z": np.arange(8, dtype=np.uint8).reshape(2, 2, 2)}
    assert (spec.images, spec.frame_stack) == (((2, 2, 2),), 1)
    assert spec.encode(observation, ([1], [False, True])).tolist() == [0, 2, 4, 6, 1, 3, 5, 7, 0, 1, 1, 0, 1]
    assert spec.encode(observation)[-3:].tolist() == [1, 1, 1]
    assert ObservationSpec.of(image(4, 4), mask_size=2).shape == (18,)


def test_stacked_byte_vectors_are_no_image():
    spec = ObservationSpec.of(image(4, 128), frame_stack=4)
    assert (spec.shape, spec.images, spec.frame_stack) == ((512,), (), 1)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (Box(0, 1, (2,)), [0.0], r"shape of the observation is \(1,\), but its space says \(2,\)"),
        (Box(0, 1, (2,)), [0, np.nan], "NaN in the observation"),
        (Box(0, 1, (2,)), [0, 1e300], "infinity"),
        (Box(0, 1, (2,)), None, "Expected numbers"),
        (Box(0, 1, (2,)), (np.zeros(2), {}), "Expected numbers"),
        (Discrete(2), 2, "outside its space"),
        (Discrete(2), -1, "outside its space"),
        (Discrete(2), 0.5, "outside its space"),
        (image(2, 2), np.full((2, 2), 0.5), "whole numbers from 0 to 255"),
        (Dict(a=Tuple((Discrete(2),))), {"a": ()}, r"observation\['a'\]\[0\], which is missing"),
    ],
)
def test_bad_observations(space, observation, message):
    with pytest.raises(EnvError, match=message):
        ObservationSpec.of(space).encode(observation)


@pytest.mark.parametrize("mask", [[1], [1, 2], [1, np.nan], "ab"])
def test_bad_masks(mask):
    with pytest.raises(EnvError, match="must hold 2 zeros and ones"):
        ObservationSpec.of(Discrete(2), mask_size=2).encode(0, mask)


@pytest.mark.parametrize(
    ("space", "kind", "choices", "array", "action"),
    [
        (Discrete(3, start=-1), "discrete", (3,), 0, -1),
        (MultiDiscrete([[2, 3]], start=[[1, 0]]), "multi-discrete", (2, 3), [1, 2], [[2, 2]]),
        (MultiBinary(2), "multi-discrete", (2, 2), [1, 0], [1, 0]),
        (
            Dict(a=Discrete(4, start=1), b=Tuple((MultiBinary(1), Discrete(3)))),
            "multi-discrete",
            (4, 2, 3),
            [3, 1, 2],
            {"a": 4, "b": ([1], 2)},
        ),
        (Box(-2, 2, (2, 1)), "continuous", (), [1, -2], [[1], [-2]]),
        (Box(-0.1, 0.1, (1,), np.float64), "continuous", (), [0.1], [0.1]),
        (Box(0, 9, (1,), np.int64), "continuous", (), [2.7], [3]),
        (Tuple((Box(0, 1, ()), Box(-np.inf, np.inf, (2,)))), "continuous", (), [1, 2, 3], (1, [2, 3])),
    ],
)
def test_actions(space, kind, choices, array, action):
    spec = ActionSpec.of(space)
    assert (spec.kind, spec.choices, spec.shape) == (kind, choices, np.shape(array))
    decoded = spec.decode(np.array(array, spec.dtype))
    np.testing.assert_equal(decoded, action)
    assert space.contains(decoded)


def test_bounds_are_flat():
    spec = ActionSpec.of(Dict(a=Box(-1, 2, (1, 2)), b=Box(0, np.inf, (1,), np.float64)))
    assert (spec.low.tolist(), spec.high.tolist()) == ([-1, -1, 0], [2, 2, np.inf])


def test_unserved_spaces():
    with pytest.raises(UsageError, match=r"action\['reply'\] is Text"):
        ActionSpec.of(Dict(reply=Text(5)))
    with pytest.raises(UsageError, match="Text may be a part of an observation"):
        ObservationSpec.of(Text(5))
    for spec in (ActionSpec, ObservationSpec):
        with pytest.raises(UsageError, match="is empty"):
            spec.of(Dict())
