"""Compute all the projections of an embedding in one FusedGemm.

A diffusion U-Net projects its time embedding once for each block, and a style network its style
code once for each norm. Each is a launch or several, for a few rows. Merged, they are one product,
of which each block reads its range.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxfuse.analysis.activations import channel_vector, scalar
from onnxfuse.analysis.arrangements import cut_of
from onnxfuse.analysis.chains import is_gate
from onnxfuse.analysis.channel_ranges import add_slices
from onnxfuse.analysis.features import SAMPLE_SCALE, SAMPLE_SHIFT, features, weight_shape
from onnxfuse.analysis.numerics import in_range
from onnxfuse.analysis.op_kinds import ELEMENTWISE
from onnxfuse.ir.graph import FLOAT, Array, Constant, Graph, Node, Tensor, Variable
from onnxfuse.ir.reshaping import add_with_axes
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

_MOVES = ("Reshape", "Squeeze", "Unsqueeze", "Transpose")
_PRODUCTS = ("Gemm", "MatMul")
_CUTS = ("Slice", "Split", schema.CHANNEL_SPLIT)
# Bounds the search from each use, so that the passes take linear time.
_MAX_STEPS = 12
# An exporter may spell the activation before the projections again for each.
_MAX_REPEATED_DEPTH = 5


@dataclass(frozen=True)
class _Rows:
    """A tensor that is some of a layer's filters, plus a constant."""

    layer: Node
    filters: range
    shift: Array
    #: The nodes between the layer and the tensor.
    steps: tuple[Node, ...] = ()


def reach_embeddings(graph: Graph) -> None:
    """Extend the regions back to the dense layers that give them a vector for each sample."""
    found = list(_per_sample_operands(graph))
    seen = set(found)
    for tensor in found:  # The list grows as it is read.
        node = tensor.producer
        if node is None or node.kind not in (*_MOVES, *_CUTS, *ELEMENTWISE, *_PRODUCTS):
            continue
        if node.op in _PRODUCTS and len(node.inputs[0].shape or ()) == 2:
            node.inputs[0].in_region = True
        fresh = [t for t in dict.fromkeys(node.inputs) if t not in seen and _is_vectors(t)]
        found += fresh
        seen.update(fresh)


def merge_embeddings(graph: Graph) -> None:
    traced = {t: rows for t in _per_sample_operands(graph) if (rows := _trace(t, _MAX_STEPS))}
    steps = {step for rows in traced.values() for step in (rows.layer, *rows.steps)}
    # A layer that something else reads would be computed twice.
    needed = {
        rows.layer
        for rows in traced.values()
        for y in (y for step in (rows.layer, *rows.steps) for y in step.outputs)
        if y.is_output or (y not in traced and not steps.issuperset(y.readers))
    }
    groups: dict[Hashable, dict[Tensor, _Rows]] = {}
    for tensor, rows in traced.items():
        if rows.layer not in needed:
            source = _identity(rows.layer.inputs[Input.X], _MAX_REPEATED_DEPTH)
            groups.setdefault((source, len(tensor.shape or ())), {})[tensor] = rows
    for group in groups.values():
        if len(group) > 1:
            _merge(graph, group)
    graph.tidy()


def _is_vectors(tensor: Tensor) -> bool:
    """Whether a computed tensor has one vector for each sample, whatever axes of size 1 it has."""
    shape = tensor.shape or ()
    return isinstance(tensor, Variable) and sum(size != 1 for size in shape[1:]) == 1


def _per_sample_operands(graph: Graph) -> Iterator[Tensor]:
    """The tensors that shift or scale each sample's channels in a region."""
    for node in graph.nodes:
        if node.kind in ("Add", "Mul"):
            for operand, x in (node.inputs, node.inputs[::-1]):
                if x.in_region and _is_vectors(operand) and is_gate(operand, x):
                    yield operand
        elif node.kind == schema.NORM_STATISTICS:
            yield from filter(None, map(node.input, (SAMPLE_SCALE, SAMPLE_SHIFT)))


