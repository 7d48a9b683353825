"""Single machine operations, for Numba. One whose check fails raises, which leaves the step to Python."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from msrl.blocks.envs.translator.machine.layout import HIDDEN, SITE

_TYPES = {"i": types.int64, "f": types.float64, "s": types.float32, "b": types.boolean, "n": types.none}
_I8, _I64, _F32, _F64 = ir.IntType(8), ir.IntType(64), ir.FloatType(), ir.DoubleType()
inf, nan = float("inf"), float("nan")


def _signature(letters: str) -> Any:
    """Of such as "f:ii", for a float from two integers."""
    return _TYPES[letters[0]](*(_TYPES[letter] for letter in letters[2:]))


def _operation(letters: str) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, require, *operands)`."""

    def make(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, operands: Any) -> Any:
            def require(condition: Any) -> None:
                with builder.if_then(builder.not_(condition), likely=False):
                    context.call_conv.return_user_exc(builder, RuntimeError)

            result = emit(builder, require, *operands)
            return context.get_dummy_value() if letters[0] == "n" else result

        typed = _signature(letters), generate
        arities = [lambda _: typed, lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
        return intrinsic(arities[len(letters) - 2])

    return make


def external(symbol: str, letters: str) -> Any:
    """A C function, which is linked by name."""
    return types.ExternalFunction(symbol, _signature(letters))


def address_of(symbol: str) -> Any:
    def emit(builder: Any, _: Any) -> Any:
        known = builder.module.globals.get(symbol)
        return builder.ptrtoint(known or ir.GlobalVariable(builder.module, _I8, symbol), _I64)

    return _operation("i:")(emit)


# Memory.


def _reader(stored: Any, widen: str, letter: str = "i") -> Any:
    def emit(builder: Any, _: Any, address: Any) -> Any:
        value = builder.load(builder.inttoptr(address, stored.as_pointer()))
        return getattr(builder, widen)(value, _F64 if letter == "f" else _I64)

    return _operation(f"{letter}:i")(emit)


def _writer(stored: Any, letter: str = "i") -> Any:
    def emit(builder: Any, _: Any, address: Any, value: Any) -> None:
        narrow = builder.fptrunc if letter == "f" else builder.trunc
        builder.store(narrow(value, stored), builder.inttoptr(address, stored.as_pointer()))

    return _operation(f"n:i{letter}")(emit)


get_i1, get_i2, get_i4, get_i8 = (_reader(ir.IntType(bits), "sext") for bits in (8, 16, 32, 64))
get_u1, get_u2, get_u4 = (_reader(ir.IntType(bits), "zext") for bits in (8, 16, 32))
get_f4, get_f8 = (_reader(stored, "fpext", "f") for stored in (_F32, _F64))
put_i1, put_i2, put_i4, put_i8 = (_writer(ir.IntType(bits)) for bits in (8, 16, 32, 64))
put_f4, put_f8 = (_writer(stored, "f") for stored in (_F32, _F64))


@_operation("n:iii")
def move(builder: Any, _: Any, target: Any, source: Any, size: Any) -> None:
    pointer = _I8.as_pointer()
    function = builder.module.declare_intrinsic("llvm.memmove", [pointer, pointer, _I64])
    builder.call(
        function, [*(builder.inttoptr(x, pointer) for x in (target, source)), size, ir.IntType(1)(0)]
    )


@_operation("n:ii")
def clear(builder: Any, _: Any, target: Any, size: Any) -> None:
    function = builder.module.declare_intrinsic("llvm.memset", [_I8.as_pointer(), _I64])
    builder.call(function, [builder.inttoptr(target, _I8.as_pointer()), _I8(0), size, ir.IntType(1)(0)])


@_operation("i:ii")
def call(builder: Any, _: Any, function: Any, argument: Any) -> Any:
    return builder.call(builder.inttoptr(function, ir.FunctionType(_I64, [_I64]).as_pointer()), [argument])


@_operation("n:iii")
def call_loop(builder: Any, _: Any, function: Any, scratch: Any, data: Any) -> None:
    """One of NumPy's inner loops. `scratch` has 4 words of pointers, 4 of extents, and then the strides."""
    pointer = builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [_I64] * 4).as_pointer())
    builder.call(pointer, [scratch, builder.add(scratch, _I64(32)), builder.add(scratch, _I64(64)), data])


# Checks.


@_operation("n:b")
def check(_: Any, require: Any, condition: Any) -> None:
    require(condition)


