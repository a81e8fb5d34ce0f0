"""Follow a tensor through the nodes that may normalize it, as polynomials in its statistics.

The tensor is seen as four factors: samples, groups, the channels of a group, and positions. Each
tensor computed from it spans some of them, in the same order, whatever its own shape. So a reshape
changes nothing, and a broadcast or a reduction is checked against the factors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxfuse.analysis.activations import clamp_bounds, scalar
from onnxfuse.analysis.norms.axes import RESHAPES
from onnxfuse.analysis.norms.moments import Polynomial, X
from onnxfuse.ir.graph import FLOAT_TYPES, Array, Constant, Node, Shape, Tensor
from onnxfuse.ir.shapes import volume
from onnxfuse.report import Refusal

NORM_OPS = ("InstanceNormalization", "GroupNormalization", "LayerNormalization")
REDUCTIONS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")

# torch's unbiased variance between reshapes and casts has about twenty nodes.
_MAX_NODES = 64
_MAX_READERS = 16
_SAMPLE, _GROUP, _MEMBER, _POSITION = "ngcp"
_ALL, _STATISTIC = frozenset("ngcp"), frozenset("ng")


@dataclass(frozen=True)
class _Value:
    polynomial: Polynomial
    spans: frozenset[str]


def reduction_of(node: Node) -> tuple[Tensor, list[int]]:
    """The tensor whose statistics a reduction or a norm takes, and over which axes, if known.

    A mean may be taken an axis at a time.
    """
    x, axes = node.inputs[0], _own_axes(node)
    while axes and (before := x.producer) is not None and _is_partial_mean(before):
        x, earlier = before.inputs[0], _own_axes(before)
        keeps_axes = before.attrs.get("keepdims", 1) == 1
        left = [axis for axis in range(len(x.shape or ())) if keeps_axes or axis not in earlier]
        axes = sorted({*earlier, *(left[axis] for axis in axes)})
    return x, axes


def _own_axes(node: Node) -> list[int]:
    rank = len(node.inputs[0].shape or ())
    if node.op in ("ReduceMean", "ReduceSum"):
        return sorted({axis % rank for axis in node.ints("axes", 1) or ()}) if rank else []
    first = node.attrs.get("axis", -1) % max(rank, 1) if node.op == "LayerNormalization" else 2
    return list(range(first, rank))


def _is_partial_mean(node: Node) -> bool:
    reader = node.outputs[0].sole_reader
    is_chain = reader is not None and node.kind == reader.kind == "ReduceMean"
    return is_chain and bool(_own_axes(node))


class Trace:
    """What the nodes after `x` compute, if it has `groups` groups on axis 1 or on its last."""

    def __init__(self, x: Tensor, axis: int, groups: int, version: int) -> None:
        assert x.shape is not None
        self._x, self._version, self._groups = x, version, groups
        self._channels = int(x.shape[axis])
        sizes = {_GROUP: (groups,), _MEMBER: (self._channels // groups,)}
        positions = {_POSITION: x.shape[2:] if axis == 1 else x.shape[1:-1]}
        inner = sizes | positions if axis == 1 else positions | sizes
        self._factors: dict[str, Shape] = {_SAMPLE: x.shape[:1], **inner}
        self._values: dict[Tensor, _Value] = {x: _Value(X, _ALL)}
        #: The nodes that were understood, each after those that it reads.
        self.nodes: list[Node] = []
        #: Why something that looked like a norm is none of ours.
        self.refusal: Refusal | None = None
        pending = x.readers[:_MAX_READERS]
        with np.errstate(all="ignore"):
            while pending and len(self.nodes) < _MAX_NODES:
                node = pending.pop(0)
                if node not in self.nodes and (value := self._evaluate(node)) is not None:
                    self._values[node.outputs[0]] = value
                    self.nodes.append(node)
                    pending += node.outputs[0].readers[:_MAX_READERS]

    def polynomial(self, tensor: Tensor) -> Polynomial:
        return self._values[tensor].polynomial

    def _evaluate(self, node: Node) -> _Value | None:
        if not node.kind or node.graphs or any(t.readers or t.is_output for t in node.outputs[1:]):
            return None
        y = node.outputs[0]
        if y.dtype not in FLOAT_TYPES or y.shape is None:
            return None
        if node.op in ("Add", "Sub", "Mul", "Div"):
            return self._arithmetic(node, y.shape)
        is_swapped = node.op == "Max" and isinstance(node.inputs[0], Constant)
        source = node.inputs[-1 if is_swapped else 0]
        value = self._values.get(source)
        if value is None or source.shape is None:
            return None
        if node.op in (*RESHAPES, "Cast") or _is_partial_mean(node):
            return value
        if node.op == "Expand":
            fits = y.shape == self._x.shape and self._fits(source.shape, value.spans, y.shape, _ALL)
            return _Value(value.polynomial, _ALL) if fits else None
        if node.op in NORM_OPS:
            return self._norm(node, source.shape) if value.polynomial is X else None
        if node.op in REDUCTIONS:
            return self._reduction(node, value)
        result = _function(node, source, value.polynomial)
        return None if result is None else _Value(result, value.spans)

    def _arithmetic(self, node: Node, shape: Shape) -> _Value | None:
        known = [self._values.get(tensor) for tensor in node.inputs]
        for index, tensor in enumerate(node.inputs):
            other = known[1 - index]
            if isinstance(tensor, Constant) and other is not None:
                known[index] = self._constant(tensor, shape, other.spans)
        a, b = known
        if a is None or b is None:
            value = a or b
            if value and value.polynomial.is_variance and node.op in ("Mul", "Div"):
                self.refusal = Refusal("its variance has a factor that is known only at run time")
            return None
        spans = a.spans | b.spans
        for tensor, value in zip(node.inputs, (a, b), strict=True):
            if tensor.shape is None or not self._fits(tensor.shape, value.spans, shape, spans):
                return None
        right: Polynomial | None = b.polynomial
        if node.op == "Div":
            right = b.polynomial.inverse()
        elif node.op == "Sub":
            right = b.polynomial.scaled(-1)
        combine = a.polynomial.plus if node.op in ("Add", "Sub") else a.polynomial.times
        result = None if right is None else combine(right)
        if result is not None and result.is_shifted_deviation:
            self.refusal = Refusal("its epsilon is added after the square root")
        return None if result is None else _Value(result, spans)

    def _constant(self, constant: Constant, shape: Shape, beside: frozenset[str]) -> _Value | None:
        """A number, or one for each group or channel, as it broadcasts to `shape`."""
        for spans in map(frozenset, ("", _GROUP, _GROUP + _MEMBER)):
            size = volume([dim for name in spans for dim in self._factors[name]])[0]
            if size == math.prod(constant.shape) and self._fits(
                constant.shape, spans, shape, spans | beside
            ):
                return _Value(self._per_channel(constant.array), spans)
        return None

    def _per_channel(self, values: Array) -> Polynomial:
        flat = values.astype(np.float64).ravel()
        is_uniform = (flat == flat[0]).all()
        return Polynomial.constant(
            flat[0] if is_uniform else flat.repeat(self._channels // flat.size)
        )

    def _reduction(self, node: Node, value: _Value) -> _Value | None:
        mean = value.polynomial.mean()
        if mean is None or value.spans != _ALL or not self._is_group(*reduction_of(node)):
            return None
        if node.op == "ReduceSum":
            count, symbols = volume([*self._factors[_MEMBER], *self._factors[_POSITION]])
            if symbols:
                return None
            mean = mean.scaled(count)
        return _Value(mean, _STATISTIC)

    def _norm(self, node: Node, shape: Shape) -> _Value | None:
        vectors = [tensor for tensor in node.inputs[1:] if tensor.name]
        if node.op == "GroupNormalization":
            is_ours = shape[:2] == (*self._factors[_SAMPLE], self._channels)
            is_ours &= node.attrs["num_groups"] == self._groups and self._is_channels_first
        else:
            is_ours = self._is_group(*reduction_of(node))
        if not is_ours:
            return None
        # GroupNormalization has a scale for each group until opset 21.
        is_per_channel = node.op == "GroupNormalization" and self._version >= 21
        length = self._channels if is_per_channel else self._groups
        result: Polynomial | None = Polynomial.normalized(node.attrs.get("epsilon", 1e-5))
        for vector, combine in zip(vectors, (Polynomial.times, Polynomial.plus), strict=False):
            if not isinstance(vector, Constant) or result is None:
                self.refusal = Refusal("its scale or bias is not constant")
                return None
            if node.op == "LayerNormalization":
                values = self._constant(_without_repeats(vector), shape, _ALL)
                operand = None if values is None else values.polynomial
            else:
                operand = self._per_channel(vector.array) if vector.shape == (length,) else None
            if operand is None:
                self.refusal = Refusal("its scale or bias does not fit its channels")
                return None
            result = combine(result, operand)
        return None if result is None else _Value(result, _ALL)

    @property
    def _is_channels_first(self) -> bool:
        return list(self._factors)[-1] == _POSITION

    def _is_group(self, tensor: Tensor, axes: Collection[int]) -> bool:
        """Whether these axes of a reshaped x hold exactly one group of one sample."""
        shape = tensor.shape or ()
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return bool(axes) and self._fits(kept, _STATISTIC, shape, _ALL)

    def _fits(self, part: Shape, own: frozenset[str], whole: Shape, spans: frozenset[str]) -> bool:
        """Whether broadcasting `part` to `whole` repeats it along just the factors it lacks."""
        part = (*[1] * (len(whole) - len(part)), *part)
        if any(a not in (1, b) for a, b in zip(part, whole, strict=True)):
            return False
        actual = _runs((a != 1, (b,), "") for a, b in zip(part, whole, strict=True))
        factors = self._factors.items()
        wanted = _runs((name in own, sizes, name) for name, sizes in factors if name in spans)
        # A reshape may have merged the positions into a new symbol. They are what the rest leave.
        return len(actual) == len(wanted) and all(
            a[0] == b[0] and (_POSITION in b[2] or volume(a[1]) == volume(b[1]))
            for a, b in zip(actual, wanted, strict=True)
        )


_Run = tuple[bool, Sequence[int | str], str]


def _runs(axes: Iterable[_Run]) -> list[_Run]:
    """Merge the neighbours that are alike in being present or repeated."""
    sized = (axis for axis in axes if set(axis[1]) != {1})
    groups = ((flag, list(run)) for flag, run in itertools.groupby(sized, lambda axis: axis[0]))
    return [
        (flag, [size for _, sizes, _ in run for size in sizes], "".join(name for *_, name in run))
        for flag, run in groups
    ]


def _without_repeats(constant: Constant) -> Constant:
    """The constant with a size of 1 on each axis along which it does not vary."""
    values = constant.array.astype(np.float64)
    for axis in range(values.ndim if values.size else 0):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    return Constant(constant.name, values)


def _function(node: Node, x: Tensor, operand: Polynomial) -> Polynomial | None:
    if node.op == "Abs" or clamp_bounds(x, node) == (0, math.inf):
        return operand if operand.is_variance else None  # It guards against a rounding error.
    if node.op == "Neg":
        return operand.scaled(-1)
    exponents = {"Sqrt": 0.5, "Reciprocal": -1.0}
    exponent = scalar(node.inputs[1], len(x.shape or ())) if node.op == "Pow" else None
    exponent = exponents.get(node.op, exponent)
    if exponent == 2:
        return operand.times(operand)
    if exponent not in (0.5, -0.5, -1):
        return None
    result = operand if exponent == -1 else operand.root()
    return result if result is None or exponent > 0 else result.inverse()
