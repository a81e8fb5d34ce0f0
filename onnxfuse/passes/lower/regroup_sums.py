"""Regroup the sums in a region so that epilogues can take them.

A Sum of several tensors becomes a chain of Adds. `x + x * gate` becomes `x * (gate + 1)`, which
passes over x once: the 1 joins the epilogue of the conv that computes the gate.
"""

import numpy as np

from onnxfuse.analysis.chains import is_gate
from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node, Tensor
from onnxfuse.ir.shapes import infer


def regroup_sums(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == "Sum" and len(node.inputs) > 2 and node.outputs[0].in_region:
            _chain(graph, node)
        elif node.kind == "Add" and node.outputs[0].in_region:
            for x, product in (tuple(node.inputs), tuple(reversed(node.inputs))):
                if _factor(graph, node, x, product):
                    break
    graph.tidy()


def _chain(graph: Graph, node: Node) -> None:
    total, *middle, last = node.inputs
    result = node.outputs[0]
    for tensor in middle:
        add = graph.add("Add", [total, tensor], [graph.variable(f"{result.name}_partial", 0, None)])
        infer(graph, add)
        total = add.outputs[0]
        total.in_region, add.keep_fp32 = True, node.keep_fp32
    graph.add("Add", [total, last], [result], replaces=[node])


def _factor(graph: Graph, add: Node, x: Tensor, product: Tensor) -> bool:
    mul = product.producer
    if mul is None or mul.kind != "Mul" or x not in mul.inputs or product.sole_reader is not add:
        return False
    gate = mul.inputs[mul.inputs[0] is x]
    if x.dtype not in FLOAT_TYPES or not gate.in_region or not is_gate(gate, x):
        return False
    raised = graph.variable(f"{gate.name}_plus_one", gate.dtype, gate.shape)
    raised.in_region = True
    one = graph.constant(f"{gate.name}_one", np.array(1, np.float32), gate.dtype)
    graph.add("Add", [gate, one], [raised]).keep_fp32 = add.keep_fp32 or mul.keep_fp32
    graph.add("Mul", [x, raised], add.outputs, replaces=[mul, add])
    return True
