"""Rewrite a graph for a later standard opset, up to 13.

ONNX Runtime has no kernels below opset 7, and bfloat16 arrived in opset 13. Nothing else needs a
later opset. ONNX's own converter is not used, because it drops metadata.
"""

import numpy as np

from onnxfuse.ir.graph import FLOAT, INT64, Graph, Node, Variable
from onnxfuse.ir.shapes import op_schema
from onnxfuse.report import Refusal

# For each op, the opset that turned attributes into inputs, and those inputs in order.
_NOW_INPUTS = {
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Dropout": (12, ("ratio",)),
    "ReduceSum": (13, ("axes",)),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
}
# Attributes that went away, with the one value that means the same without them.
_DROPPED = {"is_test": 1, "spatial": 1, "broadcast": 1}
# Ops that changed meaning at an opset in a way that no rewrite here covers.
_CHANGED = {"PRelu": 7, "Scan": 9, "Upsample": 7}


def obstacle(graph: Graph, new: int) -> Refusal | None:
    """Why the graph, with its subgraphs, cannot be raised to opset `new`."""
    old = graph.version
    for node in (node for inner in graph.walk() for node in inner.nodes if node.kind):
        definition = op_schema(node.op, new)
        moved = _NOW_INPUTS.get(node.op, (0, ()))[1] + ("scales",)
        unknown = definition is None or any(
            name not in (*definition.attributes, *moved) and _DROPPED.get(name) != value
            for name, value in node.attrs.items()
        )
        trains = old < 7 and node.op in ("BatchNormalization", "Dropout")
        if (
            unknown
            or old < 6
            or old < _CHANGED.get(node.op, 0) <= new
            or (trains and not node.attrs.get("is_test"))
            or node.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn"
            or (node.op == "Resize" and old < 11 <= new and not _only_grows(node))
        ):
            return Refusal(f"{node.op} {node.label!r} has no equivalent in opset {new}")
    return None


def raise_opset(graph: Graph, new: int) -> None:
    old = graph.version
    for inner in list(graph.walk()):
        for node in list(inner.nodes):
            if node.kind:
                _rewrite(inner, node, old, new)
        inner.tidy()
    graph.context.opsets[""] = new
    graph.context.report.notes.append(f"the opset was raised from {old} to {new}")


def _only_grows(node: Node) -> bool:
    """Resize 10 rounds up when it shrinks and down when it grows; later ones use one mode."""
    scales = node.constant(1)
    return node.attrs.get("mode") == "linear" or (scales is not None and scales.min() >= 1)


def _rewrite(graph: Graph, node: Node, old: int, new: int) -> None:
    definition = op_schema(node.op, new)
    assert definition is not None
    for name in _DROPPED.keys() - definition.attributes.keys():
        node.attrs.pop(name, None)
    since, names = _NOW_INPUTS.get(node.op, (0, ()))
    for index, name in enumerate(names if old < since <= new else (), start=1):
        if name in node.attrs:
            value = node.attrs.pop(name)
            is_float = isinstance(value, float)
            dtype = (node.inputs[0].dtype or FLOAT) if is_float else INT64
            values = np.array(value) if is_float else np.array(value, np.int64, ndmin=1)
            node.set_input(index, graph.constant(f"{node.label}_{name}", values, dtype))
    if node.op in ("Upsample", "Resize") and old < 11 <= new:
        scales = node.input(1) or graph.constant(
            f"{node.label}_scales", np.array(node.attrs.pop("scales"), np.float32)
        )
        node.op, node.inputs = "Resize", [node.inputs[0], Variable(""), scales]
        node.attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif node.op == "Scatter" and new >= 11:
        node.op = "ScatterElements"
    elif node.op in ("Softmax", "LogSoftmax", "Hardmax") and old < 13 <= new:
        _flatten_around(graph, node)


def _flatten_around(graph: Graph, node: Node) -> None:
    """Before opset 13, these ops spanned every axis from `axis` on."""
    x, y, axis = node.inputs[0], node.outputs[0], node.attrs.get("axis", 1)
    node.attrs["axis"] = -1
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return
    flat, result = (graph.variable(f"{y.name}_flat", x.dtype, None) for _ in range(2))
    shape = graph.variable(f"{y.name}_shape", INT64, None)
    node.inputs[0], node.outputs[0] = flat, result
    graph.add("Flatten", [x], [flat], {"axis": axis})
    graph.add("Shape", [x], [shape])
    graph.add("Reshape", [result, shape], [y])
