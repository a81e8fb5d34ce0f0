"""Which convs can run on bytes, and the chain that each then takes. Matching changes nothing."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxfuse.analysis.activations import MAX_READERS, Activation
from onnxfuse.analysis.chains import Affine, Residual, Step, describe, is_smaller, match_step
from onnxfuse.analysis.convs import is_stem, takes_byte_shortcut
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.grid import UNBOUNDED, Bounds, Grid, clamped
from onnxfuse.passes.quantized.weights import Product, groups_to_merge, padded
from onnxfuse.report import Refusal

PLAIN = {"X", "W", "B", "strides", "dilations", "pads", "group"}
_ACTIVATIONS = ("LeakyRelu", "Silu", "HardSwish", "Gelu")
# The longest sum that cannot pass 2^30, which leaves as much again to its bias.
_MOST_TERMS = 2**30 // (255 * 128)
# Scales that differ by no more than this differ by their rounding to float32.
_ROUNDING = 2.0**-20


@dataclass
class Layer:
    """last(after(activation(before(conv * scale + shift + shortcut))) + residual)"""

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
    #: A 1x1 conv whose integer sum is worth the same as this one's. `nodes` has it too.
    shortcut: "Layer | None" = None

    @property
    def operands(self) -> list[Tensor]:
        """What it reads as bytes."""
        side = self.shortcut.conv.inputs[0] if self.shortcut else None
        return list(filter(None, (self.conv.inputs[0], self.residual, side)))

    @property
    def is_linear(self) -> bool:
        return self.activation is None and self.residual is None

    @property
    def is_bare(self) -> bool:
        return self.is_linear and self.before == UNBOUNDED and self.shortcut is None

    def product(self, grid: Grid) -> Product:
        return Product(self.conv, self.affine, grid)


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
    free = set(convs if graph.context.block_fusion else ())
    for conv in sorted(convs, key=lambda node: -depth[node]):
        if conv not in claimed:
            free.discard(conv)
            layers.append(_match_layer(conv, grids, claimed, free))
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


def _match_layer(
    conv: Node, grids: Mapping[Tensor, Grid], claimed: Container[Node], free: Container[Node] = ()
) -> Layer:
    """One of the `free` convs may become its shortcut."""
    layer = Layer(conv, conv.outputs[0])
    while True:
        x = layer.output
        steps = (match_step(x, node) for node in x.readers[:MAX_READERS])
        step = next((step for step in steps if step is not None), None)
        if step is None or isinstance(step, Refusal) or not x.may_disappear_into(step.nodes):
            return layer
        if any(node in claimed or node.keep_fp32 for node in step.nodes):
            return layer
        if side := _shortcut(layer, step, grids, free):
            layer.shortcut = side
            layer.nodes += [side.conv, *side.nodes]
        elif not _extend(layer, step, grids):
            return layer
        layer.output = step.nodes[-1].outputs[0]
        layer.nodes += step.nodes
        layer.pattern += [describe(step)] * (step.nodes[-1].grid is None)


def _shortcut(
    layer: Layer, step: Step, grids: Mapping[Tensor, Grid], free: Container[Node]
) -> Layer | None:
    """The projection that the step adds, if it can go on with the layer's own integer sum."""
    if not (isinstance(step, Residual) and step.op == "Add" and layer.is_bare):
        return None
    conv = step.z.producer
    if conv is not None and conv.kind == schema.POINTWISE:  # A BatchNorm.
        conv = conv.inputs[0].producer
    if conv is None or conv not in free or not step.z.sole_reader:
        return None
    side = _match_layer(conv, grids, step.nodes)
    (filters, *kernel, channels), side_shape = weight_shape(layer.conv), weight_shape(conv)
    fits = (
        side.output is step.z
        and side.is_bare
        and not is_smaller(step.z.shape or (), layer.output.shape or ())
        and layer.conv.attrs["group"] == conv.attrs["group"] == 1
        and takes_byte_shortcut((padded(filters), *kernel, padded(channels)))
        and side_shape[:-1] == (filters, 1, 1)
        and math.prod(kernel) * channels + side_shape[-1] <= _MOST_TERMS
    )
    if not fits:
        return None
    ours, theirs = (each.product(grids[each.conv.inputs[0]]) for each in (layer, side))
    is_tied = np.allclose(np.abs(theirs.unit / ours.unit), 1, rtol=_ROUNDING, atol=0)
    # A unit of the other sign turns a weight of -128 into 128.
    return side if is_tied and theirs.weights(ours.unit).max() <= np.iinfo(np.int8).max else None


def _extend(layer: Layer, step: Step, grids: Mapping[Tensor, Grid]) -> bool:
    is_linear = layer.is_linear
    if isinstance(step, Affine):
        affine = layer.affine.then(step)
        fits = layer.is_bare and affine.fits and bool(np.all(affine.scale))
        layer.affine = affine if fits else layer.affine
        return fits
    if isinstance(step, Residual):
        x, z = layer.output.shape or (), step.z.shape or ()
        fits = step.op == "Add" and layer.residual is None and step.z in grids
        if not fits or layer.shortcut or is_smaller(z, x) or z[-1] != x[-1]:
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
