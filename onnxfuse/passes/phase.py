"""Phases of passes, and the conditions that are checked between them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from onnxfuse.ir.graph import Graph, Node

#: Rewrites a graph. It returns True if its change is worth a new model even with nothing fused.
Pass = Callable[[Graph], bool | None]
#: What is wrong with one of a graph's nodes, or None.
Condition = Callable[[Graph, Node], str | None]


@dataclass(frozen=True)
class Phase:
    name: str
    passes: tuple[Pass, ...]
    #: What holds for every node afterwards.
    result: Condition
    #: Whether the passes take the main graph only, and go into its subgraphs themselves.
    is_global: bool = False

    def run(self, main: Graph) -> bool:
        """Run the passes on every graph, innermost first. Return whether any returned True."""
        answers = []
        for graph in list(main.walk()):
            graph.tidy()  # Drops the weights that only its subgraphs' old nodes read.
            if graph is main or not self.is_global:
                answers += [step(graph) for step in self.passes]
        for graph in main.walk():
            _check(graph, self.result, f"after the {self.name} phase")
        return any(answers)


def needs(condition: Condition) -> Callable[[Pass], Pass]:
    """Make a pass fail on a graph that is not ready for it, where it would quietly do less."""

    def decorate(step: Pass) -> Pass:
        @functools.wraps(step)
        def checked(graph: Graph) -> bool | None:
            _check(graph, condition, f"before {step.__name__}")
            return step(graph)

        return checked

    return decorate


def _check(graph: Graph, condition: Condition, moment: str) -> None:
    for node in graph.nodes:
        if (fault := condition(graph, node)) is not None:
            raise AssertionError(f"{moment}, {node.op} {node.label!r} {fault}")
