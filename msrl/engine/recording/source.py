"""Writes a recording as source code, in the few forms that MindSpore's parser reads as Python does."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Parameter

from msrl.engine.private import dispatch
from msrl.engine.recording.places import Place
from msrl.engine.recording.tape import Custom, Function, Gradient, If, Op, Value, While, values_in

Lines = list[tuple[str, Place | None]]


def _indented(lines: Lines) -> Lines:
    return [(f"    {text}", place) for text, place in lines or [("pass", None)]]


def _listed(texts: Sequence[str]) -> str:
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


class Source:
    """A module whose Cell `Program` is the recording. `names` has the objects that it needs as globals."""

    def __init__(self, main: Function) -> None:
        self.inputs = main.inputs
        self.names: dict[str, Any] = {}
        self.parameters: list[Parameter] = []
        self.host_functions: list[int] = []  # by the numbers that MindSpore knows them by
        self.ops: list[Op] = []
        self._known: dict[Any, str] = {}
        self._definitions: Lines = []
        self._digest = hashlib.sha256(repr([(x.shape, x.dtype) for x in main.inputs]).encode())
        results = self._text(tuple(main.outputs))
        program = [
            ("class Program(Cell):", None),
            *_indented(self._method("construct", main, self._all(main.inputs), results)),
        ]
        lines = self._definitions + program
        self.text, self.places = "".join(f"{text}\n" for text, _ in lines), [place for _, place in lines]
        self._digest.update(self.text.encode())
        #: Equal for recordings that give the same program, on their own Parameters and host functions.
        self.digest = self._digest.hexdigest()

    def is_like(self, other: "Source") -> bool:
        """Whether one compiled program serves both."""
        own, others = ((x.digest, x.host_functions, list(map(id, x.parameters))) for x in (self, other))
        return own == others

    def place_of(self, names: Sequence[str], shape: Any = None) -> Place | None:
        """Of an operator with one of these names, and if there is one, with a result of this shape."""
        found = [op for op in self.ops if op.operator.name in names]
        fitting = [op for op in found if any(x.shape == shape for x in values_in(op.outputs))]
        return next((op.place for op in fitting + found), None)

    def describe(self, node: Any, owner: Any) -> str:
        """Where a node of MindIR comes from, such as " in the layer net.1 (Dropout), at a.py:12"."""
        place = self.place_of(
            [node.operator, node.operator.partition("Grad")[0]], getattr(node.type, "shape", None)
        )
        if place is None:
            return ""
        cells = () if owner is None else owner.cells_and_names()
        layers = (
            f" in the layer {name} ({type(x).__name__})," for name, x in cells if name and x is place.layer
        )
        return f"{next(layers, '')} at {place}"

    def _name(self, key: Any, prefix: str, thing: Any = None, about: Any = None) -> str:
        if key not in self._known:
            name = self._known[key] = f"{prefix}{len(self._known)}"
            if thing is not None:
                self.names[name] = thing
                self._digest.update(f"{name} {about}\n".encode())
            if isinstance(thing, Parameter):
                self.parameters.append(thing)
        return self._known[key]

    def _text(self, x: Any) -> str:
        if isinstance(x, tuple | list):
            return _listed(list(map(self._text, x)))
        if isinstance(x, np.generic):
            x = x.item()
        if x is None or isinstance(x, int | str) or (isinstance(x, float) and np.isfinite(x)):
            return repr(x)
        if not isinstance(x, Value):
            return self._name(repr(x), "k", x, repr(x))
        if x.parameter is not None:
            return self._name(
                id(x.parameter), "p", x.parameter, (x.shape, x.dtype, x.parameter.requires_grad)
            )
        if x.data is None:
            return self._name(x, "t")
        about = x.shape, str(x.dtype), hashlib.sha256(x.data.tobytes()).hexdigest()
        return self._name(about, "c", x, about)

    def _all(self, values: Sequence[Value]) -> list[str]:
        return list(map(self._text, values))

    def _method(self, name: str, function: Function, inputs: list[str], result: str, *first: Any) -> Lines:
        body = [*first, *self._block(function.body), (f"return {result}", None)]
        return [(f"def {name}({', '.join(['self', *inputs])}):", None), *_indented(body)]

    def _block(self, steps: list[Any]) -> Lines:
        return [line for step in steps for line in self._step(step)]

    def _assign(self, targets: Sequence[Value], values: Sequence[Value]) -> Lines:
        pairs = [(self._text(a), self._text(b)) for a, b in zip(targets, values, strict=True) if a is not b]
        if {a for a, _ in pairs} & {b for _, b in pairs}:
            pairs = [(f"{a}_", b) for a, b in pairs] + [(a, f"{a}_") for a, _ in pairs]
        return [(f"{a} = {b}", None) for a, b in pairs]

    def _step(self, step: Any) -> Lines:
        match step:
            case If(test, then, otherwise, joins):
                results, firsts, seconds = zip(*joins, strict=True) if joins else ((), (), ())
                first = self._block(then) + self._assign(results, firsts)
                second = self._block(otherwise) + self._assign(results, seconds)
                return [
                    (f"if {self._text(test)}:", None),
                    *_indented(first),
                    ("else:", None),
                    *_indented(second),
                ]
            case While(body, carried):
                variables, firsts, nexts = zip(*carried, strict=True)
                turn = self._block(body) + self._assign(variables, nexts)
                return [
                    *self._assign(variables, firsts),
                    (f"while {self._text(variables[0])}:", None),
                    *_indented(turn),
                ]
            case Gradient():
                return self._gradient(step)
            case Custom():
                return self._custom(step)
        self.ops.append(step)
        inputs = dispatch.as_written(step.operator, step.inputs)
        about: Any = dispatch.identity_of(step.operator), step.inputs[len(inputs) :]
        if step.operator.name == "PyFunc":
            self.host_functions.append(step.operator.fn_id)
            about = about, self.host_functions.index(step.operator.fn_id)
        name = self._name(about, step.operator.name.strip("_").lower() + "_", step.operator, about)
        call = f"{name}({', '.join(self._all(inputs))})"
        is_used = step.outputs is not None and step.operator.name != "Print"
        return [(f"{self._text(step.outputs)} = {call}" if is_used else call, step.place)]

    def _gradient(self, step: Gradient) -> Lines:
        function, count = step.function, len(step.arguments)
        if not step.gradients:
            return self._assign(function.inputs, step.arguments) + self._block(function.body)
        name, has_aux = self._name(step, "function"), len(function.outputs) > 1
        results = self._text(function.outputs if has_aux else function.outputs[0])
        body = [*self._block(function.body), (f"return {results}", None)]
        head = f"def {name}({', '.join(self._all(function.inputs + function.captured))}):"
        self._definitions += [(head, None), *_indented(body)]
        of_inputs = self._text(step.gradients[0] if count == 1 else step.gradients[:count])
        of_weights = self._text(step.gradients[count:])
        slopes = (
            f"({of_inputs}, {of_weights})" if count and step.weights else of_inputs if count else of_weights
        )
        made = {*values_in([x for x in function.outputs if x.data is None and x not in function.captured])}
        kept = [self._text(x) if x in made else "_" for x in function.outputs]
        options = tuple(range(count)) or None, self._text(step.weights or None), has_aux
        given = self._text(step.arguments + function.captured)
        call = f"value_and_grad({name}, {', '.join(map(str, options))}){given}"
        return [(f"{_listed(kept) if has_aux else kept[0]}, {slopes} = {call}", step.place)]

    def _custom(self, step: Custom) -> Lines:
        forward, backward, count = step.forward, step.backward, len(step.arguments)
        name, captured = self._name(step, "cell"), self._all(forward.captured)
        results, slopes = (
            backward.inputs[count:][: len(step.outputs)],
            backward.inputs[count + len(step.outputs) :],
        )
        unpacking = [
            (f"{self._text(x)} = {whole}", None) for x, whole in ((results, "results"), (slopes, "slopes"))
        ]
        returned = _listed(self._all(backward.outputs) + [f"zeros_like({x})" for x in captured])
        methods = self._method(
            "construct", forward, self._all(forward.inputs) + captured, self._text(forward.outputs)
        )
        inputs = [*self._all(backward.inputs[:count]), *captured, "results", "slopes"]
        methods += self._method("bprop", backward, inputs, returned, *unpacking)
        self._definitions += [
            (f"class {name.title()}(Cell):", None),
            *_indented(methods),
            (f"{name} = {name.title()}()", None),
        ]
        return [
            (
                f"{self._text(step.outputs)} = {name}{self._text(step.arguments + forward.captured)}",
                step.place,
            )
        ]
