"""Each kind of dropout is at work in a model's training twin, and repeats, or else it is refused."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

from msrl.blocks.migrations import StoredRun, building_for
from msrl.blocks.modes import training_twin
from msrl.blocks.random import RandomStream
from msrl.blocks.state import write
from msrl.errors import UsageError


class Around(nn.Cell):
    """Calls `layer` on three steps of four features."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def construct(self, x):
        return self.call(self.layer, x.reshape(-1, 3, 4)).reshape(x.shape[0], -1)


def twin_of(model):
    random = RandomStream(0, "dropout")
    return training_twin(model, [(12,)], lambda: random), random


def rows(count):
    return Tensor(np.tile(np.random.default_rng(0).normal(size=12), (count, 1)), ms.float32)


def attend(layer, x, **more):
    x = x if layer.batch_first else x.swapaxes(0, 1)
    output = layer(x, x[..., : layer.kdim], x[..., : layer.vdim], **more)[0]
    return output if layer.batch_first else output.swapaxes(0, 1)


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"batch_first": True}, {"attn_mask": Tensor(np.triu(np.ones((3, 3), bool), 1))}),
        ({"kdim": 2, "vdim": 3, "has_bias": False}, {"need_weights": False}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {}),
    ],
)
def test_attention_drops_its_weights_and_keeps_its_mean(options, more):
    model = Around(nn.MultiheadAttention(4, 2, 0.25, **options), lambda layer, x: attend(layer, x, **more))
    for weight in model.trainable_params():
        write(weight, np.random.default_rng(weight.size).normal(0, 0.4, weight.shape))
    twin, random = twin_of(model)
    steady, noisy = model(rows(1)).asnumpy()[0], twin(rows(4000)).asnumpy()
    assert noisy.std(0).min() > 0.001
    assert (np.abs(noisy.mean(0) - steady) < 0.1 * noisy.std(0)).all()  # six standard errors
    write(random.drops_attention, 0)  # as a run from before this dropout loads
    np.testing.assert_allclose(twin(rows(2)).asnumpy()[1], steady, atol=1e-5)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layers_dropout_repeats(kind):
    model = Around(kind(4, 4, 2, batch_first=True, dropout=0.5), lambda layer, x: layer(x)[0])
    twin, random = twin_of(model)
    first, second = twin(rows(8)).asnumpy(), twin(rows(8)).asnumpy()
    random.rewind()
    assert np.array_equal(twin(rows(8)).asnumpy(), first) and not np.array_equal(first, second)


@pytest.mark.parametrize("first_weights", ["normal", "zeros"])
def test_an_operator_that_could_not_be_repeated_is_refused_unless_the_run_began_with_it(first_weights):
    dense = nn.Dense(4, 4, weight_init=first_weights)
    model = Around(dense, lambda layer, x: layer(ops.dropout(x, 0.1, layer.training)))
    with pytest.raises(UsageError, match=r"Use an nn\.Dropout layer"):
        twin_of(model)
    with building_for(StoredRun(None)), pytest.warns(UserWarning, match="goes on as it began"):
        assert twin_of(model)[0] is None
    assert dense.weight.asnumpy().any() == (first_weights != "zeros")
