"""Leave tokens where they are stored, through a hybrid network's reshapes, transposes and rolls.

One sweep in graph order. A move is only noted. An op that treats each token alike runs on the
stored tensor, and attention takes a table of rows. So a partition into windows or patches meets its
inverse, and neither is left. Any other reader gets its tensor back, with at most one Transpose.
"""

from dataclasses import replace

import numpy as np

from onnxfuse.analysis.activations import scalar
from onnxfuse.analysis.arrangements import (
    Arrangement,
    Digit,
    by_axis,
    cut_of,
    has_sizes,
    in_order,
    shape_of,
)
from onnxfuse.analysis.features import features
from onnxfuse.analysis.hybrids import has_tokens
from onnxfuse.analysis.numerics import batch_norm_affine
from onnxfuse.analysis.op_kinds import ELEMENTWISE
from onnxfuse.analysis.views import channels_last, inverse, permute
from onnxfuse.ir.graph import FLOAT, FLOAT_TYPES, Constant, Graph, Node, Shape, Tensor, Variable
from onnxfuse.ir.products import ONE, Product
from onnxfuse.ir.size_sources import RESHAPES, SizeSources
from onnxfuse.ops import schema

# The CUDA provider transposes at most this many axes.
_MAX_DIGITS = 8
_PER_TOKEN = (schema.FUSED_GEMM, schema.LAYER_NORM, schema.POINTWISE)
_PLAIN = {"X", "W", "B", "scale", "bias", "epsilon"}
_TOKENS = schema.SPECS[schema.FUSED_ATTENTION].inputs.index("tokens")


def collapse_moves(graph: Graph) -> None:
    if not has_tokens(graph) or graph.context.has_disputed_sizes:
        return
    sweep = _Sweep(graph)
    for node in list(graph.nodes):
        sweep.visit(node)
    for tensor in graph.outputs:
        sweep.restore(tensor, f"{tensor.name!r} is a graph output")
    graph.tidy()
    for node in list(graph.nodes):
        if node.kind == "Identity":
            graph.bypass(node, node.inputs[0])
    graph.tidy()


