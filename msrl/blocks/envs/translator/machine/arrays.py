"""Routines for arrays of any shape and dtype. NumPy's own inner loops do the arithmetic, so it rounds alike.

An operand that an operation does not have is 0. A new array's extents are given at SCRATCH, as in a header.
"""

import platform

from msrl.blocks.envs.translator.machine import intrinsics as do
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.machine.intrinsics import check, get_i8, put_i8
from msrl.blocks.envs.translator.machine.layout import AXES, AXIS, DATA, DTYPE, NDIM, STRIDE, WORD
from msrl.blocks.envs.translator.machine.memory import allocate, routine

# Invalid, division by zero and overflow, in <fenv.h>: what NumPy warns of.
_FLOAT_ERRORS = 1 | 4 | 8 if platform.machine() == "x86_64" else 1 | 2 | 4
_raised, _forget = do.external("fetestexcept", "i:i"), do.external("feclearexcept", "i:i")
_SCATTERED = -(1 << 62)
_COPY = 0  # in place of a loop


@routine
def _extent(a: int, axis: int) -> int:
    return get_i8(a + AXES + axis * AXIS)


@routine
def _stride(a: int, axis: int) -> int:
    return get_i8(a + AXES + axis * AXIS + STRIDE)


@routine
def _set_stride(a: int, axis: int, stride: int) -> None:
    put_i8(a + AXES + axis * AXIS + STRIDE, stride)


@routine
def _size(a: int) -> int:
    size = 1
    for axis in range(get_i8(a + NDIM)):
        size *= _extent(a, axis)
    return size


@routine
def is_contiguous(a: int) -> int:
    step = get_i8(a + DTYPE) & at.SIZE
    for axis in range(get_i8(a + NDIM) - 1, -1, -1):
        if _extent(a, axis) != 1 and _stride(a, axis) != step:
            return 0
        step *= _extent(a, axis)
    return 1


