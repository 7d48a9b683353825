import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from mindspore import Tensor, nn

from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.networks import Architecture, Inputs, Network

FLAT = ObservationSpec.of(Box(-9, 9, (3,)))
SCREEN = Box(0, 255, (8, 8, 1), np.uint8)


def architecture(seed=0, widths=(5, 4), activation="relu", orthogonal=False):
    return Architecture(widths, activation, np.random.default_rng(seed), orthogonal)


def weights(network):
    return [parameter.asnumpy() for parameter in network.trainable_params()]


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("tanh", np.tanh),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("silu", lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_the_layers_take_an_observation_and_an_action(activation, function):
    network = Network(FLAT, 2, architecture(activation=activation), action_size=1)
    x, (w1, b1, w2, b2, w3, b3) = np.float32([[1, -2, 3, 0.5], [-4, 0, 1, -1]]), weights(network)
    expected = function(function(x @ w1.T + b1) @ w2.T + b2) @ w3.T + b3
    np.testing.assert_allclose(network(Tensor(x[:, :3]), Tensor(x[:, 3:])).asnumpy(), expected, atol=1e-5)


def test_no_hidden_layer_is_a_linear_map():
    assert [w.shape for w in weights(Network(FLAT, 2, architecture(widths=())))] == [(2, 3), (2,)]


def test_weights_follow_from_the_seed():
    first, again, other = (weights(Network(FLAT, 2, architecture(seed)))[0] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).all() and np.abs(first).max() <= 3**-0.5


def test_orthogonal_weights_have_their_gains():
    tall, bias, _, _, wide, _ = weights(Network(FLAT, 2, architecture(orthogonal=True), gain=0.1))
    np.testing.assert_allclose(tall.T @ tall, 2 * np.eye(3), atol=1e-6)
    np.testing.assert_allclose(wide @ wide.T, 0.01 * np.eye(2), atol=1e-6)
    assert not bias.any()


def test_inputs_scale_pixels_and_drop_the_mask():
    spec = ObservationSpec.of(Dict({"screen": SCREEN, "speed": FLAT.space}), mask_size=2)
    obs = spec.encode({"screen": np.full((8, 8, 1), 51, np.uint8), "speed": np.float32([1, 2, 3])}, [1, 0])
    np.testing.assert_allclose(Inputs(spec)(Tensor(obs[None])).asnumpy(), [[0.2] * 64 + [1, 2, 3]], rtol=1e-6)
    lone = Inputs(ObservationSpec.of(SCREEN))(Tensor(np.full((1, 1, 8, 8), 51, np.uint8)))
    np.testing.assert_allclose(lone.asnumpy(), np.full((1, 1, 8, 8), 0.2), rtol=1e-6)


def test_inputs_scale_what_has_bounds():
    spec = ObservationSpec.of(Box(np.float32([2, -np.inf, 0, 5]), np.float32([6, 0, 3e38, 5])))
    assert Inputs(spec, by_bounds=True)(Tensor(np.float32([[5, -7, 9, 5]]))).asnumpy().tolist() == [
        [0.5, -7, 9, 0]
    ]


@pytest.mark.parametrize(
    ("shape", "features"), [((4, 84, 84), 3136), ((3, 36, 36), 64), ((3, 35, 35), 8192), ((1, 2, 9), 128)]
)
def test_a_cnn_fits_any_image(shape, features):
    cnn, width = architecture().cnn(shape)
    assert cnn(Tensor(np.ones((2, *shape), np.float32))).shape == (2, width) == (2, features)


def test_every_part_of_a_dict_reaches_the_output():
    spec = ObservationSpec.of(Dict({"left": SCREEN, "right": SCREEN, "speed": FLAT.space}))
    obs = np.zeros((4, *spec.shape), np.float32)
    obs[1, :64], obs[2, 64:128], obs[3, 128:] = 255, 255, 1
    assert len(np.unique(Network(spec, 1, architecture(activation="tanh"))(Tensor(obs)).asnumpy())) == 4


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (lambda: nn.Dense(3, 3), [(3, 3), (3,)]),
        (lambda: nn.Dense(3, 7), [(7, 3), (7,), (3, 7), (3,)]),
        (nn.Tanh, [(3, 3), (3,)]),
    ],
    ids=["whole", "trunk", "no weights"],
)
def test_a_users_model_gets_a_head_where_it_needs_one(model, shapes):
    network = Network(FLAT, 3, architecture(), model())
    assert [weight.shape for weight in weights(network)] == shapes
    assert network(Tensor(np.ones((5, 3), np.float32))).shape == (5, 3)
