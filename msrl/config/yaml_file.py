"""Settings as text: YAML files and `KEY=VALUE` assignments, read with the place of every key.

Numbers follow YAML 1.2, so `1e-3` is a number and `010` is ten. PyYAML alone would read the first as
text and the second as eight.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from msrl.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted with aliases expanded

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_PATTERNS = {
    "null": r"|~|null|Null|NULL|None",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?(?:(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?|\.(?i:inf|nan))",
    "merge": r"<<",
}
_MAX_NUMBER_LENGTH = 100
# The Zoo saves its config.yml with `yaml.dump`, as an OrderedDict. Its tags are read as data, and never run.
_ORDERED_DICT, _NAME = _TAG + "python/object/apply:collections.OrderedDict", _TAG + "python/name:"
_PLAIN_TAGS = re.compile(rf"{_TAG}(?:str|int|float)")
_DUMPED_TAGS = re.compile(rf"{_PLAIN_TAGS.pattern}|{_TAG}python/tuple|{_ORDERED_DICT}|{_NAME}[\w.]+")


class Layer(dict[str, Any]):
    """Values by key. `origins[key]` says where a key was written, such as "dqn.yaml, line 3"."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[str, str] = {}


class _Loader(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _plain_tag(kind, value, implicit) or super().resolve(kind, value, implicit)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either this module or a YAML 1.1 reader would take for something else."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _plain_tag(kind, value, implicit) or super().resolve(kind, value, implicit)

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence(_TAG + "seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)


def _plain_tag(kind: Any, value: Any, implicit: Any) -> str | None:
    if kind is yaml.ScalarNode and implicit[0] and len(value) <= _MAX_NUMBER_LENGTH:
        for name, pattern in _PATTERNS.items():
            if re.fullmatch(pattern, value):
                return _TAG + name
    return None


def _is_list(node: yaml.Node, length: int | None = None) -> bool:
    return isinstance(node, yaml.SequenceNode) and length in (None, len(node.value))


class _Document:
    """Turns one YAML text into plain values, within the limits."""

    def __init__(self, source: str, numbered: bool = True) -> None:
        self.source = source
        self.numbered = numbered
        self.values = 0

    def place(self, mark: Any) -> str:
        return f"{self.source}, line {mark.line + 1}" if self.numbered and mark else self.source

    def refusal(self, mark: Any, problem: str) -> UsageError:
        return UsageError(f"{self.place(mark)}: {problem}")

    def compose(self, text: str | bytes) -> yaml.Node | None:
        try:
            depth, known = 0, _PLAIN_TAGS
            for event in yaml.parse(text, _Loader):  # composing recurses, so the depth is checked first
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                self.check_depth(event.start_mark, depth)
                tag = getattr(event, "tag", None)
                known = _DUMPED_TAGS if tag == _ORDERED_DICT and depth == 1 else known
                if tag and not known.fullmatch(tag):
                    advice = "Remove it, and write what it stands for as plain values."
                    raise self.refusal(event.start_mark, f"the tag {tag} is not read. {advice}")
            return yaml.compose(text, _Loader)
        except yaml.MarkedYAMLError as error:
            if "'\\t'" in str(error.problem):
                raise self.refusal(error.problem_mark, "YAML allows no tab here. Use spaces.") from None
            text_read = getattr(error.problem_mark, "buffer", None) or ""
            if space := re.search(r"(?m)^[^#\n]*?(?:^ *|:)[\u00a0\u3000]", text_read):
                line = text_read.count("\n", 0, space.end()) + 1
                place = f"{self.source}, line {line}" if self.numbered else self.source
                raise UsageError(f"{place}: a no-break or wide space stands for a plain one.") from None
            context = error.context or ""
            if context and error.context_mark and self.numbered:
                context += f" (line {error.context_mark.line + 1})"
            problem = ", ".join(filter(None, [context, error.problem]))
            raise self.refusal(error.problem_mark, f"not valid YAML: {problem}.") from None
        except yaml.reader.ReaderError as error:
            problem = f"not readable text at position {error.position} ({error.reason}). Save it as UTF-8."
            raise self.refusal(None, problem) from None

    def check_depth(self, mark: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self.refusal(mark, f"nested more than {MAX_DEPTH} deep, or an alias refers to itself.")

    def value(self, node: yaml.Node, depth: int = 1) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise self.refusal(node.start_mark, f"more than {MAX_VALUES:,} values, with aliases expanded.")
        if isinstance(node, yaml.ScalarNode):
            return self.scalar(node)
        self.check_depth(node.start_mark, depth)
        if isinstance(node := self.unordered(node), yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return dict(self.mapping(node, depth))

    def unordered(self, node: yaml.Node) -> yaml.Node:
        """An OrderedDict, which is a list that holds a list of pairs, as a mapping. Another node as it is."""
        if node.tag != _ORDERED_DICT:
            return node
        pairs = node.value[0].value if _is_list(node, 1) and _is_list(node.value[0]) else None
        if pairs is None or not all(_is_list(pair, 2) for pair in pairs):
            raise self.refusal(node.start_mark, "an OrderedDict should hold one list of [key, value] pairs.")
        return yaml.MappingNode(_TAG + "map", [tuple(pair.value) for pair in pairs], node.start_mark)

    def scalar(self, node: yaml.ScalarNode) -> Any:
        kind, text = node.tag.removeprefix(_TAG), node.value
        if node.tag.startswith(_NAME):
            return node.tag.removeprefix(_NAME)
        if kind == "null":
            return None
        if kind == "bool":
            return text.lower() in ("true", "yes", "on")
        try:
            if kind == "float":
                return float(text.replace(".", "") if text[-1:].isalpha() else text)
            return int(text) if kind == "int" else text
        except ValueError:
            raise self.refusal(node.start_mark, f"{text!r} is no {kind}.") from None

    def mapping(self, node: yaml.Node, depth: int) -> Layer:
        layer = Layer()
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            mark, key = key_node.start_mark, key_node.value
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.refusal(mark, "a key must be a name.")
            if key in lines:
                raise self.refusal(mark, f"{key} is repeated: it is also on line {lines[key]}. Keep one.")
            lines[key] = mark.line + 1
            value = self.value(value_node, depth + 1)
            if key_node.tag != _TAG + "merge":
                layer[key], layer.origins[key] = value, self.place(mark)
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise self.refusal(mark, "<< takes a mapping, or a list of them.")
                for name in [name for name in merged if name not in layer]:
                    layer[name], layer.origins[name] = merged[name], self.place(mark)
        return layer


def read_yaml(path: str | os.PathLike[str]) -> Layer:
    """The `key: value` pairs of a YAML file. An empty file has none."""
    document = _Document(os.fspath(path))
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise document.refusal(None, f"cannot be read ({error.strerror}).") from None
    if len(data) > MAX_BYTES:
        raise document.refusal(None, f"larger than {MAX_BYTES // 1024} KiB, the limit for a settings file.")
    root = document.compose(data)
    if root is None or root.tag == _TAG + "null":
        return Layer()
    if not isinstance(root := document.unordered(root), yaml.MappingNode):
        raise document.refusal(root.start_mark, "expected `key: value` lines, with a space after the colon.")
    return document.mapping(root, 1)


def parse_assignments(assignments: Iterable[str], option: str = "--set") -> Layer:
    """Read `KEY=VALUE` texts. A value is YAML, and `env_kwargs.gravity=-9` reaches into a mapping."""
    layer = Layer()
    seen: list[list[str]] = []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        document = _Document(f"{option} {key[:60]}", numbered=False)
        path = key.split(".")
        if not (equals and all(path) and text):
            raise document.refusal(None, "expected KEY=VALUE, such as gamma=0.98.")
        if len(assignment) > MAX_BYTES:
            raise document.refusal(None, f"longer than {MAX_BYTES // 1024} KiB.")
        document.check_depth(None, len(path))
        if any(path[: len(other)] == other[: len(path)] for other in seen):
            raise document.refusal(None, "given twice. Keep one.")
        seen.append(path)
        node = document.compose(text)
        if node is None or (isinstance(node, yaml.ScalarNode) and not node.style and " #" in text):
            raise document.refusal(None, "# starts a comment in YAML. Put the value in quotes.")
        table: dict[str, Any] = layer
        for name in path[:-1]:
            table = table.setdefault(name, {})
        table[path[-1]] = document.value(node, len(path) + 1)
        layer.origins[path[0]] = document.source
    return layer


def to_yaml(values: Mapping[str, Any]) -> str:
    """YAML that `read_yaml` reads to the same values, with tuples as lists."""
    for key, value in values.items():
        _check_plain(key, value)
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_plain(key: str, value: Any) -> None:
    if type(value) is dict and all(type(name) is str for name in value):
        for name, item in value.items():
            _check_plain(f"{key}.{name}", item)
    elif type(value) in (list, tuple):
        for item in value:
            _check_plain(key, item)
    elif value is not None and type(value) not in (bool, int, float, str):
        raise UsageError(
            f"{key} holds a {type(value).__name__}, which YAML cannot keep. "
            "Use numbers, text, booleans, lists, and mappings with text keys."
        )
