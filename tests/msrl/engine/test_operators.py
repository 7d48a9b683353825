"""Every operator against MindSpore's runtime, on seeded shapes and dtypes, with gradients."""
# ruff: noqa: E501  (a case is one line)

import zlib

import numpy as np
import pytest

from msrl import MsrlError, check
from msrl.engine import lower
from msrl.engine.operators import RULES

# In a case, x and y are matrices of one shape, i has row numbers of x, and j a column number for each row.
DIFFERENTIABLE = [
    "x + y, x - y[0], x * y[:, :1], x / (y * y + 1), -x, x * 2.5, x / 3, 2 - x, mint.add(x, y, alpha=2), mint.sub(x, y)",
    "ops.abs(x), ops.square(x), ops.sqrt(x * x + 1), ops.rsqrt(x * x + 1), 1 / (x * x + 1), x**2, x**3",
    "(x * x + 1) ** y, ops.exp(x), ops.expm1(x), ops.log(x * x + 0.1), ops.log1p(x * x), ops.erf(x), 2.0**x",
    "ops.sin(9 * x), ops.cos(9 * x), ops.tan(x / 5), ops.atan(x), ops.atanh(x / 9), ops.atan2(x, y)",
    "ops.maximum(x, y), ops.minimum(x, 0.3), ops.clamp(x, -0.5, 0.5), ops.clamp(x, y, y + 1), ops.clamp(x, min=0.1)",
    "ops.where(x > y, x, 0.0), ops.masked_fill(x, y > 0, 1.0), ops.lerp(x, y, 0.25), ops.addn([x, y, x])",
    "ops.relu(x), ops.relu6(4 * x), ops.tanh(3 * x), ops.sigmoid(x), ops.silu(x), ops.elu(x), ops.selu(x)",
    "ops.softplus(x), ops.mish(x), ops.gelu(x), ops.gelu(x, 'tanh'), ops.leaky_relu(x), ops.hardtanh(x)",
    "ops.softmax(x), ops.softmax(x, 0), ops.log_softmax(x), ops.log_softmax(x, 0), ops.logsumexp(x, 1)",
    "x.sum(), x.sum(0), ops.sum(x, 1, True), x.mean(), x.mean(1), mint.mean(x, 0), ops.norm(x), ops.ReduceSum()(x, 1), ops.L2Loss()(x)",
    "ops.amax(x, 1), ops.amin(x, 0), ops.max(x, 1)[0], ops.min(x, 0)[0], x.max(), x.min()",
    "ops.cumsum(x, 1), ops.cumsum(x, 0), ops.sort(x)[0], ops.topk(x, 1)[0], ops.prod(x / 9 + 1, 1)",
    "x @ y.T, x.T @ y, ops.matmul(x, y[0]), mint.nn.functional.linear(x, y), ops.bmm(ops.stack((x, y)), ops.stack((y.T, x.T)))",
    "x[i], ops.gather(x, j, 1), ops.gather_elements(x, 1, j[:, None]), x[i, i * 0], ops.tensor_scatter_update(x, i[:1, None], y[:1])",
    "x[:, -1], x[::2], x[None, ..., 0:], x[0, :1], ops.flip(x, (0, 1)), x.T.reshape(-1), ops.slice(x, (0, 0), (1, 1))",
    "ops.concat((x, y), 1), ops.stack((x, y), 1), ops.split(ops.concat((x, y)), x.shape[0])[1], ops.unstack(ops.stack((x, y)))[1]",
    "ops.tile(x, (2, 1, 3)), ops.broadcast_to(x, (2,) + x.shape), ops.pad(x, (1, 2, 0, 1)), x[:, None].squeeze(1).swapaxes(0, 1)",
    "ops.huber_loss(x, y), ops.mse_loss(x, y), ops.smooth_l1_loss(x, y), ops.smooth_l1_loss(x, y, 0.5, 'mean'), ops.smooth_l1_loss(x, y, 1.0, 'sum')",
    "ops.cross_entropy(x, j), ops.clip_by_global_norm((x, y), 1.0)[1], ops.stop_gradient(x) * y",
    "ops.LayerNorm(1, 1, 1e-2)(x, y[0], y[-1])[0], ops.bias_add(x, y[0]), ops.flatten(x[:, None])",
]  # fmt: skip
FLOAT_ONLY = [
    "ops.floor(4 * x), ops.ceil(4 * x), ops.round(4 * x), x // 0.5, x % 0.75, x % (y * y + 1), ops.log2(x * x + 1)",
    "ops.isnan(ops.log(x)), ops.isinf(1 / (x - x)), ops.isfinite(ops.sqrt(x)), ops.addcmul(x, y, y), ops.addcdiv(x, y, y * y + 1)",
    "ops.sort(x, 0, True), ops.topk(x, x.shape[1]), ops.cumprod(x / 9 + 1, 1), ops.CumSum(True, True)(x, 1), ops.ReduceProd()(x / 9 + 1, 0)",
    "mint.argmax(x, 1), mint.argmax(x), mint.max(x, 1), mint.min(x, 0), mint.add(x, 2), mint.sub(x, 2), mint.flatten(x), mint.split(x, 2)",
    "mint.split(x, [x.shape[0]]), mint.transpose(x, 0, 1), mint.permute(x, (1, 0)), mint.unsqueeze(x, 0), x.view(-1), mint.broadcast_to(x, (2,) + x.shape), mint.bmm(x[None], y.T[None])",
    "ops.FloorMod()(x, y * y + 1), mint.ones_like(x), ops.deepcopy(x), x.contiguous(), mint.pow(2, x), mint.remainder(2, x * x + 1), mint.lerp(x, y, 0.5), ops.Inv()(x * x + 1)",
    "mint.sub(x, y, alpha=2), mint.remainder(x, y * y + 1), mint.remainder(7, x * x + 1), x.masked_fill(y > 0, 2.0), ops.eye(3), mint.eye(2)",
    "mint.gt(x, 0), mint.ge(x, 0), mint.le(x, 0), mint.ne(x, 0), ops.fill(ms.float32, (2,), x[0, 0])",
    "ops.tensor_scatter_add(x, i[:, None], x[i]), ops.unsorted_segment_sum(x, j - 1, x.shape[1]), ops.tensor_scatter_elements(x, j[:, None], y[:, :1], 1)",
]  # fmt: skip
ANY_DTYPE = [
    "x + y, x - y, x * y, -x, ops.abs(x), ops.sign(x), ops.maximum(x, y), ops.minimum(x, y), x + 1, x * 3, x.sum(1)",
    "x < y, x <= y, x > y, x >= y, x == y, x != y, x < 1, x == 0, ops.logical_not(x > 0), ops.logical_xor(x > 0, y > 0)",
    "ops.logical_and(x > 0, y > 0), ops.logical_or(x > 0, y > 0), (x > 0).any(1), (x > 0).all(), (x > 0).sum()",
    "x.astype(ms.float32), x.astype(ms.int32), x.astype(ms.bool_), ops.abs(x).astype(ms.uint8), ops.zeros_like(x), ops.ones_like(x)",
    "x.argmax(1), x.argmin(0), x.argmax(), ops.amax(x, 0), ops.one_hot(j, x.shape[1]), ops.cumsum(x, 1), x[i], x.T, x[None, ..., ::-1]",
]  # fmt: skip
INTEGER = [
    "x // 3, x % 3, x // (2 * y + 1), x % (2 * y + 1), x * 1103515245 * 12345, x / 2, x**2",
    "ops.bitwise_and(x, y), ops.bitwise_or(x, y), ops.bitwise_xor(x, y), ops.bitwise_right_shift(x, ops.abs(y) % 9), ops.bitwise_left_shift(x, ops.abs(y) % 9)",
]  # fmt: skip
SIZES = [1, 2, 3, 5, 8, 16, 17, 40, 64]

