"""The two models of a check, and the ways to run each."""

from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import TensorProto

from onnxfuse.files.protos import all_nodes, subgraphs
from onnxfuse.harness.arrays import Array, Feeds, Results
from onnxfuse.harness.programs import Setting
from onnxfuse.harness.runner import LoadError, runtime_errors
from onnxfuse.harness.sandbox import Sandbox
from onnxfuse.ir.operator_form import in_pairs
from onnxfuse.ops import schema
from onnxfuse.ops.exact_bodies import restore_bodies
from onnxfuse.parity import probes, rounding
from onnxfuse.parity.counterparts import Counterpart, Counterparts, Twin
from onnxfuse.parity.flow import Flow
from onnxfuse.parity.quantized import QuantizedTensors

#: Values for quantized tensors and those that choices read, to use in place of the computed ones.
Pins = Mapping[str, Array]


class Pair:
    """Both models are held by the sandbox. Raises `RunError` if the original cannot be read."""

    def __init__(
        self,
        sandbox: Sandbox,
        original: onnx.ModelProto,
        optimized: onnx.ModelProto,
        device: str,
        precision: str,
    ) -> None:
        self.sandbox, self.original, self.optimized = sandbox, original, optimized
        self.device, self.precision = device, precision
        self.counterparts = Counterparts(optimized)
        with runtime_errors():
            #: The original in true float32.
            self.reference = probes.as_reference(in_pairs(original))
            self.flow = Flow(self.reference)
            self.optimized_types = probes.tensor_types(optimized)
        self.twins = self.counterparts.twins(self.flow.choices, self.reference.graph)
        #: Choices that the original cannot be made to follow, and that rounding can change.
        self.unsettled = frozenset(i for i, t in enumerate(self.twins) if self._is_unsettled(t))
        self.outputs = [value.name for value in original.graph.output]
        #: The results of the QuantizeLinear nodes that the optimized model still has.
        self.kept_quantizers = {
            node.output[0] for node in all_nodes(optimized) if node.op_type == "QuantizeLinear"
        }
        self.quantized = QuantizedTensors(self.reference.graph, self.flow.data)
        #: The quantized tensors at which the original can go on from the optimized model's values.
        self.followable = [
            counterpart
            for counterpart in self.quantized.among(self.counterparts)
            if self.unsettled.isdisjoint(self.flow.behind.get(counterpart.tensor, ()))
        ]
        #: As users run the optimized model.
        self.served = Setting(device, tf32=precision != "fp32", rewrites=True)

    def probed_reference(
        self, watched: Iterable[str], pins: Pins, followed: Iterable[Counterpart] = ()
    ) -> onnx.ModelProto:
        readers = []
        for twin in self.twins:
            readers += [(twin.choice.position, n) for n in twin.choice.inputs if n in pins]
            readers += [r for c in twin.ranks if c.tensor in pins for r in self._readers(c.tensor)]
        copies = {name for c in followed for name in self.quantized.copies[c.tensor]} & pins.keys()
        for position, node in enumerate(self.reference.graph.node if copies else ()):
            readers += [(position, name) for name in copies.intersection(probes.reads(node))]
        fed = probes.with_fed(self.reference, readers, _fed(pins, self.flow.types))
        return probes.with_outputs(fed, watched)

    def unsettled_steps(self, followed: Iterable[Counterpart]) -> dict[str, float]:
        """Of the tensors that start as floats: one reader may get them rounded, and another not."""
        steps: dict[str, float] = {}
        for counterpart in followed if self.precision == "int8" else ():
            step = self.quantized.steps.get(counterpart.tensor)
            is_bytes = counterpart.origin is not None and counterpart.origin.grid
            maker = self.counterparts.makers[counterpart.stored]
            if step and (not is_bytes or maker.op_type == schema.REQUANTIZE):
                steps |= dict.fromkeys(self.quantized.copies[counterpart.tensor], step)
        return steps

    def reference_feeds(self, samples: Sequence[Feeds], pins: Sequence[Pins]) -> list[Feeds]:
        return [
            probes.widened_feeds(feeds) | _fed(values, self.flow.types)
            for feeds, values in zip(samples, pins, strict=True)
        ]

    def run_optimized(
        self,
        samples: Sequence[Feeds],
        watched: Iterable[str],
        pins: Sequence[Pins],
        *,
        emulated: bool,
    ) -> list[Results]:
        """As it is served, or else with the GPU's rounding on the CPU. Read it with `fetch`."""
        types = {name: self.optimized_types.get(name, TensorProto.FLOAT) for name in pins[0]}
        readers = [
            (twin.position, counterpart.stored)
            for twin in self.twins
            for counterpart in twin.inputs
            if twin.position is not None and counterpart.stored in types
        ]
        feeds = [sample | _fed(values, types) for sample, values in zip(samples, pins, strict=True)]
        model = probes.with_fed(self.optimized, readers, feeds[0])
        names = list(dict.fromkeys([*self.outputs, *watched]))
        if emulated:
            restore_bodies(model)
            with runtime_errors(LoadError):
                model = rounding.as_on_the_gpu(model, self.optimized_types)
            program = self.sandbox.prepare(probes.with_outputs(model, names))
            return self.sandbox.run(program, [probes.widened_feeds(values) for values in feeds])
        # ONNX Runtime cannot hand bfloat16 to NumPy.
        cast = [name for name in names if self.optimized_types.get(name) == TensorProto.BFLOAT16]
        names = [name for name in names if name not in cast]
        model = probes.with_outputs(probes.with_outputs(model, names), cast, as_float=True)
        names += [name + probes.FLOAT_SUFFIX for name in cast]
        return self.sandbox.run(self.sandbox.prepare(model, self.served, names), feeds)

    def _is_unsettled(self, twin: Twin) -> bool:
        choice = twin.choice
        # Within the subgraph of a 16-bit original, only the reference computes in float32.
        if choice.is_sealed or (any(subgraphs(choice.node)) and probes.is_narrow(self.original)):
            return True
        unseen = set(choice.inputs) - {counterpart.tensor for counterpart in twin.inputs}
        return not unseen.isdisjoint(self.flow.inexact)

    def _readers(self, tensor: str) -> list[tuple[int, str]]:
        nodes = enumerate(self.reference.graph.node)
        return [(position, tensor) for position, node in nodes if tensor in probes.reads(node)]


def fetch(results: Results, name: str) -> Array | None:
    return results.get(name + probes.FLOAT_SUFFIX, results.get(name))


def _fed(pins: Pins, types: Mapping[str, int]) -> Feeds:
    return {
        name + probes.FED_SUFFIX: array.astype(
            onnx.helper.tensor_dtype_to_np_dtype(types[name]), order="C", copy=False
        )
        for name, array in pins.items()
    }
