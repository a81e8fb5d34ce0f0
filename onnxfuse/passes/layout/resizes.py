"""The layout rule for Resize, and for Upsample, which it replaced."""

from collections.abc import Sequence
from typing import Any

from onnxfuse.analysis.views import NOT_WANTED, Layout, channels_last, is_feature_map
from onnxfuse.ir.graph import Node, Shape, Tensor
from onnxfuse.ir.size_vectors import sizes_of
from onnxfuse.ops import schema
from onnxfuse.report import Refusal

_SIZES = 3
_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def resize(layout: Layout, node: Node) -> Refusal | None:
    if not layout.is_wanted(node) or any(t in layout.views for t in node.inputs[1:]):
        return NOT_WANTED
    view, is_old = layout.view(node.inputs[0]), layout.graph.version < 11
    index = 1 if is_old else _SIZES if _is_given(node.input(_SIZES)) else 2
    attrs = _modes(node, is_old)
    if attrs is not None and _use_spatial_resize(layout, node, index, attrs):
        return None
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


def _use_spatial_resize(layout: Layout, node: Node, index: int, attrs: dict[str, Any]) -> bool:
    x = node.inputs[0]
    if not is_feature_map(x) or x.shape is None or len(x.shape) > 4:
        return False
    if index == _SIZES:
        amounts: Sequence[Any] | None = sizes_of(node.input(index))
    else:
        scales = node.attrs.get("scales") or node.constant(index)
        amounts = None if scales is None else tuple(scales)
    positions = _spatial_positions(node, amounts, x.shape if index == _SIZES else (1, 1))
    if positions is None:
        return False
    extra = []
    if index == _SIZES:
        extra.append(layout.select(node.inputs[index], positions))
    elif amounts is None or (layout.graph.version < 11 and min(amounts) < 1):
        return False  # Old opsets round up when they shrink, and down when they grow.
    else:
        attrs = attrs | {"scales": [float(amounts[position]) for position in positions]}
    order = channels_last(len(x.shape))
    inputs = [layout.ordered(x, order, node), *extra]
    output = layout.result(node.outputs[0], order)
    layout.graph.add(schema.SPATIAL_RESIZE, inputs, [output], attrs, [node])
    return True


def _is_given(tensor: Tensor | None) -> bool:
    """Exporters fill an unused input with an empty tensor."""
    return tensor is not None and tensor.shape != (0,)


def _modes(node: Node, is_old: bool) -> dict[str, Any] | None:
    """The attributes of the equivalent SpatialResize, if it has these modes."""
    mode = node.attrs.get("mode", "nearest")
    coordinates = node.attrs.get(
        "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"
    )
    nearest = node.attrs.get("nearest_mode", "floor" if is_old else "round_prefer_floor")
    supported = (
        mode in ("nearest", "linear")
        and coordinates in _COORDINATE_MODES
        and nearest in _NEAREST_MODES
        and not node.attrs.get("antialias")
        and not node.attrs.get("exclude_outside")
        and node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    )
    attrs = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": nearest}
    return attrs if supported else None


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
