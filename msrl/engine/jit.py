"""`@jit`: compile a function or a method of a Cell."""

import mindspore

from msrl.engine import private  # noqa: F401

jit = mindspore.jit


def resolve_engine(engine=None):
    return "graph"
