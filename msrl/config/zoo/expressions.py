"""The Python that a Zoo file has in strings, such as dict(net_arch=[64, 64]). It is read, and never run."""

import ast
from typing import Any

_LONGEST = 2000


def parsed(value: Any) -> Any:
    """What a string of plain values and names stands for. Anything else comes back as it is."""
    try:
        if isinstance(value, str) and len(value) <= _LONGEST:
            return _literal(ast.parse(value.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    return value


def last_name(value: Any) -> str:
    """Of a class: ReLU for nn.ReLU."""
    return value.rpartition(".")[2] if isinstance(value, str) else ""


def _literal(node: ast.expr) -> Any:
    """Like `ast.literal_eval`, which also reads dict(...), and a name such as nn.ReLU as its text."""
    if isinstance(node, ast.Name | ast.Attribute):
        if not all(map(str.isidentifier, (name := ast.unparse(node)).split("."))):
            raise ValueError(name)
        return name
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Dict) and None not in node.keys:
        return {
            ast.literal_eval(key or ""): _literal(value)
            for key, value in zip(node.keys, node.values, strict=True)
        }
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {each.arg: _literal(each.value) for each in node.keywords}
    return ast.literal_eval(node)
