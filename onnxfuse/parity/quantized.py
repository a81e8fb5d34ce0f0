"""Finds the original's quantized tensors in the optimized model.

A value that rounds the other way moves those after it across their own ties, so two right models
drift apart until the quantization's whole noise lies between them. An original that goes on from
the optimized model's values at each such tensor is never more than a layer or a block away from it.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace

import onnx
from onnx import numpy_helper

from onnxfuse.harness.arrays import Array
from onnxfuse.parity.counterparts import Counterpart


class QuantizedTensors:
    """Of a model from `probes.as_reference`. Each goes by the result of a DequantizeLinear."""

    def __init__(self, graph: onnx.GraphProto, data: set[str]) -> None:
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        constants = (node for node in graph.node if node.op_type == "Constant")
        self._constants |= {node.output[0]: node.attribute[0].t for node in constants}
        recipes: dict[str, Hashable] = {}
        equals: dict[Hashable, list[str]] = {}
        #: For each, all that have its values: a quantizer may give each reader a pair of its own.
        self.copies: dict[str, list[str]] = {}
        #: The scale of each that has a constant one.
        self.steps: dict[str, float] = {}
        self._made_from: dict[str, list[str]] = {}
        for node in graph.node:
            if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
                continue
            x, y = node.input[0], node.output[0]
            settings = tuple(attribute.SerializeToString() for attribute in node.attribute)
            recipes[y] = recipes.get(x, x), settings, *map(self._value, node.input[1:])
            if node.op_type == "DequantizeLinear" and x in data:
                self.copies[y] = equals.setdefault(recipes[y], [])
                self.copies[y].append(y)
                self._made_from.setdefault(x, []).append(y)
                if (scale := self._array(node.input[1])) is not None and scale.size == 1 and scale:
                    self.steps[y] = abs(float(scale.item()))

    def among(self, counterparts: Iterable[Counterpart]) -> list[Counterpart]:
        """One counterpart of each tensor that has any."""
        found: dict[str, Counterpart] = {}
        for counterpart in counterparts:
            firsts = {self.copies[y][0] for y in self._made_from.get(counterpart.tensor, ())}
            # Bytes that are read on two grids, or that both models have, are left to themselves.
            if len(firsts) == 1 and counterpart.stored != counterpart.tensor:
                [first] = firsts
                found.setdefault(first, replace(counterpart, tensor=first))
        return list(found.values())

    def _array(self, name: str) -> Array | None:
        tensor = self._constants.get(name)
        if tensor is None or not tensor.data_type or tensor.external_data:
            return None
        return numpy_helper.to_array(tensor)

    def _value(self, name: str) -> Hashable:
        array = self._array(name)
        return name if array is None else (array.dtype, array.tobytes())
