"""Fold a nearest Resize that only repeats each pixel into the Conv that reads it.

The taps that meet copies of one pixel are added up. Along an axis with a factor f, a window of k
then becomes a transposed one of k + f - 1 with stride f: for a 2x resize and a 3x3, each output
has 4 products in place of 9.
"""

from collections.abc import Sequence

import numpy as np

from onnxfuse.analysis.convs import ConvForm, match_conv
from onnxfuse.analysis.numerics import in_range
from onnxfuse.analysis.pixels.resizes import repeat_factors
from onnxfuse.ir.graph import Array, Graph, Node
from onnxfuse.passes.prepare.fold_pads import move_before

# The kernels for thinner layers take no transposed window that exceeds its stride.
_MIN_CHANNELS = 8
# The weights grow with the factor.
_MAX_FACTOR = 8


def fold_repeats(graph: Graph) -> None:
    for conv in graph.nodes:
        found = move_before(conv.inputs[0], ("Resize", "Upsample")) if conv.kind == "Conv" else None
        if found is None:
            continue
        resize, source = found
        form, factors = match_conv(conv), repeat_factors(resize, graph.version)
        if isinstance(form, ConvForm) and factors and _gains(form, factors):
            weight = _summed_taps(form.weight.array, factors)
            if in_range(weight, form.weight.dtype):
                conv.inputs[0] = source
                conv.keep_fp32 |= resize.keep_fp32
                _transpose(graph, conv, form, weight, factors)
    graph.tidy()


def _gains(form: ConvForm, factors: Sequence[int]) -> bool:
    """Whether the transposed form is exact, and has fewer products."""
    attrs, (filters, channels, *kernel) = form.attrs, form.weight.shape
    if {attrs["group"], *attrs["strides"], *attrs["dilations"]} != {1}:
        return False
    if min(filters, channels) < _MIN_CHANNELS or max(factors) > _MAX_FACTOR:
        return False
    sides = list(zip(attrs["pads"], kernel * 2, [*factors] * 2, strict=True))
    # A reflection that stays among the copies of the last pixel equals the edge.
    if attrs.get("pad_mode") == "reflect" and any(pad >= factor for pad, _, factor in sides):
        return False
    is_fewer = any(taps > 2 and factor > 1 for _, taps, factor in sides)
    return is_fewer and all(pad < taps for pad, taps, _ in sides)


def _summed_taps(weight: Array, factors: Sequence[int]) -> Array:
    """ConvTranspose's weight, [C, K, window...], in float32 until the final type is known."""
    summed = weight.astype(np.float64).swapaxes(0, 1)
    for axis, factor in enumerate(factors, 2):
        taps = np.moveaxis(np.flip(summed, axis), axis, 0)
        wider = np.zeros((len(taps) + factor - 1, *taps.shape[1:]))
        for copy in range(factor):
            with np.errstate(all="ignore"):
                wider[copy : copy + len(taps)] += taps
        summed = np.moveaxis(wider, 0, axis)
    with np.errstate(all="ignore"):
        return summed.astype(np.float32)


def _transpose(
    graph: Graph, conv: Node, form: ConvForm, weight: Array, factors: Sequence[int]
) -> None:
    sides = zip(form.weight.shape[2:] * 2, form.attrs["pads"], strict=True)
    pads = [taps - 1 - pad for taps, pad in sides]
    conv.attrs = form.attrs | {"strides": list(factors), "pads": pads}
    if "pad_mode" in conv.attrs:
        conv.attrs["pad_mode"] = "edge"
    conv.op = "ConvTranspose"
    conv.inputs[1] = graph.constant(f"{form.weight.name}_summed", weight, form.weight.dtype)
    conv.pattern = ("Resize", *conv.pattern)
