"""Convolutions without patches, products that change sides, and bfloat16, against NumPy at real sizes."""

import os
import shlex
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

EMULATION = Path(__file__).with_name("emulated_bfloat16.h")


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
def test_some_rows_times_a_large_matrix(rows):
    a, b = noise(rows, 530), noise(530, 500)
    for found in Products().of(a, b):
        assert_close(found, a.astype(float) @ b)


def rounded(x):
    return Tensor(x).astype(ms.bfloat16).astype(ms.float32).asnumpy().astype(float)


@pytest.fixture(params=["emulated", "this CPU's"])
def bfloat16(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -include {shlex.quote(str(EMULATION))}")
    elif not native.has_bfloat16():
        pytest.skip("this CPU has no bfloat16")


@pytest.mark.parametrize(("m", "k", "n"), [(256, 256, 256), (33, 67, 45), (150, 515, 112), (32, 600, 512)])
def test_bfloat16_rounds_the_sides_and_keeps_the_sums(m, k, n, bfloat16):
    a, b = noise(m, k), noise(k, n) / 3
    for found in Products("bfloat16").of(a, b):
        assert_close(found, rounded(a) @ rounded(b))
    assert np.abs(rounded(a) @ rounded(b) - a @ b).max() > 1e-2


def test_an_agent_takes_bfloat16_for_its_large_products_alone(bfloat16, tmp_path):
    cfg = {"precision": "bfloat16", "learning_starts": 64, "double_q": False}
    agent = msrl.DQNAgent("CartPole-v1", exp_name=tmp_path, cfg=cfg, recipe=False)
    agent.train(100, progress=False, eval_every=0)
    assert source_of(agent.trainer).count("->matmul_bfloat16(") == 4  # the middle layer's, in an update


@pytest.mark.parametrize(("engine", "cause"), [("native", "AVX-512 BF16"), ("graph", "native engine")])
def test_without_the_instructions_it_says_so_and_uses_float32(engine, cause, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -U__AVX512BF16__")
    a, b = noise(64, 64), noise(64, 48)
    with pytest.warns(UserWarning, match=f"{cause}.* in float32"):
        assert_close(Products("bfloat16", engine).of(a, b)[0], a.astype(float) @ b)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it needs a compiler for x86-64")
def test_the_runtime_compiles_to_the_real_instructions():
    command = ["cc", *FLAGS, "-march=cooperlake", "-S", "-xc", "-", "-o-"]
    code = subprocess.run(command, input=native.runtime_source(), text=True, capture_output=True, check=True)
    assert "vdpbf16ps" in code.stdout and "vcvtne2ps2bf16" in code.stdout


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


def test_a_weight_is_transposed_before_a_loop_only_if_the_loop_leaves_it_alone():
    cell, x, weight = Stepping(), noise(16, 32), noise(32, 32).astype(float) / 6
    assert_close(cell.run(x), x @ np.linalg.matrix_power(weight.T, 7) * 0.5**2 * 1.5**2)
    assert source_of(cell).partition("msrl_run")[2].partition("loop0")[0].count("->transpose(") == 1