_SOURCE = """
def values(x, y, i, j):
    return {case}

def weighted(value):
    return (value * ops.cos(ops.arange(value.size).astype(value.dtype)).reshape(value.shape)).sum()

def total(x, y, i, j):
    return ops.addn([weighted(value) for value in values(x, y, i, j)])

def with_gradients(x, y, i, j):
    return values(x, y, i, j), ms.grad(total, (0, 1))(x, y, i, j)

class Case(nn.Cell):
    @jit
    def run(self, xs, ys, rows, columns):
        return tuple(map({function}, xs, ys, rows, columns))
"""
LOWERED = set()


@pytest.fixture(autouse=True)
def _record_operators(monkeypatch):
    original = lower.lower_operator

    def recording(builder, node, inputs):
        LOWERED.add(node.operator)
        return original(builder, node, inputs)

    monkeypatch.setattr(lower, "lower_operator", recording)


def inputs_for(case, dtypes):
    rng, sets = np.random.default_rng(zlib.crc32(case.encode())), []
    for k, dtype in enumerate(dtypes):
        rows, columns = rng.choice(SIZES[: 5 if k % 2 else None], 2)
        spread = 1 if np.dtype(dtype).kind == "f" else 20
        x, y = (spread * rng.standard_normal((2, rows, columns))).astype(dtype)
        sets.append(
            (x, y, rng.integers(rows, size=4, dtype="int32"), rng.integers(columns, size=rows, dtype="int32"))
        )
    return tuple(zip(*sets, strict=True))


