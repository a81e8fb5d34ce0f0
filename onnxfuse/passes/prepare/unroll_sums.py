"""Rewrite sums over a small leading factor of the channels, as in ResNeSt's split attention.

Such a sum reshapes [N, R * C, spatial...] to [N, R, C, spatial...], or stacks R tensors as SKNet
does. It may multiply that by a gate, and reduces axis 1. That is the sum of R slices of channels,
which needs no fifth axis. Two linear readers make it cheaper still:

    mean(x0 + x1) = mean(x)0 + mean(x)1
    conv(x0 + x1, W) = conv(x, [W, W])
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse.analysis.convs import FUSED_OP
from onnxfuse.analysis.views import is_feature_map
from onnxfuse.ir.graph import Constant, Graph, Node, Shape, Tensor, Variable
from onnxfuse.ir.shapes import infer
from onnxfuse.passes.prepare.stacks import MAX_TERMS, stacked, summed_axis

# A conv that takes the sum does (R - 1) * C * K more multiplications at each pixel, and saves about
# 2 * R * C accesses to memory. One access takes the time of some 256 multiplications.
_MAX_ADDED_FILTERS = 512


@dataclass(frozen=True)
class _Sum:
    #: The tensors that have the R * C channels between them.
    parts: tuple[Tensor, ...]
    radix: int
    channels: int
    #: [N, R, C, 1...]
    gate: Tensor | None
    nodes: tuple[Node, ...]


def unroll_sums(graph: Graph) -> None:
    after_conv: set[Tensor] = set()
    for node in graph.nodes:
        if node.kind in FUSED_OP or not after_conv.isdisjoint(node.inputs):
            after_conv.update(node.outputs)
    joined: dict[tuple[Tensor, ...], Tensor] = {}
    for node in list(graph.nodes):
        if summed_axis(node) == 1 and node.inputs[0] in after_conv and (found := _match(node)):
            _Rewriter(graph, found).rewrite(joined)
    graph.tidy()


def _match(node: Node) -> _Sum | None:
    terms = node.inputs[0]
    shape, maker = terms.shape, terms.producer
    if maker is None or shape is None or len(shape) < 4:
        return None
    radix, channels = shape[1:3]
    if not isinstance(radix, int) or not isinstance(channels, int) or not channels:
        return None
    if not 2 <= radix <= MAX_TERMS:
        return None
    if parts := _parts(terms, radix, channels):
        return _Sum(parts, radix, channels, None, (node,))
    if maker.kind == "Mul" and terms.sole_reader:
        for split, gate in (maker.inputs[:], maker.inputs[::-1]):
            is_gate = (gate.shape or ())[1:] == (radix, channels, *[1] * (len(shape) - 3))
            parts = _parts(split, radix, channels)
            # With fewer axes than the gate, broadcasting would move the radix off axis 1.
            has_all_axes = len(split.shape or ()) == len(shape)
            if parts and has_all_axes and is_gate and isinstance(gate, Variable):
                return _Sum(parts, radix, channels, gate, (maker, node))
    return None


def _parts(split: Tensor, radix: int, channels: int) -> tuple[Tensor, ...]:
    if (x := _unsplit(split, radix, channels)) is not None:
        return (x,)
    return stacked(split, 1) if (split.shape or ())[1:3] == (radix, channels) else ()


def _merged(shape: Shape, radix: int, channels: int) -> Shape:
    return (shape[0], radix * channels, *shape[3:])


def _unsplit(split: Tensor, radix: int, channels: int) -> Tensor | None:
    """The feature map that a Reshape made this tensor of, by factoring its channels."""
    node, shape = split.producer, split.shape
    if node is None or node.kind != "Reshape" or shape is None or shape[1:3] != (radix, channels):
        return None
    x = node.inputs[0]
    return x if is_feature_map(x) and x.shape == _merged(shape, radix, channels) else None


def _is_spatial_mean(node: Node, rank: int) -> bool:
    if node.kind != "ReduceMean" or node.attrs.get("keepdims", 1) != 1:
        return node.kind == "GlobalAveragePool"
    return sorted(axis % rank for axis in node.ints("axes", 1) or ()) == list(range(2, rank))


class _Rewriter:
    def __init__(self, graph: Graph, found: _Sum) -> None:
        self.graph, self.found = graph, found
        self.result = found.nodes[-1].outputs[0]
        self.keep_fp32 = any(node.keep_fp32 for node in found.nodes)

    def rewrite(self, joined: dict[tuple[Tensor, ...], Tensor]) -> None:
        """Sums over one stack share its Concat, which `joined` keeps."""
        parts = self.found.parts
        if len(parts) > 1 and parts not in joined:
            (joined[parts],) = self._op("Concat", list(parts), axis=1)
        x, gate = joined.get(parts, parts[0]), self._merged_gate()
        replaced = list(self.found.nodes)
        mean = self.result.sole_reader
        if gate is None and mean is not None and _is_spatial_mean(mean, len(x.shape or ())):
            self.result = mean.outputs[0]
            self.keep_fp32 |= mean.keep_fp32
            replaced.append(mean)
            (x,) = self._op("GlobalAveragePool", [x])
        if (conv := self.result.sole_reader) is not None and self._can_sum(conv):
            weight = conv.inputs[1]
            assert isinstance(weight, Constant)
            repeated = np.concatenate([weight.array] * self.found.radix, axis=1)
            conv.inputs[0] = x if gate is None else self._op("Mul", [x, gate])[0]
            conv.inputs[1] = self.graph.constant(f"{weight.name}_repeated", repeated, weight.dtype)
            return
        terms = self._slices(x)
        if gate is not None:
            pairs = zip(terms, self._slices(gate), strict=True)
            terms = [self._op("Mul", list(pair))[0] for pair in pairs]
        total, *middle, last = terms
        for term in middle:
            (total,) = self._op("Add", [term, total])
        self.graph.add("Add", [last, total], [self.result], replaces=replaced)

    def _can_sum(self, conv: Node) -> bool:
        """Whether the reader is a conv that visits each element once, and has time to spare."""
        weight, radix = conv.input(1), self.found.radix
        if conv.kind != "Conv" or not isinstance(weight, Constant) or self.keep_fp32:
            return False
        return (
            conv.inputs[0] is self.result
            and weight.shape[1:2] == (self.found.channels,)
            and {*weight.shape[2:], *conv.attrs.get("strides", ()), conv.attrs.get("group", 1)}
            == {1}
            and weight.shape[0] * (radix - 1) <= _MAX_ADDED_FILTERS * radix
        )

    def _merged_gate(self) -> Tensor | None:
        gate, radix, channels = self.found.gate, self.found.radix, self.found.channels
        if gate is None or gate.shape is None:
            return None
        if (source := _unsplit(gate, radix, channels)) is not None:
            return source
        target = [0, radix * channels, *[1] * (len(gate.shape) - 3)]
        return self._op("Reshape", [gate, self.graph.ints(f"{gate.name}_merged", target)])[0]

    def _slices(self, x: Tensor) -> list[Tensor]:
        sizes = [self.found.channels] * self.found.radix
        if self.graph.version < 13:
            return self._op("Split", [x], len(sizes), axis=1, split=sizes)
        return self._op("Split", [x, self.graph.ints(f"{x.name}_sizes", sizes)], len(sizes), axis=1)

    def _op(self, op: str, inputs: list[Tensor], count: int = 1, **attrs: Any) -> list[Tensor]:
        outputs = [self.graph.variable(f"{self.result.name}_{op}", 0, None) for _ in range(count)]
        node = self.graph.add(op, inputs, outputs, attrs)
        node.keep_fp32 = self.keep_fp32
        infer(self.graph, node)
        return list(outputs)
