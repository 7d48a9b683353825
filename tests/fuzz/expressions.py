"""Expressions as users write them. Each form takes a value, and gives code and its shape, or None.

They keep values near 1, so that an error shows. They avoid what MindSpore's eager mode gets wrong, since that
is the oracle: negative steps in a slice, and its tanh, which is too coarse to tell ties from errors.
"""

import math

import numpy as np

FORMS = []


def form(weight, ranks=range(1, 6)):
    return lambda function: FORMS.append((function, weight, ranks)) or function


def without(shape, axis, keep=False):
    return (*shape[:axis], *[1] * keep, *shape[axis + 1 :])


def resized(shape, axis, extent):
    return (*shape[:axis], extent, *shape[axis + 1 :])


def basic_index(g, shape, new_axes=True):
    """Numbers, slices, None and `...`, and the shape that they leave."""
    items = []
    for extent in shape[: g.rng.randint(1, len(shape))]:
        start, stop = sorted(g.rng.sample(range(extent + 1), 2))
        choices = [
            ":",
            ":",
            ":",
            f":{stop}",
            f":{extent}",
            f"{start}:",
            f"{start}:{stop}",
            "::2",
            f"{start}::3",
        ]
        items.append(g.pick([*choices, f"{start - extent}:", str(start), "-1"]))
    if new_axes and g.chance(0.4):
        items.insert(g.rng.randint(0, len(items)), "None")
    elif new_axes and g.chance(0.15):
        items = ["...", g.pick(["None", "0", ":1", "-1:"])]
    text = ", ".join(items)
    return text, eval(f"x[{text}]", {"x": np.broadcast_to(0, shape)}).shape


@form(5, range(6))
def _unary(g, x, shape):
    forms = [
        "ops.relu({})", "ops.sigmoid({})", "ops.sin({})", "ops.abs({}) - 0.5", "ops.exp(-{0} * {0})",
        "{} ** 2 / 3", "ops.sqrt({0} * {0} + 1)", "ops.clamp({}, -0.7, 0.9)", "1 - {}",
        "ops.log(ops.abs({}) + 1)", "-{}", "ops.where({0} > 0.1, {0}, {0} * 0.2)", "ops.silu({})",
        "ops.stop_gradient({0}) * {0}", "ops.elu({})", "({} > 0.2).astype(ms.float32)",
    ]  # fmt: skip
    return g.pick(forms).format(x), shape


@form(7, range(6))
def _binary(g, x, shape):
    y, other = g.broadcasting_with(shape)
    forms = ["{} + {}", "{} - {}", "{} * {}", "{} / (ops.abs({}) + 1)", "ops.maximum({}, {} + 0.01)"]
    return g.pick(forms).format(*g.rng.sample([x, y], 2)), np.broadcast_shapes(shape, other)


@form(2, [2])
def _pairwise(g, x, shape):
    return f"{x}[:, :, None] - {x}[:, None, :] * 0.5", (*shape, shape[1])


@form(8)
def _slice(g, x, shape):
    index, result = basic_index(g, shape)
    return f"{x}[{index}]", result


@form(7, [1, 2, 3])
def _slice_of_everything(g, x, shape):
    index = g.pick(
        [
            ":, " * len(shape) + "None",
            "None",
            ":, None",
            "..., None",
            ":, " * (len(shape) - 1) + f":{shape[-1]}",
        ]
    )
    return f"{x}[{index}]", eval(f"x[{index}]", {"x": np.broadcast_to(0, shape)}).shape


@form(3)
def _gather(g, x, shape):
    count, axis = g.extent(), g.rng.randrange(len(shape))
    if len(shape) == 2 and g.chance(0.5):
        columns = g.indices(shape[1], shape[0])
        if g.chance(0.5):
            return f"{x}.gather_elements(1, {columns}[:, None])", (shape[0], 1)
        return f"{x}[ops.arange({shape[0]}), {columns}]", shape[:1]
    if g.chance(0.15):
        return f"{x}[{':, ' * axis}{g.indices(shape[axis], 1)}[0]] * 0.9", without(shape, axis)
    rows = g.indices(shape[axis], count)
    code = f"{x}[{':, ' * axis}{rows}]" if g.chance(0.5) else f"ops.gather({x}, {rows}, {axis})"
    return code, resized(shape, axis, count)


