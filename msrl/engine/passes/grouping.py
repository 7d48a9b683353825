"""Gathers the statements of a block into groups, moving each up as far as its dependences allow."""

from collections.abc import Callable
from dataclasses import dataclass

from msrl.engine import analysis, ir
from msrl.engine.ir import Buffer, Check, Kernel, Statement


@dataclass
class Group:
    statements: list[Statement]
    effects: ir.Effects

    @classmethod
    def of(cls, statement: Statement) -> "Group":
        return cls([statement], ir.effects(statement))

    @property
    def kernels(self) -> list[Kernel]:
        return [statement for statement in self.statements if isinstance(statement, Kernel)]

    def conflicts(self, other: "Group") -> set[Buffer]:
        return analysis.conflicts(self.effects, other.effects)


def grouped(
    block: list[Statement], can_join: Callable[[Group, Group], bool], hoist: Callable[[Group], bool]
) -> list[Group]:
    """Each kernel joins the earliest group that takes it, from its last dependence on.

    One that joins none starts a group at the end, or if `hoist` says so, right after that dependence.
    Nothing moves across control flow or a host call.
    """
    groups: list[Group] = []
    floor = 0
    for statement in block:
        new = Group.of(statement)
        if not isinstance(statement, Kernel | Check):
            groups.append(new)
            floor = len(groups)
            continue
        last = next((k for k in reversed(range(floor, len(groups))) if groups[k].conflicts(new)), floor - 1)
        candidates = groups[max(last, floor) :] if new.kernels else []
        host = next((group for group in candidates if group.kernels and can_join(group, new)), None)
        if host is None:
            groups.insert(last + 1 if hoist(new) else len(groups), new)
        else:
            host.statements.append(statement)
            host.effects.read.update(new.effects.read)
            host.effects.written.update(new.effects.written)
    return groups
