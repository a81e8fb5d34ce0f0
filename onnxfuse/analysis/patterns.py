"""Match an expression that branches against the nodes that make a tensor.

    centred = op("Sub", "x", op("ReduceMean", "x"))
    for found in matches(op("Mul", centred, "gain"), y):
        ...

A string stands for any tensor, and for the same one wherever it recurs. An op's pattern that recurs
may match one node or several, so a model may share a subexpression or compute it twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxfuse.ir.graph import Node, Tensor

_COMMUTATIVE = ("Add", "Mul")


@dataclass(frozen=True)
class _Op:
    kind: str
    operands: tuple[Pattern, ...]
    where: Callable[[Node], bool]


#: A list holds alternatives.
Pattern = str | _Op | list["Pattern"]


@dataclass(frozen=True)
class Match:
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    #: Each after those that it reads, so the last one gives the result.
    nodes: tuple[Node, ...] = ()

    @property
    def is_private(self) -> bool:
        """Whether nothing else sees the tensors between the nodes."""
        return all(node.outputs[0].may_disappear_into(self.nodes) for node in self.nodes[:-1])


def op(kind: str, *operands: Pattern, where: Callable[[Node], bool] = lambda node: True) -> Pattern:
    """The first output of a node whose leading inputs match. `where` judges any others."""
    return _Op(kind, operands, where)


def matches(pattern: Pattern, tensor: Tensor, found: Match | None = None) -> Iterator[Match]:
    """Each way in which the tensor fits the pattern, given what has been `found` so far."""
    found = found or Match()
    if isinstance(pattern, str):
        if found.tensors.get(pattern, tensor) is tensor:
            yield replace(found, tensors={**found.tensors, pattern: tensor})
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from matches(alternative, tensor, found)
    elif (node := tensor.producer) and node.kind == pattern.kind and node.outputs[0] is tensor:
        given = node.inputs[: len(pattern.operands)]
        if len(given) < len(pattern.operands) or not pattern.where(node):
            return
        for order in (given, given[::-1]) if node.op in _COMMUTATIVE else (given,):
            for inner in _match_all(pattern.operands, order, found):
                yield replace(inner, nodes=tuple(dict.fromkeys((*inner.nodes, node))))


def _match_all(
    patterns: Sequence[Pattern], tensors: Sequence[Tensor], found: Match
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for first in matches(patterns[0], tensors[0], found):
        yield from _match_all(patterns[1:], tensors[1:], first)
