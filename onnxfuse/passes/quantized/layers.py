"""Which convs can run on bytes, and the chain that each then takes. Matching changes nothing."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxfuse.analysis.activations import MAX_READERS, Activation
from onnxfuse.analysis.chains import Affine, Residual, Step, describe, is_smaller, match_step
from onnxfuse.analysis.convs import is_stem
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.grid import UNBOUNDED, Bounds, Grid, clamped
from onnxfuse.passes.quantized.weights import groups_to_merge
from onnxfuse.report import Refusal

PLAIN = {"X", "W", "B", "strides", "dilations", "pads", "group"}
_ACTIVATIONS = ("LeakyRelu", "Silu", "HardSwish", "Gelu")
# The longest sum that cannot pass 2^30, which leaves as much again to its bias.
_MOST_TERMS = 2**30 // (255 * 128)


@dataclass
class Layer:
    """last(after(activation(before(conv * scale + shift))) + residual)"""

    conv: Node
    output: Tensor
    affine: Affine = field(default_factory=Affine)
    before: Bounds = UNBOUNDED
    activation: Activation | None = None
    after: Bounds = UNBOUNDED
    residual: Tensor | None = None
    last: Bounds = UNBOUNDED
    nodes: list[Node] = field(default_factory=list)
    pattern: list[str] = field(default_factory=list)


def match_layers(
    graph: Graph, grids: Mapping[Tensor, Grid]
) -> tuple[list[Layer], dict[Node, Refusal]]:
    """The convs with quantized weights that run on bytes, and why each other one does not."""
    depth: dict[Node | None, int] = {None: 0}
    convs, refused, spared = [], {}, graph.context.spared
    for node in graph.nodes:
        is_conv = node.kind in schema.CONV_OPS
        depth[node] = is_conv + max((depth[tensor.producer] for tensor in node.inputs), default=0)
        if is_conv and node.weight_steps is not None:
            if refusal := _obstacle(node, grids):
                refused[node] = refusal
            elif node.name in spared:
                refused[node] = Refusal(spared[node.name])
            else:
                convs.append(node)
    claimed: set[Node] = set()
    layers = []
    # Where two convs meet at an Add, the one at the end of the longer path takes it.
    for conv in sorted(convs, key=lambda node: -depth[node]):
        layers.append(_match_layer(conv, grids, claimed))
        claimed.update(layers[-1].nodes)
    return layers, refused


def _obstacle(conv: Node, grids: Mapping[Tensor, Grid]) -> Refusal | None:
    """Why a conv whose weights were quantized must run on float kernels."""
    assert conv.weight_steps is not None
    x, (_, *kernel, channels) = conv.inputs[0], weight_shape(conv)
    if conv.op != schema.FUSED_CONV:
        return Refusal("it is transposed")
    if conv.keep_fp32:
        return Refusal("it matches a keep-fp32 pattern")
    if is_stem(conv):
        return Refusal("it is a stem, which is faster in fp16")
    if set((x.shape or ())[1:-1]) == {1}:
        return Refusal("its input is a single pixel")
    if x not in grids:
        return Refusal("its input is not quantized")
    if not conv.weight_steps.size:
        return Refusal("its weights do not fit int8 with a zero point of 0 and a scale per filter")
    if not features(conv) <= PLAIN:
        return Refusal("its padding is not a known amount of zeros")
    reaches = [k // 2 * d for k, d in zip(kernel, conv.attrs["dilations"], strict=True)]
    if any(pad > reach for pad, reach in zip(conv.attrs["pads"], reaches * 2, strict=True)):
        return Refusal("its padding exceeds half its window")
    if groups_to_merge(conv) is None:
        return Refusal("its groups do not add up to multiples of 16 channels")
    if math.prod(kernel) * channels > _MOST_TERMS:
        return Refusal("its sums could overflow 32 bits")
    return None


def _match_layer(conv: Node, grids: Mapping[Tensor, Grid], claimed: Container[Node]) -> Layer:
    layer = Layer(conv, conv.outputs[0])
    while True:
        x = layer.output
        steps = (match_step(x, node) for node in x.readers[:MAX_READERS])
        step = next((step for step in steps if step is not None), None)
        if step is None or isinstance(step, Refusal) or not x.may_disappear_into(step.nodes):
            return layer
        if any(node in claimed or node.keep_fp32 for node in step.nodes):
            return layer
        if not _extend(layer, step, grids):
            return layer
        layer.output = step.nodes[-1].outputs[0]
        layer.nodes += step.nodes
        layer.pattern += [describe(step)] * (step.nodes[-1].grid is None)


def _extend(layer: Layer, step: Step, grids: Mapping[Tensor, Grid]) -> bool:
    is_linear = layer.activation is None and layer.residual is None
    if isinstance(step, Affine):
        affine = layer.affine.then(step)
        fits = (
            is_linear and layer.before == UNBOUNDED and affine.fits and bool(np.all(affine.scale))
        )
        layer.affine = affine if fits else layer.affine
        return fits
    if isinstance(step, Residual):
        x, z = layer.output.shape or (), step.z.shape or ()
        fits = step.op == "Add" and layer.residual is None and step.z in grids
        if not fits or is_smaller(z, x) or z[-1] != x[-1]:
            return False
        layer.residual = step.z
    elif step.name in ("Relu", "Clip"):
        bounds = (step.params[0], step.params[1]) if step.params else (0.0, math.inf)
        place = "before" if is_linear else "last" if layer.residual else "after"
        setattr(layer, place, clamped(getattr(layer, place), bounds))
    elif is_linear and step.name in _ACTIVATIONS and step.gain == 1:
        layer.activation = step
    else:
        return False
    return True
