"""Standard spellings of the `com.microsoft` ops that ONNX Runtime can only run on a GPU.

The reference runs on the CPU, and so does a model whose rounding is emulated.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxfuse.files.protos import copy_of

_DOMAIN = "com.microsoft"
_TO_FIRST, _TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
# These run on the CPU. ONNX cannot infer their results, which have their first input's type.
_TYPED_LIKE_INPUT = ("Attention", "MultiHeadAttention", "SkipLayerNormalization")


def spell_for_the_cpu(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes of a float32 graph, with standard ones in place of those that have no kernel."""
    nodes: list[onnx.NodeProto] = []
    declared = {value.name for value in (*graph.value_info, *graph.output)}
    for node in graph.node:
        is_theirs = node.domain == _DOMAIN and node.input and node.output
        if is_theirs and node.op_type in _TYPED_LIKE_INPUT:
            names = (name for name in node.output if name and name not in declared)
            graph.value_info.extend(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names
            )
        nodes += _Speller(node).nodes if is_theirs else [node]
    return nodes


class _Speller:
    def __init__(self, node: onnx.NodeProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._node = node
        self._attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        self._names = (f"{node.output[0]}/onnxfuse/spelled/{n}" for n in itertools.count())
        spellings: dict[str, Callable[..., None]] = {
            "BiasAdd": self._bias_add,
            "BiasSplitGelu": self._bias_split_gelu,
            "GroupNorm": self._group_norm,
            "MultiHeadAttention": self._unpacked_attention,
            "NhwcConv": self._nhwc_conv,
            "SkipGroupNorm": self._group_norm,
        }
        if node.op_type in spellings:
            spellings[node.op_type](*[*node.input, "", "", "", ""][:5])
        if self.nodes:
            self.nodes[-1].output[0], self.nodes[-1].name = node.output[0], node.name
        else:
            self.nodes.append(node)

    def _nhwc_conv(self, x: str, weight: str, bias: str, *_: str) -> None:
        operands = [self._op("Transpose", name, perm=_TO_FIRST) for name in (x, weight)]
        y = self._op("Conv", *operands, *filter(None, [bias]))
        self.nodes[-1].attribute.extend(self._node.attribute)
        self._op("Transpose", y, perm=_TO_LAST)

    def _group_norm(self, x: str, gamma: str, beta: str, skip: str, bias: str) -> None:
        op, given = self._op, self._attributes
        is_last, groups = given.get("channels_last", 1), max(given.get("groups", 1), 1)
        vector = [-1] if is_last else [-1, 1, 1]
        if skip:
            # A skip is [N, C], or has four axes. Its samples, positions and channels are in order.
            flat = op("Reshape", x, [0, 1, -1, 0]) if is_last else op("Reshape", x, [0, 0, -1])
            pieces = [[0, 1, -1], op("Shape", gamma)] if is_last else [[0, 0, -1]]
            total = op("Add", flat, op("Reshape", skip, op("Concat", *pieces, axis=0)))
            x = op("Reshape", total, op("Shape", x))
            x = op("Add", x, op("Reshape", bias, vector)) if bias else x
            for name in filter(None, self._node.output[1:2]):
                self.nodes.append(helper.make_node("Identity", [x], [name]))
        x = op("Transpose", x, perm=_TO_FIRST) if is_last else x
        unit = [self._constant(np.full(groups, value, np.float32)) for value in (1, 0)]
        grouped = op("Reshape", x, [0, groups, -1])
        y = op("InstanceNormalization", grouped, *unit, epsilon=given.get("epsilon", 1e-5))
        y = op("Reshape", y, op("Shape", x))
        y = op("Transpose", y, perm=_TO_LAST) if is_last else y
        y = op("Add", op("Mul", y, op("Reshape", gamma, vector)), op("Reshape", beta, vector))
        if given.get("activation"):
            op("Mul", y, op("Sigmoid", y))

    def _bias_add(self, x: str, bias: str, skip: str, *_: str) -> None:
        self._op("Add", self._op("Add", x, bias), skip)

    def _bias_split_gelu(self, x: str, bias: str, *_: str) -> None:
        op = self._op
        halves = op("Reshape", op("Add", x, bias), [0, 0, 2, -1])
        value, gate = (op("Gather", halves, index, axis=2) for index in (0, 1))
        share = op("Mul", op("Add", op("Erf", op("Mul", gate, 0.5**0.5)), 1.0), 0.5)
        op("Mul", value, op("Mul", gate, share))

    def _unpacked_attention(self, query: str, key: str, value: str, *_: str) -> None:
        """The CPU kernel takes no operands that are packed as [N, tokens, heads, 2 or 3, size]."""
        if value:
            return
        packed, count = (key, 2) if key else (query, 3)
        parts = (self._op("Gather", packed, index, axis=3) for index in range(count))
        operands = [query, *(self._op("Reshape", part, [0, 0, -1]) for part in parts)][-3:]
        self.nodes.append(copy_of(self._node))
        self.nodes[-1].input[:] = [*operands, *self._node.input[3:]]

    def _op(self, op: str, *operands: str | float | list[int], **attributes: Any) -> str:
        inputs = [x if isinstance(x, str) else self._constant(_array(x)) for x in operands]
        self.nodes.append(helper.make_node(op, inputs, [next(self._names)], **attributes))
        return str(self.nodes[-1].output[0])

    def _constant(self, values: Any) -> str:
        return self._op("Constant", value=numpy_helper.from_array(values))


def _array(value: float | list[int]) -> Any:
    return np.array(value, np.float32 if isinstance(value, float) else np.int64)
