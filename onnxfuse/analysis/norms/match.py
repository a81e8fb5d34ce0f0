"""Recognise a group or instance norm, from the node that first takes its input's statistics."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxfuse.analysis.norms.axes import RESHAPES
from onnxfuse.analysis.norms.trace import Trace, reduction_of
from onnxfuse.analysis.numerics import in_range
from onnxfuse.analysis.views import is_feature_map
from onnxfuse.ir.graph import FLOAT, Array, Node, Tensor
from onnxfuse.ir.shapes import volume
from onnxfuse.report import Refusal

#: The ops that are such a norm whatever surrounds them.
GROUP_NORM_OPS = ("InstanceNormalization", "GroupNormalization")
# The reshapes and casts that may lie between a norm's input and its statistics.
_MAX_WRAPPERS = 4


@dataclass(frozen=True)
class Norm:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over each group of each sample."""

    x: Tensor
    #: Where the channels are: 1, or the last axis.
    axis: int
    group_channels: int
    epsilon: float
    scale: Array
    bias: Array
    #: The nodes that compute it, which others may read too. The last one gives the result.
    nodes: tuple[Node, ...]


def match_norm(first: Node, axes: Mapping[Tensor, int], version: int) -> Norm | Refusal | None:
    """The norm that a reduction or a norm op belongs to, if `axes` has its channels.

    None means that the node does not look like part of a norm.
    """
    refusal, sources = None, list(_sources(reduction_of(first)[0]))
    for x in sources:
        last = len(x.shape or ()) - 1
        for axis in (axis for axis in (1, last) if axes.get(x, axis) == axis):
            if not (groups := _groups(first, x, axis)):
                continue
            trace = Trace(x, axis, groups, version)
            found = _longest(trace, first, x, axis, groups)
            if isinstance(found, Norm):
                if axis in (axes.get(x), axes.get(found.nodes[-1].outputs[0])):
                    return found
            elif x in axes:
                refusal = refusal or found
    if refusal is None and first.op in GROUP_NORM_OPS:
        is_near = any(x in axes for x in sources)
        return Refusal(
            "it does not take a fixed number of whole channels of each sample"
            if is_near
            else "no fused convolution is next to it"
        )
    return refusal


def _sources(tensor: Tensor) -> Iterator[Tensor]:
    """The feature maps that a tensor is a reshape or a cast of, the earliest first, and itself."""
    chain = [tensor]
    while len(chain) <= _MAX_WRAPPERS and (node := chain[-1].producer):
        if node.kind not in (*RESHAPES, "Cast"):
            break
        chain.append(node.inputs[0])
    return filter(is_feature_map, reversed(chain))


def _groups(first: Node, x: Tensor, axis: int) -> int:
    """How many groups of x's channels the node's statistics would be for, or 0."""
    reduced, axes = reduction_of(first)
    shape = reduced.shape
    if not shape or not x.shape or not axes or 0 in x.shape:
        return 0
    if first.op == "GroupNormalization":
        groups = first.attrs["num_groups"]
    else:
        count, symbols = volume([size for i, size in enumerate(shape) if i not in axes])
        samples, sample_symbols = volume(x.shape[:1])
        groups = count // samples if symbols == sample_symbols else 0
    channels = x.shape[axis]
    if not isinstance(channels, int) or groups < 1 or channels % groups:
        return 0
    is_one_position = volume(x.shape[1:]) == volume([channels])
    is_layer_norm = is_one_position and groups == 1 and first.op not in GROUP_NORM_OPS
    return 0 if is_layer_norm else int(groups)


def _longest(trace: Trace, first: Node, x: Tensor, axis: int, groups: int) -> Norm | Refusal | None:
    """The first result that is x normalized, with as much after it as nothing else reads."""
    channels = int((x.shape or ())[axis])
    best: Norm | None = None
    refusal = trace.refusal
    for node in trace.nodes:
        y = node.outputs[0]
        polynomial = trace.polynomial(y)
        affine, epsilon = polynomial.as_norm(), polynomial.epsilon
        if affine is None or epsilon is None or first not in (nodes := _needed(node, trace.nodes)):
            continue
        scale, bias = (np.broadcast_to(values, channels) for values in affine)
        if (y.shape, y.dtype) != (x.shape, x.dtype):
            refusal = refusal or Refusal("its result is not known to have its input's shape")
        elif not (0 <= epsilon < math.inf and in_range(np.stack([scale, bias]), FLOAT)):
            refusal = Refusal("its epsilon is negative, or one of its constants is not finite")
        elif best is None or _continues(best, nodes):
            best = Norm(x, axis, channels // groups, epsilon, scale, bias, nodes)
    return best or refusal


def _continues(norm: Norm, nodes: tuple[Node, ...]) -> bool:
    added = [norm.nodes[-1], *(node for node in nodes[:-1] if node not in norm.nodes)]
    return added[0] in nodes and all(node.outputs[0].may_disappear_into(nodes) for node in added)


def _needed(last: Node, nodes: list[Node]) -> tuple[Node, ...]:
    read: set[Tensor] = {last.outputs[0]}
    needed = []
    for node in reversed(nodes):
        if node.outputs[0] in read:
            needed.append(node)
            read.update(node.inputs)
    return tuple(reversed(needed))
