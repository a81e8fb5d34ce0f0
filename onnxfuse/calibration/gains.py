"""Which convs of a quantized model are better left on the float kernels.

A layer's own two times do not settle that. Where bytes meet floats a pass converts them, and some
blocks are one kernel only on floats. So the layers are chosen together, for the lowest sum.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxfuse.analysis.chains import Residual, Step, match_step
from onnxfuse.analysis.channel_groups import is_depthwise
from onnxfuse.analysis.convs import is_stem
from onnxfuse.analysis.features import weight_shape
from onnxfuse.calibration.clock import Clock
from onnxfuse.calibration.cut import BYTES, FLOATS, Cut
from onnxfuse.errors import OnnxfuseError
from onnxfuse.harness.inputs import Shapes, format_shapes, input_specs
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.grid import UNBOUNDED
from onnxfuse.passes.quantized.grids import model_grids, moved, moves_bytes
from onnxfuse.passes.quantized.layers import Layer, match_layers
from onnxfuse.pipeline import laid_out

NO_GAIN = "it is faster in fp16, with the conversions that bytes would need"

# Open sizes stand for 32 images of 3x224x224, or as many values in a batch of up to 256.
_OPEN_SIZE, _OPEN_ELEMENTS, _LARGEST_BATCH = 224, 32 * 3 * 224 * 224, 256
# Floats lose nothing, so each layer's doubt goes to them, and so does a near tie of the whole.
_MARGIN = 1.03
# Float16 holds the values of such grids, to a sixteenth of a step. Others must stay on bytes.
_FINEST_STEP, _COARSEST_STEP, _NEVER = 2.0**-20, 2.0**8, 1e9
_ACTIVATIONS = ("Clip", "HardSwish", "LeakyRelu", "Mul", "Relu")


@dataclass(frozen=True)
class Judgement:
    #: Why each conv is to stay on floats, by its name in the optimized model.
    spared: Mapping[str, str]
    notes: Sequence[str]


class Gains:
    def __init__(self, shapes: Shapes, may_measure: bool) -> None:
        self._shapes, self._may_measure = shapes, may_measure
        self._clock: Clock | None = None

    def judge(
        self,
        model: onnx.ModelProto,
        keep_fp32: Sequence[str] = (),
        sample: Shapes | None = None,
        *,
        is_draft: bool = False,
    ) -> Judgement:
        """The pairs of a draft would be left out around a layer on floats, clamps and all."""
        spared: dict[str, str] = {}
        try:
            sizes = _sizes(model, self._shapes, sample or {})
            parts = [_Part(inner, is_draft) for inner in laid_out(model, sizes, keep_fp32).walk()]
            spared = {name: reason for part in parts for name, reason in part.refused.items()}
            if not any(part.layers for part in parts):
                return Judgement(spared, [])
            self._clock = self._clock or Clock(self._may_measure)
            idle = [layer.conv.name for part in parts for layer in part.idle(self._clock)]
        except OnnxfuseError as error:
            return Judgement(spared, [f"no layer's gain from int8 could be judged: {error}"])
        note = f"each layer's gain from int8 was {self._clock.source}, at {format_shapes(sizes)}"
        return Judgement(spared | dict.fromkeys(idle, NO_GAIN), [note])


def _sizes(model: onnx.ModelProto, given: Shapes, sample: Shapes) -> dict[str, tuple[int, ...]]:
    """For the inputs that hold images or sequences."""
    specs = [spec for spec in input_specs(model) if spec.dims is not None and len(spec.dims) > 1]
    shapes = {}
    for spec in specs:
        dims = given.get(spec.name) or spec.dims or ()
        seen = sample.get(spec.name) or [_OPEN_SIZE] * len(dims)
        shapes[spec.name] = [
            dim if isinstance(dim, int) else size * (axis > 0)
            for axis, (dim, size) in enumerate(zip(dims, seen, strict=True))
        ]
    largest = max((math.prod(shape[1:]) for shape in shapes.values()), default=1)
    batch = min(max(_OPEN_ELEMENTS // max(largest, 1), 1), _LARGEST_BATCH)
    return {name: (shape[0] or batch, *shape[1:]) for name, shape in shapes.items()}


def _elements(tensor: Tensor) -> int:
    """0 unless every size is known."""
    return math.prod(size if isinstance(size, int) else 0 for size in tensor.shape or (0,))


def _passes_on(node: Node) -> bool:
    return node.grid is not None or moves_bytes(node)


class _Part:
    """One graph's layers. Those whose sizes depend on the data are left on bytes."""

    def __init__(self, graph: Graph, is_draft: bool) -> None:
        self._grids, self._is_draft = model_grids(graph), is_draft
        layers, refused = match_layers(graph, self._grids)
        self.refused = {conv.name: refusal.reason for conv, refusal in refused.items()}
        self.layers = [x for x in layers if _elements(x.conv.inputs[0]) and _elements(x.output)]
        self._makers = {layer.output: layer for layer in self.layers}
        self._absorbed = {node for layer in self.layers for node in (layer.conv, *layer.nodes)}
        #: The convs that read each tensor, if only after it has been moved or clamped.
        self._readers: dict[Tensor, list[Node]] = {}
        for layer in self.layers:
            for source in self._sources(layer.operands):
                self._readers.setdefault(source, []).append(layer.conv)

    def idle(self, clock: Clock) -> list[Layer]:
        cut, all_floats = Cut(), 0.0
        for layer in self.layers:
            cut.charge(clock.doubt * self._on_bytes(layer, clock), [layer.conv], [FLOATS])
            cut.charge(time := self._on_floats(layer, clock), [BYTES], [layer.conv])
            all_floats += time
            if expansion := self._expansion(layer):
                apart = clock.on_floats(expansion) + clock.on_floats(layer)
                saving = max(apart - clock.on_floats(layer, expansion), 0)
                cut.charge(saving, [expansion.conv, layer.conv], [FLOATS])
        for tensor, readers in self._readers.items():
            self._charge_conversions(cut, clock, tensor, readers)
        total, chosen = cut.solve()
        is_tie = _MARGIN * total > all_floats
        return [layer for layer in self.layers if is_tie or layer.conv not in chosen]

    def _on_bytes(self, layer: Layer, clock: Clock) -> float:
        conv, y = layer.conv, layer.output
        has_borders = bool(self._grids[conv.inputs[0]].zero and any(conv.attrs["pads"]))
        time = clock.on_bytes(layer, has_borders, writes_bytes=y in self._readers)
        kinds = {node.kind for tensor in self._spread(y) for node in tensor.readers}
        if y not in self._readers and schema.CHANNEL_CONCAT in kinds:  # Only bytes go in place.
            time += clock.moving(4 * _elements(y))
        step = match_step(y, y.readers[0]) if y.readers else None
        nodes = step.nodes if isinstance(step, Step) else ()
        if nodes and y.may_disappear_into(nodes) and self._absorbed.isdisjoint(nodes):
            # Only a float epilogue takes this step, as it does a residual that is not quantized.
            time += clock.moving((6 if isinstance(step, Residual) else 4) * _elements(y))
        if schema.GLOBAL_POOL in kinds and is_depthwise(conv) and self._steps(layer) <= 1:
            time += clock.moving(2 * _elements(y))  # The float kernel also makes its gate.
        return time

    def _on_floats(self, layer: Layer, clock: Clock) -> float:
        """The float epilogue has two activations, of which one follows the residual."""
        grids = filter(None, map(self._grids.get, (layer.conv.inputs[0], layer.output)))
        if not all(_FINEST_STEP <= grid.scale <= _COARSEST_STEP for grid in grids):
            return _NEVER
        needs_pass = self._steps(layer) > (2 if layer.residual is None else 1)
        return clock.on_floats(layer) + needs_pass * clock.moving(4 * _elements(layer.output))

    def _steps(self, layer: Layer) -> int:
        """The activations and clamps ahead of the residual."""
        if layer.activation is None or self._is_draft:
            return 1
        return 1 + (layer.before != UNBOUNDED) + (layer.after != UNBOUNDED)

    def _expansion(self, layer: Layer) -> Layer | None:
        """The 1x1 layer that would join a depthwise one in a MobileConv."""
        x = layer.conv.inputs[0]
        maker = self._makers.get(x)
        if maker is None or not (x.sole_reader and is_depthwise(layer.conv)):
            return None
        conv = maker.conv
        is_plain = {*weight_shape(conv)[1:-1], *conv.attrs["strides"], conv.attrs["group"]} == {1}
        are_simple = all(self._steps(x) == 1 and x.residual is None for x in (maker, layer))
        return maker if is_plain and are_simple else None

    def _charge_conversions(self, cut: Cut, clock: Clock, x: Tensor, readers: list[Node]) -> None:
        converting, maker = clock.moving(3 * _elements(x)), self._makers.get(x)
        if maker is None:
            # A stem writes bytes by itself, unless some reader needs floats.
            cut.charge(converting, readers, readers if _is_from_stem(x) else [FLOATS])
            if len(readers) == 1 and self._is_prologue(x):
                cut.charge(clock.moving(4 * _elements(x)), readers, [FLOATS])
            return
        cut.charge(converting, readers, [maker.conv])
        if x.sole_reader in self._absorbed:  # The layer then writes float16 by itself.
            cut.charge(clock.traffic(_elements(x)), [maker.conv], readers)
            return
        others = any(
            tensor.is_output
            or not all(n in self._absorbed or _passes_on(n) for n in tensor.readers)
            for tensor in self._spread(x)
        )
        cut.charge(converting, [maker.conv], [FLOATS] if others else readers)

    def _is_prologue(self, x: Tensor) -> bool:
        """Whether a float conv would compute it on the way. None clamps after a gate."""
        kind = x.producer.kind if x.producer else ""
        return kind == schema.POINTWISE or (kind == "Mul" and self._is_draft)

    def _sources(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        found = list(dict.fromkeys(tensors))
        for tensor in found:  # The list grows as it is read.
            node = tensor.producer
            if tensor in self._makers or node is None or not _passes_on(node):
                yield tensor
            else:
                found += [x for x in dict.fromkeys(moved(node)) if x not in found]

    def _spread(self, tensor: Tensor) -> list[Tensor]:
        """The tensor, and what moves and clamps make of it."""
        found = [tensor]
        for each in found:  # The list grows as it is read.
            for node in dict.fromkeys(each.readers):
                found += [y for y in node.outputs if _passes_on(node) and y not in found]
        return found


def _is_from_stem(x: Tensor) -> bool:
    while (node := x.producer) is not None and node.kind in _ACTIVATIONS:
        x = node.inputs[0]
    return node is not None and node.kind == schema.FUSED_CONV and is_stem(node)
