"""Bookkeeping for the layout pass: which tensors are stored with their axes in another order.

Axis i of a stored tensor is axis `order[i]` of the original. The original is rebuilt, by one
Transpose, only if something that cannot use the stored tensor reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxfuse.ir.graph import FLOAT_TYPES, Constant, Graph, Node, Shape, Tensor, Variable
from onnxfuse.ops.schema import TensorOrigin
from onnxfuse.report import Refusal

Order = tuple[int, ...]

NOT_WANTED = Refusal("no conv follows that would gain from channels-last")


def is_feature_map(tensor: Tensor) -> bool:
    """Whether our ops take the tensor's type and rank."""
    return tensor.dtype in FLOAT_TYPES and 3 <= len(tensor.shape or ()) <= 5


def has_pixels(graph: Graph, stored: Tensor) -> bool:
    """A reduction or a Pad takes an empty spatial axis, and a pool or a conv does not."""
    spatial = (stored.shape or ())[1:-1]
    return (
        is_feature_map(stored)
        and 0 not in spatial
        and graph.context.maybe_empty.isdisjoint(spatial)
    )


def unchanged(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def inverse(order: Sequence[int]) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def permute(shape: Shape | None, order: Order) -> Shape:
    assert shape is not None
    return tuple(shape[axis] for axis in order)


@dataclass(frozen=True)
class View:
    stored: Tensor
    order: Order


class Layout:
    def __init__(self, graph: Graph, wanted: set[Tensor]) -> None:
        self.graph = graph
        self.views: dict[Tensor, View] = {}
        #: Tensors that may reach a conv, a pool or a Transpose without leaving the region.
        self.wanted = wanted
        #: Weights already permuted, so that convs that shared one still do.
        self.weights: dict[tuple[Constant, str, int], Constant] = {}
        self._copies: dict[tuple[Tensor, Order], Tensor] = {}

    def is_wanted(self, node: Node) -> bool:
        return any(output in self.wanted for output in node.outputs)

    def view(self, tensor: Tensor) -> View:
        return self.views.get(tensor) or View(tensor, unchanged(len(tensor.shape or ())))

    def ordered(self, tensor: Tensor, order: Order, reader: Node) -> Tensor:
        """The tensor stored in `order`. Every reader shares one Transpose."""
        view = self.view(tensor)
        perm = tuple(view.order.index(axis) for axis in order)
        if perm == unchanged(len(perm)):
            return view.stored
        if (view.stored, perm) not in self._copies:
            copy: Tensor
            if isinstance(view.stored, Constant):
                values = np.ascontiguousarray(view.stored.array.transpose(perm))
                copy = self.graph.constant(f"{tensor.name}_permuted", values)
            else:
                copy = self._stand_in(tensor, order)
                node = self.graph.add("Transpose", [view.stored], [copy], {"perm": list(perm)})
                node.reason = f"{reader.op} {reader.label!r} " + (
                    "needs the axes in another order"
                    if tensor in self.views
                    else f"reads {tensor.name!r} from outside a channels-last region"
                )
            self._copies[view.stored, perm] = copy
        return self._copies[view.stored, perm]

    def result(self, tensor: Variable, order: Order) -> Variable:
        """The variable that a rewritten node writes in place of `tensor`."""
        if order == unchanged(len(order)):
            tensor.in_region = True
            return tensor
        stored = self._stand_in(tensor, order)
        self.views[tensor] = View(stored, order)
        return stored

    def move(self, node: Node, order: Order) -> None:
        """Make a node write all its outputs in `order`."""
        node.outputs = [self.result(t, order) if t.name else t for t in node.outputs]

    def restore(self, tensor: Tensor, reason: str) -> None:
        """Rebuild an original tensor, if it has no producer any more."""
        if isinstance(tensor, Variable) and tensor in self.views and tensor.producer is None:
            view = self.views[tensor]
            perm = list(inverse(view.order))
            self.graph.add("Transpose", [view.stored], [tensor], {"perm": perm}).reason = reason

    def select(self, vector: Tensor, positions: Sequence[int]) -> Tensor:
        """Some elements of a vector that has one per axis, such as a Resize's scales."""
        name = f"{vector.name}_permuted"
        if isinstance(vector, Constant):
            return self.graph.constant(name, vector.array[list(positions)])
        result = self.graph.variable(name, vector.dtype, [len(positions)])
        self.graph.add("Gather", [vector, self.graph.ints(f"{name}_order", positions)], [result])
        return result

    def _stand_in(self, tensor: Tensor, order: Order) -> Variable:
        is_last = order == channels_last(len(order))
        name = f"{tensor.name}_{'channels_last' if is_last else 'permuted'}"
        stored = self.graph.variable(name, tensor.dtype, permute(tensor.shape, order))
        stored.in_region = True
        if is_last and tensor.original:
            stored.origin = TensorOrigin(tensor.name, channels_last=True)
        elif is_last and tensor.origin and not tensor.origin.channels_last:
            stored.origin = TensorOrigin(tensor.origin.name, channels_last=True)
        return stored
