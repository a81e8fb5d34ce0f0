"""Follow the arithmetic that a model does on sizes, as far as a proof about a shape needs it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction

import onnx

from onnxfuse.ir.graph import FLOAT, INT64, Constant, Dim, Node, Tensor
from onnxfuse.ir.products import Product
from onnxfuse.ir.size_vectors import UNTRACED, is_short, sizes_of

_INTEGERS = (INT64, onnx.TensorProto.INT32)
# Float32 holds every size below 2^24, and the 16-bit types do not.
_EXACT_TYPES = (*_INTEGERS, FLOAT, onnx.TensorProto.DOUBLE)
_MAX_NODES = 96


@dataclass(frozen=True)
class Size:
    """factor * the product of the symbols + offset."""

    factor: Fraction
    symbols: tuple[str, ...] = ()
    #: Zero unless there are symbols.
    offset: Fraction = Fraction(0)
    #: Whether it was rounded down on the way, so that the true value may be smaller.
    is_bound: bool = False

    @staticmethod
    def of(dim: Dim | Fraction) -> Size:
        if not isinstance(dim, str):
            return Size(Fraction(dim))
        parts = Product.of([dim])
        return Size(Fraction(parts.number), parts.symbols)

    @property
    def number(self) -> int | None:
        is_known = not self.symbols and not self.is_bound and self.factor.denominator == 1
        return int(self.factor) if is_known else None

    def times(self, other: Size) -> Size | None:
        is_bound = self.is_bound or other.is_bound
        if self.symbols and other.symbols and (self.offset or other.offset):
            return None
        if not self.factor or not other.factor:
            return Size.of(0)
        if is_bound and min(self.factor, other.factor) < 0:
            return None
        offset = self.offset * other.factor + other.offset * self.factor
        symbols = tuple(sorted(self.symbols + other.symbols))
        return Size(self.factor * other.factor, symbols, offset, is_bound)

    def over(self, other: Size) -> Size | None:
        left = Counter(self.symbols)
        left.subtract(other.symbols)
        if not other.factor or other.is_bound or min(left.values(), default=0) < 0:
            return None
        if other.symbols and (self.offset or other.offset or self.is_bound):
            return None
        rest = replace(self, symbols=tuple(sorted(left.elements())))
        return rest.times(Size.of(1 / other.factor))

    def plus(self, other: Size, sign: int = 1) -> Size | None:
        terms = [(self, 1), (other, sign)]
        products = {size.symbols for size, _ in terms} - {()}
        if self.is_bound or other.is_bound or len(products) > 1:
            return None
        factor = sum((s.factor * k for s, k in terms if s.symbols), Fraction(0))
        offset = sum(((s.offset if s.symbols else s.factor) * k for s, k in terms), Fraction(0))
        return Size(factor, products.pop(), offset) if factor else Size(offset)

    def rounded(self, up: bool = False) -> Size | None:
        if self.factor.denominator == self.offset.denominator == 1 and not self.is_bound:
            return self
        if up or self.offset or self.factor < 0:
            return None
        return replace(self, is_bound=True) if self.symbols else Size.of(math.floor(self.factor))


Sizes = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size | None:
    result: Size | None = Size.of(1)
    for size in sizes:
        result = result and result.times(size)
    return result


def traced(tensor: Tensor | None) -> Sizes | None:
    """The elements of a scalar or a short vector that is computed from shapes and constants."""
    return _Tracer().trace(tensor)


class _Tracer:
    def __init__(self) -> None:
        self._known: dict[Tensor, Sizes | None] = {}

    def trace(self, tensor: Tensor | None) -> Sizes | None:
        if tensor is None or tensor.dtype not in _EXACT_TYPES or len(tensor.shape or ()) > 1:
            return None
        if tensor not in self._known and len(self._known) < _MAX_NODES:
            self._known[tensor] = None  # It counts towards the limit from now on.
            self._known[tensor] = self._elements(tensor)
        return self._known.get(tensor)

    def _elements(self, tensor: Tensor) -> Sizes | None:
        if isinstance(tensor, Constant):
            values = tensor.array.ravel().tolist() if is_short(tensor) else [math.nan]
            is_finite = all(map(math.isfinite, values))
            return tuple(Size.of(Fraction(value)) for value in values) if is_finite else None
        dims = sizes_of(tensor)
        if dims is not None and not any(str(dim).startswith(UNTRACED) for dim in dims):
            return tuple(map(Size.of, dims))
        node = tensor.producer
        results = self._results(node) if node is not None and node.kind else None
        if results is not None and tensor.dtype in _INTEGERS:
            results = [size and size.rounded() for size in results]
        return None if results is None or None in results else tuple(filter(None, results))

    def _results(self, node: Node) -> list[Size | None] | None:
        if node.op == "Shape":
            shape, attrs = node.inputs[0].shape, node.attrs
            return (
                shape and [*map(Size.of, shape[attrs.get("start", 0) : attrs.get("end")])]
            ) or None
        if node.op == "Concat":
            return [size for part in node.inputs for size in self.trace(part) or [None]]
        first = self.trace(node.input(0))
        if not first:
            return None
        if node.op in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            return [*first]
        if node.op in ("Floor", "Ceil"):
            return [size.rounded(up=node.op == "Ceil") for size in first]
        if node.op == "Gather" and (indices := node.ints("", 1)):
            return [first[i] if -len(first) <= i < len(first) else None for i in indices]
        if node.op == "Slice" and node.ints("steps", 4, [1]) == [1]:
            starts, ends = node.ints("starts", 1), node.ints("ends", 2)
            return [*first[starts[0] : ends[0]]] if starts and ends else None
        if node.op in ("Add", "Sub", "Mul", "Div") and (second := self.trace(node.input(1))):
            count = max(len(first), len(second))
            pairs = ((first[i % len(first)], second[i % len(second)]) for i in range(count))
            return [_arithmetic(node, *pair) for pair in pairs]
        return None


def _arithmetic(node: Node, left: Size, right: Size) -> Size | None:
    if node.op in ("Add", "Sub"):
        return left.plus(right, 1 if node.op == "Add" else -1)
    result = left.times(right) if node.op == "Mul" else left.over(right)
    if result is None or node.outputs[0].dtype in _INTEGERS:
        return result
    # A float holds a multiple of a small power of two exactly, and rounds any other.
    is_exact = all(16 % part.denominator == 0 for part in (result.factor, result.offset))
    return result if is_exact else None
