"""Each node as a sequence of simple steps, so that an analysis of values needs few rules.

The steps say where a value can go, and not what the node computes: a pool, a Concat and a
Reshape are all a "Select".
"""

import math
from collections.abc import Iterator
from enum import Enum

import numpy as np
import onnx

from onnxfuse.analysis.numerics import batch_norm_affine
from onnxfuse.ir.graph import Array, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input


class Previous(Enum):
    RESULT = "the result of the step before"


Operand = Tensor | Array | float | Previous
#: One of Add, Sub, Mul, Div, Pow, Max, Min, Abs, Log, Atanh, or:
#: - Select: each result is one of the operands' values;
#: - Sum: each is a sum or mean of the operand's values;
#: - Product: a convolution or matrix product;
#: - Fade: the result is positive, but comes as close to 0 as the type allows;
#: - Squash: the result is bounded, and equals the operand near 0;
#: - Forget: the result's size does not depend on the operand's.
Step = tuple[str, *tuple[Operand, ...]]

_IT = Previous.RESULT
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_UNARY: dict[str, tuple[Step, ...]] = {
    name: steps
    for names, steps in (
        ("Abs", (("Abs", _IT),)),
        ("Atanh", (("Atanh", _IT),)),
        ("Log", (("Log", _IT),)),
        ("Neg", (("Sub", 0.0, _IT),)),
        ("Reciprocal", (("Div", 1.0, _IT),)),
        ("Sqrt", (("Pow", _IT, 0.5),)),
        ("Relu Elu Selu Celu Silu Swish Mish", (("Max", _IT, 0.0),)),
        ("Gelu GeluTanh HardSwish GatedHardSigmoid", (("Max", _IT, 0.0),)),
        ("Exp Sigmoid Softmax Softplus", (("Fade", _IT),)),
        ("Atan Erf Sin Softsign Tanh", (("Squash", _IT),)),
        ("ReduceMean ReduceSum GlobalAveragePool CumSum", (("Sum", _IT),)),
        ("ReduceL1", (("Abs", _IT), ("Sum", _IT))),
        ("ReduceL2", (("Pow", _IT, 2.0), ("Sum", _IT), ("Pow", _IT, 0.5))),
        ("ReduceSumSquare", (("Pow", _IT, 2.0), ("Sum", _IT))),
        ("ReduceLogSum", (("Log", _IT),)),
        ("Attention Cos DequantizeLinear GRU HardSigmoid Hardmax LSTM RNN Sign", (("Forget",),)),
        ("GroupNormalization InstanceNormalization LayerNormalization", (("Forget",),)),
        (f"LpNormalization RMSNormalization {schema.LAYER_NORM}", (("Forget",),)),
        (" ".join(schema.BYTE_OPS), (("Forget",),)),
    )
    for name in names.split()
}
# The positions from which an op takes its values, where that is not only the first.
_SELECTED = {
    **dict.fromkeys(("Concat", "Einsum", "Range", schema.CHANNEL_CONCAT), slice(None)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Where": slice(1, 3),
    schema.FUSED_ATTENTION: slice(2, 3),
    "OneHot": slice(2, 3),
}


def formula(node: Node) -> Iterator[Step]:
    """The steps of a known op without subgraphs, before it is given channel ranges or blocks."""
    if node.op in ("Constant", "ConstantOfShape"):
        value = node.attrs.get("value")
        if isinstance(value, onnx.AttributeProto):
            yield "Select", onnx.numpy_helper.to_array(value.t)
        elif "value_float" in node.attrs:
            yield "Select", node.attrs["value_float"]
        return
    selected: list[Operand] = [t for t in node.inputs[_SELECTED.get(node.op, slice(1))] if t.name]
    if node.op == "Pad" and "value" in node.attrs:
        selected.append(node.attrs["value"])
    if node.op in ("Add", "Sub", "Mul", "Div", "Pow"):
        yield node.op, *node.inputs
    elif node.op in _PRODUCTS:
        yield "Product", *node.inputs[:2]
        yield from _with(node, "Add", 2)
    else:
        yield "Select", *selected
        yield from _after_first_input(node)


def _after_first_input(node: Node) -> Iterator[Step]:
    if node.op in schema.EPILOGUE_OPS:
        yield from _fused(node)
    elif node.op in ("Max", "Min", "Sum", "Mean"):
        op = node.op if node.op in ("Max", "Min") else "Add"
        yield from ((op, _IT, tensor) for tensor in node.inputs[1:])
    elif node.op == "Clip":
        yield "Max", _IT, node.input(1) or node.attrs.get("min", -math.inf)
        yield "Min", _IT, node.input(2) or node.attrs.get("max", math.inf)
    elif node.op == "BatchNormalization" and (affine := batch_norm_affine(node)):
        yield from (("Mul", _IT, affine[0]), ("Add", _IT, affine[1]))
    elif node.op == schema.NORM_STATISTICS:  # A norm stands for the values that it gives.
        yield ("Forget",)
        for index, op in enumerate(("Mul", "Add", "Mul", "Add"), start=1):
            yield from _with(node, op, index)
    elif node.op == schema.GLOBAL_POOL and node.attrs["mode"] == "average":
        yield "Sum", _IT
    else:
        yield from _UNARY.get(node.op, ())
        if node.op.endswith("Normalization") or node.op == schema.LAYER_NORM:
            yield from _with(node, "Mul", 1)
            yield from _with(node, "Add", 2)


def _fused(node: Node) -> Iterator[Step]:
    if (norm := node.input(Input.INPUT_NORM)) is not None:
        yield "Select", norm
    yield from _with(node, "Mul", Input.INPUT_SCALE)
    yield from _with(node, "Add", Input.INPUT_SHIFT)
    yield from _activation(node, "input_activation")
    yield from _with(node, "Mul", Input.INPUT_GATE)
    yield from _with(node, "Mul" if node.op == schema.POINTWISE else "Product", Input.W)
    yield from _with(node, "Add", Input.B)
    yield from _activation(node, "activation")
    yield from _with(node, node.attrs.get("residual", "Add"), Input.Z)
    yield from _activation(node, "activation2")
    yield from _with(node, "Mul", Input.SCALE)
    yield from _with(node, "Add", Input.SHIFT)


def _with(node: Node, op: str, index: int) -> Iterator[Step]:
    if (operand := node.input(index)) is not None:
        yield op, _IT, operand


def _activation(node: Node, attribute: str) -> tuple[Step, ...]:
    name = node.attrs.get(attribute, "Identity")
    if name == "Clip":
        low, high = np.array(node.attrs[f"{attribute}_params"], np.float32).tolist()
        return ("Max", _IT, low), ("Min", _IT, high)
    if name == "Snake":
        return tuple(_with(node, "Add", schema.ACTIVATION_VECTORS[attribute][0]))
    return _UNARY.get(name, ())
