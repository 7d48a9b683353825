"""Sums of very many float32 terms."""

from mindspore import Parameter, Tensor, ops


def accumulate(total: Parameter, remainder: Parameter, amount: Tensor | float) -> Tensor:
    """`total += amount` by Kahan's summation: `remainder` keeps what was rounded off. Returns the new total.

    A plain sum stops growing once it is 2^24 times as large as its terms.
    """
    owed = remainder + amount
    new = total + owed
    ops.assign(remainder, owed - (new - total))
    ops.assign(total, new)
    return new
