"""Finds the original's quantized tensors in the optimized model.

A value that rounds the other way moves those after it across their own ties, so two right models
drift apart until the quantization's whole noise lies between them. An original that goes on from
the optimized model's values at each such tensor is never more than a layer or a block away from it.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import onnx
from onnx import numpy_helper

from onnxfuse.harness.arrays import Array
from onnxfuse.parity import probes
from onnxfuse.parity.counterparts import Counterpart


class QuantizedTensors:
    """Of a model from `probes.as_reference`.

    Each goes by the result of a DequantizeLinear. Where the optimized model leaves the pair to the
    reader, it goes by the input of the QuantizeLinear.
    """

    def __init__(self, graph: onnx.GraphProto, data: set[str]) -> None:
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        constants = (node for node in graph.node if node.op_type == "Constant")
        self._constants |= {node.output[0]: node.attribute[0].t for node in constants}
        self._reads = {y: list(probes.reads(node)) for node in graph.node for y in node.output}
        recipes: dict[str, Hashable] = {}
        equals: dict[Hashable, list[str]] = {}
        #: For each, all that have its values: a quantizer may give each reader a pair of its own.
        self.copies: dict[str, list[str]] = {}
        #: The scale of each that has a constant one.
        self.steps: dict[str, float] = {}
        self._dequantized: dict[str, list[str]] = {}
        self._quantized: dict[str, list[str]] = {}
        outputs = {value.name for value in graph.output}
        for node in graph.node:
            if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
                continue
            x, y = node.input[0], node.output[0]
            settings = tuple(attribute.SerializeToString() for attribute in node.attribute)
            recipes[y] = recipes.get(x, x), settings, *map(self._value, node.input[1:])
            if x in data and node.op_type == "DequantizeLinear":
                self._add(y, equals.setdefault(recipes[y], []), node.input[1])
                self._dequantized.setdefault(x, []).append(y)
            elif x in data and x not in outputs and x not in self.copies:
                self._add(x, [], node.input[1])
                self._quantized[x] = []
            if x in self._quantized:
                self._quantized[x].append(y)

    def among(self, counterparts: Sequence[Counterpart]) -> list[Counterpart]:
        """One counterpart of each tensor that has any, in their order."""
        found: dict[str, Counterpart] = {}
        for counterpart in counterparts:
            firsts = self._read_as([counterpart.tensor])
            # Bytes that are read on two grids, or that both models have, are left to themselves.
            if len(firsts) == 1 and counterpart.stored != counterpart.tensor:
                found.setdefault(firsts.pop(), counterpart)
        for counterpart in counterparts:
            results = self._quantized.get(counterpart.tensor)
            if results and counterpart.origin and self._read_as(results).isdisjoint(found):
                found.setdefault(counterpart.tensor, counterpart)
        names = {counterpart: name for name, counterpart in found.items()}
        return [replace(c, tensor=names[c]) for c in counterparts if c in names]

    def feeding(self, tensors: Iterable[str], followed: Iterable[Counterpart]) -> set[str]:
        """The nearest followed tensors that these are computed from."""
        ends = {copy: c.tensor for c in followed for copy in self.copies[c.tensor]}
        pending, seen = list(tensors), set[str]()
        while pending:
            new = set(self._reads.get(pending.pop(), ())) - seen
            seen |= new
            pending += new - ends.keys()
        return {ends[name] for name in seen & ends.keys()}

    def _read_as(self, stored: Iterable[str]) -> set[str]:
        return {self.copies[y][0] for x in stored for y in self._dequantized.get(x, ())}

    def _add(self, name: str, copies: list[str], scale: str) -> None:
        self.copies[name] = copies
        copies.append(name)
        if (step := self._array(scale)) is not None and step.size == 1 and step:
            self.steps[name] = abs(float(step.item()))

    def _array(self, name: str) -> Array | None:
        tensor = self._constants.get(name)
        if tensor is None or not tensor.data_type or tensor.external_data:
            return None
        return numpy_helper.to_array(tensor)

    def _value(self, name: str) -> Hashable:
        array = self._array(name)
        return name if array is None else (array.dtype, array.tobytes())
