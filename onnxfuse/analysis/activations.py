"""Recognise an activation, as one op or in any exporter's spelling.

A spelled activation is a small expression of one tensor x. It is reduced to a polynomial in x
and in functions of other such polynomials, so the order and grouping of its Mul, Div and Add
nodes do not matter. That form is then compared with each known activation's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse.analysis.numerics import in_range
from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Array, Constant, Node, Tensor

# GELU's tanh form has nine nodes, four of which read x.
_MAX_NODES = 12
MAX_READERS = 8
_MAX_TERMS = 4
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
# An exporter rounds constants such as 1/6 to the model's type, and may multiply two of them.
_TOLERANCE = {FLOAT: 2e-6, FLOAT16: 2**-10, BFLOAT16: 2**-7}

# Ops that are an activation of the same name, with the defaults of their parameters.
_SINGLE_OPS: dict[str, dict[str, float]] = {
    "Sigmoid": {},
    "Tanh": {},
    "HardSwish": {},
    "Mish": {},
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}


@dataclass(frozen=True)
class Activation:
    name: str
    #: The nodes that compute it. The last one gives the result.
    nodes: tuple[Node, ...]
    params: tuple[float, ...] = ()
    slope: Array | None = None
    #: Snake's, for each channel.
    frequency: Array | None = None
    #: A factor on the result, as where an exporter rounds HardSwish's 1/6 to 0.16667.
    gain: float = 1.0


@dataclass(frozen=True, order=True)
class _Form:
    """A sum of terms. A term is a sorted product of (function, argument) pairs, and a number."""

    terms: tuple[tuple[tuple[tuple[str, _Form], ...], float], ...] = ()

    @staticmethod
    def of(value: _Form | float) -> _Form:
        return value if isinstance(value, _Form) else _Form((((), value),) if value else ())

    def __add__(self, other: _Form | float) -> _Form:
        sums = dict(self.terms)
        for product, number in _Form.of(other).terms:
            sums[product] = sums.get(product, 0.0) + number
        return _Form(tuple(sorted(sums.items())))

    def __mul__(self, other: _Form | float) -> _Form:
        total = _Form()
        for left, a in self.terms:
            for right, b in _Form.of(other).terms:
                total += _Form(((tuple(sorted(left + right)), a * b),))
        return total

    def apply(self, function: str) -> _Form:
        return _Form(((((function, self),), 1.0),))


_X = _Form().apply("x")
_TANH_GELU_ARGUMENT = (_X + _X * _X * _X * 0.044715) * math.sqrt(2 / math.pi)
_SPELLINGS = {
    "Silu": _X * _X.apply("Sigmoid"),
    "HardSwish": _X * (_X * (1 / 6) + 0.5).apply("UnitClip"),
    "Mish": _X * _X.apply("Softplus").apply("Tanh"),
    "Gelu": _X * ((_X * math.sqrt(0.5)).apply("Erf") + 1.0) * 0.5,
    "GeluTanh": _X * (_TANH_GELU_ARGUMENT.apply("Tanh") + 1.0) * 0.5,
}


def match_activation(x: Tensor, first: Node) -> Activation | None:
    """The longest activation of `x` that includes its reader `first`."""
    return _match_snake(x, first) or _match_spelled(x, first) or _match_single(x, first)


def scalar(tensor: Tensor | None, rank: int) -> float | None:
    """The value of a one-element constant that does not raise an operand's rank."""
    if isinstance(tensor, Constant) and len(tensor.shape) <= rank and set(tensor.shape) <= {1}:
        return float(tensor.array.item())
    return None


def channel_vector(tensor: Tensor, x: Tensor) -> Array | None:
    """A constant that varies along x's last axis only, as one float64 value per channel."""
    if not isinstance(tensor, Constant) or not x.shape or not isinstance(x.shape[-1], int):
        return None
    *leading, last = tensor.shape or (1,)
    if len(tensor.shape) > len(x.shape) or set(leading) - {1} or last not in (1, x.shape[-1]):
        return None
    return np.broadcast_to(tensor.array.astype(np.float64).ravel(), x.shape[-1])


