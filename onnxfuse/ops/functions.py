"""Each custom op spelled in standard ONNX ops: its meaning, stored in the model.

A body casts to float32, computes, and rounds once. That is slow on a GPU, so the common nodes of a
float16 model also have a body in float16. Nodes that differ only in geometry share a body, which
refers to their attributes. Every other difference makes a new overload.
"""

import hashlib
from collections.abc import Callable

import onnx
from onnx import helper

from onnxfuse.ops import attention_body, conv_bodies, links, norm_bodies, quantized_bodies, schema
from onnxfuse.ops.body import (
    FLOAT16,
    GEOMETRY,
    SPELLED_ACTIVATIONS,
    Body,
    Call,
    clip,
    operand_position,
)
from onnxfuse.ops.schema import Input, PoolInput

__all__ = ["Call", "Functions", "operand_position"]

_SPELLED_ACTIVATIONS = SPELLED_ACTIVATIONS  # Its released name.

_HALF_OPS = (
    *schema.TUNABLE_OPS,
    schema.POINTWISE,
    schema.POOL,
    schema.GLOBAL_POOL,
    schema.CHANNEL_INSERT,
)
_HALF_ACTIVATIONS = {
    *("Identity", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "Silu"),
    *("HardSigmoid", "HardSwish", "GatedHardSigmoid"),
}
_WIDE_ATTRIBUTES = {"norm_group_channels", "output_grid"}
# These may cancel most of a value that float16 would already have rounded, or a large mean.
_WIDE_INPUTS = {Input.SCALE, Input.SHIFT, Input.INPUT_NORM}


