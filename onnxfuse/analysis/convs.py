"""Read a Conv or ConvTranspose node as the attributes and weight of its fused form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxfuse.ir.graph import FLOAT_TYPES, Array, Constant, Dim, Node
from onnxfuse.ops import schema
from onnxfuse.report import Refusal

FUSED_OP = {"Conv": schema.FUSED_CONV, "ConvTranspose": schema.FUSED_CONV_TRANSPOSE}
QUANTIZED_CONVS = ("ConvInteger", "QLinearConv")
STEM_CHANNELS = 4
_FEWEST_WITH_SHORTCUT = 33


@dataclass(frozen=True)
class ConvForm:
    weight: Constant
    bias: Constant | None
    #: Attributes of the fused node, with padding explicit wherever the sizes allow it.
    attrs: dict[str, Any]

    @property
    def is_per_pixel(self) -> bool:
        """Whether each output position depends only on the input at that position."""
        sizes = {*self.weight.shape[2:], *self.attrs["strides"]}
        return sizes == {1} and not any(self.attrs["pads"])


def match_conv(node: Node) -> ConvForm | Refusal:
    if node.opaque:
        return Refusal(node.reason or "it is not a standard op")
    x, weight, bias = node.inputs[0], node.inputs[1], node.input(2)
    if any(t.producer and t.producer.op == "DequantizeLinear" for t in node.inputs):
        return Refusal("it is quantized in a way that has no float form here")
    if weight.dtype not in FLOAT_TYPES:
        return Refusal(f"its type is {onnx.TensorProto.DataType.Name(weight.dtype).lower()}")
    if not isinstance(weight, Constant):
        folds = weight.producer is not None and weight.producer.kind and weight.producer.reason
        return Refusal(f"its weights are {folds or 'not constant'}")
    if bias is not None and not isinstance(bias, Constant):
        return Refusal("its bias is not constant")
    rank = len(weight.shape)
    if not 3 <= rank <= 5:
        return Refusal(f"it has {rank - 2} spatial axes, and 1 to 3 are supported")
    if x.shape is None or len(x.shape) != rank or node.outputs[0].shape is None:
        return Refusal("its input does not have the rank of its weights")
    if 0 in x.shape[2:]:
        return Refusal("a spatial axis of its input is empty")
    attrs = _geometry(node, weight.shape[2:], x.shape[2:])
    if isinstance(attrs, Refusal):
        return attrs
    group = attrs["group"]
    channels, filters = weight.shape[1] * group, weight.shape[0]
    if node.op == "ConvTranspose":
        channels, filters = filters, channels
    if group < 1 or weight.shape[0] % group or 0 in weight.shape or x.shape[1] != channels:
        return Refusal(f"weights {list(weight.shape)} in {group} groups do not fit its input")
    if bias is not None and bias.shape != (filters,):
        return Refusal(f"its bias has shape {list(bias.shape)}, not [{filters}]")
    return ConvForm(weight, bias, attrs)


def is_stem(fused: Node) -> bool:
    weight = fused.inputs[schema.Input.W].shape
    assert weight is not None
    return bool(int(weight[-1]) * fused.attrs["group"] <= STEM_CHANNELS)


def regroups_input(fused: Node) -> bool:
    """Whether a fused conv copies its input into another arrangement before it multiplies."""
    return is_stem(fused) or "input_layout" in fused.attrs


def channels_last_weight(op: str, weight: Array, group: int) -> Array:
    """Return [K, kernel..., C / group].

    Conv stores [K, C / group, kernel...], and ConvTranspose [C, K / group, kernel...].
    """
    if op == "ConvTranspose":
        by_group = weight.reshape(group, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = by_group.reshape(-1, *by_group.shape[2:])
    return np.ascontiguousarray(np.moveaxis(weight, 1, -1))


def _geometry(
    node: Node, kernel: tuple[int, ...], sizes: tuple[Dim, ...]
) -> dict[str, Any] | Refusal:
    axes = len(kernel)
    attrs: dict[str, Any] = {
        "strides": node.attrs.get("strides") or [1] * axes,
        "dilations": node.attrs.get("dilations") or [1] * axes,
        "pads": node.attrs.get("pads") or [0] * 2 * axes,
        "group": node.attrs.get("group", 1),
    }
    if "pad_mode" in node.attrs:  # Not ONNX's: it is from a Pad that was folded.
        attrs["pad_mode"] = node.attrs["pad_mode"]
    extra = node.attrs.get("output_padding") or [0] * axes
    auto_pad = node.attrs.get("auto_pad") or "NOTSET"
    lengths = {len(attrs["strides"]), len(attrs["dilations"]), len(attrs["pads"]) / 2, len(extra)}
    if (
        lengths != {axes}
        or min(*attrs["strides"], *attrs["dilations"]) < 1
        or min(*attrs["pads"], *extra) < 0
        or tuple(node.attrs.get("kernel_shape") or kernel) != kernel
        or auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        or (auto_pad != "NOTSET" and any(attrs["pads"]))
    ):
        return Refusal("its strides, dilations, padding or kernel shape are not valid")
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, attrs["dilations"], strict=True)]
    if node.op == "ConvTranspose":
        totals = _transposed_padding(node, attrs["strides"], extents, extra, sizes)
        if isinstance(totals, Refusal):
            return totals
        if totals is not None and auto_pad == "NOTSET":
            # One element more than the taps reach goes at the end. Runtimes disagree on more.
            extra = [more + (total == -1) for more, total in zip(extra, totals, strict=True)]
            totals = [0 if total == -1 else total for total in totals]
        if min(totals or [0]) < 0:
            return Refusal("its output size needs negative padding")
        if any(more >= stride for more, stride in zip(extra, attrs["strides"], strict=True)):
            return Refusal("its output_padding is not smaller than its stride")
        attrs["output_padding"] = extra
    elif auto_pad.startswith("SAME"):
        if any(map(_has_spare_input, attrs["strides"], extents, sizes)):
            return Refusal("its SAME padding may be negative, which runtimes treat differently")
        totals = _same_padding(attrs["strides"], extents, sizes)
        if totals is None:
            del attrs["pads"]
            return attrs | {"auto_pad": auto_pad}
    else:
        totals = None
    if totals is not None:
        smaller, larger = [t // 2 for t in totals], [t - t // 2 for t in totals]
        attrs["pads"] = smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller
    return attrs


def _has_spare_input(stride: int, extent: int, size: Dim) -> bool:
    """Whether two or more inputs may lie past the last window. ONNX Runtime may shift it then."""
    return (size % stride or stride if isinstance(size, int) else stride) - extent > 1


def _same_padding(
    strides: list[int], extents: list[int], sizes: tuple[Dim, ...]
) -> list[int] | None:
    """The total padding of each axis, or None if it depends on a size that is not known."""
    totals = []
    for stride, extent, size in zip(strides, extents, sizes, strict=True):
        if isinstance(size, int):
            totals.append(max(0, extent - (size % stride or stride)))
        elif stride == 1 or extent == 1:
            totals.append(extent - 1)
        else:
            return None
    return totals


def _transposed_padding(
    node: Node, strides: list[int], extents: list[int], extra: list[int], sizes: tuple[Dim, ...]
) -> list[int] | Refusal | None:
    """The total padding that `output_shape` or SAME implies, or None if the node has neither."""
    # The unpadded output has `size * stride + surplus` elements.
    surplus = [e + p - s for e, p, s in zip(extents, extra, strides, strict=True)]
    if wanted := node.attrs.get("output_shape"):
        known = [size for size in sizes if isinstance(size, int)]
        if not len(known) == len(sizes) == len(wanted):
            return Refusal("its output_shape needs a fixed input size; freeze the input's shape")
        rows = zip(known, strides, surplus, wanted, strict=True)
        return [size * stride + more - out for size, stride, more, out in rows]
    return surplus if node.attrs.get("auto_pad", "").startswith("SAME") else None


def takes_byte_shortcut(shape: Sequence[int]) -> bool:
    """For a dense conv's weights. Either family's GEMM needs 2-D tiles of 64 filters or more."""
    filters, *kernel, channels = shape
    return len(kernel) == 2 and min(filters, channels) >= _FEWEST_WITH_SHORTCUT
