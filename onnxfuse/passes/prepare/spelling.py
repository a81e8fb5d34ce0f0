"""Build the standard nodes that stand for one node of another domain."""

from typing import Any

import numpy as np

from onnxfuse.ir.graph import Graph, Node, Tensor, Variable


class Spelling:
    def __init__(self, graph: Graph, node: Node, dtype: int) -> None:
        self.graph, self.node, self.dtype = graph, node, dtype
        self.nodes: list[Node] = []
        #: The node whose result is the one that the report names. By default, the first.
        self.named: Node | None = None
        #: What stands for each output after the first, by position. The last node gives the first.
        self.further: dict[int, Variable] = {}

    def op(self, op: str, *operands: Tensor | float | list[int] | None, **attrs: Any) -> Variable:
        """Add a node. A float operand has the spelling's type, and a list is of int64."""
        name = f"{self.node.outputs[0].name}_{op}"
        inputs = [self._tensor(name, operand) for operand in operands]
        self.nodes.append(self.graph.add(op, inputs, [self.graph.variable(name, 0, None)], attrs))
        self.nodes[-1].pattern, self.nodes[-1].keep_fp32 = (op,), self.node.keep_fp32
        return self.nodes[-1].outputs[0]

    def finish(self) -> list[Node]:
        """Put the new nodes, if there are any, in the old one's place. Return them in order."""
        if self.nodes:
            results, name = list(self.node.outputs), self.node.name
            self.graph.remove(self.node)
            (self.named or self.nodes[0]).name = name
            for position, tensor in {0: self.nodes[-1].outputs[0], **self.further}.items():
                if position < len(results) and results[position].name and tensor.producer:
                    tensor.producer.outputs[0] = results[position]
                    self.graph.redirect(tensor, results[position])
        return self.nodes

    def _tensor(self, name: str, operand: Tensor | float | list[int] | None) -> Tensor | None:
        if isinstance(operand, float):
            return self.graph.constant(name, np.array(operand), self.dtype)
        return self.graph.ints(name, operand) if isinstance(operand, list) else operand
