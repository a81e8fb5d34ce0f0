"""Read a Resize, or an Upsample, which it replaced."""

from collections.abc import Sequence
from typing import Any

from onnxfuse.analysis.sizes import Size, traced
from onnxfuse.ir.graph import Node, Tensor

SIZES = 3
_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# From here on, float32 cannot tell a position from the one halfway to the next.
_MAX_EXACT_POSITION = 1 << 23


def amounts_position(node: Node, version: int) -> int:
    """The input that holds the scales or the sizes."""
    return 1 if version < 11 else SIZES if _is_given(node.input(SIZES)) else 2


def _is_given(tensor: Tensor | None) -> bool:
    """Exporters fill an unused input with an empty tensor."""
    return tensor is not None and tensor.shape != (0,)


def resize_modes(node: Node, version: int) -> dict[str, Any] | None:
    """The attributes of the equivalent SpatialResize, if it has these modes."""
    is_old, mode = version < 11, node.attrs.get("mode", "nearest")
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


def repeat_factors(node: Node, version: int) -> tuple[int, ...] | None:
    """A factor for each spatial axis, if output position p is input position p // factor."""
    modes, shape = resize_modes(node, version), node.inputs[0].shape
    if modes is None or modes["mode"] != "nearest" or shape is None:
        return None
    axes = [axis % len(shape) for axis in node.attrs.get("axes") or range(len(shape))]
    index = amounts_position(node, version)
    amounts: Sequence[Size | None] | None = traced(node.input(index))
    if "scales" in node.attrs:
        amounts = [Size.of(int(s)) if s.is_integer() else None for s in node.attrs["scales"]]
    if amounts is None or len(amounts) != len(axes):
        return None
    factors = [1] * len(shape)
    for axis, amount in zip(axes, amounts, strict=True):
        ratio = amount and (amount.over(Size.of(shape[axis])) if index == SIZES else amount)
        factors[axis] = (ratio and ratio.number) or 0
    pairs = zip(shape, factors, strict=True)
    is_huge = any(isinstance(size, int) and size * f > _MAX_EXACT_POSITION for size, f in pairs)
    if factors[:2] != [1, 1] or min(factors) < 1 or is_huge or not _repeats(modes, max(factors)):
        return None
    return tuple(factors[2:])


def _repeats(modes: dict[str, Any], factor: int) -> bool:
    coordinates, rounding = modes["coordinate_transformation_mode"], modes["nearest_mode"]
    if coordinates == "asymmetric":  # The copies of pixel i lie at i, i + 1 / factor, ...
        return bool(rounding == "floor" or (rounding == "round_prefer_floor" and factor == 2))
    # They lie around i, less than half a pixel away.
    return bool(coordinates.endswith("half_pixel") and rounding.startswith("round"))