class _Sweep:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sizes = SizeSources(graph)
        self.places: dict[Tensor, Arrangement] = {}
        #: For a tensor that the graph can still make as it did, how many copies that takes.
        self.copies: dict[Tensor, int] = {}
        self.restored: set[Tensor] = set()
        #: When the sweep met each stored tensor.
        self.ages: dict[Tensor, int] = {}
        #: The results of attention, and of the ops on feature maps after it.
        self.attended: set[Tensor] = set()
        self.tables: dict[tuple[bytes, int], Constant] = {}

    def visit(self, node: Node) -> None:
        if not any(tensor in self.places for tensor in node.inputs):
            self.sizes.see(node)
        if node.keep_fp32 or not self._take(node):
            for tensor in list(node.inputs):
                self.restore(tensor, f"{node.op} {node.label!r} needs its input in this order")
        for tensor in node.outputs:
            self.ages[tensor] = len(self.ages)

    def _take(self, node: Node) -> bool:
        if not node.kind or not node.inputs or not all(map(has_sizes, node.outputs)):
            return False
        if node.op in (*RESHAPES, "Transpose"):
            return self._move(node)
        if node.op == "Slice":
            reader = node.outputs[0].sole_reader
            return reader is not None and self._rolled(reader) is not None
        if node.op == "Concat" and (place := self._rolled(node)) is not None:
            self.places[node.outputs[0]] = place
            return True
        if node.op == "ReduceMean":
            return self._pool(node)
        if node.op == schema.FUSED_ATTENTION:
            return self._attend(node)
        if not any(tensor in self.places for tensor in node.inputs):
            return False
        if node.op == "BatchNormalization":
            return self._normalize(node)
        is_plain = node.op in _PER_TOKEN and features(node) <= _PLAIN
        if (is_plain or node.op in ELEMENTWISE) and self._per_token(node):
            return True
        return (node.op in ELEMENTWISE or node.op == "Concat") and self._on_channels_first(node)

    def _place(self, tensor: Tensor) -> Arrangement:
        """A copy that has been made anyway serves its later readers too."""
        place = self.places.get(tensor)
        if place is None or (tensor in self.restored and not place.is_reshape):
            return Arrangement.of(tensor)
        return place

    def _is_movable(self, x: Tensor) -> bool:
        is_data = isinstance(x, Variable) and x.dtype in FLOAT_TYPES
        return is_data and has_sizes(x) and self.sizes.knows(shape_of(x))

    def _move(self, node: Node) -> bool:
        x, y = node.inputs[0], node.outputs[0]
        if not self._is_movable(x) or _is_fence(node):
            return False
        place = self._place(x).moved(node)
        if place is None or len(place.digits) > _MAX_DIGITS:
            return False
        self.places[y] = place
        if place.stored is x or x in self.copies:
            before = 0 if place.stored is x else self.copies[x]
            self.copies[y] = before + (node.op == "Transpose")
        return True

    def _rolled(self, concat: Node) -> Arrangement | None:
        """Where the result lies, if the node joins a tensor's tail to its head."""
        if concat.kind != "Concat" or len(concat.inputs) != 2 or concat.keep_fp32:
            return None
        makers = [part.producer for part in concat.inputs if part.sole_reader and part.producer]
        if [maker.kind for maker in makers] != ["Slice"] * 2:
            return None
        (tail, head), x = map(cut_of, concat.inputs), makers[0].inputs[0]
        if tail is None or head is None or makers[1].inputs[0] is not x or not self._is_movable(x):
            return None
        shape, place = shape_of(x), self.places.get(x) or Arrangement.of(x)
        axis = concat.attrs["axis"] % len(shape)
        spans = (head.start, head.end, tail.end) == (0, tail.start, shape[axis])
        if not spans or not axis == tail.axis == head.axis < len(shape) - 1:
            return None
        order, block = place.row_order(shape[-1]), Product.of(shape[axis:-1])
        if order is None or block.symbols or order.size % block.number:
            return None
        order = np.roll(order.reshape(-1, tail.end, block.number // tail.end), -tail.start, 1)
        is_back = np.array_equal(order.ravel(), np.arange(order.size))
        listed = () if is_back else tuple(order.ravel().tolist())
        return replace(Arrangement.of(place.stored), listed=listed)

    def _with_whole_rows(self, x: Tensor) -> Arrangement | None:
        place = self._place(x)
        fits = 2 <= len(shape_of(place.stored)) <= 5 and isinstance(shape_of(x)[-1], int)
        return place if fits and place.rows(shape_of(x)[-1]) is not None else None

    def _per_token(self, node: Node) -> bool:
        y = node.outputs[0]
        data = [t for t in node.inputs if t.name and not isinstance(t, Constant)]
        constants = [t for t in node.inputs if isinstance(t, Constant)]
        if node.op in ELEMENTWISE and (
            any(tensor.shape != y.shape for tensor in data)
            or any(set(tensor.shape[:-1]) - {1} for tensor in constants)
        ):
            return False
        places = [place for x in data if (place := self._with_whole_rows(x))]
        if len(places) < len(data) or len({(p.digits, p.listed) for p in places}) > 1:
            return False
        # The newest keeps its shape, so that the node can join the epilogue that makes it.
        lead = max(places, key=lambda place: self.ages.get(place.stored, -1))
        shape = shape_of(lead.stored)
        stored = {
            x: self.sizes.reshaped(place.stored, shape, f"{x.name}_tokens")
            for x, place in zip(data, places, strict=True)
        }
        for tensor in constants if node.op in ELEMENTWISE else ():
            if len(tensor.shape) > 1:
                stored[tensor] = self.graph.constant(
                    tensor.name, tensor.array.ravel(), tensor.dtype
                )
        node.inputs = [stored.get(tensor, tensor) for tensor in node.inputs]
        self._store(node, lead)
        return True

    def _on_channels_first(self, node: Node) -> bool:
        """An op on feature maps that attention made, which the layout pass could not yet see."""
        y, shape = node.outputs[0], shape_of(node.outputs[0])
        data = [t for t in node.inputs if t.name and scalar(t, 0) is None]
        if len(shape) < 3 or not all(
            len(x.shape or ()) == len(shape) and x in self.places for x in data
        ):
            return False
        joins = node.op == "Concat"
        if node.attrs["axis"] % len(shape) != 1 if joins else any(x.shape != shape for x in data):
            return False
        order, stored = channels_last(len(shape)), {}
        for x in data:
            place, moved = self._place(x), permute(x.shape, order)
            turned = place.transposed(shape_of(x), order)
            if place.stored not in self.attended or turned is None or not turned.is_reshape:
                return False
            stored[x] = (place.stored, moved)
        result = self.graph.variable(f"{y.name}_tokens", y.dtype, permute(shape, order))
        back = Arrangement.of(result).transposed(shape_of(result), inverse(order))
        assert back is not None
        inputs = [
            self.sizes.reshaped(*stored[x], f"{x.name}_tokens") if x in stored else x
            for x in node.inputs
        ]
        if joins:
            self.graph.add(schema.CHANNEL_CONCAT, inputs, [result], {}, [node])
        else:
            node.inputs, node.outputs = inputs, [result]
        result.in_region = True
        self.attended.add(result)
        self.places[y] = back
        return True

    def _pool(self, mean: Node) -> bool:
        """A mean of all a sample's tokens, which may be in any order."""
        x, y = mean.inputs[0], mean.outputs[0]
        rank, axes = len(x.shape or ()), mean.ints("axes", 1)
        if (
            rank < 3
            or not self._is_movable(x)
            or sorted(a % rank for a in axes or ()) != list(range(1, rank - 1))
        ):
            return False
        place = self._with_whole_rows(x)
        if place is None or not place.stored.in_region or not _keeps_samples(place, x):
            return False
        *spatial, channels = shape_of(place.stored)[1:]
        if not set(Product.of(spatial).symbols) <= self.graph.context.never_empty:
            return False
        shape = (shape_of(x)[0], *[1] * len(spatial), channels)
        pooled = self.graph.variable(f"{y.name}_pooled", x.dtype, shape)
        pooled.in_region = True
        self.graph.add(schema.GLOBAL_POOL, [place.stored], [pooled], {"mode": "average"}, [mean])
        self.places[y] = Arrangement.of(pooled)
        return True

    def _normalize(self, node: Node) -> bool:
        """A BatchNorm of tokens that are flattened to rows, as in LeViT."""
        x, affine = node.inputs[0], batch_norm_affine(node)
        place = self._with_whole_rows(x) if len(x.shape or ()) == 2 else None
        if place is None or affine is None:
            return False
        vectors = (self.graph.constant(f"{node.label}_affine", values, FLOAT) for values in affine)
        inputs = [place.stored, *vectors]
        self._store(self.graph.add(schema.POINTWISE, inputs, node.outputs[:1], {}, [node]), place)
        return True

    def _attend(self, node: Node) -> bool:
        operands, reason = (
            node.inputs[:3],
            f"attention {node.label!r} needs its input in this order",
        )
        places = [self._with_whole_rows(x) for x in operands]
        plain = [_holds_sequences(place, x) for place, x in zip(places, operands, strict=True)]
        table = None if all(plain) else self._table(places, operands)
        for index, place in enumerate(places):
            if place is not None and (table is not None or plain[index]):
                node.inputs[index] = place.stored
        for tensor in list(node.inputs):
            self.restore(tensor, reason)
        if table is not None:
            node.set_input(_TOKENS, table)
            self.graph.context.report.blocks["attention with its windows"] += 1
        if places[0] is not None and (table is not None or plain[0]):
            self._store(node, places[0])
        self.attended.add(node.outputs[0])
        return True

    def _table(self, places: list[Arrangement | None], operands: list[Tensor]) -> Constant | None:
        """The rows of each sequence of a sample, if they are the same for all the operands."""
        length, orders = shape_of(operands[0])[1], []
        for place, x in zip(places, operands, strict=True):
            if place is None or len(shape_of(place.stored)) < 3 or shape_of(x)[1] != length:
                return None
            order = place.row_order(shape_of(x)[-1])
            if order is None or not isinstance(length, int) or order.size % length:
                return None
            orders.append(order.astype(np.int32).reshape(-1, length))
        if not all(np.array_equal(order, orders[0]) for order in orders):
            return None
        key = (orders[0].tobytes(), len(orders[0]))
        if key not in self.tables:
            self.tables[key] = self.graph.constant("window_rows", orders[0])
        return self.tables[key]

    def _store(self, node: Node, like: Arrangement) -> None:
        """Make a node write its rows in the order and the shape that `like` has them in."""
        y = node.outputs[0]
        shape = (*shape_of(like.stored)[:-1], shape_of(y)[-1])
        if like.is_reshape and shape == y.shape:
            y.in_region |= like.stored.in_region
            return
        stored = node.outputs[0] = self.graph.variable(f"{y.name}_tokens", y.dtype, shape)
        stored.in_region = like.stored.in_region or y.in_region
        self.ages[stored] = len(self.ages)
        self.places[y] = like.with_rows_of(stored)

    def restore(self, tensor: Tensor, reason: str) -> None:
        place = self.places.get(tensor)
        if place is None or tensor in self.restored:
            return
        assert isinstance(tensor, Variable)
        self.restored.add(tensor)
        if self.copies.get(tensor, 2) <= (not place.is_reshape):
            return  # The model's own nodes are as good.
        if tensor.producer is not None:
            self.graph.remove(tensor.producer)
        x = self._gathered(place) if place.listed else place.stored
        if place.digits != in_order(shape_of(x)):
            source, perm = _as_transpose(replace(place, stored=x), shape_of(tensor))
            x = self.sizes.reshaped(x, source, f"{tensor.name}_split")
            shape = tuple(source[axis] for axis in perm)
            y = (
                tensor
                if shape == tensor.shape
                else self.graph.variable(f"{tensor.name}_moved", x.dtype, shape)
            )
            self.graph.add("Transpose", [x], [y], {"perm": perm}).reason = reason
            x = y
        if x.shape != tensor.shape:
            self.sizes.reshape(x, tensor)
        elif x is not tensor:
            self.graph.add("Identity", [x], [tensor])

    def _gathered(self, place: Arrangement) -> Tensor:
        x = place.stored
        shape = (shape_of(x)[0], len(place.listed), shape_of(x)[-1])
        rows = self.sizes.reshaped(x, shape, f"{x.name}_rows")
        y = self.graph.variable(f"{x.name}_rolled", x.dtype, shape)
        self.graph.add(
            "Gather", [rows, self.graph.ints("rolled_rows", place.listed)], [y], {"axis": 1}
        )
        return y


def _holds_sequences(place: Arrangement | None, x: Tensor) -> bool:
    """Whether each sample of the stored tensor is one of x's sequences, in order."""
    return place is not None and place.is_reshape and _keeps_samples(place, x)


def _keeps_samples(place: Arrangement, x: Tensor) -> bool:
    """Whether each sample of the stored tensor holds one of x's, in any order."""
    stored = shape_of(place.stored)
    is_inside = place.is_reshape or place.row_order(stored[-1]) is not None
    return is_inside and len(stored) > 2 and stored[0] == shape_of(x)[0]


def _is_fence(node: Node) -> bool:
    """Whether a reshape may be there to keep ONNX Runtime from moving a Transpose past a Resize."""
    readers = node.outputs[0].readers
    if node.op == "Flatten":
        return any(reader.kind == "Reshape" and _is_fence(reader) for reader in readers)
    return node.op == "Reshape" and any(reader.kind == "Resize" for reader in readers)


def _as_transpose(place: Arrangement, shape: Shape) -> tuple[Shape, list[int]]:
    """A shape of the stored tensor, and the permutation that puts it in order.

    It keeps the axes of `shape` where it can, since the ops around may then take the Transpose.
    """
    axes = by_axis(place.digits, shape)
    if axes is not None and all(len(axis) <= 1 for axis in axes):
        digits = [axis[0] if axis else Digit(ONE, ONE) for axis in axes]
    else:
        digits = list(place.digits)
    inward, stride = [], ONE
    while (
        found := next(
            (i for i, d in enumerate(digits) if d.stride == stride and d.size != ONE), None
        )
    ) is not None:
        inward.append(found)
        stride *= digits[found].size
    order = [i for i, digit in enumerate(digits) if digit.size == ONE] + inward[::-1]
    return tuple(digits[i].size.dim for i in order), [order.index(i) for i in range(len(digits))]