@routine
def new_view(h: int, a: int, ndim: int) -> int:
    """A header for the data of `a`, whose axes the caller fills in."""
    header = allocate(h, AXES // WORD + 2 * ndim, 1)
    do.move(header, a, AXES)
    put_i8(header + NDIM, ndim)
    return header


@routine
def _empty(h: int, dtype: int, ndim: int, axes: int) -> int:
    size = dtype & at.SIZE
    for axis in range(ndim):
        size = do.mul(size, do.within(get_i8(axes + axis * AXIS), 0, 1 << 40))
    a = allocate(h, (AXES + ndim * AXIS + size + WORD - 1) // WORD, 1)
    put_i8(a + at.BASE, a)
    put_i8(a + DATA, a + AXES + ndim * AXIS)
    put_i8(a + at.WRITEABLE, 1)
    put_i8(a + NDIM, ndim)
    put_i8(a + DTYPE, dtype)
    step = dtype & at.SIZE
    for axis in range(ndim - 1, -1, -1):
        put_i8(a + AXES + axis * AXIS, get_i8(axes + axis * AXIS))
        _set_stride(a, axis, step)
        step *= _extent(a, axis)
    return a


@routine
def zeros(h: int, dtype: int, ndim: int) -> int:
    a = _empty(h, dtype, ndim, h + at.SCRATCH)
    do.clear(get_i8(a + DATA), _size(a) * (dtype & at.SIZE))
    return a


@routine
def follow_order(out: int, a: int) -> int:
    """Order a new array's axes in memory as those of `a` are. That decides whether a reshape is a view."""
    ndim = get_i8(out + NDIM)
    if get_i8(a + NDIM) == ndim and not is_contiguous(a):
        for axis in range(ndim):
            step, own = get_i8(out + DTYPE) & at.SIZE, abs(_stride(a, axis))
            for other in range(ndim):
                its = abs(_stride(a, other))
                if its < own or (its == own and other > axis):
                    step *= _extent(out, other)
            _set_stride(out, axis, step)
    return out


@routine
def _read_integer(place: int, dtype: int) -> int:
    if dtype & at.SIZE == 1:
        return do.get_i1(place) if dtype == at.INT | 1 else do.get_u1(place)
    if dtype & at.SIZE == 2:
        return do.get_i2(place) if dtype == at.INT | 2 else do.get_u2(place)
    if dtype & at.SIZE == 4:
        return do.get_i4(place) if dtype == at.INT | 4 else do.get_u4(place)
    check(dtype == at.INT | 8 or get_i8(place) >= 0)
    return get_i8(place)


@routine
def _write_integer(place: int, size: int, x: int) -> None:
    if size == 1:
        do.put_i1(place, x)
    elif size == 2:
        do.put_i2(place, x)
    elif size == 4:
        do.put_i4(place, x)
    else:
        put_i8(place, x)


@routine
def _convert(n: int, target: int, step: int, dtype: int, source: int, its_step: int, its_dtype: int) -> None:
    size, from_float = dtype & at.SIZE, its_dtype >= at.FLOAT
    if dtype == its_dtype and step == size and its_step == size:
        do.move(target, source, n * size)
        return
    if dtype == at.FLOAT | 4 and its_dtype in (at.BOOL | 1, at.UINT | 1):  # as of an image
        for k in range(n):
            do.put_f4(target + k * step, do.real(do.get_u1(source + k * its_step)))
        return
    for _ in range(n):
        if from_float:
            x = do.get_f4(source) if its_dtype == at.FLOAT | 4 else do.get_f8(source)
        else:
            x = do.real(_read_integer(source, its_dtype))
        if dtype == at.FLOAT | 4:
            do.put_f4(target, do.single(x))
        elif dtype == at.FLOAT | 8:
            do.put_f8(target, x)
        elif dtype < at.INT:
            do.put_i1(target, x != 0)
        else:
            _write_integer(target, size, do.whole(x) if from_float else _read_integer(source, its_dtype))
            check(not from_float or _read_integer(target, dtype) == do.whole(x))  # else C leaves it open
        target += step
        source += its_step


@routine
def choose(pointers: int, extents: int, strides: int, size: int) -> int:
    """The inner loop of `np.where`."""
    for i in range(get_i8(extents)):
        side = WORD if do.get_u1(get_i8(pointers) + i * get_i8(strides)) else 2 * WORD
        target = get_i8(pointers + 3 * WORD) + i * get_i8(strides + 3 * WORD)
        source = get_i8(pointers + side) + i * get_i8(strides + side)
        _write_integer(target, size, _read_integer(source, at.INT | size))
    return 1


@routine
def _spread_stride(a: int, ndim: int, axis: int) -> int:
    """Along an axis of the shape that it is broadcast to."""
    own = axis - ndim + get_i8(a + NDIM)
    return 0 if own < 0 or _extent(a, own) == 1 else _stride(a, own)


@routine
def _row_stride(a: int, size: int) -> int:
    """The one stride that walks it as `size` elements, or _SCATTERED."""
    if a == 0 or get_i8(a + NDIM) == 0:
        return 0
    if get_i8(a + NDIM) == 1 and _extent(a, 0) == size:
        return _stride(a, 0) if size > 1 else get_i8(a + DTYPE) & at.SIZE
    return (
        0
        if _size(a) == 1
        else get_i8(a + DTYPE) & at.SIZE
        if _size(a) == size and is_contiguous(a)
        else _SCATTERED
    )


@routine
def _run(h: int, loop: int, out: int, a: int, b: int, c: int) -> None:
    """A loop over all of `out`, in one call if that can be."""
    size, scratch = _size(out), h + at.SCRATCH
    steps = _row_stride(a, size), _row_stride(b, size), _row_stride(c, size), _row_stride(out, size)
    if min(steps) == _SCATTERED:
        inner = get_i8(out + NDIM) - 1
        for axis in range(inner):
            inner = axis if _extent(out, axis) > 2 * _extent(out, inner) else inner
        _walk(h, loop, out, inner, out, a, b, c)
    elif loop == _COPY:
        _convert(
            size,
            get_i8(out + DATA),
            steps[3],
            get_i8(out + DTYPE),
            get_i8(a + DATA),
            steps[0],
            get_i8(a + DTYPE),
        )
    elif size:
        place = scratch
        for x, step in ((a, steps[0]), (b, steps[1]), (c, steps[2]), (out, steps[3])):
            if x:
                put_i8(place, get_i8(x + DATA))
                put_i8(place + 8 * WORD, step)
                place += WORD
        put_i8(scratch + 4 * WORD, size)
        do.call_loop(get_i8(loop + at.FUNCTION), scratch, get_i8(loop + at.FUNCTION_DATA))


@routine
def _walk(h: int, loop: int, whole: int, inner: int, out: int, a: int, b: int, c: int) -> None:
    """Run a loop along one axis of `whole`, for all places on the others."""
    ndim, size, scratch = get_i8(whole + NDIM), _size(whole), h + at.SCRATCH
    operands, count = (a, b, c), 2 + (b != 0) + (c != 0)
    n = _extent(whole, inner)
    for row in range(size // n if size else 0):
        for k in range(count):
            x = out if k == count - 1 else operands[k]
            place, rest = get_i8(x + DATA), row
            for axis in range(ndim - 1 if row else -1, -1, -1):
                if axis != inner:
                    place += rest % _extent(whole, axis) * _spread_stride(x, ndim, axis)
                    rest //= _extent(whole, axis)
            put_i8(scratch + k * WORD, place)
            put_i8(scratch + (8 + k) * WORD, _spread_stride(x, ndim, inner))
        if loop == _COPY:
            target, step = get_i8(scratch + WORD), get_i8(scratch + 9 * WORD)
            source, its_step = get_i8(scratch), get_i8(scratch + 8 * WORD)
            _convert(n, target, step, get_i8(out + DTYPE), source, its_step, get_i8(a + DTYPE))
        else:
            put_i8(scratch + 4 * WORD, n)
            do.call_loop(get_i8(loop + at.FUNCTION), scratch, get_i8(loop + at.FUNCTION_DATA))


@routine
def copy(h: int, a: int, dtype: int, keeps_order: int) -> int:
    out = _empty(h, dtype, get_i8(a + NDIM), a + AXES)
    if keeps_order:
        follow_order(out, a)
    _run(h, _COPY, out, a, 0, 0)
    return out


@routine
def _cast(h: int, a: int, dtype: int) -> int:
    return a if a == 0 or get_i8(a + DTYPE) == dtype else copy(h, a, dtype, 1)


@routine
def _bound(a: int, direction: int) -> int:
    """The lowest address of its data, or with direction 1 the one after the highest."""
    place = get_i8(a + DATA) + (direction > 0) * (get_i8(a + DTYPE) & at.SIZE)
    for axis in range(get_i8(a + NDIM)):
        if _stride(a, axis) * direction > 0:
            place += _stride(a, axis) * (_extent(a, axis) - 1)
    return place


@routine
def assign(h: int, out: int, a: int) -> int:
    """`out[...] = a`."""
    check(get_i8(out + at.WRITEABLE) != 0)
    for axis in range(get_i8(a + NDIM)):
        its = axis - get_i8(a + NDIM) + get_i8(out + NDIM)
        check(_extent(a, axis) == 1 or (its >= 0 and _extent(a, axis) == _extent(out, its)))
    if _bound(a, -1) < _bound(out, 1) and _bound(out, -1) < _bound(a, 1):
        a = copy(h, a, get_i8(a + DTYPE), 0)
    _run(h, _COPY, out, a, 0, 0)
    return 1


@routine
def _forget_errors() -> bool:
    """Whether there were any."""
    if not _raised(_FLOAT_ERRORS) & _FLOAT_ERRORS:
        return False
    _forget(_FLOAT_ERRORS)
    return True


@routine
def elementwise(h: int, loop: int, is_quiet: int, a: int, b: int, c: int) -> int:
    a = _cast(h, a, get_i8(loop + at.OPERANDS))
    b = _cast(h, b, get_i8(loop + at.OPERANDS + WORD))
    c = _cast(h, c, get_i8(loop + at.OPERANDS + 2 * WORD))
    ndim = 0
    for x in (a, b, c):
        ndim = max(ndim, get_i8(x + NDIM) if x else 0)
    for axis in range(ndim):
        extent = 1
        for x in (a, b, c):
            own = axis - ndim + get_i8(x + NDIM) if x else -1
            if own >= 0 and _extent(x, own) != 1:
                check(extent == 1 or extent == _extent(x, own))
                extent = _extent(x, own)
        put_i8(h + at.SCRATCH + axis * AXIS, extent)
    out, leader = _empty(h, get_i8(loop + at.RESULT), ndim, h + at.SCRATCH), 0
    for x in (c, b, a):
        if x and ndim > 1 and _size(x) == _size(out) and not (leader and is_contiguous(leader)):
            leader = x
    if leader:
        follow_order(out, leader)
    for attempt in range(2):  # the flags may be from earlier, and asking for them takes long
        _run(h, loop, out, a, b, c)
        if is_quiet or not _forget_errors():
            break
        check(attempt == 0)
    return out


@routine
def reduce(h: int, loop: int, is_quiet: int, out: int, a: int) -> int:
    """Fold `a` into `out`, which has the starting values, and an extent of 1 on each axis that is folded."""
    a, inner = _cast(h, a, get_i8(loop + at.RESULT)), get_i8(a + NDIM) - 1
    if _size(out) == 1:  # as one row, in the order of memory
        a = a if inner == 0 or is_contiguous(a) else copy(h, a, get_i8(a + DTYPE), 1)
        size, step = _size(a), _stride(a, 0) if inner == 0 else get_i8(a + DTYPE) & at.SIZE
        a, out, inner = new_view(h, a, 1), new_view(h, out, 0), 0
        put_i8(a + AXES, size)
        _set_stride(a, 0, step)
    for axis in range(get_i8(a + NDIM)):
        if _extent(a, axis) > 1 and (
            _extent(a, inner) == 1 or abs(_stride(a, axis)) < abs(_stride(a, inner))
        ):
            inner = axis
    _forget_errors()
    _walk(h, loop, a, inner, out, out, a, 0)
    check(is_quiet or not _forget_errors())
    return 1


@routine
def matmul(h: int, loop: int, a: int, b: int) -> int:
    """Of two matrices."""
    dtype, scratch = get_i8(loop + at.RESULT), h + at.SCRATCH
    a, b = _cast(h, a, dtype), _cast(h, b, dtype)
    check(_extent(a, 1) == _extent(b, 0))
    put_i8(scratch, _extent(a, 0))
    put_i8(scratch + AXIS, _extent(b, 1))
    out = _empty(h, dtype, 2, scratch)
    for k, extent in enumerate((_extent(a, 0), _extent(a, 1), _extent(b, 1))):
        x = (a, b, out)[k]
        put_i8(scratch + k * WORD, get_i8(x + DATA))
        put_i8(scratch + (5 + k) * WORD, extent)
        put_i8(scratch + (8 + k) * WORD, 0)
        put_i8(scratch + (11 + 2 * k) * WORD, _stride(x, 0))
        put_i8(scratch + (12 + 2 * k) * WORD, _stride(x, 1))
    put_i8(scratch + 4 * WORD, 1)
    do.call_loop(get_i8(loop + at.FUNCTION), scratch, get_i8(loop + at.FUNCTION_DATA))
    return out


@routine
def _fit_strides(out: int, a: int) -> bool:
    """Give `out` strides that walk `a` in C order, if there are any."""
    axis, step, left = get_i8(a + NDIM) - 1, get_i8(a + DTYPE) & at.SIZE, 1
    for new in range(get_i8(out + NDIM) - 1, -1, -1):
        while left % _extent(out, new):  # `left` elements lie at even steps, and are not enough
            if left == 1:
                step = _stride(a, axis)
            elif _extent(a, axis) != 1 and _stride(a, axis) != step * left:
                return False
            left, axis = left * _extent(a, axis), axis - 1
        _set_stride(out, new, step)
        step, left = step * _extent(out, new), left // _extent(out, new)
    return True


@routine
def reshape(h: int, a: int, ndim: int) -> int:
    out, known, open_axis = new_view(h, a, ndim), 1, -1
    for axis in range(ndim):
        extent = get_i8(h + at.SCRATCH + axis * AXIS)
        put_i8(out + AXES + axis * AXIS, extent)
        if extent < 0:
            check(open_axis < 0)
            open_axis = axis
        else:
            known = do.mul(known, extent)
    if open_axis >= 0:
        put_i8(out + AXES + open_axis * AXIS, _size(a) // known)
    check(_size(out) == _size(a))
    if not _size(a):
        return _empty(h, get_i8(a + DTYPE), ndim, out + AXES)
    if not _fit_strides(out, a):
        a = copy(h, a, get_i8(a + DTYPE), 0)
        do.move(out, a, NDIM)
        _fit_strides(out, a)
    return out


@routine
def flatnonzero(h: int, flags: int) -> int:
    """Of contiguous booleans."""
    data, size, count = get_i8(flags + DATA), _size(flags), 0
    for i in range(size):
        count += do.get_u1(data + i)
    put_i8(h + at.SCRATCH, count)
    out = _empty(h, at.INT | 8, 1, h + at.SCRATCH)
    place = get_i8(out + DATA)
    for i in range(size):
        if do.get_u1(data + i):
            put_i8(place, i)
            place += WORD
    return out
