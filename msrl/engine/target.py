"""What lowering leaves to the machine that will run the program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from msrl.engine.array import Array
from msrl.engine.ir import Buffer, Check, HostCall, Program, Shape
from msrl.engine.windows import Windows


class Target(Protocol):
    """A rule says which product it needs. The target emits kernels for it, over memory laid out its own way.

    In a convolution, x is [N, G, C, *image], the weight [G, F, C, *size] and y [N, G, F, *count], for G
    groups of C channels and F filters.
    """

    pieces_of_sums: int  # into which a long sum along the first axis is cut, for threads to share

    def order(self, shape: Shape) -> Sequence[int]:
        """The axes of a new temporary, from the slowest to the fastest."""

    def matmul(self, a: Array, b: Array) -> Array:
        """[..., m, k] times [..., k, n], with the leading axes broadcast."""

    def convolve(self, windows: Windows, x: Array, weight: Array) -> Array:
        """y: the sum, over a group's channels and a window, of x times the weight."""

    def convolve_for_weight(self, windows: Windows, x: Array, dy: Array) -> Array:
        """The gradient of the weight."""

    def convolve_for_input(self, windows: Windows, dy: Array, weight: Array) -> Array:
        """The gradient of x."""


@dataclass
class Rendered:
    source: str
    external: list[Buffer]  # in the order of the table of pointers
    arena_bytes: int
    checks: list[Check]
    host_calls: list[HostCall]


@dataclass(frozen=True)
class Backend:
    """The steps from a graph to source that are a target's own. `options` are all that they depend on."""

    options: tuple[Any, ...]
    layout: Target
    optimize: Callable[[Program], None]
    render: Callable[[Program], Rendered]
