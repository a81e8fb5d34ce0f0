"""Models that round on the CPU as a precision does on the GPU.

The CPU provider computes float16 ops in float32 and drops the Casts between them, so by itself it
shows neither their rounding nor their overflow.
"""

import functools
import itertools
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxfuse.files.protos import all_graphs, copy_of, standard_as_empty, subgraphs
from onnxfuse.harness.arrays import Feeds
from onnxfuse.parity import probes
from onnxfuse.parity.arithmetic import DITHER_INPUT, Arithmetic, StoredWeight, draw_inputs, split
from onnxfuse.parity.flow import Flow

# These return values of their first input.
_KEEP_VALUES = {
    *("DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GlobalMaxPool", "Identity"),
    *("MaxPool", "Relu", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}
# These add no rounding of their own.
_EXACT_OPS = {
    *_KEEP_VALUES,
    *("Cast", "Ceil", "Concat", "Constant", "Floor", "If", "Loop", "Pad", "Round", "Scan", "Sign"),
}
# The CPU provider's Sigmoid is a rational fit with about this absolute error, which is all that
# the reference holds where the true value is nearly zero.
_SIGMOID_ERROR = 2.0**-22
# The gate of a SiLU or a GELU is likewise known only to an absolute error, in the kernels too.
_GATED_OPS = ("Gelu", "Mish", "Swish")
_GATE_ERROR = 2.0**-17
_SHAKE_FREQUENCY, _LARGEST_PHASE = 618.034, 2.0**24


def as_on_the_gpu(model: onnx.ModelProto, types: Mapping[str, int]) -> onnx.ModelProto:
    """A float32 model that rounds and overflows wherever `model` makes a 16-bit tensor."""
    model = copy_of(model)
    for graph in all_graphs(model)[::-1]:
        nodes = []
        for node in map(copy_of, probes.sorted_nodes(graph)):
            nodes.append(node)
            # The body of a fused node ends in a Cast.
            if standard_as_empty(node.domain) or node.op_type in _EXACT_OPS:
                continue
            for position, name in enumerate(node.output):
                if types.get(name) in probes.NARROW_TYPES:
                    node.output[position] += "/onnxfuse/unrounded"
                    nodes.append(probes.cast(node.output[position], name, types[name]))
        probes.set_nodes(graph, nodes)
    return probes.widened(model, casts_round=True)


class NoisyModel:
    """A reference that rounds as the unfused model would at a precision, but never overflows."""

    def __init__(
        self,
        reference: onnx.ModelProto,
        flow: Flow,
        arithmetic: Arithmetic,
        kept_quantizers: Container[str] = (),
        fed_steps: Mapping[str, float] | None = None,
    ) -> None:
        """A quantizer that is not among the kept ones may round elsewhere, or not at all. So may
        each reader of a fed tensor that has a step."""
        self._kept_quantizers = kept_quantizers
        self._fed_steps = {name + probes.FED_SUFFIX: s for name, s in (fed_steps or {}).items()}
        self.model = copy_of(reference)
        self._flow, self._arithmetic = flow, arithmetic
        self._names = (f"onnxfuse/rounding/{number}" for number in itertools.count())
        self._opset = min(
            o.version for o in reference.opset_import if not standard_as_empty(o.domain)
        )
        self._already_rounded: set[str] = set()
        self._constants: dict[float, str] = {}
        graph = self.model.graph
        self._stored = {t.name: t for t in graph.initializer if t.external_data}
        #: Large weights are fed ready rounded, since the graph would hold four copies of each.
        self._fed: dict[str, StoredWeight] = {}
        self._rewrite(graph)
        for value, name in self._constants.items():
            graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
        for name, dims in ((DITHER_INPUT, ()), *((n, t.dims) for n, t in self._fed.items())):
            graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, dims))

    def draw(self, number: int, folder: Path) -> Callable[[], Feeds]:
        """Makes the further inputs for one draw of the errors. Draw 0 is the precision's own."""
        # Golden-ratio steps keep any count of scales well apart within one binade.
        dither = 2.0 ** -(number * (5**0.5 - 1) / 2 % 1)
        return functools.partial(draw_inputs, self._fed, folder, self._arithmetic, dither)

    def _rewrite(self, graph: onnx.GraphProto) -> None:
        flow = self._flow
        nodes: list[onnx.NodeProto] = []
        multiplied = {frozenset(node.input) for node in graph.node if node.op_type == "Mul"}
        for node in map(copy_of, graph.node):
            is_product = flow.is_product(node)
            source = "".join(node.input[:1]).removesuffix(probes.FED_SUFFIX)
            for position, name in enumerate(node.input):
                if name in self._fed_steps:
                    node.input[position] = self._shaken(name, self._fed_steps[name], nodes)
            for position in (0, 1) if is_product else ():
                node.input[position] = self._operand(node.input[position], nodes)
            is_moved = node.op_type == "QuantizeLinear" and source in flow.variable
            if is_moved and node.output[0] not in self._kept_quantizers:
                node.input[0] = self._shaken(node.input[0], node.input[1], nodes)
            is_fed = any(name.endswith(probes.FED_SUFFIX) for name in probes.reads(node))
            # Rounding inside a subgraph that was fed would upset the choices in it again.
            for inner in subgraphs(node) if not is_fed or flow.has_product(node) else ():
                self._rewrite(inner)
            nodes.append(node)
            for position, name in enumerate(node.output):
                if name in flow.data and (is_product or flow.types.get(name) == TensorProto.FLOAT):
                    is_gate = frozenset((name, *node.input)) in multiplied
                    self._result(node, position, is_gate, nodes)
        probes.set_nodes(graph, nodes)

    def _shaken(self, x: str, step: str | float, nodes: list[onnx.NodeProto]) -> str:
        """Moved by up to half a step, which is what a quantizer's rounding does."""
        apply = functools.partial(self._apply, nodes)
        # The low digits of each value are as good as random, and differ from draw to draw.
        phase = apply("Mul", apply("Div", x, step), apply("Mul", DITHER_INPUT, _SHAKE_FREQUENCY))
        phase = apply("Clip", phase, -_LARGEST_PHASE, _LARGEST_PHASE)
        offset = apply("Sub", apply("Sub", phase, apply("Floor", phase)), 0.5)
        if isinstance(step, float):  # No quantizer follows, to bring a 0 back.
            offset = apply("Mul", offset, apply("Sign", x))
        return apply("Add", x, apply("Mul", apply("Mul", offset, 0.999), step))

    def _operand(self, name: str, nodes: list[onnx.NodeProto]) -> str:
        if name in self._already_rounded:
            return name
        weight = self._stored.get(name)
        if weight is None or weight.data_type != TensorProto.FLOAT:
            return self._rounded(name, nodes)
        place, fed = onnx.external_data_helper.ExternalDataInfo(weight), f"{name}/onnxfuse/rounded"
        self._fed[fed] = StoredWeight(place.location, place.offset or 0, tuple(weight.dims))
        return fed

    def _result(
        self, node: onnx.NodeProto, position: int, is_gate: bool, nodes: list[onnx.NodeProto]
    ) -> None:
        offset = _SIGMOID_ERROR if node.op_type == "Sigmoid" else 0.0
        if node.op_type in _GATED_OPS or (offset and is_gate):
            offset = max(_SIGMOID_ERROR, min(_GATE_ERROR, self._arithmetic.roundoff / 4))
        rounds = self._arithmetic.rounds_results and node.op_type not in _EXACT_OPS
        if rounds or (node.op_type in _KEEP_VALUES and node.input[0] in self._already_rounded):
            self._already_rounded.add(node.output[position])
        if offset or rounds:
            name = node.output[position]
            x = node.output[position] = next(self._names)
            x = self._apply(nodes, "Add", x, offset) if offset else x
            if rounds:
                self._rounded(x, nodes)
            nodes[-1].output[0] = name

    def _rounded(self, source: str, nodes: list[onnx.NodeProto]) -> str:
        return split(source, DITHER_INPUT, self._arithmetic, functools.partial(self._apply, nodes))

    def _apply(self, nodes: list[onnx.NodeProto], op_type: str, *inputs: str | float) -> str:
        attributes: dict[str, Any] = {}
        if op_type == "Clip" and self._opset < 11:
            inputs, attributes = inputs[:1], {"min": inputs[1], "max": inputs[2]}
        names = [
            x if isinstance(x, str) else self._constants.setdefault(x, next(self._names))
            for x in inputs
        ]
        nodes.append(helper.make_node(op_type, names, [next(self._names)], **attributes))
        return str(nodes[-1].output[0])
