"""Find the nodes whose tensors hold a value that a 16-bit type would destroy.

The extreme values that a model's constants put into its tensors are followed through the graph.

- A huge one, such as a mask's, becomes infinite wherever it is stored. It needs float32 until an op
  such as Softmax bounds it.
- A tiny one, or one just off 1, is rounded away. That matters only if it guards a pole, as in
  `Log(x + 1e-10)` or `Log(1 - Clip(p, 0, 0.9999))`, and then only on the way there.

What a model's inputs or its learned weights make of a tensor is not known here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import onnx

from onnxfuse.analysis.formulas import Operand, Previous, formula
from onnxfuse.analysis.numerics import LARGEST, SMALLEST_NORMAL, peaks, type_name
from onnxfuse.ir.graph import (
    FLOAT,
    FLOAT16,
    FLOAT_TYPES,
    Array,
    Constant,
    Graph,
    Node,
    Tensor,
    Variable,
)

# Values are followed while they are this close to 0 or to 1, or at least this large.
_NEAR, _HUGE = 1e-2, 1e4
_TINY = SMALLEST_NORMAL[FLOAT16]
# Stands for any value near 0, such as a Sigmoid's. It is below every float32.
_FADING = 1e-60
# A tiny value that a constant factor or a root takes up to this size shows in the result.
_VISIBLE = 2**-8
# A mask of a type's own lowest value overflows as soon as a score is added to it.
_HEADROOM = 0.95
# The ops that may build a mask in integers, before a Cast. Others give sizes and indices.
_INTEGER_MASK_OPS = ("Add", "ConstantOfShape", "Expand", "Mul", "Sub", "Unsqueeze", "Where")


@dataclass(frozen=True, eq=False)
class _Value:
    """A value that some element may have."""

    number: float
    node: Node | None = None
    #: The values that it would be lost with.
    parents: tuple[_Value, ...] = ()
    #: Whether it lies in a tensor, and not between two steps of a node.
    is_stored: bool = False
    #: The reciprocal of a guard. What it is multiplied by is then as small, as in a norm.
    is_inverse: bool = False

    @property
    def is_fading(self) -> bool:
        return abs(self.number) == _FADING

    @property
    def is_guard(self) -> bool:
        return _FADING < abs(self.number) <= _NEAR

    @property
    def is_huge(self) -> bool:
        return abs(self.number) >= _HUGE


@dataclass(frozen=True)
class _Operand:
    values: tuple[_Value, ...]
    #: A constant's values are its bounds. Those of any other operand are only its extreme ones.
    is_constant: bool = False

    @property
    def is_uniform(self) -> bool:
        return self.is_constant and len(self.values) == 1


def needing_float32(graph: Graph, dtype: int) -> dict[Node, str]:
    """The nodes of a graph and its subgraphs that must not compute in `dtype`, with the reasons."""
    tracer = _Tracer(dtype)
    if dtype != FLOAT:
        tracer.trace(graph)
    return tracer.reasons


def _is_followed(node: Node, result: Tensor) -> bool:
    if result.dtype in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
        return node.op in _INTEGER_MASK_OPS
    return result.dtype in (*FLOAT_TYPES, onnx.TensorProto.DOUBLE)


def _bounds(array: Array) -> list[float]:
    """A constant's finite bounds, and its value nearest to 0 if they have one sign."""
    if array.dtype.kind not in "fiV":  # NumPy's kind for bfloat16 is V.
        return []
    values = np.asarray(array, np.float32 if array.dtype.itemsize <= 2 else None).ravel()
    if not (is_finite := np.isfinite(values)).all():
        values = values[is_finite]
    if not values.size:
        return []
    low, high = float(values.min()), float(values.max())
    nonzero = values[values != 0] if low * high == 0 else values[:0]
    return sorted({low, high, *map(float, (nonzero.min(), nonzero.max()) if nonzero.size else ())})


def _extremes(values: Iterable[_Value]) -> tuple[_Value, ...]:
    """The most extreme value of each sort, which takes over the parents of the others."""
    sorts: dict[object, list[tuple[float, _Value]]] = {}
    for value in values:
        size = abs(value.number)
        for sort, applies, rank in (
            ("tiny", 0 < size <= _NEAR, size),
            ("one", abs(size - 1) <= _NEAR, abs(size - 1)),
            ("huge", _HUGE <= size <= LARGEST[FLOAT], -size),
        ):
            if applies:
                key = sort, value.number < 0, value.is_fading, value.is_inverse
                sorts.setdefault(key, []).append((rank, value))
    return tuple(
        replace(
            min(found, key=lambda entry: entry[0])[1],
            parents=tuple(dict.fromkeys(parent for _, v in found for parent in v.parents)),
        )
        for found in sorts.values()
    )


