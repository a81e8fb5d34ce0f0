"""Share out the elementwise pass after a Concat among the bare convs that make its parts.

MixNet and YOLOv5's BottleneckCSP join convs first, and then normalize and activate the whole.
"""

from itertools import accumulate, pairwise

import numpy as np

from onnxfuse.analysis.chains import Affine
from onnxfuse.analysis.channel_ranges import add_slices
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.analysis.numerics import in_range, peaks, scale_filters
from onnxfuse.ir.graph import FLOAT, Constant, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

_BARE = {
    *("X", "W", "B", "strides", "dilations", "pads", "auto_pad", "group"),
    *("pad_mode", "output_padding"),
}
_VECTORS = (Input.SCALE, Input.SHIFT, Input.SLOPE, Input.SLOPE2)
_SHARED = {
    *("X", "W", "B", "Z", "scale", "shift", "slope", "slope2", "residual"),
    *("activation", "activation_params", "activation2", "activation2_params"),
}


def share_joined_epilogues(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == schema.POINTWISE and features(node) <= _SHARED and _has_whole_z(node):
            concat = node.inputs[Input.X].producer
            if concat is not None and concat.kind == schema.CHANNEL_CONCAT:
                _share(graph, concat, node)
    graph.tidy()


def _has_whole_z(pointwise: Node) -> bool:
    """Any Z must be a computed tensor with all the channels, so that each conv can read a slice."""
    x, z = pointwise.inputs[Input.X], pointwise.input(Input.Z)
    return z is None or (z.producer is not None and (z.shape or ())[-1:] == (x.shape or ())[-1:])


def _share(graph: Graph, concat: Node, pointwise: Node) -> None:
    convs = [conv for part in concat.inputs if (conv := _bare_conv(part))]
    if len(convs) < len(concat.inputs) or concat.outputs[0].sole_reader is None:
        return
    if any(node.keep_fp32 for node in (*convs, concat, pointwise)):
        return
    cuts = accumulate((weight_shape(conv)[0] for conv in convs), initial=0)
    ranges = [slice(*ends) for ends in pairwise(cuts)]
    affines = [_affine(conv, pointwise, own) for conv, own in zip(convs, ranges, strict=True)]
    if not all(_fits(graph, conv, affine) for conv, affine in zip(convs, affines, strict=True)):
        return
    residuals = _slices(graph, pointwise.input(Input.Z), ranges)
    for index, (conv, affine) in enumerate(zip(convs, affines, strict=True)):
        _fold(graph, conv, affine)
        for place in _VECTORS:
            if (values := pointwise.constant(place)) is not None:
                name = f"{conv.name}_{place.name.lower()}"
                conv.set_input(place, graph.constant(name, values[ranges[index]], FLOAT))
        if residuals:
            conv.set_input(Input.Z, residuals[index])
        conv.attrs |= pointwise.attrs
        conv.pattern += pointwise.pattern
        part = _like(graph, conv.outputs[0], ranges[index], pointwise.outputs[0])
        concat.inputs[index] = conv.outputs[0] = part
    result = pointwise.outputs[0]
    graph.remove(pointwise)
    concat.outputs[0] = result


def _bare_conv(part: Tensor) -> Node | None:
    conv = part.producer
    is_conv = conv is not None and conv.kind in schema.CONV_OPS and features(conv) <= _BARE
    return conv if is_conv and part.sole_reader else None


def _affine(conv: Node, pointwise: Node, channels: slice) -> Affine:
    """The conv's bias, and then its share of the Pointwise node's scale and shift."""
    zeros = np.zeros(channels.stop - channels.start)
    bias, scale, shift = conv.constant(Input.B), *map(pointwise.constant, (Input.W, Input.B))
    own = Affine(zeros + 1, zeros if bias is None else zeros + bias)
    return own.then(
        Affine(
            zeros + (1 if scale is None else scale[channels]),
            zeros + (0 if shift is None else shift[channels]),
        )
    )


def _fits(graph: Graph, conv: Node, affine: Affine) -> bool:
    weight = conv.inputs[Input.W]
    assert isinstance(weight, Constant)
    scaled = peaks(weight.array) * affine.scale
    types = (weight.dtype, graph.context.target_type or weight.dtype)
    return affine.fits and all(in_range(scaled, dtype) for dtype in types)


def _fold(graph: Graph, conv: Node, affine: Affine) -> None:
    weight = conv.inputs[Input.W]
    assert isinstance(weight, Constant)
    if affine.scales:
        conv.inputs[Input.W] = scale_filters(graph, f"{conv.name}_weight", weight, affine.scale)
    conv.set_input(Input.B, graph.constant(f"{conv.name}_bias", affine.shift, FLOAT))


def _slices(graph: Graph, z: Tensor | None, ranges: list[slice]) -> list[Variable]:
    if z is None:
        return []
    slices = [_like(graph, z, channels, z) for channels in ranges]
    add_slices(graph, z, slices, (each.stop - each.start for each in ranges))
    return slices


def _like(graph: Graph, named: Tensor, channels: slice, whole: Tensor) -> Variable:
    """A new tensor for these channels of the whole."""
    shape = (*(whole.shape or ())[:-1], channels.stop - channels.start)
    part = graph.variable(f"{named.name}_part", whole.dtype, shape)
    part.in_region = True
    return part
