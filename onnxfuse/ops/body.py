"""What a function body depends on, and the steps that bodies are written in."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxfuse.ops import schema
from onnxfuse.ops.grid import HIGHEST_BYTE
from onnxfuse.ops.schema import Input

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
_Attribute = onnx.AttributeProto
_LARGEST_HALF, _LEAST_SQUARE = 65504.0, 2.0**-40
EXPAND_W = schema.MOBILE_LAYERS["expand"]
_NEED_WIDTHS = {
    *("input_start", "residual_start", "output_start"),
    *("shuffle", "group_channels", "norm_group_channels"),
}
GEOMETRY = {
    **dict.fromkeys(
        ("kernel_shape", "strides", "dilations", "pads", "output_padding"), _Attribute.INTS
    ),
    **dict.fromkeys(("ceil_mode", "count_include_pad"), _Attribute.INT),
    "auto_pad": _Attribute.STRING,
    "group": _Attribute.INT,
}


@dataclass(frozen=True)
class Call:
    """All that a body depends on."""

    op: str
    #: The element type of each input, or 0 where it is absent.
    input_types: tuple[int, ...]
    output_type: int
    #: The rank of X.
    rank: int
    attrs: Mapping[str, Any]
    #: The shape of the input at `operand_position`.
    operand_shape: tuple[Any, ...] = ()
    #: Of a ConvChain: its links, in order, and how many outputs it lists.
    links: tuple["Call", ...] = ()
    outputs: int = 1

    @property
    def type(self) -> int:
        """T of docs/ops.md."""
        return self.input_types[Input.W] if self.op in schema.CONV_OPS else self.output_type

    @property
    def pad_mode(self) -> str:
        return str(self.attrs.get("pad_mode", "zeros"))

    @property
    def widths(self) -> tuple[int, int] | None:
        """The channels read and written, if the body depends on them."""
        if self.op == schema.CHANNEL_GATHER:
            return self.operand_shape[-1], 0  # Its indices give the channels written.
        if not self.attrs.keys() & _NEED_WIDTHS:
            return None
        if self.op not in schema.PLANNED_OPS:
            channels = self.attrs.get("input_channels", self.operand_shape[-1])
            return channels, channels
        if operand_position(self.op, self.input_types) == EXPAND_W:
            return self.operand_shape[-1], self.operand_shape[0]
        return self.operand_shape[-1] * self.attrs.get("group", 1), self.operand_shape[0]


def operand_position(op: str, input_types: Sequence[int]) -> int:
    """The input that shows how many channels a node reads: its first weights, or else X."""
    if op == schema.MOBILE_CONV and any(input_types[EXPAND_W : EXPAND_W + 1]):
        return EXPAND_W
    return Input.W if op in schema.PLANNED_OPS else Input.X


class Body:
    """Appends nodes to a function, in the spelling of the model's opset."""

    def __init__(self, call: Call, opset: int, half: bool = False) -> None:
        """With `half` it computes in float16, as the unfused model would, and else in float32."""
        self.half = half
        self.type = FLOAT16 if half else FLOAT
        self.call = call
        self.attrs = call.attrs
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []

    def op(self, op: str, *inputs: str, **attrs: Any) -> str:
        result = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [result], **attrs))
        return result

    def windowed(self, op: str, *inputs: str, **attrs: Any) -> str:
        """An op that takes the calling node's geometry, except where `attrs` has its own."""
        result = self.op(op, *inputs, **attrs)
        self.nodes[-1].attribute.extend(
            _Attribute(name=name, ref_attr_name=name, type=kind)
            for name, kind in GEOMETRY.items()
            if name in self.attrs and name not in attrs
        )
        return result

    def floats(self, values: float | Sequence[float]) -> str:
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.float32)))

    def scalar(self, value: float) -> str:
        """In the type that the body computes in, where it may be infinite."""
        with np.errstate(over="ignore"):
            array = np.array(value, np.float16 if self.half else np.float32)
        return self.op("Constant", value=onnx.numpy_helper.from_array(array))

    def ints(self, values: Sequence[int]) -> str:
        if self.opset < 9:  # Constant held only floating-point types.
            return self.op("Cast", self.floats(values), to=onnx.TensorProto.INT64)
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.int64)))

    def slice(self, x: str, start: int, end: int, axis: int) -> str:
        if self.opset < 10:
            return self.op("Slice", x, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", x, self.ints([start]), self.ints([end]), self.ints([axis]))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", x, self.ints(shape))

    def with_axes(self, op: str, x: str, axes: Iterable[int], since: int) -> str:
        """An op whose axes are an input from opset `since` on, and an attribute before."""
        if self.opset < since:
            return self.op(op, x, axes=list(axes))
        return self.op(op, x, self.ints(list(axes)))

    def mean(self, x: str, axis: int) -> str:
        return self.with_axes("ReduceMean", x, [axis], since=18)

    def has(self, index: int) -> bool:
        return index < len(self.call.input_types) and bool(self.call.input_types[index])

    def load(self, index: int) -> str:
        x = f"i{index}"
        if (widths := self.call.widths) and index in (Input.X, Input.Z):
            name, width = ("input", widths[0]) if index == Input.X else ("residual", widths[1])
            if (start := self.attrs.get(f"{name}_start")) is not None:
                x = self.slice(x, start, start + width, self.call.rank - 1)
        return x if self.call.input_types[index] == self.type else self.op("Cast", x, to=self.type)

    def place(self, y: str, channels: int | None = None) -> str:
        """Store y as the whole output, or as the range of it that the node names.

        `channels` are those of y, where they are not the ones that the node computes.
        """
        if self.call.widths is None or "output_start" not in self.attrs:
            return self.store(y)
        start, total, last = (
            self.attrs["output_start"],
            self.attrs["output_channels"],
            self.call.rank - 1,
        )
        end = start + (channels or self.call.widths[1])
        if self.has(destination := schema.destination_position(self.call.op)):
            before = [self.slice(f"i{destination}", 0, start, last)] if start else []
            after = [self.slice(f"i{destination}", end, total, last)] if end < total else []
            return self.op("Concat", *before, self.store(y), *after, axis=last)
        widen = self._among_zeros if self.half and self.opset >= 9 else self.pad_channels
        return self.store(widen(y, start, total - end))

    def _among_zeros(self, y: str, before: int, after: int) -> str:
        """pad_channels() for a float16 body. On CUDA, Pad is far slower than Concat."""
        y, spatial = self.channels_first(y), [1] * (self.call.rank - 2)
        shape = self.op("Mul", self.op("Shape", y), self.ints([1, 0, *spatial]))
        shape = self.op("Add", shape, self.ints([0, 1, *[0] * len(spatial)]))

        def zeros(count: int) -> list[str]:
            row = onnx.numpy_helper.from_array(np.zeros((count, *spatial), np.float16))
            return [self.op("Expand", self.op("Constant", value=row), shape)] if count else []

        return self.channels_last(self.op("Concat", *zeros(before), y, *zeros(after), axis=1))

    def pad_channels(self, x: str, before: int, after: int) -> str:
        others = [0] * (self.call.rank - 1)
        return self.pad(x, [*others, before, *others, after])

    def pad(self, x: str, pads: Sequence[int], mode: str | None = None) -> str:
        if self.opset < 11:
            return self.op("Pad", x, pads=pads, mode=mode)
        return self.op("Pad", x, self.ints(pads), mode=mode)

    def dense(self, x: str, weights: int) -> str:
        if self.call.output_type != FLOAT and self.call.rank > 2:
            # ONNX Runtime's MatmulTransposeFusion can crash on a Transpose, a Cast and a MatMul.
            x = self.reshape(x, [0] * self.call.rank)
        return self.op("MatMul", x, self.op("Transpose", self.load(weights), perm=[1, 0]))

    def store(self, x: str) -> str:
        wanted = self.call.output_type
        return x if wanted == self.type else self.op("Cast", x, to=wanted)

    def round(self, x: str) -> str:
        if self.call.type == self.type:
            return x
        return self.op("Cast", self.op("Cast", x, to=self.call.type), to=FLOAT)

    def dequantize(self, x: str, attribute: str) -> str:
        """The values of bytes on the grid in this attribute, if the node has it."""
        if attribute not in self.attrs:
            return x
        scale, zero = self.attrs[attribute]
        return self.op("Mul", self.op("Sub", x, self.floats(zero)), self.floats(scale))

    def quantize(self, x: str, attribute: str = "output_grid") -> str:
        """The bytes on the grid in this attribute, if the node has it, but not yet cast."""
        if attribute not in self.attrs:
            return x
        scale, zero = self.attrs[attribute]
        steps = self.op("Round", self.op("Div", x, self.floats(scale)))
        return clip(self, self.op("Add", steps, self.floats(zero)), min=0, max=HIGHEST_BYTE)

    def apply(self, op: str, x: str, index: int) -> str:
        """Combine x with an input, if the node has it."""
        return self.op(op, x, self.load(index)) if self.has(index) else x

    def affine(self, x: str, scale: int, shift: int) -> str:
        """x times one input plus another, each if the node has it."""
        if not (self.half and self.has(scale) and self.has(shift)):
            return self.apply("Add", self.apply("Mul", x, scale), shift)
        # The shift may cancel a large mean, which two float16 steps could not. A
        # BatchNormalization is one step, and takes off first what float16 holds of that mean.
        slope, offset = f"i{scale}", f"i{shift}"
        square = self.op("Add", self.op("Mul", slope, slope), self.floats(_LEAST_SQUARE))
        root = self.op("Neg", self.op("Div", self.op("Mul", offset, slope), square))
        root = clip(self, root, self.floats, min=-_LARGEST_HALF, max=_LARGEST_HALF)
        mean = self.op("Cast", root, to=FLOAT16)
        rest = self.op("Add", offset, self.op("Mul", slope, self.op("Cast", mean, to=FLOAT)))
        ones = self.op("Div", square, square)
        gain, bias, variance = (self.op("Cast", each, to=FLOAT16) for each in (slope, rest, ones))
        operands = self.channels_first(x), gain, bias, mean, variance
        return self.channels_last(self.op("BatchNormalization", *operands, epsilon=0.0))

    def channels_first(self, x: str) -> str:
        last = self.call.rank - 1
        return self.op("Transpose", x, perm=[0, last, *range(1, last)])

    def channels_last(self, x: str) -> str:
        return self.op("Transpose", x, perm=[0, *range(2, self.call.rank), 1])

    def activate(self, x: str, attribute: str) -> str:
        name = self.attrs.get(attribute, "Identity")
        if name == "PRelu":
            return self.op("PRelu", x, self.load(schema.ACTIVATION_VECTORS[attribute][0]))
        if name == "Snake":
            slope, frequency = schema.ACTIVATION_VECTORS[attribute]
            wave = self.op("Sin", self.apply("Mul", x, frequency))
            return self.op("Add", x, self.apply("Mul", self.op("Mul", wave, wave), slope))
        values = self.attrs.get(f"{attribute}_params", ())
        params = dict(zip(schema.ACTIVATIONS[name], values, strict=True))
        if name in SPELLED_ACTIVATIONS:
            return SPELLED_ACTIVATIONS[name](self, x, **params)
        return self.op(name, x, **params)


