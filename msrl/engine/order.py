"""Facts about the graphs of a model that lowering needs: node order, reuse, recursion and tail calls."""

from collections import Counter

from msrl.engine.mindir import MONAD, Graph, Model, Node

# Operators that only pass values or order along, and compute nothing.
PLUMBING = {"UpdateState", "Depend", "MakeTuple", "make_list", "TupleGetItem", "list_getitem"}


def scheduled(graph: Graph, monads: set[str]) -> list[Node]:
    """The nodes in an order that runs all that it can before each effect.

    Any order that follows the edges is right. In this one, the readers of a Parameter's old value come
    before its update wherever they can, so that the old value needs no copy. `monads` names the inputs and
    constants that are monads.
    """
    levels: dict[str, int] = {}
    monads = monads | {node.name for node in graph.nodes if node.type is MONAD}
    keys = {}
    for node in graph.nodes:
        ordered = not monads.isdisjoint(node.inputs)
        if ordered and node.operator in ("Partial", "Switch"):
            monads.add(node.name)  # a closure hands the monad on to its call
        effect = ordered and node.operator not in ("Load", "Partial", "Switch", *PLUMBING)
        levels[node.name] = max((levels.get(name, 0) for name in node.inputs), default=0) + effect
        keys[node.name] = levels[node.name], not effect
    return sorted(graph.nodes, key=lambda node: keys[node.name])


def count_uses(graph: Graph) -> Counter[str]:
    """How often each value is used as data, rather than to order effects."""
    uses = Counter([graph.output])
    for node in reversed(graph.nodes):
        if node.operator == "UpdateState" or (node.operator in PLUMBING and not uses[node.name]):
            continue
        uses.update(node.inputs[:1] if node.operator == "Depend" else node.inputs)
    return uses


def callees(model: Model) -> dict[str, set[str]]:
    """The graphs that each graph names."""
    return {
        name: {value for node in graph.nodes for value in node.inputs if value in model.graphs}
        for name, graph in model.graphs.items()
    }


def reaches_itself(calls: dict[str, set[str]], name: str, avoiding: set[str]) -> bool:
    """Whether a graph heads a loop of its own, inside the loops that `avoiding` head."""
    seen, frontier = set(avoiding), calls[name] - avoiding
    while frontier and name not in frontier:
        seen |= frontier
        frontier = {callee for caller in frontier for callee in calls[caller]} - seen
    return name in frontier


def tail_call(graph: Graph, nodes: list[Node], model: Model) -> Node | None:
    """The call, if any, after which the graph only hands back that call's result."""
    last = next((node for node in reversed(nodes) if node.operator not in PLUMBING), None)
    if last is None or last.operator != "Call":
        return None
    by_name = {node.name: node for node in nodes}

    def path(name: str) -> tuple[int, ...] | None:
        """Where in the call's result the value `name` comes from."""
        node = by_name.get(name)
        if node is None or node is last:
            return () if node is last else None
        if node.operator == "Depend":
            return path(node.inputs[0])
        whole = path(node.inputs[0]) if node.operator == "TupleGetItem" else None
        return None if whole is None else (*whole, model.constants[node.inputs[1]])

    def passes_on(name: str, place: tuple[int, ...]) -> bool:
        node = by_name.get(name)
        if node is not None and node.operator == "Depend":
            return passes_on(node.inputs[0], place)
        if node is not None and node.operator == "MakeTuple":
            return all(passes_on(item, (*place, k)) for k, item in enumerate(node.inputs))
        return path(name) == place or model.constants.get(name, 0) is None

    return last if passes_on(graph.output, ()) else None


def _tail_callees(graph: Graph, model: Model) -> set[str]:
    """The graphs of which one takes over at its end. Empty if it returns, or if they are not known."""
    by_name = {node.name: node for node in graph.nodes}

    def named(name: str) -> list[str]:
        match by_name.get(name):
            case Node(operator="Partial", inputs=[callee, *_]):
                return named(callee)
            case Node(operator="Switch", inputs=[_, then, otherwise]):
                return named(then) + named(otherwise)
        return [name]

    tail = tail_call(graph, graph.nodes, model)
    found = set(named(tail.inputs[0])) if tail else set()
    return found if found <= model.graphs.keys() else set()


def post_dominators(model: Model) -> dict[str, set[str]]:
    """For each graph, those that every chain of tail calls from it passes, itself included."""
    successors = {name: _tail_callees(graph, model) for name, graph in model.graphs.items()}
    passed, before = {name: set(model.graphs) for name in model.graphs}, None
    while passed != before:
        before = dict(passed)
        for name, others in reversed(successors.items()):
            passed[name] = {name} | set.intersection(*[passed[each] for each in others] or [set()])
    return passed
