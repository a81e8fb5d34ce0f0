"""Regroup the sums in a region so that epilogues can take them.

A Sum of several tensors becomes a chain of Adds. `x + x * gate` becomes `x * (gate + 1)`, which
passes over x once: the 1 joins the epilogue of the conv that computes the gate. HRNet's
`conv(a) + conv(b) + x` becomes `x + conv(a) + conv(b)`, in which each conv takes one addition.
"""

import numpy as np

from onnxfuse.analysis.chains import is_gate
from onnxfuse.analysis.features import features
from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node, Tensor
from onnxfuse.ir.shapes import infer
from onnxfuse.ops import schema

_MAX_TERMS = 8


def regroup_sums(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == "Sum" and len(node.inputs) > 2 and node.outputs[0].in_region:
            _chain(graph, node, list(node.inputs))
        elif node.kind == "Add" and node.outputs[0].in_region:
            for x, product in (tuple(node.inputs), tuple(reversed(node.inputs))):
                if _factor(graph, node, x, product):
                    break
    graph.tidy()
    for node in list(graph.nodes) if graph.context.block_fusion else ():
        if node.kind == "Add" and node.outputs[0].in_region:
            _start_with_stored_term(graph, node)
    graph.tidy()


def _chain(graph: Graph, node: Node, terms: list[Tensor]) -> None:
    """Replace a node by the sum of these, from the left."""
    total, *middle, last = terms
    result = node.outputs[0]
    for tensor in middle:
        add = graph.add("Add", [total, tensor], [graph.variable(f"{result.name}_partial", 0, None)])
        infer(graph, add)
        total = add.outputs[0]
        total.in_region, add.keep_fp32 = True, node.keep_fp32
    graph.add("Add", [total, last], [result], replaces=[node])


def _takes_addition(term: Tensor) -> bool:
    """Whether a resize or a conv, perhaps with a BatchNorm, makes it for its sum alone."""
    node = term.producer if term.sole_reader else None
    if node is not None and node.kind == schema.POINTWISE and features(node) == {"X", "W", "B"}:
        node = node.inputs[0].producer if node.inputs[0].sole_reader else None
        return node is not None and node.kind in schema.CONV_OPS
    return node is not None and node.kind in (*schema.CONV_OPS, schema.SPATIAL_RESIZE)


def _start_with_stored_term(graph: Graph, add: Node) -> None:
    total, stored = add.inputs
    terms: list[Tensor] = []
    while len(terms) < _MAX_TERMS and total.sole_reader and (inner := total.producer):
        if inner.kind != "Add" or inner.keep_fp32 or not _takes_addition(inner.inputs[1]):
            break
        total, term = inner.inputs
        terms.insert(0, term)
    y = add.outputs[0]
    is_whole = y.shape and all(
        t.shape and (len(t.shape), t.shape[-1]) == (len(y.shape), y.shape[-1])
        for t in (stored, total, *terms)
    )
    is_stored = stored.in_region and not _takes_addition(stored) and not is_gate(stored, y)
    if terms and is_whole and is_stored and _takes_addition(total) and not add.keep_fp32:
        _chain(graph, add, [stored, total, *terms])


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