def clamp_bounds(x: Tensor, node: Node) -> tuple[float, float] | None:
    """The constant bounds that a node holds `x` within, if that is all it does."""
    if node.kind in ("Max", "Min") and len(node.inputs) == 2:
        bound = scalar(node.inputs[node.inputs[0] is x], len(x.shape or ()))
        if bound is None or math.isnan(bound):
            return None
        return (bound, math.inf) if node.op == "Max" else (-math.inf, bound)
    if node.kind not in ("Relu", "Clip") or node.inputs[0] is not x:
        return None
    return _clip_bounds(node) if node.op == "Clip" else (0.0, math.inf)


def _match_single(x: Tensor, node: Node) -> Activation | None:
    if bounds := clamp_bounds(x, node):
        is_relu = bounds == (0, math.inf)
        return Activation("Relu", (node,)) if is_relu else Activation("Clip", (node,), bounds)
    if node.inputs[0] is not x:
        return None
    if node.kind in _SINGLE_OPS:
        params = (node.attrs.get(name, default) for name, default in _SINGLE_OPS[node.op].items())
        return Activation(node.op, (node,), tuple(params))
    if node.kind == "Swish" and node.attrs.get("alpha", 1.0) == 1:
        return Activation("Silu", (node,))
    if node.kind == "Gelu":
        name = {"none": "Gelu", "tanh": "GeluTanh"}.get(node.attrs.get("approximate", "none"))
        return None if name is None else Activation(name, (node,))
    if node.kind == "PRelu":
        slope = scalar(node.inputs[1], len(x.shape or ()))
        if slope is not None:
            return Activation("LeakyRelu", (node,), (slope,))
        slopes = channel_vector(node.inputs[1], x)
        return None if slopes is None else Activation("PRelu", (node,), slope=slopes)
    return None


def _clip_bounds(node: Node) -> tuple[float, float] | None:
    low = node.attrs.get("min", -math.inf) if node.input(1) is None else scalar(node.input(1), 1)
    high = node.attrs.get("max", math.inf) if node.input(2) is None else scalar(node.input(2), 1)
    return (low, high) if low is not None and high is not None and low <= high else None


@dataclass(frozen=True)
class _Product:
    """A constant for each channel, times some tensors."""

    constant: Array | float = 1.0
    tensors: tuple[Tensor, ...] = ()
    nodes: tuple[Node, ...] = ()


def _as_product(tensor: Tensor, x: Tensor, depth: int = 4) -> _Product:
    """Take apart the Mul, Div and Pow nodes that make a tensor, as far back as x."""
    if (values := channel_vector(tensor, x)) is not None:
        return _Product(values)
    node, whole = tensor.producer, _Product(tensors=(tensor,))
    if tensor is x or node is None or node.kind not in ("Mul", "Div", "Pow") or not depth:
        return whole
    left, right = (_as_product(operand, x, depth - 1) for operand in node.inputs)
    if node.op != "Mul" and right.tensors:
        return whole
    if node.op == "Pow":
        if np.any(right.constant != 2):
            return whole
        right = left
    with np.errstate(all="ignore"):
        constant = left.constant * (1 / right.constant if node.op == "Div" else right.constant)
    return _Product(constant, left.tensors + right.tensors, (*left.nodes, *right.nodes, node))


def _match_snake(x: Tensor, first: Node) -> Activation | None:
    """x + slope * sin(frequency * x)^2, which no `_Form` holds, since it varies by channel."""
    channels = x.shape[-1] if x.shape and x.dtype in _TOLERANCE else None
    if first.kind not in ("Add", "Mul", "Div", "Sin") or not isinstance(channels, int):
        return None
    for add in (node for node in x.readers[:MAX_READERS] if node.kind == "Add"):
        wave = _as_product(add.inputs[add.inputs[0] is x], x)
        sine = wave.tensors[0].producer if wave.tensors else None
        if sine is None or sine.kind != "Sin" or wave.tensors != (sine.outputs[0],) * 2:
            continue
        phase = _as_product(sine.inputs[0], x)
        nodes = tuple(dict.fromkeys((*phase.nodes, sine, *wave.nodes, add)))
        slope, frequency = (np.full(channels, part.constant) for part in (wave, phase))
        fits = all(in_range(values, FLOAT) for values in (slope, frequency))
        is_private = all(node.outputs[0].may_disappear_into(nodes) for node in nodes[:-1])
        if phase.tensors == (x,) and first in nodes and fits and is_private:
            return Activation("Snake", nodes, slope=slope, frequency=frequency)
    return None


