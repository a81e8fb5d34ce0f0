"""Rewrite `x + x * gate` as `x * (gate + 1)`, which passes over x once.

The gate has one value per sample and channel, and the 1 joins the epilogue of the conv that
computes it.
"""

import numpy as np

from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node, Tensor
from onnxfuse.passes.chains import is_gate


def factor_gates(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == "Add" and node.outputs[0].in_region:
            for x, product in (tuple(node.inputs), tuple(reversed(node.inputs))):
                if _factor(graph, node, x, product):
                    break
    graph.tidy()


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
