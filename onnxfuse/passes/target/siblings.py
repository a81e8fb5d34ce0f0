"""Make one convolution of those that slide the same window over the same tensor.

Inception's 1x1 branches, a C3 stage's two halves and a detection head's towers are such siblings.
Their filters are stacked, and their readers take slices of the result, which share_channels then
lets them read in place. Siblings are joined only where it can.
"""

import numpy as np

from onnxfuse.analysis.channel_ranges import add_slices, can_read_range, can_write_range, width
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs
from onnxfuse.passes.target.block_kernels import has_one_tap
from onnxfuse.passes.target.blocks import SIMPLE_FEATURES


@needs(types_are_final)
def merge_siblings(graph: Graph) -> None:
    families: dict[tuple[Tensor, str], list[Node]] = {}
    for node in graph.nodes:
        if _is_plain(node):
            window = repr((weight_shape(node)[1:], sorted(node.attrs.items())))
            families.setdefault((node.inputs[Input.X], window), []).append(node)
    for family in (family for family in families.values() if len(family) > 1):
        free = [conv for conv in family if _may_be_slice(conv.outputs[0])]
        # A result at an end of a Concat is written there, with the others just beyond that end.
        anchor = next((conv for conv in family if _ends_a_concat(conv.outputs[0])), None)
        if anchor is not None and free:
            _merge_into_concat(graph, anchor, free)
        elif len(free) > 1:
            results = [conv.outputs[0] for conv in free]
            add_slices(graph, _merge(graph, free), results, map(width, results))
    graph.tidy()


def _is_plain(node: Node) -> bool:
    return (
        node.kind == schema.FUSED_CONV
        and features(node) <= SIMPLE_FEATURES
        and node.attrs["group"] == 1
        and node.inputs[Input.X].dtype == node.outputs[0].dtype in (FLOAT16, BFLOAT16)
        and width(node.outputs[0]) > 0
    )


def _reads_slice(node: Node, tensor: Tensor) -> bool:
    """A grouped convolution may need a copy of it."""
    return can_read_range(node, tensor) and node.attrs.get("group", 1) == 1


def _may_be_slice(y: Tensor) -> bool:
    """What a window makes for a 1x1 convolution alone is better kept on the chip, in a chain."""
    reader = y.sole_reader
    is_x = reader and reader.kind == schema.FUSED_CONV and reader.inputs[Input.X] is y
    if reader and is_x and has_one_tap(reader) and not has_one_tap(y.inputs[0]):
        return False
    return not y.is_output and all(_reads_slice(node, y) for node in y.readers)


def _ends_a_concat(y: Tensor) -> bool:
    concat = y.sole_reader
    if concat is None or concat.kind != schema.CHANNEL_CONCAT:
        return False
    joined, parts = concat.outputs[0], concat.inputs
    return (
        y in (parts[0], parts[-1])
        and len(set(parts)) == len(parts)
        and all(width(part) and can_write_range(part, {concat}) for part in parts)
        and not joined.is_output
        and all(_reads_slice(node, joined) for node in joined.readers)
    )


def _merge_into_concat(graph: Graph, anchor: Node, free: list[Node]) -> None:
    own, results = anchor.outputs[0], [conv.outputs[0] for conv in free]
    concat = own.readers[0]
    joined, is_first = concat.outputs[0], concat.inputs[0] is own
    extra = sum(map(width, results))
    merged = _merge(graph, [*free, anchor] if is_first else [anchor, *free])
    add_slices(graph, merged, results, map(width, results), 0 if is_first else width(own))
    concat.inputs[0 if is_first else -1] = merged
    concat.outputs[0] = wider = _widened(graph, joined, width(joined) + extra)
    add_slices(graph, wider, [joined], [width(joined)], extra if is_first else 0)
    assert merged.producer is not None
    merged.producer.inner_tensors += joined.stands_for


def _merge(graph: Graph, convs: list[Node]) -> Variable:
    first, results = convs[0], [conv.outputs[0] for conv in convs]
    weight = np.concatenate([np.asarray(conv.constant(Input.W)) for conv in convs])
    biases = [
        np.zeros(width(y), np.float32) if (bias := conv.constant(Input.B)) is None else bias
        for conv, y in zip(convs, results, strict=True)
    ]
    merged = _widened(graph, results[0], len(weight))
    inputs = [
        first.inputs[Input.X],
        graph.constant(f"{first.name}_weights", weight, merged.dtype),
        graph.constant(f"{first.name}_biases", np.concatenate(biases), FLOAT),
    ]
    report = graph.context.report
    report.fusions.update("+".join(conv.pattern) for conv in convs[1:])
    report.blocks["sibling convolutions as one"] += 1
    node = graph.add(schema.FUSED_CONV, inputs, [merged], first.attrs, convs)
    node.inner_tensors = tuple(name for y in results for name in y.stands_for)
    return merged


def _widened(graph: Graph, like: Variable, channels: int) -> Variable:
    return graph.variable(f"{like.name}_wider", like.dtype, (*(like.shape or ())[:-1], channels))
