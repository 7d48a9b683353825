"""Numbers as people write them in settings. Each function raises ValueError with what is wrong."""

import math
import numbers
from decimal import Decimal, InvalidOperation
from typing import Any


def _number(value: Any) -> Decimal:
    """Exactly the number that was written: `float` would round a large count."""
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise ValueError("should be a number")
    try:
        number = Decimal(int(value) if isinstance(value, numbers.Integral) else str(value))
    except InvalidOperation:
        hint = ", with a point for decimals and no commas" if "," in str(value) else ""
        raise ValueError(f"should be a number{hint}") from None
    if not number.is_finite() or not math.isfinite(number):
        raise ValueError("should be a finite number")
    return number


def count(value: Any) -> int:
    number = _number(value)
    if number.copy_abs() >= 2**63:
        raise ValueError("is too large")
    if number != number.to_integral_value():
        raise ValueError("should be a whole number")
    return int(number)


def real(value: Any) -> float:
    return float(_number(value))