def _trace(tensor: Tensor, depth: int) -> _Rows | None:
    node = tensor.producer
    if node is None or node.keep_fp32 or not depth or not _is_vectors(tensor):
        return None
    if node.kind == schema.FUSED_GEMM:
        if len(tensor.shape or ()) != 2 or not features(node) <= {"X", "W", "B"}:
            return None
        filters, bias = weight_shape(node)[0], node.constant(Input.B)
        return _Rows(node, range(filters), np.zeros(filters) + (0 if bias is None else bias))
    source = next((t for t in node.inputs if isinstance(t, Variable)), None)
    if source is None or node.kind not in (*_MOVES, *_CUTS, "Add") or not source.shape:
        return None
    rows = _trace(source, depth - 1) if source.shape[:1] == (tensor.shape or ())[:1] else None
    rows = None if rows is None else _after(rows, node, source, tensor)
    return None if rows is None else replace(rows, steps=(*rows.steps, node))


def _after(rows: _Rows, node: Node, x: Tensor, y: Tensor) -> _Rows | None:
    if node.op == "Add":
        addend = node.inputs[node.inputs[0] is x]
        number = scalar(addend, len(x.shape or ()))
        values = channel_vector(addend, x) if number is None else np.array([number])
        fits = values is not None and x.shape == y.shape and in_range(rows.shift + values, FLOAT)
        return replace(rows, shift=rows.shift + values) if fits else None
    if node.op in _MOVES:
        keeps_samples = node.op != "Transpose" or node.attrs.get("perm", [])[:1] == [0]
        return rows if keeps_samples else None
    cut = cut_of(y)
    if cut is None or cut.axis == 0 or (x.shape or ())[cut.axis] != len(rows.filters):
        return None
    part = slice(cut.start, cut.end)
    return replace(rows, filters=rows.filters[part], shift=rows.shift[part])


def _identity(tensor: Tensor, depth: int) -> Hashable:
    """Equal for two tensors that the same elementwise ops make of the same tensors."""
    node = tensor.producer
    if isinstance(tensor, Constant) and (number := scalar(tensor, 0)) is not None:
        return tensor.dtype, number
    if node is None or node.kind not in ELEMENTWISE or node.keep_fp32 or not depth:
        return tensor
    return node.op, repr(node.attrs), tuple(_identity(x, depth - 1) for x in node.inputs)


def _merge(graph: Graph, group: dict[Tensor, _Rows]) -> None:
    (first, rows), *_ = group.items()
    layer, rank = rows.layer, len(first.shape or ())
    x, dtype = layer.inputs[Input.X], layer.inputs[Input.W].dtype
    assert x.shape is not None
    leading = (x.shape[0], *[1] * (rank - 2))
    if rank > 2:
        lifted = graph.variable(f"{x.name}_lifted", x.dtype, (*leading, x.shape[1]))
        add_with_axes(graph, "Unsqueeze", x, list(range(1, rank - 1)), lifted)
        x = lifted
    weights = [_weights(part) for part in group.values()]
    widths = [len(weight) for weight in weights]
    name = f"{layer.name}_merged"
    inputs = [
        graph.constant(f"{name}_weight", np.concatenate(weights), dtype),
        graph.constant(f"{name}_bias", np.concatenate([r.shift for r in group.values()]), FLOAT),
    ]
    whole = graph.variable(name, first.dtype, (*leading, sum(widths)))
    merged = graph.add(schema.FUSED_GEMM, [x, *inputs], [whole])
    merged.name, merged.pattern = layer.name, layer.pattern
    parts = [graph.variable(f"{old.name}_range", old.dtype, old.shape) for old in group]
    add_slices(graph, whole, parts, widths)
    for old, part in zip(group, parts, strict=True):
        graph.redirect(old, part)
        part.origin, part.in_region = old.origin, True
    graph.context.report.blocks["projection of an embedding, merged with the others"] += len(group)


def _weights(rows: _Rows) -> Array:
    weight = rows.layer.constant(Input.W)
    assert weight is not None
    return weight[rows.filters.start : rows.filters.stop]