class _Tracer:
    def __init__(self, dtype: int) -> None:
        self.dtype = dtype
        self.reasons: dict[Node, str] = {}
        self.held: dict[Tensor, tuple[_Value, ...]] = {}
        self.protected: set[_Value] = set()
        self.node: Node

    def trace(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.node = node
            if node.graphs:
                self._trace_subgraphs(node)
            elif node.kind and any(_is_followed(node, tensor) for tensor in node.outputs):
                self._trace_node(node)
            for tensor in (*node.inputs, *node.outputs):
                self._check_size(self.held.get(tensor, ()))

    def _trace_node(self, node: Node) -> None:
        result: tuple[_Value, ...] = ()
        for op, *given in formula(node):
            if op == "Product":
                result = _extremes(self._product(given, result))
            elif op == "Mul" and given[0] is given[1]:
                result = _extremes(self._step("Pow", [self._read(x, ()) for x in (given[0], 2.0)]))
            else:
                result = _extremes(self._step(op, [self._read(x, result) for x in given]))
        for tensor in node.outputs:
            if _is_followed(node, tensor):
                self.held[tensor] = self._store(result)

    def _trace_subgraphs(self, node: Node) -> None:
        """If, Loop and Scan pair their inputs and outputs with a body's from the end."""
        explicit = len(node.inputs) - sum(len(graph.captured) for graph in node.graphs)
        for graph, outer in node.captures():
            pairs = zip(graph.inputs[::-1], node.inputs[:explicit][::-1], strict=False)
            for inner, tensor in (*pairs, *zip(graph.captured, outer, strict=True)):
                self.held[inner] = _extremes(self._select([self._read(tensor, ())]))
            self.trace(graph)
            self.node = node
            for inner, tensor in zip(graph.outputs[::-1], node.outputs[::-1], strict=False):
                values = self._select([self._read(inner, ()), self._read(tensor, ())])
                self.held[tensor] = _extremes(values)

    def _read(self, operand: Operand, previous: tuple[_Value, ...]) -> _Operand:
        if isinstance(operand, Previous):
            return _Operand(previous)
        if isinstance(operand, Variable):
            return _Operand(self.held.get(operand, ()))
        array = operand.array if isinstance(operand, Constant) else np.asarray(operand)
        return _Operand(tuple(map(_Value, _bounds(array))), is_constant=True)

    def _derive(self, number: float, *parents: _Value) -> _Value:
        return _Value(number, self.node, parents, False, any(p.is_inverse for p in parents))

    def _store(self, values: Iterable[_Value]) -> tuple[_Value, ...]:
        return tuple(replace(value, is_stored=True) for value in values)

    def _step(self, op: str, operands: Sequence[_Operand]) -> Iterable[_Value]:
        values = operands[0].values if operands else ()
        match op:
            case "Select":
                return self._select(operands)
            case "Add" | "Sub":
                return self._add(operands[0], operands[1], sign=1 if op == "Add" else -1)
            case "Mul":
                return self._multiply(*operands)
            case "Div":
                return self._divide(*operands)
            case "Pow":
                return self._power(*operands)
            case "Max" | "Min":
                return self._clamp(operands[0], operands[1], sign=1 if op == "Max" else -1)
            case "Abs":
                return [self._derive(abs(v.number), v) for v in values]
            case "Sum":
                return [self._derive(v.number, v) for v in values if v.is_guard or v.is_huge]
            case "Squash":
                return [self._derive(v.number, v) for v in values if v.is_guard]
            case "Fade":
                return [self._derive(_FADING), self._derive(1.0)]
            case "Log" | "Atanh":
                self._protect(values, pole=op == "Atanh")
        return ()

    def _select(self, operands: Sequence[_Operand]) -> list[_Value]:
        return [self._derive(v.number, v) for operand in operands for v in operand.values]

    def _add(self, a: _Operand, b: _Operand, sign: int) -> Iterable[_Value]:
        if not (a.is_constant or b.is_constant):
            yield from self._add_tensors(a.values, b.values, sign)
            return
        x, constant, x_sign, c_sign = (b, a, sign, 1) if a.is_constant else (a, b, 1, sign)
        # Silence is 0, and a probability may be 1.
        usual = [_Value(0.0), *[_Value(1.0)] * constant.is_uniform]
        for v, c in product((*x.values, *usual), constant.values):
            total = x_sign * v.number + c_sign * c.number
            is_swamped = abs(v.number) < abs(total) * 2**-11 and not (
                v.is_fading and abs(total) < _TINY
            )
            if total or v.number:
                yield self._derive(total or _FADING, *[v] * (not is_swamped))

    def _add_tensors(self, a: Sequence[_Value], b: Sequence[_Value], sign: int) -> list[_Value]:
        guards_cancel = sign < 0 and all(any(v.is_guard for v in side) for side in (a, b))
        alone = [
            self._derive(factor * v.number, v)
            for factor, side in ((1, a), (sign, b))
            for v in side
            if v.is_huge or (v.is_guard and not guards_cancel)
        ]
        pairs = [(v, w) for v, w in product(a, b) if v.is_huge and w.is_huge]
        totals = [(v.number + sign * w.number, v, w) for v, w in pairs]
        return alone + [self._derive(*total) for total in totals]

    def _multiply(self, a: _Operand, b: _Operand) -> Iterable[_Value]:
        for v, w in product(a.values, b.values):
            if v.is_fading or w.is_fading:
                if a.is_constant or b.is_constant or (v.is_fading and w.is_fading):
                    yield self._derive(math.copysign(_FADING, v.number * w.number), v, w)
            elif a.is_constant or b.is_constant:
                yield self._magnify(v.number * w.number, w if a.is_constant else v)
            elif not (v.is_inverse or w.is_inverse) and v.is_huge == w.is_huge:
                yield self._derive(v.number * w.number, v, w)
        for side, other in ((a, b), (b, a)):
            for v in () if other.is_constant else side.values:
                if v.is_huge and not v.is_inverse:
                    # A mask is `m * -1e9` or `(m - 1) * 1e9`.
                    yield from (self._derive(n, v) for n in {v.number, -abs(v.number)})
                elif v.is_guard and not side.is_constant:
                    yield self._derive(v.number, v)

    def _magnify(self, number: float, source: _Value) -> _Value:
        if source.is_guard and abs(number) >= _VISIBLE:
            self._protect([source])
        return self._derive(number, source)

    def _divide(self, a: _Operand, b: _Operand) -> Iterable[_Value]:
        if b.is_constant:
            inverses = tuple(_Value(1 / c.number) for c in b.values if c.number)
            return self._multiply(a, _Operand(inverses, True))
        self._protect(b.values)
        if not a.is_constant:
            is_ratio = any(v.is_huge for v in b.values)
            return [self._derive(v.number, v) for v in a.values if not (v.is_huge and is_ratio)]
        pairs = product(a.values, (v for v in b.values if v.is_guard))
        return [replace(self._derive(c.number / v.number), is_inverse=True) for c, v in pairs]

    def _power(self, base: _Operand, exponent: _Operand) -> Iterable[_Value]:
        if base.is_constant or not exponent.is_uniform or exponent.values[0].number < 0:
            self._protect(base.values)
        for v, p in product(base.values, exponent.values if exponent.is_uniform else ()):
            with np.errstate(all="ignore"):
                number = float(np.float64(v.number) ** p.number)
            if v.is_fading:
                yield from [self._derive(_FADING, v)] * (0 < p.number <= 1)
            elif p.number < 0:
                yield replace(self._derive(number), is_inverse=True)
            else:
                yield self._magnify(number, v)

    def _clamp(self, a: _Operand, b: _Operand, sign: int) -> Iterable[_Value]:
        """A maximum, or with a sign of -1 a minimum."""
        x, bound = (b, a) if a.is_constant else (a, b)
        if not bound.is_constant or not bound.values:
            yield from self._select([a, b])
            return
        for c in bound.values:
            if sign * c.number > -_HUGE:  # Nothing reaches a bound that stands for none.
                yield self._derive(c.number)
            for v in x.values:
                if sign * v.number >= sign * c.number:
                    yield self._derive(v.number, v)
                elif v.is_fading and abs(c.number) < _TINY:
                    yield self._derive(c.number, v)
                else:
                    yield self._derive(c.number)

    def _product(self, given: Sequence[Operand], previous: tuple[_Value, ...]) -> Iterable[_Value]:
        """Weights of mixed signs lose a guard. Others, such as a mel filter bank's, pass it on."""
        weights = [x.array for x in given if isinstance(x, Constant)]
        values = self._store(
            v for x in given if not isinstance(x, Constant) for v in self._read(x, previous).values
        )
        self._check_size(values)
        gain, keeps_sign = 1.0, True
        if weights and weights[0].size:
            flat = weights[0].reshape(1, -1)
            gain = float(peaks(flat)[0])
            keeps_sign = all((part >= 0).all() for part in (flat[0, :64], flat))
            yield from [self._derive(_FADING)] * keeps_sign
            yield from (self._derive(n) for n in (gain, -gain) if gain > LARGEST[FLOAT16])
        for v in values:
            if v.is_huge and (weights or not v.is_inverse):
                yield from (self._derive(sign * v.number * gain, v) for sign in (1, -1))
            elif keeps_sign and v.is_guard:
                yield self._derive(v.number * gain, v)

    def _check_size(self, values: Iterable[_Value]) -> None:
        for value in values:
            if abs(value.number) > _HEADROOM * LARGEST[self.dtype]:
                reason = f"it handles values of about {value.number:.1e}, too large for"
                self.reasons.setdefault(self.node, f"{reason} {type_name(self.dtype)}")

    def _protect(self, values: Iterable[_Value], pole: float = 0) -> None:
        """Keep wide what carries the values that lie next to a pole of the present node."""
        reason = (
            f"{type_name(self.dtype)} would lose the small values that "
            f"{self.node.op} {self.node.label!r} depends on"
        )
        near = [v for v in values if abs(abs(v.number) - pole) <= _NEAR]
        pending: list[tuple[Node | None, _Value]] = [(self.node, v) for v in near]
        while pending:
            reader, value = pending.pop()
            size = abs(value.number)
            if value.is_stored and (size < SMALLEST_NORMAL[self.dtype] or abs(size - 1) <= _NEAR):
                for node in filter(None, (reader, value.node)):
                    self.reasons.setdefault(node, reason)
            if value not in self.protected:
                self.protected.add(value)
                pending += [(value.node, parent) for parent in value.parents]