@form(4, range(2, 6))
def _rearrange(g, x, shape):
    axes, k = g.rng.sample(range(len(shape)), len(shape)), g.rng.randrange(len(shape) - 1)
    merged = (*shape[:k], shape[k] * shape[k + 1], *shape[k + 2 :])
    return g.pick([
        (f"{x}.T", shape[::-1]), (f"{x}.permute{tuple(axes)}", tuple(shape[a] for a in axes)),
        (f"{x}.reshape{merged}", merged), (f"{x}.reshape{shape[::-1]}", shape[::-1]),
        (f"{x}.transpose({k}, {k + 1})", (*shape[:k], shape[k + 1], shape[k], *shape[k + 2 :])),
        (f"ops.flip({x}, ({k},))", shape),
    ])  # fmt: skip


@form(3, range(1, 5))
def _join(g, x, shape):
    axis, y = g.rng.randrange(len(shape)), g.shaped(shape)
    index, part = ":, " * axis, max(shape[axis] // 2, 1)
    return g.pick([
        (f"ops.concat(({x}, {y}), {axis})", resized(shape, axis, 2 * shape[axis])),
        (f"ops.concat(({x}[{index}:{part}], {y}), {axis})", resized(shape, axis, shape[axis] + part)),
        (f"ops.stack(({x}, {y}), {axis})", (*shape[:axis], 2, *shape[axis:])),
        (f"ops.split({x}, {part}, {axis})[0]", resized(shape, axis, part)),
        (f"ops.pad({x}, (1, 2))", (*shape[:-1], shape[-1] + 3)),
        (f"ops.tile({x}, {resized((1,) * len(shape), axis, 3)})", resized(shape, axis, 3 * shape[axis])),
        (f"ops.broadcast_to({x}, {(2, *shape)})", (2, *shape)),
    ])  # fmt: skip


@form(6)
def _reduce(g, x, shape):
    axis, keep = g.rng.randrange(len(shape)), g.chance(0.5)
    left = without(shape, axis, keep)
    return g.pick([
        (f"{x}.sum({axis}, keepdims={keep}) / {math.sqrt(shape[axis]):.1f}", left),
        (f"{x}.mean({axis}, {keep})", left), (f"ops.amax({x}, {axis}, {keep})", left),
        (f"ops.amin({x}, {axis}, {keep})", left), (f"ops.logsumexp({x}, {axis}, {keep})", left),
        (f"({x} ** 2).mean()", ()), (f"{x} - {x}.mean({axis}, True) * 0.5", shape),
    ])  # fmt: skip


@form(3)
def _along_an_axis(g, x, shape):
    axis = g.rng.randrange(len(shape))
    k = g.rng.randint(1, shape[-1])
    return g.pick([
        (f"ops.softmax({x}, {axis})", shape), (f"ops.log_softmax({x}, {axis})", shape),
        (f"ops.cumsum({x}, {axis}) / {math.sqrt(shape[axis]):.1f}", shape),
        (f"ops.sort({x} + {g.data(shape)}, {axis})[0]", shape),
        (f"ops.topk({x} + {g.data(shape)}, {k})[0]", (*shape[:-1], k)),
        (f"{x} * ops.one_hot(({x} + {g.data(shape)}).argmax(-1), {shape[-1]}).astype(ms.float32)", shape),
    ])  # fmt: skip


@form(8, [2, 3])
def _product(g, x, shape):
    *outer, k = shape
    n, scale = g.extent(), f"{math.sqrt(k):.1f}"
    match g.rng.randrange(5):
        case 0:
            return f"{x} @ {g.shaped((k, n))} / {scale}", (*outer, n)
        case 1:
            return f"{x} @ {g.shaped((n, k))}.T / {scale}", (*outer, n)
        case 2:
            return f"{x} @ {g.shaped(shape)}.swapaxes(-1, -2) / {scale}", (*outer, outer[-1])
        case 3:
            return f"{x}.swapaxes(-1, -2) @ {g.shaped((*outer, n))} / {outer[-1]}", (*outer[:-1], k, n)
    hidden = (16, 48, 64, 112)[k % 4]  # whole vectors, so that a product can apply the bias and the ReLU
    two = f"nn.SequentialCell(nn.Dense({k}, {hidden}), nn.ReLU(), nn.Dense({hidden}, {n}))"
    return f"{g.layer(two if n % 3 else f'nn.Dense({k}, {n})')}({x})", (*outer, n)


def _convolution(g, shape, size, padding):
    filters, stride, dilation = g.pick([1, 2, 4, 8, 9, 16, 24]), g.pick([1, 1, 2]), g.pick([1, 1, 1, 2])
    groups = 2 if shape[1] % 2 == filters % 2 == 0 and g.chance(0.2) else 1
    spans = [shape[2 + k] + sum(padding[2 * k : 2 * k + 2]) - (size[k] - 1) * dilation for k in (0, 1)]
    options = f"{size}, {stride}, 'pad', {padding}, {dilation}, {groups}, {g.chance(0.5)}"
    result = (shape[0], filters, *(-(-span // stride) for span in spans))
    return g.layer(f"nn.Conv2d({shape[1]}, {filters}, {options})"), result


@form(25, [4])
def _convolve(g, x, shape):
    size, padding = (g.pick([1, 2, 3]), g.pick([1, 2, 3])), tuple(g.pick([0, 1, 2]) for _ in range(4))
    if min(shape[2:]) < 3 or shape[1] > 32:
        return None
    state = g.rng.getstate()
    layer, result = _convolution(g, shape, size, padding)
    if min(result) < 1 or g.chance(0.4):
        return f"{layer}({x})", result
    # A twin on the same input, which differs in one thing.
    twin = (
        (size[::-1], padding) if g.chance(0.3) else (size, (padding[1], padding[0], padding[3], padding[2]))
    )
    g.rng.setstate(state)
    other, other_result = _convolution(g, shape, *twin)
    return (
        (f"{layer}({x}) + ops.sin({other}({x})).mean((2, 3), True)", result)
        if min(other_result) > 0
        else None
    )


@form(14, [4])
def _pool(g, x, shape):
    kind, size, stride = g.pick(["Max", "Avg"]), g.pick([2, 3]), g.pick([1, 2, 3])
    if min(shape[2:]) < size:
        return None
    x = f"{x} + {g.data(shape)}" if kind == "Max" else x  # no ties
    mode, target = g.pick(["valid", "same", "pad", "adaptive"]), tuple(g.rng.randint(1, n) for n in shape[2:])
    if mode == "adaptive":
        return f"{g.member(f'nn.Adaptive{kind}Pool2d({target})')}({x})", shape[:2] + target
    lost = {"valid": size - 1, "same": 0, "pad": size - 3}[mode]
    layer = g.member(f"nn.{kind}Pool2d({size}, {stride}, '{mode}', {int(mode == 'pad')})")
    return f"{layer}({x})", (*shape[:2], *(-(-(n - lost) // stride) for n in shape[2:]))


@form(8, [4])
@form(1.5, [2])
def _normalize(g, x, shape):
    channels, count = shape[1], math.prod(shape) // shape[1]
    layers = [f"nn.LayerNorm(({shape[-1]},), epsilon=0.01)"] * (shape[-1] > 2)
    layers += [f"nn.BatchNorm{len(shape) // 2}d({channels}, 0.01).set_train({g.chance(0.6)})"] * (count > 2)
    layers += [f"nn.GroupNorm({2 - channels % 2}, {channels}, 0.01)"] * (
        len(shape) == 4 and count > 4 * shape[0]
    )
    return (f"{g.layer(g.pick(layers))}({x})", shape) if layers else None


@form(18, [3])
def _sequence(g, x, shape):
    batch, steps, width = shape
    if steps > 32:
        return None
    n = g.pick([2, 5, 8, 16, 17])
    forms = [(f"nn.Conv1d({steps}, {n}, {g.pick([1, 2, 3])}, has_bias=True)", "{}({})", (batch, n, width))]
    if batch * width <= 4096:
        forms += [(f"nn.LSTM({width}, {n}, batch_first=True)", "{}({})[0]", (batch, steps, n))]
    if steps <= 3:
        forms += [(f"nn.GRU({width}, {n}, batch_first=True)", "{}({})[0]", (batch, steps, n))]
    if steps <= 16 and width <= 32:
        attention = f"nn.MultiheadAttention({width}, {2 - width % 2}, batch_first=True)"
        forms += [(attention, "{0}({1}, {1}, {1})[0]", shape)]
    layer, call, result = g.pick(forms)
    return call.format(g.layer(layer), x), result


@form(0.5, [2])
def _embed(g, x, shape):
    count = g.extent()
    return f"{x} + {g.layer(f'nn.Embedding({count}, {shape[1]})')}({g.indices(count, shape[0])})", shape
