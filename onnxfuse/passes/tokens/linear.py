"""Rewrite dense layers by linearity, where that saves a wide tensor."""

import numpy as np

from onnxfuse.analysis.activations import channel_vector, match_activation
from onnxfuse.analysis.arrangements import cut_of, shape_of
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.analysis.numerics import in_range
from onnxfuse.ir.graph import FLOAT, Array, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

_LINEAR = {"X", "W", "B", "strides", "dilations", "pads", "group"}
_ACTIVATION = ("activation", "activation_params")


def _bias(layer: Node) -> Array:
    bias = layer.constant(Input.B)
    return np.zeros(weight_shape(layer)[0]) if bias is None else bias.astype(np.float64)


def _matrix(layer: Node) -> Array:
    weight = layer.constant(Input.W)
    assert weight is not None
    return weight.reshape(len(weight), -1)


def split_gates(graph: Graph) -> None:
    """Give each half of `a * activation(b)` a FusedGemm, whose epilogue then does the rest."""
    for layer in [node for node in graph.nodes if node.kind == schema.FUSED_GEMM]:
        y, bias, replaced = layer.outputs[0], _bias(layer), [layer]
        if (add := y.sole_reader) is not None and add.kind == "Add":
            if (values := channel_vector(add.inputs[add.inputs[0] is y], y)) is None:
                continue
            y, bias, replaced = add.outputs[0], bias + values, [layer, add]
        parts = [part for reader in y.readers for part in reader.outputs]
        cuts = [cut for part in parts if (cut := cut_of(part)) and cut.axis == len(shape_of(y)) - 1]
        if (
            y.is_output
            or not len(parts) == len(cuts) == 2
            or any(n.inputs[0] is not y for n in y.readers)
        ):
            continue
        replaced += y.readers
        if any(node.keep_fp32 for node in replaced) or not (_gates(*parts) or _gates(*parts[::-1])):
            continue
        x, weight, matrix = *layer.inputs[:2], _matrix(layer)
        for node in replaced:
            graph.remove(node)
        for part, cut in zip(parts, cuts, strict=True):
            rows = graph.constant(f"{weight.name}_half", matrix[cut.start : cut.end], weight.dtype)
            shift = graph.constant(f"{part.name}_bias", bias[cut.start : cut.end], FLOAT)
            graph.add(schema.FUSED_GEMM, [x, rows, shift], [part]).pattern = layer.pattern
            part.in_region = True
    graph.tidy()


def _gates(gate: Tensor, gated: Tensor) -> bool:
    product = gated.sole_reader
    activation = match_activation(gate, gate.readers[0]) if gate.readers else None
    if product is None or product.kind != "Mul" or activation is None or gate.shape != gated.shape:
        return False
    return activation.nodes[-1].outputs[0] in product.inputs and len(shape_of(gate)) > 1


def fold_pyramids(graph: Graph) -> None:
    """Fold a 1x1 conv of joined, resized projections into them, as in SegFormer's head.

    A resize is a weighted mean of pixels, so it commutes with a layer that treats each pixel alike.
    """
    if not graph.context.block_fusion:
        return
    for node in [node for node in graph.nodes if node.kind == schema.SPATIAL_RESIZE]:
        x, y = node.inputs[0], node.outputs[0]
        if x.shape == y.shape and not y.is_output:  # Models resize the largest level too.
            graph.bypass(node, x)
    for concat in [node for node in graph.nodes if node.kind == schema.CHANNEL_CONCAT]:
        conv = concat.outputs[0].sole_reader
        if conv is not None and _is_per_pixel(conv, _LINEAR | {*_ACTIVATION}):
            _fold_pyramid(graph, concat, conv)
    graph.tidy()


def _is_per_pixel(layer: Node, allowed: set[str]) -> bool:
    return (
        layer.kind in (schema.FUSED_GEMM, schema.FUSED_CONV)
        and features(layer) <= allowed
        and not layer.keep_fp32
        and {
            *weight_shape(layer)[1:-1],
            *layer.attrs.get("strides", ()),
            layer.attrs.get("group", 1),
        }
        == {1}
        and not any(layer.attrs.get("pads", ()))
    )


