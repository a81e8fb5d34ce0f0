"""The steps of a conv's int8 weights, one for each filter."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from onnxfuse.harness.arrays import Array

_HIGHEST_WEIGHT = 127
_FLOAT = np.finfo(np.float32)


class Steps:
    """Of a model from `in_plain_float32`. Convs go by their results' names."""

    def __init__(self, plain: onnx.ModelProto) -> None:
        self._constants = {tensor.name: tensor for tensor in plain.graph.initializer}
        nodes = plain.graph.node
        self._convs = {node.output[0]: node for node in nodes if node.op_type == "Conv"}
        self._norms = {n.input[0]: n for n in nodes if n.op_type == "BatchNormalization"}

    def weights(self, conv: str) -> Array:
        return numpy_helper.to_array(self._constants[self._convs[conv].input[1]])

    def own(self, conv: str) -> Array:
        values = self.weights(conv)
        peaks = np.abs(values).reshape(len(values), -1).max(1)
        return np.asarray(np.maximum(peaks / _HIGHEST_WEIGHT, _FLOAT.tiny))

    def shared(self, scales: Mapping[str, float]) -> dict[str, Array]:
        """For convs whose inputs have these scales, the finest with which a unit of each integer
        sum is worth the same where they are added. Empty if float32 cannot hold them."""
        with np.errstate(all="ignore"):
            gains = {conv: scale * self._gain(conv) for conv, scale in scales.items()}
            unit = np.max([self.own(conv) * gain for conv, gain in gains.items()], 0)
            steps = {conv: (unit / gain).astype(np.float32) for conv, gain in gains.items()}
        return steps if np.isfinite([*steps.values()]).all() else {}

    def _gain(self, conv: str) -> Array:
        """The size of the factor by which a BatchNorm multiplies its result."""
        norm = self._norms.get(conv)
        if norm is None:
            return np.ones(1)
        if not self._constants.keys() >= set(norm.input[1:]):
            return np.full(1, np.nan)
        scale, _, _, variance = (numpy_helper.to_array(self._constants[x]) for x in norm.input[1:])
        epsilon = next((entry.f for entry in norm.attribute if entry.name == "epsilon"), 1e-5)
        return np.asarray(np.abs(scale) / np.sqrt(variance.astype(np.float64) + epsilon))