@_operation("i:i")
def ok(builder: Any, require: Any, result: Any) -> Any:
    """The result of a routine, which gives 0 when it fails."""
    require(builder.icmp_signed("!=", result, _I64(0)))
    return result


@_operation("i:iii")
def within(builder: Any, require: Any, x: Any, low: Any, high: Any) -> Any:
    require(builder.and_(builder.icmp_signed(">=", x, low), builder.icmp_signed("<=", x, high)))
    return x


def _position(builder: Any, require: Any, index: Any, length: Any) -> Any:
    """An index, counted from the start."""
    index = builder.select(builder.icmp_signed("<", index, _I64(0)), builder.add(index, length), index)
    require(builder.icmp_unsigned("<", index, length))
    return index


position = _operation("i:ii")(_position)


@_operation("i:ii")
def offset(builder: Any, require: Any, axis: Any, index: Any) -> Any:
    """The bytes to an index, along the axis whose extent and stride are at this address."""
    pointer = builder.inttoptr(axis, _I64.as_pointer())
    extent, stride = (builder.load(builder.gep(pointer, [_I64(k)])) for k in range(2))
    return builder.mul(_position(builder, require, index, extent), stride)


@_operation("i:iii")
def shown(builder: Any, require: Any, h: Any, items: Any, index: Any) -> Any:
    """An index from the start of a sequence, which must not be one of its hidden items."""

    def word(address: Any, offset: int) -> Any:
        return builder.inttoptr(builder.add(address, _I64(offset)), _I64.as_pointer())

    is_hidden = builder.icmp_signed("<", index, builder.load(word(items, HIDDEN)))
    with builder.if_then(is_hidden, likely=False):
        builder.store(builder.neg(items), word(h, SITE))
    require(builder.not_(is_hidden))
    return index


@_operation("i:iii")
def clamp(builder: Any, _: Any, index: Any, length: Any, least: Any) -> Any:
    """An end of a slice. `least` is 0, or -1 for one that runs backwards."""
    index = builder.select(builder.icmp_signed("<", index, _I64(0)), builder.add(index, length), index)
    index = builder.select(builder.icmp_signed("<", index, least), least, index)
    most = builder.add(length, least)
    return builder.select(builder.icmp_signed(">", index, most), most, index)


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    return types.voidptr(address), lambda _, builder, __, given: builder.inttoptr(*given, _I8.as_pointer())


# Numbers.


def _exactly(name: str) -> Any:
    """The least int64 counts as an overflow too, so that a result can always be negated."""

    def emit(builder: Any, require: Any, a: Any, b: Any) -> Any:
        pair = getattr(builder, f"s{name}_with_overflow")(a, b)
        result, overflows = builder.extract_value(pair, 0), builder.extract_value(pair, 1)
        require(builder.and_(builder.not_(overflows), builder.icmp_signed("!=", result, _I64(-(2**63)))))
        return result

    return _operation("i:ii")(emit)


add, sub, mul = map(_exactly, ("add", "sub", "mul"))


@register_jitable(_nrt=False)
def power(base: int, exponent: int) -> int:
    check(exponent >= 0)
    result = 1
    while exponent:
        result = mul(result, base) if exponent & 1 else result
        exponent >>= 1
        base = mul(base, base) if exponent else base
    return result


select_i = _operation("i:bii")(lambda builder, _, *operands: builder.select(*operands))
select_f = _operation("f:bff")(lambda builder, _, *operands: builder.select(*operands))
real = _operation("f:i")(lambda builder, _, x: builder.sitofp(x, _F64))


def _is_below(builder: Any, x: Any, bound: float) -> Any:
    size = builder.call(builder.module.declare_intrinsic("llvm.fabs", [_F64]), [x])
    return builder.fcmp_ordered("<", size, _F64(bound))


@_operation("i:f")
def whole(builder: Any, require: Any, x: Any) -> Any:
    require(_is_below(builder, x, 2.0**63))
    return builder.fptosi(x, _I64)


@_operation("f:f")
def single(builder: Any, require: Any, x: Any) -> Any:
    """Rounded to float32."""
    result = builder.fpext(builder.fptrunc(x, _F32), _F64)
    require(builder.or_(_is_below(builder, result, inf), builder.not_(_is_below(builder, x, inf))))
    return result


@_operation("f:f")
def finite(builder: Any, require: Any, x: Any) -> Any:
    require(_is_below(builder, x, inf))
    return x
