"""Give a Pad with `axes` an amount for every axis.

ONNX Runtime's rewrites move a Transpose past a Pad by permuting its amounts, and overlook `axes`.
"""

import numpy as np

from onnxfuse.ir.graph import Graph, Node, Tensor


def spell_pads_in_full(graph: Graph, pad: Node) -> list[Node]:
    """Return the nodes that compute the amounts, and then the Pad. Constant ones fold away."""
    if pad.kind != "Pad" or graph.version < 18 or len(pad.inputs) != 4 or not pad.inputs[0].shape:
        return []
    x, amounts, _, axes = pad.inputs
    if not amounts.name or not axes.name:
        return []
    nodes: list[Node] = []

    def op(op: str, *inputs: Tensor | list[int], **attrs: int) -> Tensor:
        name = f"{pad.label}_amounts"
        operands = [graph.ints(name, t) if isinstance(t, list) else t for t in inputs]
        nodes.append(graph.add(op, operands, [graph.variable(name, 0, None)], attrs))
        return nodes[-1].outputs[0]

    # One row for the starts, and one for the ends.
    zeros = graph.constant(f"{pad.label}_zeros", np.zeros((2, len(x.shape or ())), np.int64))
    row = op("Unsqueeze", axes, [0])
    places, rows = op("Concat", row, row, axis=0), op("Reshape", amounts, [2, -1])
    pad.inputs[1] = op("Reshape", op("ScatterElements", zeros, places, rows, axis=1), [-1])
    pad.inputs = pad.inputs[: 2 if pad.input(2) is None else 3]
    return [*nodes, pad]