def clip(
    body: Body, x: str, constant: Callable[[float], str] | None = None, **bounds: float
) -> str:
    """`constant` makes a bound of x's type, where that is not the one that the body computes in."""
    constant = constant or body.scalar
    if body.opset < 11:
        return body.op("Clip", x, **bounds)
    return body.op("Clip", x, constant(bounds["min"]), constant(bounds["max"]))


def _gated_hard_sigmoid(body: Body, x: str, alpha: float = 1 / 6, beta: float = 0.5) -> str:
    return body.op("Mul", x, body.op("HardSigmoid", x, alpha=alpha, beta=beta))


def _hard_swish(body: Body, x: str) -> str:
    is_one_op = body.half and body.opset >= 14
    return body.op("HardSwish", x) if is_one_op else _gated_hard_sigmoid(body, x)


def _half_x_times_one_plus(body: Body, x: str, gate: str) -> str:
    half = body.op("Mul", x, body.floats(0.5))
    return body.op("Mul", half, body.op("Add", gate, body.floats(1.0)))


def _gelu(body: Body, x: str) -> str:
    gate = body.op("Erf", body.op("Mul", x, body.floats(math.sqrt(0.5))))
    return _half_x_times_one_plus(body, x, gate)


def _gelu_tanh(body: Body, x: str) -> str:
    cube = body.op("Mul", body.op("Mul", x, x), x)
    inner = body.op("Add", x, body.op("Mul", cube, body.floats(0.044715)))
    gate = body.op("Tanh", body.op("Mul", inner, body.floats(math.sqrt(2 / math.pi))))
    return _half_x_times_one_plus(body, x, gate)


# Activations that are not one op of the same name and attributes in every opset.
SPELLED_ACTIVATIONS: dict[str, Callable[..., str]] = {
    "Identity": lambda body, x: x,
    "Clip": clip,
    "GatedHardSigmoid": _gated_hard_sigmoid,
    "HardSwish": _hard_swish,
    "Silu": lambda body, x: body.op("Mul", x, body.op("Sigmoid", x)),
    "Gelu": _gelu,
    "GeluTanh": _gelu_tanh,
    "Mish": lambda body, x: body.op("Mul", x, body.op("Tanh", body.op("Softplus", x))),
}
