"""Spare the large side of a resize or a pool a pass through memory."""

from onnxfuse.analysis.channel_ranges import width
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.ir.graph import Graph, Node
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input, PoolInput
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs
from onnxfuse.passes.target.block_kernels import has_one_tap

_SUM = {"X", "Z", "residual", "activation2", "activation2_params"}
_INPUT_ACTIVATION = ("input_activation", "input_activation_params")
_LINEAR = {"X", "W", "B", "strides", "dilations", "pads", "group"}
_PROLOGUE = {Input.INPUT_SCALE: PoolInput.INPUT_SCALE, Input.INPUT_SHIFT: PoolInput.INPUT_SHIFT}
# Beyond this many channels for each filter, the pool would move more than the conv saves.
_MOST_CHANNELS = 3


@needs(types_are_final)
def fuse_resamplings(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == schema.POINTWISE:
            _add_while_resizing(graph, node)
        elif node.kind == schema.POOL:
            _pool_first(graph, node)
    graph.tidy()


def _add_while_resizing(graph: Graph, add: Node) -> None:
    """HRNet's and a feature pyramid's `clamp(resize(x) + z)` is one node."""
    if not features(add) <= _SUM or add.attrs.get("residual") != "Add":
        return
    y, terms = add.outputs[0], (add.inputs[Input.X], add.inputs[Input.Z])
    if add.attrs.get("activation2", "Identity") not in schema.CLAMPS:
        return
    if not width(y) or {(width(term), term.dtype) for term in terms} != {(width(y), y.dtype)}:
        return
    for resized, z in (terms, terms[::-1]):
        resize = resized.producer
        is_private = resize and resize.kind == schema.SPATIAL_RESIZE and resized.sole_reader
        if resize and is_private and not features(resize) & {"Z", "layout"}:
            resize.attrs |= {k.replace("2", ""): v for k, v in add.attrs.items() if "2" in k}
            graph.remove(add)
            resize.set_input(Input.Z, z)
            resize.outputs[0] = y
            graph.context.report.blocks["resize with its sum"] += 1
            return


def _pool_first(graph: Graph, pool: Node) -> None:
    """A mean commutes with a 1x1 conv, which then has a quarter of the pixels, as in DenseNet."""
    product, y = pool.inputs[0], pool.outputs[0]
    conv = product.producer
    if conv is None or conv.kind != schema.FUSED_CONV or not product.sole_reader or not y.shape:
        return
    if not _halves(pool) or not has_one_tap(conv) or set(conv.attrs["strides"]) != {1}:
        return
    if not features(conv) <= {*_LINEAR, "input_scale", "input_shift", *_INPUT_ACTIVATION}:
        return
    x, channels = conv.inputs[Input.X], weight_shape(conv)[-1]
    # The zeros that such a mean counts would not have the bias.
    if "count_overhang" in pool.attrs and conv.input(Input.B) is not None:
        return
    if conv.attrs.get("input_activation", "Identity") not in schema.CLAMPS or x.dtype != y.dtype:
        return
    if product.dtype != y.dtype or not 0 < width(x) <= _MOST_CHANNELS * weight_shape(conv)[0]:
        return
    # One kernel has a whole BatchNorm ahead of the mean, or nothing.
    if features(conv) - _LINEAR and not all(map(conv.input, _PROLOGUE)):
        return
    pooled = graph.variable(f"{x.name}_pooled", x.dtype, (*y.shape[:-1], channels))
    pool.inputs[0], pool.outputs[0] = x, pooled
    for source, target in _PROLOGUE.items():
        if (vector := conv.input(source)) is not None:
            pool.set_input(target, vector)
    pool.attrs |= {name: conv.attrs.pop(name) for name in _INPUT_ACTIVATION if name in conv.attrs}
    conv.inputs = [pooled, *filter(None, map(conv.input, (Input.W, Input.B)))]
    conv.outputs[0] = y
    graph.context.report.blocks["average pool ahead of its convolution"] += 1


def _halves(pool: Node) -> bool:
    """Whether it is the mean of each 2x2 square."""
    attrs = pool.attrs
    return (
        attrs["mode"] == "average"
        and list(attrs["kernel_shape"]) == list(attrs.get("strides", ())) == [2, 2]
        and set(attrs.get("dilations", ())) <= {1}
        and not any(attrs.get("pads", ()))
        and "auto_pad" not in attrs
        and not attrs.get("ceil_mode")
    )
