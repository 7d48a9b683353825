"""Passes over a Program. Each keeps its meaning, and asks `analysis` what is safe."""

from collections.abc import Callable
from functools import partial

from msrl.engine import verify
from msrl.engine.ir import Kernel, Program
from msrl.engine.passes import bands, copies, fusion, hoisting

Passes = dict[str, Callable[[Program], None]]


def for_any_target(stays_alone: Callable[[Kernel], bool]) -> Passes:
    """`stays_alone` says which kernels the target would not have fused with others."""
    return {
        "remove_dead_stores": copies.remove_dead_stores,
        "forward_copies": copies.forward_copies,
        "build_in_place": copies.build_in_place,
        "hoist_copies": hoisting.hoist_copies,
        "fuse": partial(fusion.fuse, stays_alone=stays_alone),
        "keep_in_registers": fusion.keep_in_registers,
        "overwrite_dead_inputs": copies.overwrite_dead_inputs,
    }


def run(program: Program, passes: Passes) -> None:
    for name, change in passes.items():
        change(program)
        if verify.is_requested():
            verify.verify(program, f"the pass {name}")


def optimize(program: Program, threads: int) -> None:
    """For a CPU."""
    passes = for_any_target(fusion.hinders_vectors)
    if threads > 1:
        passes["form_bands"] = partial(bands.form_bands, parts=threads)
    run(program, passes)
