"""Passes over a Program. Each keeps its meaning, and asks `analysis` what is safe."""

from collections.abc import Callable
from functools import partial

from msrl.engine import verify
from msrl.engine.ir import Program
from msrl.engine.passes import bands, copies, fusion, hoisting


def optimize(program: Program, threads: int) -> None:
    passes: dict[str, Callable[[Program], None]] = {
        "remove_dead_stores": copies.remove_dead_stores,
        "forward_copies": copies.forward_copies,
        "build_in_place": copies.build_in_place,
        "hoist_copies": hoisting.hoist_copies,
        "fuse": fusion.fuse,
        "keep_in_registers": fusion.keep_in_registers,
        "overwrite_dead_inputs": copies.overwrite_dead_inputs,
    }
    if threads > 1:
        passes["form_bands"] = partial(bands.form_bands, parts=threads)
    for name, run in passes.items():
        run(program)
        if verify.is_requested():
            verify.verify(program, f"the pass {name}")
