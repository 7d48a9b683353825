"""Division of int32 tensors that is exact on every device.

A card works out `//` and `%` in float32, so they are right only below 2^24. Adding, multiplying and comparing
are exact, and here they correct the result. Where the operands are known to be small, that is left out.
"""

import mindspore as ms
from mindspore import Tensor

LARGEST = 2**31 - 1
_SMALL = 2**23  # sums of two such numbers are still exact in float32


def divide(x: Tensor, divisor: Tensor | int, most: int = LARGEST) -> tuple[Tensor, Tensor]:
    """`x // divisor` and `x % divisor`, for 0 <= x <= `most` and a positive divisor."""
    quotient = x // divisor
    if most <= _SMALL:
        return quotient, x % divisor
    # The first quotient may be off by 256. Dividing what it leaves over brings that to 1 at most.
    quotient = quotient + (x - quotient * divisor) // divisor
    rest = x - quotient * divisor
    step = (rest >= divisor).astype(ms.int32) - (rest < 0).astype(ms.int32)
    return quotient + step, rest - step * divisor


def remainder(x: Tensor, divisor: Tensor | int, most: int = LARGEST) -> Tensor:
    """`x % divisor`, for x >= 0. `most` is a bound on a divisor that is a tensor."""
    if (divisor if isinstance(divisor, int) else most) <= _SMALL:
        return (x - x // divisor * divisor) % divisor  # the inner quotient need only be close
    return divide(x, divisor)[1]


def wrap(x: Tensor, size: int) -> Tensor:
    """`x % size`, for a position that is less than `size` before or after a ring of that size."""
    if size <= _SMALL:
        return x % size
    return x + ((x < 0).astype(ms.int32) - (x >= size).astype(ms.int32)) * size