@pytest.mark.parametrize(
    ("case", "function", "dtypes"),
    [(case, "with_gradients", ["float32"] * 2) for case in DIFFERENTIABLE]
    + [(case, "values", ["float32"] * 3) for case in FLOAT_ONLY]
    + [(case, "values", ["float32", "float64", "int32", "int64"]) for case in ANY_DTYPE]
    + [(case, "values", ["int32", "int32"]) for case in INTEGER],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_operators(case, function, dtypes, module_from, compare_engines):
    module = module_from(_SOURCE.format(case=case, function=function))
    tolerance = 5e-4 if "tanh" in case else 2e-5  # MindSpore's own tanh is off by up to 1e-4
    compare_engines(module.Case, *inputs_for(case, dtypes), tolerance=tolerance)


@pytest.mark.parametrize("engine", ["native", "graph"])
@pytest.mark.parametrize("index", ["None, ..., ::-1", "::-1"])
def test_the_gradient_of_a_reversed_slice(index, engine, module_from, monkeypatch):
    """MindSpore alone gives zeros, or fails."""
    monkeypatch.setenv("MSRL_ENGINE", engine)
    module = module_from(f"""
        def total(x, weights):
            return (x[{index}] * weights).sum()

        @jit
        def gradient(x, weights):
            return ms.grad(total)(x, weights)
    """)
    assert module.gradient(np.ones(3, "float32"), np.float32([1, 2, 3])).asnumpy().tolist() == [3, 2, 1]


def test_matrix_products_of_every_shape_and_layout(module_from, compare_engines):
    module = module_from("""
        def products(a, b):
            plain, both = ops.MatMul(), ops.MatMul(True, True)
            return plain(a, b), both(b, a), ops.MatMul(False, True)(a, b.T + 0), ops.MatMul(True)(a.T + 0, b)

        class Case(nn.Cell):
            @jit
            def run(self, left, right):
                return tuple(map(products, left, right))
    """)
    rng = np.random.default_rng(0)
    shapes = [
        (1, 64, 64),
        (64, 2, 64),
        (7, 23, 300),
        (14, 112, 33),
        (130, 48, 600),
        *rng.integers(1, 70, (7, 3)),
    ]
    left = [rng.standard_normal((m, k), "float32") for m, _, k in shapes]
    right = [rng.standard_normal((k, n), "float32") for _, n, k in shapes]
    compare_engines(module.Case, left, right)


@pytest.mark.parametrize(
    "optimizer",
    [
        "nn.Adam(weights, 0.01)",
        "nn.Adam(weights, 0.01, use_nesterov=True)",
        "nn.AdamWeightDecay(weights, 0.01, weight_decay=0.1)",
        "nn.SGD(weights, 0.01, momentum=0.9, dampening=0.1, weight_decay=0.1)",
        "nn.Momentum(weights, 0.01, 0.9)",
        "nn.RMSProp(weights, 0.01, momentum=0.5)",
        "ms.experimental.optim.AdamW(weights, 0.01)",
    ],
)
def test_optimizers(optimizer, module_from, compare_engines):
    module = module_from(f"""
        class Case(nn.Cell):
            def __init__(self):
                super().__init__()
                self.weight = Parameter(np.linspace(-1, 1, 21, dtype="float32"), name="weight")
                weights = [self.weight]
                self.optimizer = {optimizer}

            @jit
            def run(self, x):
                self.optimizer((ops.sin(self.weight * x) + 2,))
                return x + 1
    """)
    compare_engines(module.Case, np.float32([3]), calls=4)


@pytest.mark.parametrize(
    "options", ["3, 2, 'valid'", "(2, 3), 1, 'same'", "3, (2, 1), 'pad', (1, 0, 2, 1)", "2, 1, 'valid', 0, 2"]
)
def test_convolution(options, module_from, compare_engines):
    module = module_from(f"""
        class Case(nn.Cell):
            def __init__(self):
                super().__init__()
                self.net = nn.SequentialCell(nn.Conv2d(2, 16, {options}, has_bias=True), nn.ReLU(), nn.Conv2d(16, 5, {options}))
                for k, weight in enumerate(self.trainable_params()):
                    weight.set_data(Tensor(np.random.default_rng(k).standard_normal(weight.shape, "float32") / 4))
                self.gradients = ms.value_and_grad(self.loss, 0, self.trainable_params())

            def loss(self, x):
                return ops.sin(self.net(x)).sum()

            @jit
            def run(self, x):
                return self.gradients(x)
    """)
    compare_engines(
        module.Case, np.random.default_rng(0).standard_normal((4, 2, 13, 11), "float32"), tolerance=1e-4
    )


# Each runs on images [8, 4, 17, 16] or sequences [5, 8, 16], against eager mode: "the layer; its call".
LAYERS = [
    "nn.MaxPool2d(3, 2, 'same'); layer(images)",
    "nn.MaxPool2d(3, 2, 'pad', 1, 2, ceil_mode=True); layer(images) + ops.max_pool2d(images, 2).mean()",
    "nn.MaxPool1d(2, 2); layer(steps) + ops.adaptive_avg_pool1d(steps, 8) + nn.MaxPool3d(2, 2)(images[None]).mean()",
    "nn.AvgPool2d(3, 2, 'same'); layer(images)",
    "nn.AvgPool2d(3, 2, 'pad', 1, ceil_mode=True); layer(images)",
    "nn.AvgPool2d(3, 2, 'pad', 1, count_include_pad=False); layer(images)",
    "nn.AdaptiveAvgPool2d((4, 3)); layer(images) + ops.adaptive_avg_pool3d(images, (2, 4, 3)).mean()",
    "nn.AdaptiveMaxPool2d((4, 3)); layer(images) + ops.adaptive_max_pool3d(images, (2, 4, 3)).mean()",
    "nn.BatchNorm2d(4).set_train(); layer(images) + layer(images * 2)",
    "nn.BatchNorm2d(4); layer(images)",
    "nn.BatchNorm1d(16).set_train(); layer(steps[0])",
    "nn.GroupNorm(2, 4); layer(images)",
    "nn.Conv1d(8, 6, 3, 2, 'pad', 2, 2, 2, True); layer(steps)",
    "nn.Conv2d(4, 4, 3, group=4); layer(images)",
    "nn.Conv2dTranspose(4, 2, 3, 2); layer(images)",
    "nn.Embedding(16, 16, padding_idx=1); layer(steps.argmax(2)) * steps",
    "nn.LSTM(16, 20, 2, bidirectional=True); layer(steps)[0]",
    "nn.LSTM(16, 16, has_bias=False); layer(steps, (steps[:1], steps[1:2]))[1][1]",
    "nn.LSTM(16, 4, bidirectional=True); layer(steps[:3, :2], seq_length=Tensor([3, 2]))[0]",
    "nn.GRU(16, 20, batch_first=True); layer(steps[:, :4])[0]",
    "nn.MultiheadAttention(16, 4); layer(steps, steps * 2, steps, attn_mask=ops.triu(ops.ones((5, 5)), 1) > 0)[0]",
    "nn.TransformerEncoderLayer(16, 2, 32, 0.0); layer(steps)",
    "nn.PReLU(4); layer(images) + ops.hardswish(3 * images) + ops.hardsigmoid(3 * images) + ops.softsign(images)",
    "nn.CELU(2.0); layer(steps) + ops.std(steps, 1)[:, None] + ops.norm(steps[0], 2, 0) + ops.tril(steps)",
    "nn.BCEWithLogitsLoss(); layer(steps @ ops.eye(16), ops.broadcast_to(ops.linspace(0, 1, 16), steps.shape))",
]  # fmt: skip


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case.partition(";")[0])
def test_layers(case, module_from):
    layer, call = case.split("; ")
    module = module_from(f"""
        from tests.fuzz.program import seeded

        class Case(nn.Cell):
            def __init__(self):
                super().__init__()
                self.engine, self.layer = "native", seeded(0, {layer})
                self.gradients = ms.value_and_grad(self.loss, (0, 1), self.layer.trainable_params() or None)

            def loss(self, images, steps):
                layer = self.layer
                return ops.sin({call}).sum()

            @jit
            def run(self, images, steps):
                return self.gradients(images, steps)
    """)
    rng = np.random.default_rng(0)
    assert check(
        module.Case().run, *(rng.standard_normal(n, "float32") for n in [(8, 4, 17, 16), (5, 8, 16)])
    )


