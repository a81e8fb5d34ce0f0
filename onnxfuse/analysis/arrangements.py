"""Where a tensor's elements lie in another, after any reshapes, transposes and slices.

An element's position in row-major order is written in a mixed radix. Each digit has a stride in
the stored tensor. A reshape then changes nothing, and a transpose reorders the digits.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxfuse.ir.graph import Array, Dim, Node, Shape, Tensor
from onnxfuse.ir.products import ONE, Product
from onnxfuse.ir.size_sources import RESHAPES
from onnxfuse.ops import schema

# The most positions of one sample that are listed one by one.
MAX_LISTED = 1 << 20


@dataclass(frozen=True)
class Digit:
    size: Product
    stride: Product


#: From the outermost on. No digit has size 1, and no two neighbours could be one.
Digits = tuple[Digit, ...]


def merged(digits: Iterable[Digit]) -> Digits:
    result: list[Digit] = []
    for digit in (digit for digit in digits if digit.size != ONE):
        joins = result and result[-1].stride == digit.size * digit.stride
        result.append(Digit(result.pop().size * digit.size, digit.stride) if joins else digit)
    return tuple(result)


def by_axis(digits: Digits, shape: Sequence[Dim]) -> list[Digits] | None:
    """Each axis's digits, or None if an axis cuts one in two unevenly."""
    left, axes = list(digits), []
    for dim in reversed(shape):
        wanted, own = Product.of([dim]), []
        while wanted != ONE:
            if not left:
                return None
            digit = left.pop()
            if (rest := wanted.over(digit.size)) is not None:
                wanted = rest
            elif (rest := digit.size.over(wanted)) is not None:
                left.append(Digit(rest, digit.stride * wanted))
                digit, wanted = Digit(wanted, digit.stride), ONE
            else:
                return None
            own.append(digit)
        axes.append(tuple(reversed(own)))
    return None if left else axes[::-1]


def in_order(shape: Sequence[Dim]) -> Digits:
    return merged([Digit(Product.of(shape), ONE)])


def has_sizes(tensor: Tensor) -> bool:
    return bool(tensor.shape) and all(isinstance(d, str) or d > 0 for d in tensor.shape or ())


def shape_of(tensor: Tensor) -> Shape:
    assert tensor.shape is not None
    return tensor.shape


@dataclass(frozen=True)
class Arrangement:
    stored: Tensor
    digits: Digits
    offset: int = 0
    #: If not empty, the digits address `stored` with each sample's rows taken in this order.
    listed: tuple[int, ...] = ()

    @staticmethod
    def of(tensor: Tensor) -> Arrangement:
        return Arrangement(tensor, in_order(shape_of(tensor)))

    @property
    def is_reshape(self) -> bool:
        return not self.listed and self.digits == in_order(shape_of(self.stored))

    def moved(self, node: Node) -> Arrangement | None:
        """After a reshape or a Transpose of the tensor that this describes."""
        x, y = node.inputs[0], node.outputs[0]
        if not has_sizes(y) or Product.of(shape_of(x)) != Product.of(shape_of(y)):
            return None
        if node.kind in RESHAPES:
            return self
        rank = len(shape_of(x))
        return self.transposed(shape_of(x), node.attrs.get("perm") or range(rank)[::-1])

    def transposed(self, shape: Shape, perm: Sequence[int]) -> Arrangement | None:
        axes = by_axis(self.digits, shape)
        if axes is None or sorted(perm) != list(range(len(shape))):
            return None
        return replace(self, digits=merged(digit for axis in perm for digit in axes[axis]))

    def sliced(self, shape: Shape, cut: Cut) -> Arrangement | None:
        axes = by_axis(self.digits, shape)
        if axes is None or len(axes[cut.axis]) != 1 or (stride := axes[cut.axis][0].stride).symbols:
            return None
        axes[cut.axis] = (Digit(Product(cut.end - cut.start), stride),)
        digits = merged(digit for axis in axes for digit in axis)
        return replace(self, digits=digits, offset=self.offset + cut.start * stride.number)

    def rows(self, channels: Dim) -> Digits | None:
        """The digits in whole rows, if both tensors have rows of this many channels."""
        width = Product.of([channels])
        if shape_of(self.stored)[-1] != channels or channels == 1 or not self.digits:
            return None
        *outer, last = self.digits
        count, strides = last.size.over(width), [digit.stride.over(width) for digit in outer]
        if last.stride != ONE or count is None or None in strides:
            return None
        scaled = (
            Digit(digit.size, stride or ONE) for digit, stride in zip(outer, strides, strict=True)
        )
        return merged([*scaled, Digit(count, ONE)])

    def with_rows_of(self, stored: Tensor) -> Arrangement:
        """The same order of rows, in a tensor that may have other channels."""
        rows, width = self.rows(shape_of(self.stored)[-1]), Product.of(shape_of(stored)[-1:])
        assert rows is not None
        digits = merged([*(Digit(d.size, d.stride * width) for d in rows), Digit(width, ONE)])
        return replace(self, stored=stored, digits=digits)

    def row_order(self, channels: Dim) -> Array | None:
        """Where each row of a sample is stored, if the rows stay in their sample."""
        (batch, *spatial), rows = shape_of(self.stored)[:-1] or (1,), self.rows(channels)
        positions = Product.of(spatial)
        if rows is None or positions.symbols or not 1 < positions.number <= MAX_LISTED:
            return None
        axes = by_axis(rows, (batch, positions.number))
        if axes is None or axes[0] != merged([Digit(Product.of([batch]), positions)]):
            return None
        order = np.zeros(1, np.int64)
        for digit in axes[1]:
            order = (order[:, None] + np.arange(digit.size.number) * digit.stride.number).ravel()
        return np.array(self.listed)[order] if self.listed else order


@dataclass(frozen=True)
class Cut:
    """A range of one axis."""

    axis: int
    start: int
    end: int


def cut_of(y: Tensor) -> Cut | None:
    """The range of its first input that the node that makes y copies, if that is all it does."""
    node = y.producer
    if node is None or not node.kind or not node.inputs or not has_sizes(x := node.inputs[0]):
        return None
    shape = shape_of(x)
    if node.op == schema.CHANNEL_SPLIT:
        index = node.outputs.index(y)
        return Cut(len(shape) - 1, node.attrs["starts"][index], node.attrs["ends"][index])
    if node.op not in ("Slice", "Split", "Gather"):
        return None
    axes = node.ints("axes", 3, [0]) if node.op == "Slice" else [node.attrs.get("axis", 0)]
    if not axes or len(axes) != 1 or not isinstance(size := shape[axes[0]], int):
        return None
    axis = axes[0] % len(shape)
    span = _span(node, y, axis, size)
    return Cut(axis, *span) if span and 0 <= span[0] < span[1] <= size else None


def _span(node: Node, y: Tensor, axis: int, size: int) -> tuple[int, int] | None:
    if node.op == "Slice":
        starts, ends = node.ints("starts", 1), node.ints("ends", 2)
        if not starts or not ends or len(starts) != 1 or node.ints("steps", 4, [1]) != [1]:
            return None
        return slice(starts[0], ends[0]).indices(size)[:2]
    if node.op == "Gather":
        index = node.constant(1)
        if index is None or index.size != 1 or not -size <= index.item() < size:
            return None
        return index.item() % size, index.item() % size + 1
    sizes = [(part.shape or ("",) * (axis + 1))[axis] for part in node.outputs]
    widths = [width for width in sizes if isinstance(width, int)]
    if widths != sizes:
        return None
    position = node.outputs.index(y)
    return sum(widths[:position]), sum(widths[: position + 1])
