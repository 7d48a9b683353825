"""Networks from observations to outputs, with initial weights that follow from a seed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from gymnasium.spaces import Box
from mindspore import Tensor, nn, ops

from msrl.blocks.bounds import has_bounds
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.modes import training_twin
from msrl.blocks.random import RandomStream
from msrl.blocks.state import borrow, variable
from msrl.errors import UsageError, first_line

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}

# (channels, kernel, stride) of each convolution. The first is the network of Mnih et al. (2015).
_LARGE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL_CNN = ((16, 3, 1), (32, 3, 2))
_SMALLEST_LARGE_IMAGE = 36


class _Regularized(nn.Cell):
    """Dropout, LayerNorm and the activation, in the order of Hiraoka et al. (2022)."""

    def __init__(self, dropout: Any, norm: nn.Cell | None, activation: nn.Cell) -> None:
        super().__init__()
        self.dropout, self.norm, self.activation = dropout, norm, activation

    def construct(self, x: Tensor) -> Tensor:
        x = x if self.dropout is None else self.dropout(x)
        return self.activation(x if self.norm is None else self.norm(x))


class _ChannelNorm(nn.Cell):
    """LayerNorm over the channels of each pixel of [B, C, H, W]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm((channels,), epsilon=1e-5)

    def construct(self, x: Tensor) -> Tensor:
        return self.norm(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@dataclass(frozen=True)
class Architecture:
    """How to make the layers of a run. Each layer takes its weights from `rng` in turn."""

    widths: tuple[int, ...]
    activation: str
    rng: np.random.Generator
    orthogonal: bool = False
    scale_observations: bool = False
    features_dim: int | None = None  # of a ReLU layer that ends each CNN
    layer_norm: bool = False
    dropout: Callable[[], nn.Cell] | None = None
    first_layers_agree: bool = True  # those of the actor and the critic, so that they could share one
    convolutions: Sequence[tuple[int, int, int]] | None = None  # none: by the size of the image
    cnn_layer_norm: bool = False
    wrap_dense: Callable[[nn.Dense], nn.Cell] | None = None  # makes another kind of layer of each `linear`

    def _weights(self, shape: tuple[int, ...], gain: float) -> dict[str, Tensor]:
        rows, fan_in = shape[0], math.prod(shape[1:])
        if self.orthogonal:
            q, r = np.linalg.qr(self.rng.standard_normal((max(rows, fan_in), min(rows, fan_in))))
            q = gain * q * np.sign(np.diag(r))
            weight, bias = (q if rows >= fan_in else q.T), np.zeros(rows)
        else:
            bound = fan_in**-0.5
            weight, bias = self.rng.uniform(-bound, bound, shape), self.rng.uniform(-bound, bound, rows)
        return {
            "weight_init": Tensor(np.ascontiguousarray(weight, np.float32).reshape(shape)),
            "bias_init": Tensor(bias.astype(np.float32)),
        }

    def dense(self, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Cell:
        """A linear layer. `gain` scales orthogonal weights."""
        return nn.Dense(inputs, outputs, **self._weights((outputs, inputs), gain))

    def linear(self, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Cell:
        """A hidden or last layer, without its activation."""
        dense = self.dense(inputs, outputs, gain)
        return dense if self.wrap_dense is None else self.wrap_dense(dense)

    def _after_dense(self, width: int) -> nn.Cell:
        activation = ACTIVATIONS[self.activation]()
        if not (self.layer_norm or self.dropout):
            return activation
        norm = nn.LayerNorm((width,), epsilon=1e-5) if self.layer_norm else None
        return _Regularized(self.dropout and self.dropout(), norm, activation)

    def mlp(self, inputs: int, outputs: int, gain: float = 1.0, first: Sequence[nn.Cell] = ()) -> nn.Cell:
        """Two Cells for each hidden layer, then a linear one with `gain`. `first` are two to share."""
        layers: list[nn.Cell] = []
        for width in self.widths:
            is_shared = first and not layers
            layers += first if is_shared else (self.linear(inputs, width), self._after_dense(width))
            inputs = width
        return nn.SequentialCell([*layers, self.linear(inputs, outputs, gain)])

    def cnn(self, shape: tuple[int, ...]) -> tuple[nn.Cell, int]:
        """Convolutions from [B, *shape] to flat features, and the number of those features."""
        channels, height, width = shape
        layers = []
        usual = _LARGE_CNN if min(shape[1:]) >= _SMALLEST_LARGE_IMAGE else _SMALL_CNN
        for filters, kernel, stride in self.convolutions or usual:
            kernel = min(kernel, height, width)
            weights = self._weights((filters, channels, kernel, kernel), math.sqrt(2))
            conv = nn.Conv2d(channels, filters, kernel, stride, pad_mode="valid", has_bias=True, **weights)
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
            norm = [_ChannelNorm(filters)] if self.cnn_layer_norm else []
            layers += [conv, *norm, nn.ReLU()]
        flat = channels * height * width
        last = [self.dense(flat, self.features_dim), nn.ReLU()] if self.features_dim else []
        return nn.SequentialCell([*layers, nn.Flatten(), *last]), self.features_dim or flat


class Inputs(nn.Cell):
    """An observation as a network takes it: float32, pixels from 0 to 1, without the action mask.

    `by_bounds` also takes each bounded entry of a Box to the range from -1 to 1, or to 0 if it is fixed.
    """

    def __init__(self, spec: ObservationSpec, by_bounds: bool = False) -> None:
        super().__init__()
        self.lone_image = len(spec.shape) == 3
        self.masked = spec.mask_size > 0
        self.shape = spec.input_shape
        self.width = math.prod(self.shape)
        self.pixels = spec.image_size
        self.scale = self.centre = self.constants = None
        if by_bounds:
            if self.pixels or not isinstance(spec.space, Box):
                raise UsageError(f"scale_observations needs a Box that is no image, not {spec.space}.")
            low, high = spec.space.low.ravel().astype(float), spec.space.high.ravel().astype(float)
            if (constants := np.where((low == high) & has_bounds(low, high), low, 0)).any():
                self.constants = variable(constants)
                self.constants.zero_if_absent = True  # a file without it was trained on them as they are
            bounded = (low < high) & has_bounds(low, high)
            low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
            self.centre, self.scale = (
                Tensor((low + high) / 2, ms.float32),
                Tensor(2 / (high - low), ms.float32),
            )
        elif self.pixels and not self.lone_image:
            sizes = [*map(math.prod, spec.images), self.width - self.pixels]
            self.scale = Tensor(np.repeat([*spec.image_scale, 1], sizes), ms.float32)

    def construct(self, obs: Tensor) -> Tensor:
        if self.lone_image:
            return obs.astype(ms.float32) * (1 / 255)
        if self.masked:
            obs = obs[:, : self.width]
        obs = obs if self.constants is None else obs - self.constants
        obs = obs if self.centre is None else obs - self.centre
        obs = obs if self.scale is None else obs * self.scale
        return obs if len(self.shape) == 1 else obs.reshape((-1,) + self.shape)


class ImageFeatures(nn.Cell):
    """Runs each image of an observation through a CNN of its own, and appends whatever is no image."""

    def __init__(self, spec: ObservationSpec, architecture: Architecture) -> None:
        super().__init__()
        cnns, widths = zip(*map(architecture.cnn, spec.images), strict=True)
        self.cnns = nn.CellList(list(cnns))
        self.shapes = tuple((-1, *image) for image in spec.images)
        self.bounds = (0, *np.cumsum([math.prod(image) for image in spec.images]).tolist())
        self.rest = math.prod(spec.shape) - spec.mask_size - self.bounds[-1]
        self.width = sum(widths) + self.rest

    def construct(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return self.cnns[0](x)
        parts = []
        for i in range(len(self.shapes)):
            parts.append(self.cnns[i](x[:, self.bounds[i] : self.bounds[i + 1]].reshape(self.shapes[i])))
        if self.rest:
            parts.append(x[:, self.bounds[-1] :])
        return ops.concat(parts, 1)


def _width_of(model: nn.Cell, *shapes: tuple[int, ...]) -> int:
    """The number of outputs of a user's Cell, found by calling it."""
    if not isinstance(model, nn.Cell):
        raise UsageError(f"model must be a mindspore.nn.Cell, not {type(model).__name__}.")
    try:
        output = model(*(ops.zeros((2, *shape), ms.float32) for shape in shapes))
        if not isinstance(output, Tensor):
            raise TypeError(f"it returned a {type(output).__name__}.")
        output.asnumpy()
    except Exception as error:
        takes = " and ".join(str(["batch", *shape]) for shape in shapes)
        raise UsageError(
            f"The model must turn float32 {takes} into one tensor, but: {first_line(error)}"
        ) from error
    if output.ndim != 2 or output.shape[0] != 2:
        raise UsageError(f"The model must return [batch, width], but gave {output.shape} for a batch of 2.")
    if output.dtype != ms.float32:
        raise UsageError(f"The model must return float32, but gave {output.dtype}.")
    return int(output.shape[1])


class Network(nn.Cell):
    """Observations [B, ...], and actions [B, action_size] if it takes them, to outputs [B, outputs].

    A user's `model` replaces the built-in layers. It gets a linear head, unless it has the right width and
    weights of its own and there is no `always_head`. With `masks`, which gives the stream for Dropout, it has
    a training mode too: see `modes.in_mode`. A network has the CNNs and the first hidden layer of `shared`.
    """

    def __init__(
        self,
        spec: ObservationSpec,
        outputs: int,
        architecture: Architecture,
        model: nn.Cell | None = None,
        *,
        action_size: int = 0,
        gain: float = 1.0,
        normalizer: nn.Cell | None = None,
        shared: "Network | None" = None,
        masks: Callable[[], RandomStream] | None = None,
        always_head: bool = False,
    ) -> None:
        super().__init__()
        borrow(self, training_twin=None, uses_twin=False)
        self.normalizer = normalizer
        self.inputs = Inputs(spec, architecture.scale_observations)
        self.model = model
        self.images: ImageFeatures | None = None if shared is None else shared.images
        if spec.images and model is None and shared is None:
            self.images = ImageFeatures(spec, architecture)
        # How many of `layers` can be shared: the first hidden one and its activation, unless the CNNs end so.
        has_own_first = architecture.features_dim or not architecture.first_layers_agree
        self.shareable = 2 if architecture.widths and not has_own_first else 0
        if model is None:
            width = self.inputs.shape[0] if self.images is None else self.images.width
            first = [shared.layers[i] for i in range(self.shareable)] if shared is not None else []
            self.layers: Any = architecture.mlp(width + action_size, outputs, gain, first)
        else:
            shapes = [self.inputs.shape, *([(action_size,)] if action_size else [])]
            if isinstance(model, nn.Cell):
                model.set_train(False)
            width = _width_of(model, *shapes)
            if masks is not None:
                borrow(self, training_twin=training_twin(model, shapes, masks))
            complete = width == outputs and model.trainable_params() and not always_head
            self.layers = None if complete else architecture.linear(width, outputs, gain)

    def features(self, obs: Tensor) -> Tensor:
        """What the part that can be shared gives, in a network that has CNNs and no normaliser."""
        x = self.images(self.inputs(obs))  # type: ignore[misc]
        for i in range(self.shareable):
            x = self.layers[i](x)
        return x

    def from_features(self, x: Tensor) -> Tensor:
        for i in range(self.shareable, len(self.layers)):
            x = self.layers[i](x)
        return x

    def last_layer(self) -> Any:
        """The linear one, of a network that has it."""
        return self.layers if self.model is not None else self.layers[len(self.layers) - 1]

    def last_hidden(self, obs: Tensor) -> Tensor:
        """What the last layer takes."""
        x = self.before_layers(obs)
        if self.model is None:
            for i in range(len(self.layers) - 1):
                x = self.layers[i](x)
        return x

    def before_layers(self, obs: Tensor, *action: Tensor) -> Tensor:
        """What `layers` take."""
        x = self.inputs(obs if self.normalizer is None else self.normalizer(obs))
        if self.model is not None:
            in_training = self.uses_twin and self.training_twin is not None
            return (self.training_twin if in_training else self.model)(x, *action)
        if self.images is not None:
            x = self.images(x)
        return ops.concat((x,) + action, 1) if action else x

    def construct(self, obs: Tensor, *action: Tensor) -> Tensor:
        x = self.before_layers(obs, *action)
        return x if self.layers is None else self.layers(x)
