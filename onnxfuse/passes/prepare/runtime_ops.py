"""Spell in standard ops what ONNX Runtime's own optimizer leaves in a conv chain."""

import math
from collections.abc import Callable

from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node
from onnxfuse.ops import schema
from onnxfuse.passes.prepare import diffusion_ops
from onnxfuse.passes.prepare.diffusion_ops import CONV_ATTRIBUTES
from onnxfuse.passes.prepare.spelling import Spelling

_DOMAIN = "com.microsoft"
_CONV_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")


def expand_runtime_op(graph: Graph, node: Node) -> list[Node]:
    """Replace a node that has a standard spelling, and return the new nodes in order."""
    if node.domain != _DOMAIN or not node.outputs or node.graphs:
        return []
    typed = node.input(1 if node.op.endswith("Conv") else 0)
    fits = len(node.outputs) == 1 or node.op.startswith("Skip")
    if node.op in _SPELLINGS and fits and typed is not None and typed.dtype in FLOAT_TYPES:
        spelling = Spelling(graph, node, typed.dtype)
        _SPELLINGS[node.op](spelling, node)
        if spelling.nodes:
            return spelling.finish()
    diffusion_ops.describe_result(node)
    return []


def _fused_conv(spelling: Spelling, node: Node) -> None:
    activation, values = node.attrs.get("activation"), node.attrs.get("activation_params", [])
    if activation not in _CONV_ACTIVATIONS or not isinstance(values, list):
        return
    names = schema.ACTIVATIONS[activation]
    if len(values) != len(names):
        return
    attrs = {name: value for name, value in node.attrs.items() if name in CONV_ATTRIBUTES}
    x = spelling.op("Conv", *map(node.input, range(3)), **attrs)
    if node.input(3) is not None:
        x = spelling.op("Add", x, node.input(3))
    if activation == "Clip" and spelling.graph.version >= 11:
        spelling.op("Clip", x, *map(float, values))
    else:
        spelling.op(activation, x, **dict(zip(names, values, strict=True)))


def _follows_conv(node: Node) -> bool:
    producer = node.inputs[0].producer
    return producer is not None and producer.kind in ("Conv", "ConvTranspose")


def _quick_gelu(spelling: Spelling, node: Node) -> None:
    if _follows_conv(node) and node.attrs.get("alpha") == 1:
        spelling.op("Mul", node.inputs[0], spelling.op("Sigmoid", node.inputs[0]))


def _gelu(spelling: Spelling, node: Node) -> None:
    if _follows_conv(node) and spelling.graph.version >= 9:  # Erf arrived in opset 9.
        op, x = spelling.op, node.inputs[0]
        op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, math.sqrt(2))), 1.0)), 0.5)


_SPELLINGS: dict[str, Callable[[Spelling, Node], None]] = {
    **diffusion_ops.SPELLINGS,
    "FusedConv": _fused_conv,
    "QuickGelu": _quick_gelu,
    "Gelu": _gelu,
}