def _match_spelled(x: Tensor, first: Node) -> Activation | None:
    if x.dtype not in _TOLERANCE or x.shape is None:
        return None
    forms: dict[Tensor, _Form] = {x: _X}
    nodes: list[Node] = []
    pending = list(x.readers) if len(x.readers) <= MAX_READERS else [first]
    while pending and len(nodes) < _MAX_NODES:
        node = pending.pop(0)
        form = None if node in nodes else _evaluate(node, forms, len(x.shape))
        if form is not None and len(form.terms) <= _MAX_TERMS:
            forms[node.outputs[0]] = form
            nodes.append(node)
            pending += node.outputs[0].readers[:MAX_READERS]
    if all(node.op in _ARITHMETIC for node in nodes):
        return None
    for allow_gain, last in itertools.product((False, True), reversed(nodes[1:])):
        form, gain = forms[last.outputs[0]], 1.0
        if allow_gain:
            if len(form.terms) != 1 or len(form.terms[0][0]) != 2 or not form.terms[0][1]:
                continue
            gain = form.terms[0][1]
        known = _identify(form * (1 / gain), _TOLERANCE[x.dtype])
        used = _needed_by(last, nodes) if known else []
        private = all(node.outputs[0].may_disappear_into(used) for node in used[:-1])
        if known and first in used and len(used) > 1 and private:
            return Activation(known[0], tuple(used), known[1], gain=gain)
    return None


def _needed_by(last: Node, nodes: list[Node]) -> list[Node]:
    used = [last]
    for node in reversed(nodes):
        if any(node.outputs[0] in user.inputs for user in used):
            used.insert(0, node)
    return used


def _evaluate(node: Node, forms: Mapping[Tensor, _Form], rank: int) -> _Form | None:
    """The form of a node's result, if it is a function of x alone."""
    if node.kind in _ARITHMETIC:
        return _arithmetic(node, forms, rank)
    if not node.kind or node.inputs[0] not in forms:
        return None
    operand = forms[node.inputs[0]]
    if node.op in ("Sigmoid", "Tanh", "Erf", "Softplus"):
        return operand.apply(node.op)
    if node.op == "HardSigmoid":
        alpha, beta = (float(node.attrs.get(*item)) for item in _SINGLE_OPS[node.op].items())
        return (operand * alpha + beta).apply("UnitClip")
    if node.op == "Clip" and (bounds := _clip_bounds(node)):
        low, high = bounds
        if 0 < high - low < 1e6:
            return ((operand + -low) * (1 / (high - low))).apply("UnitClip") * (high - low) + low
    return None


def _arithmetic(node: Node, forms: Mapping[Tensor, _Form], rank: int) -> _Form | None:
    left, right = (forms[t] if t in forms else scalar(t, rank) for t in node.inputs)
    if left is None or right is None:
        return None
    if any(isinstance(value, float) and not 0 < abs(value) < math.inf for value in (left, right)):
        return None
    left = _Form.of(left)
    if node.op == "Mul":
        return left * right
    if node.op in ("Add", "Sub"):
        return left + _Form.of(right) * (1.0 if node.op == "Add" else -1.0)
    if isinstance(right, _Form):
        return None
    if node.op == "Div":
        return left * (1 / right)
    return left * left * left if right == 3 else left * left if right == 2 else None


def _identify(form: _Form, tolerance: float) -> tuple[str, tuple[float, ...]] | None:
    for name, spelling in _SPELLINGS.items():
        if _is_close(form, spelling, tolerance):
            return name, ()
    if len(form.terms) != 1 or not form.terms[0][0]:
        return None
    # The hard sigmoids take any slope and offset, which are read from the clip's argument.
    line = dict(form.terms[0][0][0][1].terms)
    alpha, beta = line.get(_X.terms[0][0], 0.0), line.get((), 0.0)
    gate = (_X * alpha + beta).apply("UnitClip")
    for name, spelling in (("HardSigmoid", gate), ("GatedHardSigmoid", _X * gate)):
        if _is_close(form, spelling, tolerance):
            return name, (alpha, beta)
    return None


def _is_close(a: Any, b: Any, tolerance: float) -> bool:
    if isinstance(a, _Form):
        return _is_close(a.terms, b.terms, tolerance)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(_is_close(*p, tolerance) for p in zip(a, b, strict=True))
    return bool(a == b) if isinstance(a, str) else math.isclose(a, b, rel_tol=tolerance)
