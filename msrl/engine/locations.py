"""Says where in the user's model and source a node of a graph came from."""

import re
from pathlib import Path

import mindspore

from msrl.engine.mindir import Node

_MINDSPORE, _ENGINE = str(Path(mindspore.__file__).parent), str(Path(__file__).parent)
_MSRL = str(Path(__file__).parents[1])


def _layer(node: Node) -> str | None:
    """A scope lists the Cells around a node, as in "Default/owner-Net/layers-SequentialCell/1-Dropout/"."""
    cells = [part.rpartition("-") for part in node.scope.split("/")[:-1] if "-" in part]
    path = ".".join(name for name, _, _ in cells if name != "owner")
    return f"{path} ({cells[-1][2]})" if path else None


def _line(node: Node, listing: str) -> str | None:
    """The innermost line of the user's that led to the node, or else of a library's."""
    graphs = re.split(r"^subgraph @", listing, flags=re.M)[1:]
    own = [text for text in graphs if text.startswith(node.graph + "(")]
    entries = [
        entry
        for text in own or graphs
        for entry in re.split(r"^  %", text, flags=re.M)
        if re.match(rf"\d+\(.*?\) = (PrimFunc_)?{re.escape(node.operator)}\(", entry)
    ]
    entry = entries[min(node.ordinal, len(entries) - 1)] if entries else ""
    places = re.findall(r"# In file (.+?:\d+)[,~]", entry)[::-1]
    libraries = (_ENGINE, _MINDSPORE, _MSRL)
    for avoided in (libraries, libraries[:1]):
        for place in places:
            if not place.startswith(avoided):
                return str(place)
    return None


def describe(node: Node, listing: str) -> str:
    """Words to follow a problem, such as " in the layer net.1 (Dropout), at model.py:12"."""
    layer, line = _layer(node), _line(node, listing)
    return ",".join([f" in the layer {layer}"] * bool(layer) + [f" at {line}"] * bool(line))
