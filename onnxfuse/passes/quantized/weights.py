"""The constants of a QuantizedConv.

The kernels move 16 bytes at a time. So tensors are padded with channels that no weight reads, and
small groups that the depthwise kernel does not take are merged into wider ones with zeros between
them, which costs integers no accuracy.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from onnxfuse.analysis.chains import Affine
from onnxfuse.analysis.channel_ranges import VECTOR_BYTES
from onnxfuse.analysis.features import weight_shape
from onnxfuse.ir.graph import Array, Node
from onnxfuse.ops.grid import Grid
from onnxfuse.ops.schema import Input

_PRODUCT_BYTES = 32
_WIDEST_MERGED_GROUP = 96
_WIDEST_DILATION = 8
_LARGEST_BIAS = 2**29


@dataclass(frozen=True)
class Constants:
    weight: Array
    bias: Array
    scale: Array
    group: int
    #: Only where padding stands for a zero point other than 0.
    border_bias: Array | None
    shortcut_weight: Array | None


@dataclass(frozen=True)
class Product:
    """A conv of bytes on `grid`, and the scale and shift that follow it."""

    conv: Node
    affine: Affine
    grid: Grid

    @property
    def unit(self) -> Array:
        """What 1 in each filter's integer sum is worth."""
        assert self.conv.weight_steps is not None
        return self.conv.weight_steps * self.grid.scale * self.affine.scale

    @property
    def bias(self) -> Array:
        given = self.conv.constant(Input.B)
        own = 0 if given is None else given.astype(np.float64)
        return np.asarray(own * self.affine.scale + self.affine.shift)

    def weights(self, unit: Array) -> Array:
        """Whole numbers, for a sum in which 1 is worth that."""
        values = self.conv.constant(Input.W)
        assert values is not None
        steps = unit / (self.grid.scale * self.affine.scale)
        return np.asarray(np.rint(values / steps.reshape(-1, *[1] * (values.ndim - 1))))


def padded(channels: int) -> int:
    return channels + -channels % VECTOR_BYTES


def suits_depthwise_kernel(conv: Node) -> bool:
    """tests/native/test_block_lists.py holds this to what that kernel accepts."""
    filters, *kernel, channels = weight_shape(conv)
    steps = list(zip(conv.attrs["strides"], conv.attrs["dilations"], strict=True))
    return (
        kernel in ([3, 3], [5, 5])
        and steps[0] == steps[1]
        and (steps[0] == (2, 1) or (steps[0][0] == 1 and steps[0][1] <= _WIDEST_DILATION))
        and filters == channels * conv.attrs["group"]
        and VECTOR_BYTES % channels == 0
    )


def groups_to_merge(conv: Node) -> int | None:
    """How many neighbouring groups become one, or None if no count gives whole vectors."""
    groups, (filters, *_, channels) = conv.attrs["group"], weight_shape(conv)
    if groups == 1 or suits_depthwise_kernel(conv):
        return 1
    filters //= groups
    count = math.lcm(*(VECTOR_BYTES // math.gcd(VECTOR_BYTES, n) for n in (channels, filters)))
    all_groups = groups + -groups % count
    if (all_groups * channels, all_groups * filters) != (
        padded(groups * channels),
        padded(groups * filters),
    ):
        return None
    if count * channels < _PRODUCT_BYTES and all_groups % (2 * count) == 0:
        count *= 2
    return count if count == 1 or count * channels <= _WIDEST_MERGED_GROUP else None


def constants_of(main: Product, shortcut: Product | None = None) -> Constants:
    conv, bias = main.conv, main.bias + (shortcut.bias if shortcut else 0)
    # A dead filter's steps are so small that its bias would not fit. Its weights lose nothing.
    unit = main.unit * np.maximum(np.abs(bias / main.unit) / _LARGEST_BIAS, 1)
    weight = main.weights(unit).astype(np.int8)
    taps = weight.sum(-1, dtype=np.int64) * main.grid.zero
    starts = np.rint(bias / unit).astype(np.int64) - taps.reshape(len(taps), -1).sum(1)
    has_borders = main.grid.zero and any(conv.attrs["pads"])
    border_bias = _widened(_in_padding(taps), np.int32) if has_borders else None
    side = None
    if shortcut:
        side = _regrouped(shortcut.conv, shortcut.weights(unit).astype(np.int8))[0]
        starts -= side[: len(starts)].sum((1, 2, 3), dtype=np.int64) * shortcut.grid.zero
    weight, group = _regrouped(conv, weight)
    starts, scales = _widened(starts, np.int32), _widened(unit, np.float32)
    return Constants(weight, starts, scales, group, border_bias, side)


def _widened(vectors: Array, dtype: type) -> Array:
    added = padded(vectors.shape[-1]) - vectors.shape[-1]
    return np.pad(vectors, [*[(0, 0)] * (vectors.ndim - 1), (0, added)]).astype(dtype)


def _in_padding(taps: Array) -> Array:
    """For each row of `border_B`, the sum of the taps that lie in the padding."""
    counts = [range(size // 2 + 1) for size in taps.shape[1:]]
    rows = []
    for cuts in itertools.product(*(itertools.product(each, each) for each in counts)):
        sizes = zip(cuts, taps.shape[1:], strict=True)
        inside = taps[(slice(None), *(slice(first, size - last) for (first, last), size in sizes))]
        rows.append(taps.reshape(len(taps), -1).sum(1) - inside.sum(tuple(range(1, taps.ndim))))
    return np.array(rows)


def _regrouped(conv: Node, weight: Array) -> tuple[Array, int]:
    count, groups, (filters, *kernel, channels) = (
        groups_to_merge(conv),
        conv.attrs["group"],
        weight.shape,
    )
    assert count is not None
    width = padded(channels) if groups == 1 else count * channels
    result = np.zeros((padded(filters), *kernel, width), np.int8)
    place = np.arange(filters) // (filters // groups) % count
    for index in range(count):
        chosen = np.flatnonzero(place == index)
        result[chosen, ..., index * channels : (index + 1) * channels] = weight[chosen]
    return result, padded(groups * channels) // width
