"""Layout rules for the ops that regroup axes.

A reshape splits or merges runs of neighbouring axes. It costs nothing in another layout as long
as each run is still stored together and in order. Axes of size 1 may go anywhere.
"""

import itertools

from onnxfuse.analysis.views import (
    NOT_WANTED,
    Layout,
    Order,
    channels_last,
    permute,
    unchanged,
)
from onnxfuse.ir.graph import Node, Shape
from onnxfuse.ir.reshaping import (
    add_reshape,
    can_reshape,
    is_disputed,
    solves_for_a_size,
)
from onnxfuse.ir.shapes import volume
from onnxfuse.ir.size_vectors import UNTRACED, sizes_of
from onnxfuse.report import Refusal


def reshape(layout: Layout, node: Node) -> Refusal | None:
    x, y = node.inputs[0], node.outputs[0]
    if x not in layout.views or x.shape is None or y.shape is None or 0 in (*x.shape, *y.shape):
        return Refusal("its shapes are unknown or empty")
    runs = _runs(x.shape, y.shape)
    if runs is None:
        return Refusal("its axes cannot be matched to its input's")
    wanted, rank = y in layout.wanted, len(y.shape)
    source = layout.views[x].order
    order = _carry(runs, source, rank)
    preferred = [channels_last(rank)] if wanted and rank > 2 else []
    if order is not None:
        # Where only axes of size 1 differ, choose an order that needs no Transpose later.
        options = (*preferred, unchanged(rank), order)
        order = next(o for o in options if _sized(o, y.shape) == _sized(order, y.shape))
    elif preferred:
        # A channel shuffle: one Transpose, straight to the order that the next conv needs.
        order = preferred[0]
        needed = _carry([(out, into) for into, out in runs], order, len(x.shape))
        if needed is None:
            return Refusal("it mixes channels with other axes")
        source = needed
    if order is None:
        return Refusal("it mixes channels with other axes")
    if not wanted and order != unchanged(rank):
        return NOT_WANTED
    graph, solves = layout.graph, solves_for_a_size(node)
    if can_reshape(graph, permute(x.shape, source), permute(y.shape, order), solves):
        add_reshape(graph, layout.ordered(x, source, node), layout.result(y, order), [node], solves)
    elif source[0] == order[0] == 0 and _names_each_size(node) and not is_disputed(graph, y.shape):
        node.inputs = [layout.ordered(x, source, node), layout.select(node.inputs[1], order)]
        layout.move(node, order)
    else:
        return Refusal("too many of its sizes are known only at run time")
    return None


def _names_each_size(node: Node) -> bool:
    """Whether a Reshape's target copies no size by its position, and so may be reordered."""
    target = sizes_of(node.input(1)) if node.op == "Reshape" else None
    return target is not None and 0 not in target and UNTRACED not in str(target)


def _sized(order: Order, shape: Shape) -> Order:
    return tuple(axis for axis in order if shape[axis] != 1)


def _runs(source: Shape, result: Shape) -> list[tuple[Order, Order]] | None:
    """Pair the shortest runs of axes of the two shapes that provably hold the same elements."""
    into, out = (_sized(unchanged(len(shape)), shape) for shape in (source, result))
    if not into or not out:
        return None if into or out else []
    before, after = permute(source, into), permute(result, out)
    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(into)), range(1, len(out))):
        agree = volume(before[:i]) == volume(after[:j]) or volume(before[i:]) == volume(after[j:])
        if agree and i > cuts[-1][0] and j > cuts[-1][1]:
            cuts.append((i, j))
    cuts.append((len(into), len(out)))
    return [(into[i:k], out[j:m]) for (i, j), (k, m) in itertools.pairwise(cuts)]


def _carry(runs: list[tuple[Order, Order]], order: Order, rank: int) -> Order | None:
    """The order of the second shape that has the memory of the first in `order`, if any."""
    runs = sorted(runs, key=lambda run: order.index(run[0][0]))
    needed = [axis for run, _ in runs for axis in run]
    if needed != [axis for axis in order if axis in needed]:
        return None
    sized = [axis for _, run in runs for axis in run]
    return (*(axis for axis in range(rank) if axis not in sized), *sized)