def _level(part: Tensor) -> tuple[Node, Node | None] | None:
    """The projection that makes a part, and any resize after it."""
    resize = (
        part.producer if part.producer and part.producer.kind == schema.SPATIAL_RESIZE else None
    )
    if resize is not None and (resize.keep_fp32 or "layout" in resize.attrs):
        return None
    x = resize.inputs[0] if resize else part
    layer = x.producer
    if layer is None or not (part.sole_reader and x.sole_reader and _is_per_pixel(layer, _LINEAR)):
        return None
    return layer, resize


def _fold_pyramid(graph: Graph, concat: Node, conv: Node) -> None:
    levels = [level for part in concat.inputs if (level := _level(part))]
    y, (filters, *window, _) = conv.outputs[0], weight_shape(conv)
    widths = [weight_shape(layer)[0] for layer, _ in levels]
    # A level may cost as much as the result, so that must be no wider than the parts were.
    if len(levels) < len(concat.inputs) or filters * len(levels) > sum(widths) or concat.keep_fp32:
        return
    if {resize is None for _, resize in levels} != {False, True}:
        return
    blocks = np.split(_matrix(conv).astype(np.float64), np.cumsum(widths)[:-1], axis=1)
    pairs = list(zip(blocks, (layer for layer, _ in levels), strict=True))
    matrices = {layer: block @ _matrix(layer).astype(np.float64) for block, layer in pairs}
    bias = _bias(conv) + sum(block @ _bias(layer) for block, layer in pairs)
    dtype = conv.inputs[Input.W].dtype
    fits = all(in_range(m, graph.context.target_type or dtype) for m in matrices.values())
    if not fits or not in_range(bias, FLOAT):
        return

    def like(x: Tensor, channels: int) -> Variable:
        result = graph.variable(f"{x.name}_folded", y.dtype, (*shape_of(x)[:-1], channels))
        result.in_region = True
        return result

    # A level is resized before its projection or after it, whichever moves less. The first one
    # that is projected counts half, since the conv adds it in its epilogue.
    resized = {layer: weight_shape(layer)[-1] for layer, resize in levels if resize}
    widest = max(resized, key=resized.__getitem__)
    parts: dict[Node, Tensor] = {}
    total: Tensor | None = None
    for layer, resize in levels:
        x = layer.inputs[Input.X]
        is_projected = resized.get(layer, 0) * (2 if layer is widest else 1) >= filters
        if is_projected:
            values = matrices[layer].reshape(filters, *weight_shape(layer)[1:])
            layer.inputs = [x, graph.constant(f"{layer.name}_weight", values, dtype)]
            x = layer.outputs[0] = like(layer.outputs[0], filters)
        if resize is not None:
            resize.inputs[0] = x
            x = resize.outputs[0] = like(
                resize.outputs[0], filters if is_projected else resized[layer]
            )
        if not is_projected:
            parts[layer] = x
        elif total is None:
            total = x
        else:
            terms, total = [x, None, None, total], like(y, filters)
            graph.add(schema.POINTWISE, terms, [total], {"residual": "Add"})
    weight = np.concatenate([matrices[layer] for layer in parts], axis=1)
    joined, *others = parts.values()
    if others:
        joined = like(concat.outputs[0], weight.shape[1])
        graph.add(schema.CHANNEL_CONCAT, list(parts.values()), [joined], {}, [concat])
    constant = graph.constant(f"{y.name}_weight", weight.reshape(filters, *window, -1), dtype)
    conv.inputs = [joined, constant, graph.constant(f"{y.name}_bias", bias, FLOAT)]
    if total is not None:
        conv.set_input(Input.Z, total)
        conv.attrs = {n.replace("activation", "activation2"): v for n, v in conv.attrs.items()}
        conv.attrs["residual"] = "Add"
    graph.context.report.blocks["pyramid of projections"] += 1
