"""Each custom op spelled in standard ONNX ops: its meaning, stored in the model.

A body casts to float32, computes, and rounds once. Nodes that differ only in geometry share a
body, which refers to their attributes. Every other difference makes a new overload.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

_FLOAT = onnx.TensorProto.FLOAT
_Attribute = onnx.AttributeProto
_EXPAND_W = schema.MOBILE_LAYERS["expand"]
_GEOMETRY = {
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

    @property
    def widths(self) -> tuple[int, int] | None:
        """The channels read and written, if the body depends on them."""
        if self.op == schema.CHANNEL_GATHER:
            return self.operand_shape[-1], 0  # Its indices give the channels written.
        if not self.attrs.keys() & {"input_start", "residual_start", "output_start"}:
            return None
        if self.op not in schema.TUNABLE_OPS:
            channels = self.attrs.get("input_channels", self.operand_shape[-1])
            return channels, channels
        if operand_position(self.op, self.input_types) == _EXPAND_W:
            return self.operand_shape[-1], self.operand_shape[0]
        return self.operand_shape[-1] * self.attrs.get("group", 1), self.operand_shape[0]


def operand_position(op: str, input_types: Sequence[int]) -> int:
    """The input that shows how many channels a node reads: its first weights, or else X."""
    if op == schema.MOBILE_CONV and any(input_types[_EXPAND_W : _EXPAND_W + 1]):
        return _EXPAND_W
    return Input.W if op in schema.TUNABLE_OPS else Input.X


class Functions:
    """Collects the distinct bodies that a model's nodes need."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._functions: dict[str, onnx.FunctionProto] = {}

    def overload_for(self, call: Call) -> str:
        settings = {
            name: None if name in _GEOMETRY and not _regroups(call, name) else value
            for name, value in sorted(call.attrs.items())
            if name not in ("math", "tuning")
        }
        key = repr((call.op, call.input_types, call.output_type, call.rank, settings, call.widths))
        if key not in self._functions:
            overload = hashlib.sha256(key.encode()).hexdigest()[:12]
            self._functions[key] = _build(call, self._opset, overload)
        return self._functions[key].overload

    def to_protos(self) -> list[onnx.FunctionProto]:
        bodies = list(self._functions.values())
        widest = {body.name: body for body in sorted(bodies, key=lambda body: len(body.input))}
        return [*bodies, *map(_guard, widest.values())]


def _regroups(call: Call, attribute: str) -> bool:
    return call.op == schema.FUSED_CONV_TRANSPOSE and attribute == "group"


def _guard(function: onnx.FunctionProto) -> onnx.FunctionProto:
    """A last function of the same name, with no overload and a body that cannot run.

    ONNX Runtime 1.26 and older ignore overloads and take the last function of a name. This makes
    them refuse the model, where they would otherwise run the wrong body.
    """
    inputs, outputs = list(function.input), list(function.output)
    node = helper.make_node("NeedsOnnxRuntime_1_27", inputs, outputs, domain=schema.DOMAIN)
    opsets = [*function.opset_import, helper.make_opsetid(schema.DOMAIN, schema.DOMAIN_VERSION)]
    return helper.make_function(
        schema.DOMAIN, function.name, inputs, outputs, [node], opsets, list(function.attribute)
    )