class Functions:
    """Collects the distinct bodies that a model's nodes need."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._functions: dict[str, onnx.FunctionProto] = {}
        self._halves: dict[str, onnx.FunctionProto] = {}

    def overload_for(self, call: Call) -> str:
        key = _key(call)
        if key not in self._functions:
            overload = hashlib.sha256(key.encode()).hexdigest()[:12]
            self._functions[key] = _build(call, self._opset, overload)
            if _suits_half(call):
                self._halves[key] = _build(call, self._opset, overload, half=True)
        return self._functions[key].overload

    def to_protos(self, quick: bool = False) -> list[onnx.FunctionProto]:
        """The exact bodies, or with `quick` those in float16 where there is one."""
        bodies = list((self._functions | self._halves if quick else self._functions).values())
        names = dict.fromkeys(body.name for body in bodies)
        return [*bodies, *(_guard([b for b in bodies if b.name == name]) for name in names)]


def _key(call: Call) -> str:
    """Calls with equal keys share a body."""
    if call.links:
        return repr((call.outputs, *map(_key, call.links)))
    settings = {
        name: None if name in GEOMETRY and not _is_built_in(call, name) else value
        for name, value in sorted(call.attrs.items())
        if name not in ("math", "tuning")
    }
    key = repr((call.op, call.input_types, call.output_type, call.rank, settings, call.widths))
    return key + repr(call.operand_shape) if _extends_edges(call) else key


def _suits_half(call: Call) -> bool:
    if call.links:
        return any(map(_suits_half, call.links))
    does_more = len(call.input_types) > Input.Z or "output_start" in call.attrs
    is_listed = call.op in _HALF_OPS or (call.op == schema.SPATIAL_RESIZE and does_more)
    if not is_listed or call.type != FLOAT16 or call.attrs.keys() & _WIDE_ATTRIBUTES:
        return False
    given = (index for index, kind in enumerate(call.input_types) if kind)
    if call.op in schema.EPILOGUE_OPS and _WIDE_INPUTS.intersection(given):
        return False
    names = (name for name in call.attrs if name.endswith(("activation", "activation2")))
    return all(call.attrs[name] in _HALF_ACTIVATIONS for name in names)


def _is_built_in(call: Call, attribute: str) -> bool:
    """Whether the body holds the value of this part of the geometry."""
    if attribute == "group":
        return call.op == schema.FUSED_CONV_TRANSPOSE
    pads_itself = call.pad_mode != "zeros" or bool(call.attrs.get("pad_value"))
    return _extends_edges(call) or (attribute == "pads" and pads_itself)


def _extends_edges(call: Call) -> bool:
    return call.op == schema.FUSED_CONV_TRANSPOSE and call.pad_mode != "zeros"


def _guard(overloads: list[onnx.FunctionProto]) -> onnx.FunctionProto:
    """A last function of the same name, with no overload and a body that cannot run.

    ONNX Runtime 1.26 and older ignore overloads and take the last function of a name. This makes
    them refuse the model, where they would otherwise run the wrong body.
    """
    function = max(overloads, key=lambda body: len(body.input))
    inputs = list(function.input)
    outputs = max((list(body.output) for body in overloads), key=len)
    node = helper.make_node("NeedsOnnxRuntime_1_27", inputs, outputs, domain=schema.DOMAIN)
    opsets = [*function.opset_import, helper.make_opsetid(schema.DOMAIN, schema.DOMAIN_VERSION)]
    return helper.make_function(
        schema.DOMAIN, function.name, inputs, outputs, [node], opsets, list(function.attribute)
    )


def _pool(body: Body) -> list[str]:
    op = "MaxPool" if body.attrs["mode"] == "max" else "AveragePool"
    x = body.affine(body.load(PoolInput.X), PoolInput.INPUT_SCALE, PoolInput.INPUT_SHIFT)
    if (
        body.has(PoolInput.INPUT_SCALE)
        or body.has(PoolInput.INPUT_SHIFT)
        or "input_activation" in body.attrs
    ):
        x = body.round(body.activate(x, "input_activation"))
    y = body.windowed(op, body.channels_first(x))
    return [body.place(body.channels_last(y))]


def _global_pool(body: Body) -> list[str]:
    op = "GlobalMaxPool" if body.attrs["mode"] == "max" else "GlobalAveragePool"
    return [body.store(body.channels_last(body.op(op, body.channels_first(body.load(0)))))]


def _channel_concat(body: Body) -> list[str]:
    inputs = (f"i{index}" for index in range(len(body.call.input_types)))
    return [body.op("Concat", *inputs, axis=body.call.rank - 1)]


def _channel_gather(body: Body) -> list[str]:
    """X gains a channel of zeros at each end, to which the indices outside it are clipped."""
    indices = clip(body, body.load(1), min=-1.0, max=float(body.call.operand_shape[-1]))
    shifted = body.op("Cast", body.op("Add", indices, body.floats(1.0)), to=onnx.TensorProto.INT64)
    x = body.pad_channels(body.load(0), 1, 1)
    return [body.store(body.op("Gather", x, shifted, axis=body.call.rank - 1))]


def _channel_insert(body: Body) -> list[str]:
    return [body.place(body.load(0))]


def _channel_split(body: Body) -> list[str]:
    ranges = zip(body.attrs["starts"], body.attrs["ends"], strict=True)
    return [body.slice("i0", start, end, body.call.rank - 1) for start, end in ranges]


def _spatial_resize(body: Body) -> list[str]:
    moves = body.attrs.get("layout") != "channels_first"
    x = body.channels_first(body.load(0)) if moves else body.load(0)
    modes = {name: value for name, value in body.attrs.items() if name in schema.RESIZE_MODES}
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
    y = body.apply("Add", body.channels_last(y) if moves else y, Input.Z)
    return [body.place(body.activate(y, "activation"))]


def _conv_chain(body: Body) -> list[str]:
    """Its links' bodies, one after the other."""
    passed, results = {"i0": "i0"}, {}
    for call, slot in zip(body.call.links, links.slots(len(body.call.links)), strict=True):
        inner, prefix = (
            Body(call, body.opset, body.half and _suits_half(call)),
            schema.LINK_PREFIXES[slot],
        )
        made = [prefix + name for name in _BODIES[call.op](inner)]
        names = {f"i{own}": f"i{at}" for own, at in links.positions(call.op, slot).items()}
        names |= {"": "", **passed}
        for node in inner.nodes:
            node.input[:] = [names.get(name, prefix + name) for name in node.input]
            node.output[0] = prefix + node.output[0]
            for attribute in node.attribute:
                if attribute.ref_attr_name:
                    attribute.ref_attr_name = prefix + attribute.ref_attr_name
        body.nodes += inner.nodes
        results[slot] = made[0]
        passed = dict(zip(("i0", f"i{Input.INPUT_GATE.value}"), made, strict=False))
    return [results[slot] for slot in range(body.call.outputs)]


_BODIES: dict[str, Callable[[Body], list[str]]] = {
    schema.FUSED_CONV: conv_bodies.fused_conv,
    schema.FUSED_CONV_TRANSPOSE: conv_bodies.fused_conv_transpose,
    schema.FUSED_GEMM: conv_bodies.fused_gemm,
    schema.MOBILE_CONV: conv_bodies.mobile_conv,
    schema.QUANTIZED_CONV: quantized_bodies.quantized_conv,
    schema.CONV_CHAIN: _conv_chain,
    schema.REQUANTIZE: quantized_bodies.requantize,
    schema.POINTWISE: conv_bodies.pointwise,
    schema.LAYER_NORM: norm_bodies.layer_norm,
    schema.NORM_STATISTICS: norm_bodies.norm_statistics,
    schema.FUSED_ATTENTION: attention_body.fused_attention,
    schema.POOL: _pool,
    schema.GLOBAL_POOL: _global_pool,
    schema.CHANNEL_CONCAT: _channel_concat,
    schema.CHANNEL_GATHER: _channel_gather,
    schema.CHANNEL_INSERT: _channel_insert,
    schema.CHANNEL_SPLIT: _channel_split,
    schema.SPATIAL_RESIZE: _spatial_resize,
}


def _build(call: Call, opset: int, overload: str, half: bool = False) -> onnx.FunctionProto:
    body = Body(call, opset, half)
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
