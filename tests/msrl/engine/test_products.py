"""Convolutions without patches, products that change sides, and bfloat16, against NumPy at real sizes."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

import msrl
from msrl.engine import native
from msrl.engine.c.build import FLAGS
from msrl.engine.jit import compiled_methods

ON_X86 = os.uname().machine == "x86_64"


def compile_with(monkeypatch, *flags):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} {shlex.join(map(str, flags))}")


@pytest.fixture(params=["AVX-512", "AVX2"])
def tiles(request, monkeypatch):
    """Those of each CPU, whichever this one is."""
    if request.param == "AVX2" and not ON_X86:
        pytest.skip("it needs x86-64")
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else False
    if has_avx512 != (request.param == "AVX-512"):
        compile_with(monkeypatch, "-mno-avx512f" if has_avx512 else "-DAS_AVX512")


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_close(found, expected):
    np.testing.assert_allclose(found.asnumpy(), expected, atol=2e-5 * np.abs(expected).max())


def source_of(cell):
    return compiled_methods(cell)[0].source_path.read_text()


class Convolution(nn.Cell):
    def __init__(self, filters, size, stride, dilation, pad):
        super().__init__()
        self.engine = "native"
        self.conv = ops.Conv2D(filters, size, pad_mode="pad", pad=pad, stride=stride, dilation=dilation)

    def loss(self, x, weight, dy):
        y = self.conv(x, weight)
        return (y * dy).sum(), y

    @msrl.jit
    def run(self, x, weight, dy):
        return ms.grad(self.loss, (0, 1), has_aux=True)(x, weight, dy)


@pytest.mark.parametrize(
    ("images", "filters", "size", "stride", "dilation", "pad", "threads"),
    [
        ((8, 4, 84, 84), 32, (8, 8), (4, 4), (1, 1), 0, 2),
        ((32, 32, 20, 20), 64, (4, 4), (2, 2), (1, 1), 0, 4),
        ((1, 64, 9, 9), 64, (3, 3), (1, 1), (1, 1), 0, 2),
        ((6, 16, 11, 7), 21, (3, 2), (2, 1), (2, 1), 1, 3),
        ((5, 3, 10, 12), 9, (2, 3), (1, 3), (1, 2), 2, 1),
        ((4, 48, 5, 5), 80, (1, 1), (2, 2), (1, 1), 0, 2),
        ((2, 16, 3, 3), 16, (3, 3), (1, 1), (1, 1), 0, 2),
        ((1, 1, 1, 1), 16, (1, 1), (1, 1), (1, 1), 0, 2),
    ],
)
@pytest.mark.usefixtures("tiles")
def test_a_convolution_and_its_gradients(images, filters, size, stride, dilation, pad, threads, monkeypatch):
    monkeypatch.setenv("MSRL_THREADS", str(threads))
    x, weight = noise(*images), noise(filters, images[1], *size)
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    count = [(padded.shape[2 + k] - (size[k] - 1) * dilation[k] - 1) // stride[k] + 1 for k in range(2)]
    dy = noise(images[0], filters, *count)
    y, dx, dw = np.zeros(dy.shape), np.zeros(padded.shape), np.zeros(weight.shape)
    for tap in np.ndindex(size):
        starts = np.multiply(tap, dilation)
        under = (..., *map(slice, starts, starts + np.multiply(count, stride), stride))
        y += np.einsum("nchw,fc->nfhw", padded[under], weight[(..., *tap)], optimize=True)
        dx[under] += np.einsum("nfhw,fc->nchw", dy, weight[(..., *tap)], optimize=True)
        dw[(..., *tap)] = np.einsum("nchw,nfhw->fc", padded[under], dy, optimize=True)
    cell = Convolution(filters, size, stride, dilation, pad)
    (found_dx, found_dw), (found_y,) = cell.run(x, weight, dy)
    assert_close(found_y, y)
    assert_close(found_dx, dx[..., pad : pad + images[2], pad : pad + images[3]])
    assert_close(found_dw, dw)
    assert source_of(cell).count("->windows(") >= 2


class Products(nn.Cell):
    def __init__(self, precision="float32", engine="native"):
        super().__init__()
        self.matmul_precision, self.engine = precision, engine

    @msrl.jit
    def run(self, a, a_by_columns, b, b_by_columns):
        return a @ b, a_by_columns.T @ b, a @ b_by_columns.T, a_by_columns.T @ b_by_columns.T

    def of(self, a, b):
        return self.run(*(Tensor(np.ascontiguousarray(x)) for x in (a, a.T, b, b.T)))


@pytest.mark.parametrize("rows", [1, 3, 8, 32, 37, 202])
def test_some_rows_times_a_large_matrix(rows, tiles):
    a, b = noise(rows, 530), noise(530, 500)
    for found in Products().of(a, b):
        assert_close(found, a.astype(float) @ b)


def rounded(x):
    return Tensor(x).astype(ms.bfloat16).astype(ms.float32).asnumpy().astype(float)


@pytest.fixture(params=["emulated_bfloat16.h", "emulated_amx.h", "this CPU's"])
def bfloat16(request, monkeypatch):
    if request.param.startswith("emulated"):
        compile_with(monkeypatch, "-include", Path(__file__).with_name(request.param))
    elif not native.has_bfloat16():
        pytest.skip("this CPU has no bfloat16")


@pytest.mark.parametrize(("m", "k", "n"), [(256, 256, 256), (33, 67, 45), (150, 515, 112), (32, 600, 512)])
def test_bfloat16_rounds_the_sides_and_keeps_the_sums(m, k, n, bfloat16):
    a, b = noise(m, k), noise(k, n) / 3
    for found in Products("bfloat16").of(a, b):
        assert_close(found, rounded(a) @ rounded(b))
    assert np.abs(rounded(a) @ rounded(b) - a @ b).max() > 1e-2


def test_a_check_allows_for_the_rounding_of_bfloat16(bfloat16):
    a, b = noise(64, 63), noise(63, 65)
    assert msrl.check(Products("bfloat16").run, a, a.T.copy(), b, b.T.copy()).engine == "native"


@pytest.mark.parametrize("precision", ["bf16", "float16", ms.bfloat16])
def test_another_precision_is_refused(precision):
    with pytest.raises(msrl.MsrlError, match="matmul_precision should be 'float32' or 'bfloat16', not"):
        Products(precision).of(noise(2, 2), noise(2, 2))


def test_an_agent_takes_bfloat16_for_its_large_products_alone(bfloat16, tmp_path):
    cfg = {"precision": "bfloat16", "learning_starts": 64, "double_q": False}
    agent = msrl.DQNAgent("CartPole-v1", exp_name=tmp_path, cfg=cfg, recipe=False)
    agent.train(100, progress=False, eval_every=0)
    assert source_of(agent.trainer).count("->matmul_bfloat16(") == 4  # the middle layer's, in an update


@pytest.mark.parametrize(("engine", "cause"), [("native", "AVX-512 BF16"), ("graph", "native engine")])
def test_without_the_instructions_it_says_so_and_uses_float32(engine, cause, monkeypatch):
    compile_with(monkeypatch, "-U__AVX512BF16__")
    a, b = noise(64, 64), noise(64, 48)
    with pytest.warns(UserWarning, match=f"{cause}.* in float32"):
        assert_close(Products("bfloat16", engine).of(a, b)[0], a.astype(float) @ b)


@pytest.mark.skipif(not ON_X86, reason="it needs a compiler for x86-64")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("cpu", "product"), [("cooperlake", "\tvdpbf16ps"), ("sapphirerapids", "\ttdpbf16ps")]
)
def test_the_runtime_compiles_to_the_real_instructions(compiler, cpu, product):
    if not shutil.which(compiler):
        pytest.skip(f"it needs {compiler}")
    command = [compiler, *FLAGS, f"-march={cpu}", "-S", "-xc", "-", "-o-"]
    code = subprocess.run(command, input=native.bfloat16_source(), text=True, capture_output=True, check=True)
    assert product in code.stdout and "vcvtne2ps2bf16" in code.stdout


class Layers(nn.Cell):
    """Two layers with a ReLU between them, and their gradients."""

    def __init__(self, precision="float32"):
        super().__init__()
        self.matmul_precision, self.engine = precision, "native"

    def loss(self, x, first, bias, second):
        y = ops.matmul(ops.relu(ops.matmul(x, first) + bias), second)
        return y.abs().sum(), y

    @msrl.jit
    def run(self, *arrays):
        return ms.grad(self.loss, (0, 1, 2, 3), has_aux=True)(*arrays)


def check_layers(cell, rows, inputs, hidden, outputs, side=lambda x: x.astype(float)):
    # Small whole numbers, so that no sum is rounded, and some are exactly 0.
    shapes = (rows, inputs), (inputs, hidden), (hidden,), (hidden, outputs)
    x, first, bias, second = arrays = [np.rint(noise(*shape)) for shape in shapes]
    h = np.maximum(x @ first + bias, 0)
    dy = np.sign(side(h) @ second)
    dh = (dy @ second.T) * (h > 0)
    expected = side(dh) @ first.T, x.T @ side(dh), dh.sum(0), side(h).T @ dy, side(h) @ second
    gradients, (y,) = cell.run(*arrays)
    for found, value in zip((*gradients, y), expected, strict=True):
        np.testing.assert_array_equal(found.asnumpy(), value)
    return source_of(cell).count("&(const Finish)")


@pytest.mark.parametrize(
    ("sizes", "threads"),
    [((256, 4, 64, 2), 2), ((70, 300, 112, 260), 1), ((132, 33, 256, 48), 4), ((2, 48, 512, 16), 1)],
)
def test_a_product_adds_its_bias_and_applies_a_relu_or_its_gradient(sizes, threads, tiles, monkeypatch):
    monkeypatch.setenv("MSRL_THREADS", str(threads))
    assert check_layers(Layers(), *sizes) >= 1 + (sizes[0] > 2)


def test_so_does_one_in_bfloat16(bfloat16):
    assert check_layers(Layers("bfloat16"), 140, 300, 112, 270, lambda x: rounded(np.float32(x))) == 2


class NearlyALayer(nn.Cell):
    engine = "native"

    @msrl.jit
    def run(self, x, weight, row):
        later = ops.matmul(x, weight * 2)
        return (
            ops.relu(ops.matmul(x, weight) + row[:, None]),
            ops.matmul(x, weight * 3) + row[::-1],
            later + ops.matmul(x, weight * 4).sum(0),
            ops.where(x.T > 0, ops.matmul(x, weight * 5), 0.0),
            ops.where(x > 0, ops.matmul(x, weight * 6), 1.0),
            ops.relu(ops.matmul(x, weight * 7) + row) * 2,
        )


def test_a_map_that_only_looks_like_those_is_computed_as_it_is():
    x, weight, row = noise(64, 64), noise(65, 64)[1:], noise(64)
    y = x.astype(float) @ weight
    expected = [np.maximum(y + row[:, None], 0), 3 * y + row[::-1], 2 * y + 4 * y.sum(0)]
    expected += [np.where(x.T > 0, 5 * y, 0), np.where(x > 0, 6 * y, 1), 2 * np.maximum(7 * y + row, 0)]
    for found, value in zip(NearlyALayer().run(x, weight, row), expected, strict=True):
        assert_close(found, value)


def test_a_nan_passes_through_a_products_relu():
    x, weight, bias, second = noise(64, 16), noise(16, 64), noise(64), noise(64, 32)
    x[5, 3] = np.nan
    _, (y,) = Layers().run(x, weight, bias, second)
    assert np.flatnonzero(np.isnan(y.asnumpy()).all(1)).tolist() == [5]


class Stepping(nn.Cell):
    """Two loops over one weight. The first changes it only on its way out, and the second in some rounds."""

    def __init__(self):
        super().__init__()
        self.engine, self.weight = "native", Parameter(noise(32, 32) / 6)

    @msrl.jit
    def run(self, x):
        turn = ops.zeros(())
        while turn < 3:
            x, turn = ops.dense(x, self.weight), turn + 1
        ops.assign(self.weight, self.weight * 0.5)
        while turn < 7:
            x, turn = ops.dense(x, self.weight), turn + 1
            if turn == 5:
                ops.assign(self.weight, self.weight * 3)
        return x


def test_a_weight_is_transposed_before_a_loop_and_again_where_a_branch_changes_it():
    cell, x, weight = Stepping(), noise(16, 32), noise(32, 32).astype(float) / 6
    assert_close(cell.run(x), x @ np.linalg.matrix_power(weight.T, 7) * 0.5**2 * 1.5**2)
    before, first, second = re.split(r"loop\d: ", source_of(cell).partition("msrl_run")[2])
    assert [each.count("->transpose(") for each in (before, first, second)] == [1, 1, 1]
    assert second.index("->matmul(") < second.index("->transpose(")


class Holding(Stepping):
    """The copy is still needed after the branch has changed the weight."""

    @msrl.jit
    def run(self, x):
        turn = ops.zeros(())
        while turn < 3:
            old, turn = self.weight.T.copy(), turn + 1
            if turn == 2:
                ops.assign(self.weight, self.weight * 3)
            x = ops.matmul(x, old)
        return x


class Skipping(Stepping):
    """The weight changes in the rounds that are not cut short."""

    @msrl.jit
    def run(self, x):
        turn = ops.zeros(())
        while turn < 4:
            x, turn = ops.dense(x, self.weight), turn + 1
            if turn > 1:
                if turn == 2:
                    continue
                ops.assign(self.weight, self.weight * 3)
            x = x * 0.5
        return x


def test_a_change_beside_a_continue_is_seen():
    x, weight = noise(16, 32), noise(32, 32).astype(float) / 6
    assert_close(Skipping().run(x), x @ np.linalg.matrix_power(weight.T, 4) * 3 * 0.5**3)


def test_a_copy_that_outlives_the_change_keeps_its_values():
    x, weight = noise(16, 32), noise(32, 32).astype(float) / 6
    assert_close(Holding().run(x), x @ np.linalg.matrix_power(weight.T, 3) * 3)