class _Body:
    """Appends nodes to a function, in the spelling of the model's opset."""

    def __init__(self, call: Call, opset: int) -> None:
        self.call = call
        self.attrs = call.attrs
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []

    def op(self, op: str, *inputs: str, **attrs: Any) -> str:
        result = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [result], **attrs))
        return result

    def windowed(self, op: str, *inputs: str, **attrs: Any) -> str:
        """An op that takes the calling node's geometry."""
        result = self.op(op, *inputs, **attrs)
        self.nodes[-1].attribute.extend(
            _Attribute(name=name, ref_attr_name=name, type=kind)
            for name, kind in _GEOMETRY.items()
            if name in self.attrs
        )
        return result

    def floats(self, values: float | Sequence[float]) -> str:
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.float32)))

    def ints(self, values: Sequence[int]) -> str:
        if self.opset < 9:  # Constant held only floating-point types.
            return self.op("Cast", self.floats(values), to=onnx.TensorProto.INT64)
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.int64)))

    def slice(self, x: str, start: int, end: int, axis: int) -> str:
        if self.opset < 10:
            return self.op("Slice", x, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", x, self.ints([start]), self.ints([end]), self.ints([axis]))

    def has(self, index: int) -> bool:
        return index < len(self.call.input_types) and bool(self.call.input_types[index])

    def load(self, index: int) -> str:
        x = f"i{index}"
        if (widths := self.call.widths) and index in (Input.X, Input.Z):
            name, width = ("input", widths[0]) if index == Input.X else ("residual", widths[1])
            if (start := self.attrs.get(f"{name}_start")) is not None:
                x = self.slice(x, start, start + width, self.call.rank - 1)
        return self.op("Cast", x, to=_FLOAT) if self.call.input_types[index] != _FLOAT else x

    def place(self, y: str) -> str:
        """Store y as the whole output, or as the range of it that the node names."""
        if self.call.widths is None or "output_start" not in self.attrs:
            return self.store(y)
        start, total, last = (
            self.attrs["output_start"],
            self.attrs["output_channels"],
            self.call.rank - 1,
        )
        end = start + self.call.widths[1]
        if self.has(destination := schema.destination_position(self.call.op)):
            before = [self.slice(f"i{destination}", 0, start, last)] if start else []
            after = [self.slice(f"i{destination}", end, total, last)] if end < total else []
            return self.op("Concat", *before, self.store(y), *after, axis=last)
        return self.store(self.pad_channels(y, start, total - end))

    def pad_channels(self, x: str, before: int, after: int) -> str:
        others = [0] * (self.call.rank - 1)
        pads = [*others, before, *others, after]
        if self.opset < 11:
            return self.op("Pad", x, pads=pads)
        return self.op("Pad", x, self.ints(pads))

    def dense(self, x: str, weights: int) -> str:
        if self.call.output_type != _FLOAT and self.call.rank > 2:
            # ONNX Runtime's MatmulTransposeFusion can crash on a Transpose, a Cast and a MatMul.
            x = self.op("Reshape", x, self.ints([0] * self.call.rank))
        return self.op("MatMul", x, self.op("Transpose", self.load(weights), perm=[1, 0]))

    def store(self, x: str) -> str:
        narrow = self.call.output_type != _FLOAT
        return self.op("Cast", x, to=self.call.output_type) if narrow else x

    def round(self, x: str) -> str:
        narrow = self.call.output_type != _FLOAT
        return self.op("Cast", self.store(x), to=_FLOAT) if narrow else x

    def apply(self, op: str, x: str, index: int) -> str:
        """Combine x with an input, if the node has it."""
        return self.op(op, x, self.load(index)) if self.has(index) else x

    def channels_first(self, x: str) -> str:
        last = self.call.rank - 1
        return self.op("Transpose", x, perm=[0, last, *range(1, last)])

    def channels_last(self, x: str) -> str:
        return self.op("Transpose", x, perm=[0, *range(2, self.call.rank), 1])

    def activate(self, x: str, attribute: str, slope: int = 0) -> str:
        name = self.attrs.get(attribute, "Identity")
        if name == "PRelu":
            return self.op("PRelu", x, self.load(slope))
        values = self.attrs.get(f"{attribute}_params", ())
        params = dict(zip(schema.ACTIVATIONS[name], values, strict=True))
        if name in _SPELLED_ACTIVATIONS:
            return _SPELLED_ACTIVATIONS[name](self, x, **params)
        return self.op(name, x, **params)


def _clip(body: _Body, x: str, **bounds: float) -> str:
    if body.opset < 11:
        return body.op("Clip", x, **bounds)
    return body.op("Clip", x, body.floats(bounds["min"]), body.floats(bounds["max"]))


def _gated_hard_sigmoid(body: _Body, x: str, alpha: float = 1 / 6, beta: float = 0.5) -> str:
    return body.op("Mul", x, body.op("HardSigmoid", x, alpha=alpha, beta=beta))


def _half_x_times_one_plus(body: _Body, x: str, gate: str) -> str:
    half = body.op("Mul", x, body.floats(0.5))
    return body.op("Mul", half, body.op("Add", gate, body.floats(1.0)))


def _gelu(body: _Body, x: str) -> str:
    gate = body.op("Erf", body.op("Mul", x, body.floats(math.sqrt(0.5))))
    return _half_x_times_one_plus(body, x, gate)


def _gelu_tanh(body: _Body, x: str) -> str:
    cube = body.op("Mul", body.op("Mul", x, x), x)
    inner = body.op("Add", x, body.op("Mul", cube, body.floats(0.044715)))
    gate = body.op("Tanh", body.op("Mul", inner, body.floats(math.sqrt(2 / math.pi))))
    return _half_x_times_one_plus(body, x, gate)


# Activations that are not one op of the same name and attributes in every opset.
_SPELLED_ACTIVATIONS: dict[str, Callable[..., str]] = {
    "Identity": lambda body, x: x,
    "Clip": _clip,
    "GatedHardSigmoid": _gated_hard_sigmoid,
    "HardSwish": _gated_hard_sigmoid,
    "Silu": lambda body, x: body.op("Mul", x, body.op("Sigmoid", x)),
    "Gelu": _gelu,
    "GeluTanh": _gelu_tanh,
    "Mish": lambda body, x: body.op("Mul", x, body.op("Tanh", body.op("Softplus", x))),
}


def _epilogue(body: _Body, x: str) -> list[str]:
    x = body.activate(body.apply("Add", x, Input.B), "activation", Input.SLOPE)
    x = body.apply(body.attrs.get("residual", "Add"), x, Input.Z)
    if body.has(Input.SHORTCUT):
        operands = (body.channels_first(body.load(i)) for i in (Input.SHORTCUT, Input.SHORTCUT_W))
        shortcut = body.op("Conv", *operands, strides=body.attrs.get("shortcut_strides"))
        x = body.op("Add", x, body.channels_last(shortcut))
    x = body.activate(x, "activation2", Input.SLOPE2)
    x = body.apply("Add", body.apply("Mul", x, Input.SCALE), Input.SHIFT)
    window = {name: body.attrs.get(f"pool_{name}") for name in schema.POOL_WINDOW}
    if window["kernel_shape"]:
        x = body.channels_last(body.op("MaxPool", body.channels_first(x), **window))
    return [body.place(x)]


def _conv_input(body: _Body) -> str:
    """X' of docs/ops.md, channels first."""
    x = body.load(Input.X)
    if body.call.input_types[Input.X] != body.call.output_type:
        x = body.round(x)
    channels_first = body.attrs.get("input_layout") == "channels_first"
    prologue = (*schema.INPUT_VECTORS, Input.INPUT_GATE)
    if not any(map(body.has, prologue)) and "input_activation" not in body.attrs:
        return x if channels_first else body.channels_first(x)
    x = body.channels_last(x) if channels_first else x
    x = body.apply("Add", body.apply("Mul", x, Input.INPUT_SCALE), Input.INPUT_SHIFT)
    x = body.apply("Mul", body.activate(x, "input_activation"), Input.INPUT_GATE)
    return body.channels_first(body.round(x))


def _fused_conv(body: _Body) -> list[str]:
    y = body.windowed("Conv", _conv_input(body), body.channels_first(body.load(Input.W)))
    return _epilogue(body, body.channels_last(y))


def _fused_conv_transpose(body: _Body) -> list[str]:
    # ConvTranspose takes [C, K / group, kernel...], and W is [K, kernel..., C / group].
    weight, last = body.load(Input.W), body.call.rank - 1
    group = body.attrs.get("group", 1)
    if group == 1:
        weight = body.op("Transpose", weight, perm=[last, *range(last)])
    else:
        shape = body.op("Shape", weight)
        split = body.op("Concat", body.ints([group, -1]), body.slice(shape, 1, last + 1, 0), axis=0)
        weight = body.op("Reshape", weight, split)
        weight = body.op("Transpose", weight, perm=[0, last + 1, *range(1, last + 1)])
        tail = body.slice(body.op("Shape", weight), 2, last + 2, 0)
        weight = body.op("Reshape", weight, body.op("Concat", body.ints([-1]), tail, axis=0))
    y = body.windowed("ConvTranspose", _conv_input(body), weight)
    return _epilogue(body, body.channels_last(y))


def _fused_gemm(body: _Body) -> list[str]:
    return _epilogue(body, body.dense(body.load(Input.X), Input.W))


def _mobile_conv(body: _Body) -> list[str]:
    def layer(x: str, name: str) -> str:
        index = schema.MOBILE_LAYERS[name]
        return body.activate(
            body.apply("Add", body.dense(x, index), index + 1), f"{name}_activation"
        )

    x = body.load(Input.X)
    if body.has(_EXPAND_W):
        x = body.round(layer(x, "expand"))
    y = body.windowed("Conv", body.channels_first(x), body.channels_first(body.load(Input.W)))
    y = body.activate(body.apply("Add", body.channels_last(y), Input.B), "activation")
    if not body.has(schema.MOBILE_LAYERS["squeeze"]):
        return [body.store(y)]
    mean = body.channels_last(body.op("GlobalAveragePool", body.channels_first(y)))
    hidden = body.round(layer(body.round(mean), "squeeze"))
    return [body.store(y), body.store(layer(hidden, "excite"))]


def _pointwise(body: _Body) -> list[str]:
    x = body.apply("Mul", body.load(Input.X), Input.INPUT_GATE)
    return _epilogue(body, body.apply("Mul", x, Input.W))


def _layer_norm(body: _Body) -> list[str]:
    def mean(x: str) -> str:
        axes = [body.call.rank - 1]
        if body.opset < 18:
            return body.op("ReduceMean", x, axes=axes)
        return body.op("ReduceMean", x, body.ints(axes))

    x = body.load(Input.X)
    centred = body.op("Sub", x, mean(x))
    variance = mean(body.op("Mul", centred, centred))
    variance = body.op("Add", variance, body.floats(body.attrs.get("epsilon", 1e-5)))
    y = body.op("Div", centred, body.op("Sqrt", variance))
    return [body.store(body.apply("Add", body.apply("Mul", y, Input.W), Input.B))]


def _pool(body: _Body) -> list[str]:
    op = "MaxPool" if body.attrs["mode"] == "max" else "AveragePool"
    y = body.windowed(op, body.channels_first(body.load(0)))
    return [body.place(body.channels_last(y))]


def _global_pool(body: _Body) -> list[str]:
    op = "GlobalMaxPool" if body.attrs["mode"] == "max" else "GlobalAveragePool"
    return [body.store(body.channels_last(body.op(op, body.channels_first(body.load(0)))))]


def _channel_concat(body: _Body) -> list[str]:
    inputs = (f"i{index}" for index in range(len(body.call.input_types)))
    return [body.op("Concat", *inputs, axis=body.call.rank - 1)]


def _channel_gather(body: _Body) -> list[str]:
    """X gains a channel of zeros at each end, to which the indices outside it are clipped."""
    indices = _clip(body, body.load(1), min=-1.0, max=float(body.call.operand_shape[-1]))
    shifted = body.op("Cast", body.op("Add", indices, body.floats(1.0)), to=onnx.TensorProto.INT64)
    x = body.pad_channels(body.load(0), 1, 1)
    return [body.store(body.op("Gather", x, shifted, axis=body.call.rank - 1))]


def _channel_insert(body: _Body) -> list[str]:
    return [body.place(body.load(0))]


def _channel_split(body: _Body) -> list[str]:
    ranges = zip(body.attrs["starts"], body.attrs["ends"], strict=True)
    return [body.slice("i0", start, end, body.call.rank - 1) for start, end in ranges]


def _spatial_resize(body: _Body) -> list[str]:
    x = body.channels_first(body.load(0))
    modes = {name: value for name, value in body.attrs.items() if name != "scales"}
    scales = [1.0, 1.0, *body.attrs.get("scales", ())]
    # Before opset 11 there was one coordinate mode and one rounding, which such a node then has.
    if body.opset < 9:
        y = body.op("Upsample", x, scales=scales, mode=modes["mode"])
    elif body.opset < 11:
        op = "Upsample" if body.opset == 9 else "Resize"
        y = body.op(op, x, body.floats(scales), mode=modes["mode"])
    else:
        absent = body.floats([]) if body.opset < 13 else ""
        if body.has(1):
            sizes = body.op("Concat", body.slice(body.op("Shape", x), 0, 2, 0), "i1", axis=0)
            y = body.op("Resize", x, absent, absent, sizes, **modes)
        else:
            y = body.op("Resize", x, absent, body.floats(scales), **modes)
    return [body.store(body.channels_last(y))]


_BODIES: dict[str, Callable[[_Body], list[str]]] = {
    schema.FUSED_CONV: _fused_conv,
    schema.FUSED_CONV_TRANSPOSE: _fused_conv_transpose,
    schema.FUSED_GEMM: _fused_gemm,
    schema.MOBILE_CONV: _mobile_conv,
    schema.POINTWISE: _pointwise,
    schema.LAYER_NORM: _layer_norm,
    schema.POOL: _pool,
    schema.GLOBAL_POOL: _global_pool,
    schema.CHANNEL_CONCAT: _channel_concat,
    schema.CHANNEL_GATHER: _channel_gather,
    schema.CHANNEL_INSERT: _channel_insert,
    schema.CHANNEL_SPLIT: _channel_split,
    schema.SPATIAL_RESIZE: _spatial_resize,
}


def _build(call: Call, opset: int, overload: str) -> onnx.FunctionProto:
    body = _Body(call, opset)
    inputs = [f"i{index}" for index in range(len(call.input_types))]
    outputs = [body.op("Identity", y) if y in inputs else y for y in _BODIES[call.op](body)]
    return helper.make_function(
        schema.DOMAIN,
        call.op,
        inputs,
        outputs,
        body.nodes,
        [helper.make_opsetid("", opset)],
        [*schema.ATTRIBUTES[call.op], "revision"],
        overload=overload,
    )
