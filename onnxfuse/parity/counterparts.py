"""Finds the original's tensors and choices in the optimized model."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnxfuse.errors import InputError
from onnxfuse.harness.arrays import Array
from onnxfuse.ops.schema import TensorOrigin, tensor_origins
from onnxfuse.parity import probes
from onnxfuse.parity.compare import deviation
from onnxfuse.parity.flow import Choice

Order = tuple[int, ...]

# The optimizer records no origin for a tensor whose axes are in some order other than these two.
_PERMUTED = re.compile(r"_permuted(_\d+)?$")
_BARRIER = re.compile(r"_shielded(_\d+)?$")
_RANKINGS = ("ArgMax", "ArgMin", "TopK")


@dataclass(frozen=True)
class Counterpart:
    """A tensor of the original, and the optimized model's tensor that holds the same values."""

    tensor: str
    stored: str
    #: None if the layout has to be found from the values.
    origin: TensorOrigin | None

    def order(self, stored: Array, like: Array) -> Order:
        """The transposition of `stored` to the original's layout, in which `like` is."""
        axes = tuple(range(stored.ndim))
        if self.origin is not None:
            is_moved = self.origin.channels_last and stored.ndim > 1
            return (0, axes[-1], *axes[1:-1]) if is_moved else axes
        fitting = [
            o for o in itertools.permutations(axes) if stored.transpose(o).shape == like.shape
        ]
        if len(fitting) < 2 or not like.size:
            return fitting[0] if fitting else axes
        return min(fitting, key=lambda order: deviation(like, stored.transpose(order)).rms[0])

    def restored(self, stored: Array, like: Array) -> Array:
        if self.origin is not None and self.origin.channels is not None and stored.ndim:
            is_real = np.ones(stored.shape[-1], bool)
            for start, end in self.origin.holes:
                is_real[start:end] = False
            stored = stored[..., is_real][..., : self.origin.channels]
        if self.origin is not None and self.origin.grid:
            scale, zero = map(np.float32, self.origin.grid)
            stored = (stored - zero) * scale
        return stored.transpose(self.order(stored, like))


@dataclass(frozen=True)
class Twin:
    """A choice of the original, as the optimized model makes it."""

    choice: Choice
    #: Where the node is in the optimized graph, if it was found.
    position: int | None
    inputs: list[Counterpart] = field(default_factory=list)
    #: The results of a ranking that depend on how it breaks ties.
    ranks: list[Counterpart] = field(default_factory=list)

    def is_tie(self, ranked: Array, first: Array, second: Array) -> bool:
        """Whether two results of this ranking pick equal values, each from a place of its own."""
        node = self.choice.node
        axis = _attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
        if first.shape != second.shape:
            return False
        if first.dtype.kind != "f":
            if first.ndim < ranked.ndim:
                first, second = np.expand_dims(first, axis), np.expand_dims(second, axis)
            is_inside = ((second >= 0) & (second < ranked.shape[axis])).all()
            if not (is_inside and np.diff(np.sort(second, axis), axis=axis).all()):
                return False
            first, second = (np.take_along_axis(ranked, ranks, axis) for ranks in (first, second))
        if _attribute(node, "sorted", 1) == 0:
            first, second = np.sort(first, axis), np.sort(second, axis)
        return np.array_equal(first, second, equal_nan=True)


class Counterparts:
    def __init__(self, optimized: onnx.ModelProto) -> None:
        try:
            self._recorded = tensor_origins(optimized)
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"the optimized model's record of its layers is damaged: {error}"
            ) from None
        self._nodes = list(optimized.graph.node)
        nodes = (n for n in probes.sorted_nodes(optimized.graph) if n.op_type != "Constant")
        #: The node that makes each computed tensor, in order.
        self.makers = {name: node for node in nodes for name in node.output if name}
        self._by_origin: dict[str, Counterpart] = {}
        for counterpart in self:
            self._by_origin.setdefault(counterpart.tensor, counterpart)

    def __iter__(self) -> Iterator[Counterpart]:
        """Each computed tensor under its origin's name, which the original may not have."""
        return map(self._own, self.makers)

    def find(self, tensor: str) -> Counterpart | None:
        return self._by_origin.get(tensor)

    def through_casts(self, stored: str) -> Iterator[Counterpart]:
        """What a tensor stands for, itself and through the Casts and barriers before it."""
        source = stored
        while True:
            own = self._own(source)
            yield Counterpart(own.tensor, stored, own.origin)
            maker = self.makers.get(source)
            if maker is not None and _BARRIER.search(source):  # An Unsqueeze, then a Squeeze.
                maker = self.makers.get(maker.input[0])
            elif maker is not None and maker.op_type != "Cast":
                return
            if maker is None:
                return
            source = maker.input[0]

    def twins(self, choices: Sequence[Choice], original: onnx.GraphProto) -> list[Twin]:
        return [self._twin(choice, self._position(choice.node, original)) for choice in choices]

    def _own(self, stored: str) -> Counterpart:
        if origin := self._recorded.get(stored):
            return Counterpart(origin.name, stored, origin)
        tensor = _PERMUTED.sub("", stored)
        return Counterpart(tensor, stored, TensorOrigin(stored) if tensor == stored else None)

    def _position(self, node: onnx.NodeProto, original: onnx.GraphProto) -> int | None:
        """By its results, by its name, or as the only node of its kind."""
        alike = {i: n for i, n in enumerate(self._nodes) if n.op_type == node.op_type}
        results = set(filter(None, node.output))
        for position, other in alike.items():
            if any(self._own(name).tensor in results for name in other.output):
                return position
        named = [i for i, other in alike.items() if node.name and other.name == node.name]
        is_alone = sum(other.op_type == node.op_type for other in original.node) == len(alike) == 1
        return next(iter(named or (alike if is_alone else ())), None)

    def _twin(self, choice: Choice, position: int | None) -> Twin:
        if position is None:
            return Twin(choice, None, list(filter(None, map(self.find, choice.inputs))))
        node = self._nodes[position]
        read = [name for name in dict.fromkeys(probes.reads(node)) if name in self.makers]
        known = {c.tensor: c for name in read for c in self.through_casts(name)}
        for tensor, stored in zip(choice.node.input, node.input, strict=False):
            if stored in self.makers:
                known.setdefault(tensor, Counterpart(tensor, stored, None))
        inputs = [known[tensor] for tensor in choice.inputs if tensor in known]
        ranks = []
        if node.op_type in _RANKINGS and inputs:
            first = 0 if _attribute(node, "sorted", 1) == 0 else -1
            for tensor, stored in zip(
                choice.node.output[first:], node.output[first:], strict=False
            ):
                own = self._own(stored)
                ranks.append(own if own.tensor == tensor else Counterpart(tensor, stored, None))
        return Twin(choice, position, inputs, ranks)


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