def test_two_convolutions_of_one_input(module_from):
    module = module_from("""
        class Case(nn.Cell):
            def __init__(self):
                super().__init__()
                options = [((1, 3), 1, "valid"), ((3, 1), 1, "valid"), (3, 1, "pad", (2, 0, 1, 1)), (3, 1, "pad", (0, 2, 1, 1))]
                self.engine, self.layers = "native", nn.CellList([nn.Conv2d(3, 4, *each) for each in options])

            @jit
            def run(self, x):
                return tuple([layer(x) for layer in self.layers])
    """)
    assert (
        check(module.Case().run, np.random.default_rng(0).standard_normal((2, 3, 6, 6), "float32")).results
        == 4
    )


def test_a_layer_that_is_not_native_is_named_with_its_line(module_from):
    module = module_from("""
        class Case(nn.Cell):
            def __init__(self):
                super().__init__()
                self.engine, self.net = "native", nn.SequentialCell(nn.Dense(2, 2), nn.Dropout(p=0.5))

            @jit
            def run(self, x):
                return self.net(x)
    """)
    with pytest.raises(
        MsrlError, match=r"no operator Dropout in the layer net.1 \(Dropout\), at .*case\d+.py:14\. Multiply"
    ):
        module.Case().set_train().run(np.ones((2, 2), "float32"))


