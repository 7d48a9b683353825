"""Which code is whose, and which functions of a library give the same result in every process."""

import sys
from typing import Any

_PLAIN_BUILTINS = """
    abs all any bool callable classmethod complex dict divmod enumerate filter float frozenset getattr hasattr
    int isinstance issubclass len list map max min object pow print range repr reversed round set slice
    staticmethod str sum super tuple type zip
""".split()  # noqa: SIM905
_PURE_MODULES = ("math", "cmath", "re", "typing", "collections.abc", "itertools", "_operator", "_functools")
_IMPURE_OPERATORS = ("attrgetter", "methodcaller")
_PURE_IN_MINDSPORE = (
    *(f"mindspore.{name}" for name in ("ops", "nn", "mint", "numpy", "scipy", "_c_expression", "graph.api")),
    *(f"mindspore.common.{name}" for name in ("tensor", "dtype", "parameter", "mutable")),
)
# These read files, the clock or memory that nothing has filled, or run a function that they are given.
_IMPURE_IN_NUMPY = """
    DataSource apply_along_axis apply_over_axes datetime64 empty empty_like fromfile fromfunction frompyfunc
    fromregex genfromtxt load loadtxt memmap ndarray open_memmap piecewise vectorize
""".split()  # noqa: SIM905


def module_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", None) or type(thing).__module__)


def package_of(thing: Any) -> str:
    return module_of(thing).partition(".")[0]


def is_library(thing: Any) -> bool:
    """Whether a function or a class is Python's, NumPy's or MindSpore's, whose versions are in every key."""
    module = sys.modules.get(package := package_of(thing))
    file = getattr(module, "__file__", None)
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(sys.base_prefix))
    return is_standard or package in ("numpy", "mindspore")


def is_users(thing: Any) -> bool:
    return not is_library(thing) and package_of(thing) != "msrl"


def is_pure(thing: Any) -> bool:
    """Whether a library's function or class depends on nothing but its arguments."""
    module, name = module_of(thing), getattr(thing, "__name__", "")
    if module == "builtins":
        return name in _PLAIN_BUILTINS or (isinstance(thing, type) and issubclass(thing, BaseException))
    if package_of(thing) == "numpy":
        return not module.startswith("numpy.random") and name not in _IMPURE_IN_NUMPY
    return module.startswith(_PURE_IN_MINDSPORE) or (
        module in _PURE_MODULES and name not in _IMPURE_OPERATORS
    )
