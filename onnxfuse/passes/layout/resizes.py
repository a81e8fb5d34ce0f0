"""The layout rule for Resize, and for Upsample, which it replaced."""

from collections.abc import Sequence
from typing import Any

from onnxfuse.analysis.pixels.resizes import SIZES, amounts_position, resize_modes
from onnxfuse.analysis.views import NOT_WANTED, Layout, channels_last, is_feature_map
from onnxfuse.ir.graph import Node, Shape
from onnxfuse.ir.size_vectors import sizes_of
from onnxfuse.ops import schema
from onnxfuse.report import Refusal


def resize(layout: Layout, node: Node) -> Refusal | None:
    if any(t in layout.views for t in node.inputs[1:]):
        return NOT_WANTED
    view, version = layout.view(node.inputs[0]), layout.graph.version
    index, attrs = amounts_position(node, version), resize_modes(node, version)
    if attrs is not None and _use_spatial_resize(layout, node, index, attrs):
        return None
    if not _stays_in_region(layout, node):
        return NOT_WANTED
    # The CUDA provider takes the nearest element along any axis, but interpolates only the last.
    amounts = node.input(index)
    if attrs is None or attrs["mode"] != "nearest" or amounts is None or "axes" in node.attrs:
        return Refusal("the CUDA provider has no channels-last form of this resize")
    if amounts.shape != (len(view.order),):
        return Refusal("it is not known to have one scale or size for each axis")
    node.inputs[index] = layout.select(amounts, view.order)
    node.inputs[0] = view.stored
    layout.move(node, view.order)
    return None


def _stays_in_region(layout: Layout, node: Node) -> bool:
    return node.inputs[0] in layout.views and layout.is_wanted(node)


def _use_spatial_resize(layout: Layout, node: Node, index: int, attrs: dict[str, Any]) -> bool:
    x = node.inputs[0]
    if not is_feature_map(x) or x.shape is None:
        return False
    if index == SIZES:
        amounts: Sequence[Any] | None = sizes_of(node.input(index))
    else:
        scales = node.attrs.get("scales") or node.constant(index)
        amounts = None if scales is None else tuple(scales)
    positions = _spatial_positions(node, amounts, x.shape if index == SIZES else (1, 1))
    if positions is None:
        return False
    extra = []
    if index == SIZES:
        extra.append(layout.select(node.inputs[index], positions))
    elif amounts is None or (layout.graph.version < 11 and min(amounts) < 1):
        return False  # Old opsets round up when they shrink, and down when they grow.
    else:
        attrs = attrs | {"scales": [float(amounts[position]) for position in positions]}
    output = node.outputs[0]
    if _stays_in_region(layout, node):
        order = channels_last(len(x.shape))
        x, output = layout.ordered(x, order, node), layout.result(output, order)
    else:  # As in a segmenter's last step: the layout changes while the map is still small.
        layout.restore(x, f"{node.op} {node.label!r} ends the region: {NOT_WANTED.reason}")
        attrs = attrs | {"layout": "channels_first"}
    layout.graph.add(schema.SPATIAL_RESIZE, [x, *extra], [output], attrs, [node])
    return True


def _spatial_positions(node: Node, amounts: Sequence[Any] | None, same: Shape) -> list[int] | None:
    """Where each spatial axis is in the scales or sizes, if batch and channels provably stay."""
    rank = len(node.inputs[0].shape or ())
    axes = [axis % rank for axis in node.attrs.get("axes") or range(rank)]
    if not set(range(2, rank)) <= set(axes) or (amounts is not None and len(amounts) != len(axes)):
        return None
    for position, axis in enumerate(axes):
        if axis < 2 and (amounts is None or amounts[position] != same[axis]):
            return None
    return [axes.index(axis) for axis in range(2, rank)]
