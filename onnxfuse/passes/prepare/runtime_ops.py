"""Spell in standard ops what ONNX Runtime's own optimizer leaves in a conv chain."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node, Tensor
from onnxfuse.ops import schema

_DOMAIN = "com.microsoft"
_CONV_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")
_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


class _Spelling:
    """The standard nodes that stand for one node."""

    def __init__(self, graph: Graph, node: Node, dtype: int) -> None:
        self.graph, self.node, self.dtype = graph, node, dtype
        self.nodes: list[Node] = []

    def op(self, op: str, *operands: Tensor | float | None, **attrs: Any) -> Tensor:
        name = f"{self.node.outputs[0].name}_{op}"
        inputs = [
            self.graph.constant(name, np.array(x), self.dtype) if isinstance(x, float) else x
            for x in operands
        ]
        self.nodes.append(self.graph.add(op, inputs, [self.graph.variable(name, 0, None)], attrs))
        self.nodes[-1].pattern, self.nodes[-1].keep_fp32 = (op,), self.node.keep_fp32
        return self.nodes[-1].outputs[0]


def expand_runtime_op(graph: Graph, node: Node) -> list[Node]:
    """Replace a node that has a standard spelling, and return the new nodes in order."""
    if node.domain != _DOMAIN or node.op not in _SPELLINGS or len(node.outputs) != 1:
        return []
    typed = node.input(1 if node.op == "FusedConv" else 0)
    if typed is None or typed.dtype not in FLOAT_TYPES or node.graphs:
        return []
    spelling, result, name = _Spelling(graph, node, typed.dtype), node.outputs[0], node.name
    _SPELLINGS[node.op](spelling, node)
    if spelling.nodes:
        graph.remove(node)
        spelling.nodes[0].name, spelling.nodes[-1].outputs[0] = name, result
    return spelling.nodes


def _fused_conv(spelling: _Spelling, node: Node) -> None:
    activation, values = node.attrs.get("activation"), node.attrs.get("activation_params", [])
    if activation not in _CONV_ACTIVATIONS or not isinstance(values, list):
        return
    names = schema.ACTIVATIONS[activation]
    if len(values) != len(names):
        return
    attrs = {name: value for name, value in node.attrs.items() if name in _CONV_ATTRIBUTES}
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


def _quick_gelu(spelling: _Spelling, node: Node) -> None:
    if _follows_conv(node) and node.attrs.get("alpha") == 1:
        spelling.op("Mul", node.inputs[0], spelling.op("Sigmoid", node.inputs[0]))


def _gelu(spelling: _Spelling, node: Node) -> None:
    if _follows_conv(node) and spelling.graph.version >= 9:  # Erf arrived in opset 9.
        op, x = spelling.op, node.inputs[0]
        op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, math.sqrt(2))), 1.0)), 0.5)


_SPELLINGS: dict[str, Callable[[_Spelling, Node], None]] = {
    "FusedConv": _fused_conv,
    "QuickGelu": _quick_gelu,
    "Gelu": _gelu,
}
