"""A generated program: a Cell as a tree of lines, and its source."""

import importlib.util
import re
import sys
import zlib
from dataclasses import dataclass, field, replace

import numpy as np
from mindspore import Parameter, Tensor

_HEADER = """import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

import msrl
from tests.fuzz.program import data, indices, seeded, strided, weight
"""


def data(seed, *shape):
    return Tensor(np.random.default_rng(seed).standard_normal(shape).astype("float32"))


def weight(seed, *shape):
    return Parameter(data(seed, *shape))


def strided(seed, *shape):
    """A Parameter whose memory is not row-major."""
    parameter = weight(seed, *shape)
    parameter.set_data(data(seed, *shape[::-1]).T)
    return parameter


def indices(seed, bound, *shape, distinct=False):
    rng = np.random.default_rng(seed)
    return Tensor(rng.choice(bound, shape, replace=not distinct).astype("int32"))


def seeded(seed, layer):
    """The layer with random values in all its Parameters, also in those that start as zeros or ones."""
    rng = np.random.default_rng(seed)
    for name, parameter in layer.parameters_and_names():
        values = rng.standard_normal(parameter.shape) / np.sqrt(np.prod(parameter.shape[1:]))
        parameter.set_data(Tensor(np.float32(0.5 + abs(values) if "variance" in name else values)))
    return layer


@dataclass
class Line:
    """A statement. One that binds a tensor has its `name` and `shape`; a branch or a loop has `blocks`."""

    text: str
    name: str | None = None
    shape: tuple | None = None
    blocks: list = field(default_factory=list)

    def source(self, depth):
        lines = ["    " * depth + (f"{self.name} = " if self.name else "") + self.text]
        for k, block in enumerate(self.blocks):
            if k and not block:
                break
            lines += ["    " * depth + "else:"] * k
            lines += [text for line in block or [Line("pass")] for text in line.source(depth + 1)]
        return lines


@dataclass
class Method:
    arguments: list
    body: list
    results: list
    is_compiled: bool = False

    def source(self, name):
        head = ["    @msrl.jit"] * self.is_compiled + [
            f"    def {name}({', '.join(['self', *self.arguments])}):"
        ]
        lines = [text for line in self.body for text in line.source(2)]
        return "\n".join([*head, *lines, f"        return {', '.join(self.results)}"])


@dataclass
class Program:
    threads: int
    callers: int = 1  # Python threads that make a first call at the same time
    members: dict = field(default_factory=dict)  # attribute -> the code that makes it
    methods: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)  # argument of `run` -> the code that makes it
    prelude: str = ""
    base: str = "nn.Cell"
    changes: list = field(
        default_factory=list
    )  # before each further call, code that may change `cell` or `module`

    def source(self):
        """A module with `Case` and `ARGUMENTS`. What `run` does not reach is left out."""
        run = self.methods["run"]
        used = "\n".join([*(text for line in run.body for text in line.source(0)), *run.results])
        arguments = [name for name in self.inputs if re.search(rf"\b{name}\b", used)]
        texts, members = [replace(run, arguments=arguments).source("run")], {}
        reached = re.findall(r"self\.(\w+)", texts[0])
        for name in reached:
            if name not in members:
                members[name] = self.members.get(name)
                texts += [self.methods[name].source(name)] if name in self.methods else []
                reached += re.findall(r"self\.(\w+)", members[name] or texts[-1])
        attributes = [
            f"        self.{name} = {code}" for name, code in self.members.items() if name in members
        ]
        start = "\n".join(
            [
                f"class Case({self.base}):",
                "    def __init__(self):",
                "        super().__init__()",
                *attributes,
            ]
        )
        inputs = ", ".join(self.inputs[name] for name in arguments)
        return (
            f"{_HEADER}{self.prelude}\nTHREADS = {self.threads}\nARGUMENTS = [{inputs}]\n\n\n"
            + "\n\n".join([start, *texts])
            + "\n"
        )


def load(source, folder):
    """Imports source text, from a file."""
    path = folder / f"program_{zlib.crc32(source.encode()):08x}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
