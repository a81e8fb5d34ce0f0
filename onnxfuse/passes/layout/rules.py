"""How each op reads a tensor whose axes are stored in another order.

A rule either rewrites its node and returns None, or changes nothing and returns a Refusal.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfuse.analysis.convs import FUSED_OP, channels_last_weight, match_conv
from onnxfuse.analysis.numerics import batch_norm_affine
from onnxfuse.analysis.op_kinds import ELEMENTWISE
from onnxfuse.analysis.views import (
    NOT_WANTED,
    Layout,
    Order,
    View,
    channels_last,
    has_pixels,
    inverse,
    is_feature_map,
    unchanged,
)
from onnxfuse.ir.graph import FLOAT, INT64, Constant, Node, Shape, Tensor
from onnxfuse.ir.reshaping import add_with_axes
from onnxfuse.ops import schema
from onnxfuse.passes.layout import norms, reshapes, resizes, shuffles, sums
from onnxfuse.report import Refusal

Rule = Callable[[Layout, Node], Refusal | None]

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_POOL_MODES = {"MaxPool": "max", "AveragePool": "average"}
_GLOBAL_MODES = {
    "GlobalMaxPool": "max",
    "GlobalAveragePool": "average",
    "ReduceMax": "max",
    "ReduceMean": "average",
}
_NOT_A_FEATURE_MAP = Refusal("its input is not a float tensor with 1 to 3 spatial axes")


def _conv(layout: Layout, node: Node) -> Refusal | None:
    form = match_conv(node)
    if isinstance(form, Refusal):
        return form
    graph, x = layout.graph, node.inputs[0]
    order = layout.view(x).order
    # A per-pixel conv takes its pixels in any order, but only its first axis may be empty.
    batch = (x.shape or ())[0]
    may_move_batch = order[0] == 0 or (isinstance(batch, int) and batch > 0)
    if not (form.is_per_pixel and order[-1] == 1 and may_move_batch):
        order = channels_last(len(order))
    key = (form.weight, node.op, form.attrs["group"])
    if key not in layout.weights:
        values = channels_last_weight(node.op, form.weight.array, form.attrs["group"])
        name = f"{form.weight.name}_channels_last"
        layout.weights[key] = graph.constant(name, values, form.weight.dtype)
    inputs = [layout.ordered(x, order, node), layout.weights[key]]
    if form.bias is not None:
        inputs.append(graph.constant(form.bias.name, form.bias.array.astype(np.float32)))
    output = layout.result(node.outputs[0], order)
    graph.add(FUSED_OP[node.op], inputs, [output], form.attrs, [node])
    return None


def _transpose(layout: Layout, node: Node) -> Refusal | None:
    """Only note the new order. Two opposite Transposes then leave nothing behind."""
    x, y = node.inputs[0], node.outputs[0]
    rank = len(y.shape or ())
    perm = tuple(node.attrs.get("perm") or reversed(range(rank)))
    if x.shape is None or sorted(perm) != list(range(len(x.shape))):
        return Refusal("its permutation does not fit its input")
    if x not in layout.views:
        to_channels_first = rank > 2 and inverse(perm) == channels_last(rank)
        feeds_conv = any(reader.kind in FUSED_OP for reader in y.readers)
        gains = y in layout.wanted or {reader.kind for reader in y.readers} == {"Shape"}
        if isinstance(x, Constant) or not (feeds_conv or (to_channels_first and gains)):
            return NOT_WANTED
    view = layout.view(x)
    order = tuple(perm.index(axis) for axis in view.order)
    layout.graph.remove(node)
    if order != unchanged(rank):
        layout.views[y] = View(view.stored, order)
        view.stored.in_region |= order == channels_last(rank)
        return None
    layout.graph.redirect(y, view.stored)
    if y.original and not (view.stored.original or view.stored.origin):
        view.stored.origin = schema.TensorOrigin(y.name)
    if y in layout.wanted:
        layout.wanted.add(view.stored)
    if y.is_output:
        layout.graph.add("Identity", [view.stored], [y])
    return None


def _elementwise(layout: Layout, node: Node) -> Refusal | None:
    rank = len(node.outputs[0].shape or ())
    operands = {i: t for i, t in enumerate(node.inputs) if t.name}
    leaders = [t for t in operands.values() if t in layout.views and len(t.shape or ()) == rank]
    if not leaders or any(tensor.shape is None for tensor in operands.values()):
        return Refusal("another operand has a higher or unknown rank")
    leader = max(leaders, key=lambda tensor: sum(dim != 1 for dim in tensor.shape or ()))
    order = layout.views[leader].order
    # Past the last conv, go on only while the node could still join an epilogue.
    if not layout.is_wanted(node) and (order[-1] != 1 or all(t.producer for t in leaders)):
        return NOT_WANTED
    if not layout.is_wanted(node) and shuffles.ends_at(layout, node):
        return NOT_WANTED
    for index, tensor in operands.items():
        is_scalar = set(tensor.shape or ()) <= {1} and len(tensor.shape or ()) < rank
        is_residual = node.op in ("Add", "Mul") and not isinstance(tensor, Constant)
        if is_scalar and not is_residual and tensor not in layout.views:
            continue
        node.inputs[index] = layout.ordered(_with_rank(layout, tensor, rank), order, node)
    layout.move(node, order)
    return None


def _with_rank(layout: Layout, tensor: Tensor, rank: int) -> Tensor:
    """Add the leading axes that broadcasting implies."""
    assert tensor.shape is not None
    graph, missing = layout.graph, rank - len(tensor.shape)
    if not missing:
        return tensor
    shape = (*[1] * missing, *tensor.shape)
    if isinstance(tensor, Constant):
        return graph.constant(tensor.name, tensor.array.reshape(*[1] * missing, *tensor.shape))
    layout.restore(tensor, f"{tensor.name!r} is broadcast to a higher rank")
    lifted = graph.variable(f"{tensor.name}_lifted", tensor.dtype, shape)
    add_with_axes(graph, "Unsqueeze", tensor, list(range(missing)), lifted)
    return lifted


def _replace(
    layout: Layout, node: Node, op: str, order: Order, attrs: dict[str, Any], *extra: Tensor
) -> None:
    """Replace a node by one of ours that reads its first input, and writes, in `order`."""
    x = layout.ordered(node.inputs[0], order, node)
    outputs = [layout.result(tensor, order) for tensor in node.outputs if tensor.name]
    layout.graph.add(op, [x, *extra], outputs, attrs, [node])


def _batch_norm(layout: Layout, node: Node) -> Refusal | None:
    affine, x = batch_norm_affine(node), node.inputs[0]
    if affine is None:
        return Refusal("it is in training mode, or its statistics are not finite constants")
    if not is_feature_map(x):
        return _NOT_A_FEATURE_MAP
    order = layout.view(x).order
    order = order if order[-1] == 1 else channels_last(len(order))
    vectors = (layout.graph.constant(f"{node.label}_affine", values, FLOAT) for values in affine)
    _replace(layout, node, schema.POINTWISE, order, {}, *vectors)
    return None


def _pool(layout: Layout, node: Node) -> Refusal | None:
    if not is_feature_map(node.inputs[0]):
        return _NOT_A_FEATURE_MAP
    if any(tensor.readers or tensor.is_output for tensor in node.outputs[1:]):
        return Refusal("its indices are used")
    attrs = {k: v for k, v in node.attrs.items() if v and k in schema.ATTRIBUTES[schema.POOL]}
    auto_pad = attrs.pop("auto_pad", "NOTSET")
    dilated = any(dilation != 1 for dilation in attrs.get("dilations", ()))
    if auto_pad != "NOTSET":
        if (
            attrs.get("ceil_mode")
            or any(attrs.pop("pads", ()))
            or (dilated and auto_pad != "VALID")
        ):
            return Refusal("runtimes disagree on auto_pad with ceil_mode, pads or dilations")
        if auto_pad != "VALID":
            if any(
                s > k for s, k in zip(attrs.get("strides", ()), attrs["kernel_shape"], strict=False)
            ):
                return Refusal("runtimes disagree on SAME padding with a stride above the kernel")
            attrs["auto_pad"] = auto_pad
    if layout.graph.version < 19 and _counts_an_overhang(attrs, node.inputs[0].shape or ()):
        attrs["count_overhang"] = 1
    node.outputs = node.outputs[:1]
    order = channels_last(len(attrs["kernel_shape"]) + 2)
    _replace(layout, node, schema.POOL, order, attrs | {"mode": _POOL_MODES[node.op]})
    return None


def _counts_an_overhang(attrs: dict[str, Any], shape: Shape) -> bool:
    """Whether an average may count taps past its padding, as ONNX Runtime's does before opset 19.

    A window that is larger than the padded input by less than a stride still gives one output.
    """
    if not attrs.get("count_include_pad") or attrs.keys() & {"ceil_mode", "auto_pad"}:
        return False
    rank = len(attrs["kernel_shape"])
    strides, pads = attrs.get("strides", [1] * rank), attrs.get("pads", [0] * 2 * rank)
    return any(
        stride > 1 and (size if isinstance(size, int) else 1) + sum(pads[axis::rank]) < taps
        for axis, (size, taps, stride) in enumerate(
            zip(shape[2:], attrs["kernel_shape"], strides, strict=False)
        )
    )


def _keeps_axes(node: Node) -> bool:
    return bool(node.attrs.get("keepdims", 1) == 1)


def _global_pool(layout: Layout, node: Node) -> Refusal | None:
    x, y = node.inputs[0], node.outputs[0]
    if not is_feature_map(x) or x.shape is None:
        return _NOT_A_FEATURE_MAP
    graph, order = layout.graph, channels_last(len(x.shape))
    attrs = {"mode": _GLOBAL_MODES[node.op]}
    if _keeps_axes(node):
        _replace(layout, node, schema.GLOBAL_POOL, order, attrs)
        return None
    shape = (x.shape[0], *[1] * (len(order) - 2), x.shape[1])
    pooled = graph.variable(f"{y.name}_pooled", x.dtype, shape)
    graph.add(schema.GLOBAL_POOL, [layout.ordered(x, order, node)], [pooled], attrs, [node])
    graph.add("Flatten", [pooled], [y])
    pooled.in_region = y.in_region = True
    return None


def _reduce(layout: Layout, node: Node) -> Refusal | None:
    x = node.inputs[0]
    view = layout.view(x)
    rank = len(view.order)
    is_arg = node.op.startswith("Arg")
    given = [node.attrs.get("axis", 0)] if is_arg else node.ints("axes", 1)
    if not given or x not in layout.views:
        return Refusal("its axes are not given as constants")
    axes = sorted({axis % rank for axis in given})
    is_spatial = axes == list(range(2, rank)) and view.order == channels_last(rank)
    if node.op in _GLOBAL_MODES and is_spatial and has_pixels(layout.graph, view.stored):
        return _global_pool(layout, node)
    stored_axes = sorted(view.order.index(axis) for axis in axes)
    if is_arg:
        node.attrs["axis"] = stored_axes[0]
    else:
        sums.set_axes(layout.graph, node, stored_axes)
    node.inputs[0] = view.stored
    kept = [axis for axis in range(rank) if _keeps_axes(node) or axis not in axes]
    layout.move(node, tuple(kept.index(axis) for axis in view.order if axis in kept))
    return None


def _softmax(layout: Layout, node: Node) -> Refusal | None:
    view = layout.view(node.inputs[0])
    last = len(view.order) - 1
    flattens = layout.graph.version < 13  # It then spans every axis from `axis` on.
    axis = node.attrs.get("axis", 1 if flattens else -1) % len(view.order)
    if view.order[-1] != axis or (flattens and axis != last):
        return Refusal("it does not run along the innermost axis")
    node.attrs["axis"] = last
    node.inputs[0] = view.stored
    layout.move(node, view.order)
    return None


def _concat(layout: Layout, node: Node) -> Refusal | None:
    if any(tensor.shape is None for tensor in node.inputs):
        return Refusal("the rank of an input is unknown")
    order = next(layout.views[t].order for t in node.inputs if t in layout.views)
    if not layout.is_wanted(node) and any(t.producer or t not in layout.views for t in node.inputs):
        return NOT_WANTED
    axis = order.index(node.attrs["axis"] % len(order))
    inputs = [layout.ordered(tensor, order, node) for tensor in node.inputs]
    empty = any(tensor.shape and tensor.shape[-1] == 0 for tensor in inputs)
    if axis == len(order) - 1 and is_feature_map(inputs[0]) and not empty:
        _replace(layout, node, schema.CHANNEL_CONCAT, order, {}, *inputs[1:])
    else:
        node.attrs["axis"] = axis
        node.inputs = inputs
        layout.move(node, order)
    return None


def _split(layout: Layout, node: Node) -> Refusal | None:
    if not layout.is_wanted(node) or node.inputs[0] not in layout.views:
        return NOT_WANTED
    view = layout.view(node.inputs[0])
    axis = node.attrs.get("axis", 0) % len(view.order)
    sizes = [tensor.shape[axis] if tensor.shape else 0 for tensor in node.outputs]
    widths = [size for size in sizes if isinstance(size, int) and size > 0]
    if axis == view.order[-1] and is_feature_map(view.stored) and widths == sizes:
        ends = np.cumsum(widths).tolist()
        attrs = {"starts": [0, *ends[:-1]], "ends": ends}
        _replace(layout, node, schema.CHANNEL_SPLIT, view.order, attrs)
    else:
        node.attrs["axis"] = view.order.index(axis)
        node.inputs[0] = view.stored
        layout.move(node, view.order)
    return None


def _slice(layout: Layout, node: Node) -> Refusal | None:
    if not layout.is_wanted(node) or node.inputs[0] not in layout.views:
        return NOT_WANTED
    view = layout.view(node.inputs[0])
    starts, ends = node.ints("starts", 1), node.ints("ends", 2)
    given = node.ints("axes", 3, range(len(starts or ())))
    if not given:
        return Refusal("its axes are not constant")
    axes = [view.order.index(axis % len(view.order)) for axis in given]
    channels = view.stored.shape[-1] if view.stored.shape else None
    on_channels = axes == [len(view.order) - 1] and node.ints("steps", 4, [1]) == [1]
    if on_channels and starts and ends and isinstance(channels, int):
        start, end, _ = slice(starts[0], ends[0]).indices(channels)
        if start < end and is_feature_map(view.stored):
            attrs = {"starts": [start], "ends": [end]}
            _replace(layout, node, schema.CHANNEL_SPLIT, view.order, attrs)
            return None
    if len(node.inputs) == 1:
        node.attrs["axes"] = axes
    else:  # The axes must have the type of the bounds.
        name = f"{node.label}_axes"
        node.set_input(3, layout.graph.constant(name, np.array(axes), node.inputs[1].dtype))
    node.inputs[0] = view.stored
    layout.move(node, view.order)
    return None


def _pad(layout: Layout, node: Node) -> Refusal | None:
    if not layout.is_wanted(node) or any(t in layout.views for t in node.inputs[1:]):
        return NOT_WANTED
    view = layout.view(node.inputs[0])
    rank = len(view.order)
    positions = [*view.order, *(axis + rank for axis in view.order)]
    if node.input(3) is not None:
        return Refusal("its amounts do not fit its axes")
    if "pads" in node.attrs:
        node.attrs["pads"] = [node.attrs["pads"][position] for position in positions]
    else:
        node.inputs[1] = layout.select(node.inputs[1], positions)
    node.inputs[0] = view.stored
    layout.move(node, view.order)
    return None


def _repeat(layout: Layout, node: Node) -> Refusal | None:
    """Expand and Tile, whose second input has one entry per axis."""
    view = layout.view(node.inputs[0])
    if not layout.is_wanted(node) or node.inputs[1].shape != (len(view.order),):
        return NOT_WANTED
    node.inputs = [view.stored, layout.select(node.inputs[1], view.order)]
    layout.move(node, view.order)
    return None


def _reshape(layout: Layout, node: Node) -> Refusal | None:
    is_shuffle = shuffles.shuffle(layout, node) is None
    return None if is_shuffle else reshapes.reshape(layout, node)


def _shape(layout: Layout, node: Node) -> Refusal | None:
    """Report the original order."""
    graph, view, y = layout.graph, layout.view(node.inputs[0]), node.outputs[0]
    positions = inverse(view.order)[node.attrs.pop("start", 0) : node.attrs.pop("end", None)]
    stored_shape = graph.variable(f"{y.name}_stored", INT64, [len(view.order)])
    node.inputs[0], node.outputs[0] = view.stored, stored_shape
    graph.add("Gather", [stored_shape, graph.ints(f"{y.name}_order", positions)], [y])
    return None


RULES: dict[str, Rule] = {
    **dict.fromkeys(FUSED_OP, _conv),
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_POOL_MODES, _pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(("ArgMax", "ArgMin", *(f"Reduce{name}" for name in _REDUCTIONS)), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Expand", "Tile"), _repeat),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), shuffles.shuffle),
    **dict.fromkeys(("Resize", "Upsample"), resizes.resize),
    norms.GATHERED_NORM: norms.place_norm,
    "BatchNormalization": _batch_norm,
    "Concat": _concat,
    "Pad": _pad,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
# Ops that gain from a permuted input, so that it is worth carrying the layout to them.
SINKS = frozenset((*FUSED_OP, *_POOL_MODES, *_GLOBAL_MODES, norms.GATHERED_NORM, "Transpose"))
