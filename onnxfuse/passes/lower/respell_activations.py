"""Turn the Max and Min spellings of Clip and LeakyRelu into those ops, inside regions."""

import numpy as np

from onnxfuse.analysis.activations import clamp_bounds, scalar
from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node


def respell_activations(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind not in ("Max", "Min") or len(node.inputs) != 2:
            continue
        if node.outputs[0].in_region and node.outputs[0].dtype in FLOAT_TYPES:
            for operand in node.inputs:
                first = operand.producer
                if first is None or operand.sole_reader is None:
                    continue
                if _clip(graph, first, node) or _leaky_relu(graph, first, node):
                    break
    graph.tidy()


def _clip(graph: Graph, first: Node, second: Node) -> bool:
    """min(max(x, low), high), in either order."""
    outer = clamp_bounds(first.outputs[0], second)
    for x in first.inputs[:2]:
        inner = clamp_bounds(x, first)
        if inner is None or outer is None or x.shape != second.outputs[0].shape:
            continue
        low, high = max(inner[0], outer[0]), min(inner[1], outer[1])
        if low <= high:
            if graph.version < 11:
                graph.add("Clip", [x], second.outputs, {"min": low, "max": high}, [first, second])
            else:
                bounds = [graph.constant("bound", np.array(b), x.dtype) for b in (low, high)]
                graph.add("Clip", [x, *bounds], second.outputs, {}, [first, second])
            return True
    return False


def _leaky_relu(graph: Graph, mul: Node, maximum: Node) -> bool:
    """max(x, alpha * x), where 0 < alpha < 1."""
    x = maximum.inputs[maximum.inputs[0] is mul.outputs[0]]
    if (mul.kind, maximum.op) != ("Mul", "Max") or x not in mul.inputs:
        return False
    alpha = scalar(mul.inputs[mul.inputs[0] is x], len(x.shape or ()))
    if alpha is None or not 0 < alpha < 1:
        return False
    graph.add("LeakyRelu", [x], maximum.outputs, {"alpha": alpha}, [mul, maximum])
    return True