@pytest.mark.parametrize(
    ("view", "expected"),
    [("mint.narrow(x * 2, 1, 1, 2)", [0, 2, 2, 0]), ("mint.select(x * 2, 1, -1)", [0, 0, 0, 2])],
)
def test_the_gradient_of_a_view(view, expected, module_from):
    module = module_from(f"""
        class Case(nn.Cell):
            engine = "native"

            def loss(self, x):
                return {view}.sum()

            @jit
            def run(self, x):
                return ms.grad(self.loss)(x)
    """)
    assert module.Case().run(np.ones((3, 4), "float32")).asnumpy().tolist() == [expected] * 3


def test_operators_that_mindspore_lacks_on_a_cpu(module_from, monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", "native")
    module = module_from("""
        @jit
        def run(x):
            stacked = mint.stack((x, x * 2), 1)
            rest = mint.unbind(stacked, 1)[1], mint.select(x, 1, -1), mint.narrow(x, 1, 1, 2), x.masked_fill(x > 0, 9.0)
            return (ops.roll(x, 2, 1), x.repeat(2, 1), mint.cumsum(x, 1), mint.sort(x, dim=0)[0], stacked) + rest
    """)
    x = np.random.default_rng(0).standard_normal((3, 5), "float32")
    expected = np.roll(x, 2, 1), np.tile(x, (2, 1)), x.cumsum(1), np.sort(x, 0), np.stack((x, x * 2), 1)
    expected += (x * 2, x[:, -1], x[:, 1:3], np.where(x > 0, 9, x))
    for found, exact in zip(module.run(x), expected, strict=True):
        np.testing.assert_allclose(found.asnumpy(), exact, rtol=1e-6)


def test_tensors_among_slices_follow_numpys_rules(module_from, monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", "native")
    forms = [":, i", "..., k, None", "::-1, i, 1:", "i, :, i", "1, k", "None, i[:, None], i", "0, :, i"]
    module = module_from(f"""
        @jit
        def run(x, i, k):
            y = x * 2
            y[1:, i] = x[0, 0]
            y[0, 1:3] = 5.0
            return {", ".join(f"x[{form}]" for form in forms)}, y
    """)
    x, i, k = np.arange(60, dtype="float32").reshape(3, 4, 5), np.int32([2, -3]), np.array(-1, "int32")
    for found, exact in zip(module.run(x, i, k), module.run.__wrapped__(x, i, k), strict=True):
        np.testing.assert_array_equal(found.asnumpy(), exact, strict=True)


def test_updates_in_place(module_from, compare_engines):
    module = module_from("""
        class Case(nn.Cell):
            def __init__(self):
                super().__init__()
                self.p = Parameter(np.arange(12, dtype="float32").reshape(4, 3), name="p")

            @jit
            def run(self, x, i):
                before = self.p * 1.5
                ops.scatter_update(self.p, i, x)
                ops.scatter_add(self.p, i * 0, x)
                ops.ScatterSub()(self.p, i, x / 2)
                ops.scatter_max(self.p, i, x)
                ops.scatter_min(self.p, i, x + 9)
                ops.scatter_nd_add(self.p, i[:, None], x)
                ops.scatter_nd_sub(self.p, i[:, None], x / 3)
                ops.ScatterNdMax()(self.p, i[:, None], x)
                ops.ScatterNdMin()(self.p, i[:, None], x + 5)
                self.p[i[0]] = x[1]
                ops.assign_add(self.p, before)
                ops.assign_sub(self.p, before / 4)
                ops.assign(self.p, ops.flip(self.p, (0,)))
                self.p.add_(before)
                self.p.sub_(before / 8)
                self.p.mul_(before + 1)
                self.p.div_(before + 2)
                self.p.add_(1.0)
                self.p.sub_(0.5)
                self.p.div_(2.0)
                self.p.mul_(0.5)
                self.p.copy_(self.p.T.reshape(4, 3))
                return before, self.p + 0
    """)
    compare_engines(module.Case, np.float32([[1, -2, 3], [4, 5, -6]]), np.int32([2, 0]), calls=2)


def test_python_numbers(module_from, compare_engines):
    module = module_from("""
        class Case(nn.Cell):
            @jit
            def run(self, x):
                n, total = 0, 0.5
                while x.sum() < 100:
                    x, n = x * 2, n + 1
                    if n % 2 == 0 and not n > 4:
                        total = total * 2 - n // 2
                    elif n >= 5 or n <= 1 or n < 0:
                        total = -total / 4
                    if n - 4:
                        x = x + n**2
                return n, total, x * total, int(x[0]), float(n)
    """)
    compare_engines(module.Case, np.float32([0.5, 0.25]))


def test_python_is_called_in_order(module_from, compare_engines, capfd):
    module = module_from("""
        class Case(nn.Cell):
            def __init__(self):
                super().__init__()
                self.seen = seen = []

                def remember(x):
                    seen.append(x.copy())
                    return np.float32(sum(seen)), np.array(len(seen), "int32")

                self.call = ops.PyFunc(remember, [ms.float32], [(2,)], [ms.float32, ms.int32], [(2,), ()])

            @jit
            def run(self, x):
                y, _ = self.call(x)
                print("between", y)
                return self.call(y * 3)
    """)
    assert compare_engines(module.Case, np.float32([1, 2]))[0].tolist() == [4, 8]
    assert "between [1. 2.]" in capfd.readouterr().out


def test_the_cases_above_reach_every_operator(request):
    if sum(item.module is request.module for item in request.session.items) < len(DIFFERENTIABLE):
        pytest.skip("needs the whole file")
    assert not " ".join(sorted(set(RULES) - LOWERED - {"AllReduce", "AllGather"}))  # tested with workers
