"""The size and the largest value of every float tensor of the original, without holding them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxfuse.files.protos import copy_of, subgraphs
from onnxfuse.harness.arrays import Feeds
from onnxfuse.parity import probes
from onnxfuse.parity.pair import Pair

_RESULT = "onnxfuse/survey"


@dataclass(frozen=True)
class Extent:
    elements: float
    #: The largest finite magnitude.
    peak: float


def survey(pair: Pair, samples: Sequence[Feeds]) -> dict[str, Extent]:
    """The most that any sample gives, in the graph's order. The bodies of loops are not seen."""
    model, surveyor = copy_of(pair.reference), _Surveyor(pair)
    stored = {tensor.name for tensor in model.graph.initializer}
    given = [value.name for value in model.graph.input if value.name not in stored]
    names = surveyor.instrument(model.graph, given, _RESULT)
    model.graph.output.add(name=_RESULT)
    program = pair.sandbox.prepare(model, outputs=[_RESULT])
    runs = pair.sandbox.run(program, [probes.widened_feeds(feeds) for feeds in samples])
    most = np.max([results[_RESULT] for results in runs], axis=0)[1:].reshape(-1, 2)
    return {name: Extent(*row) for name, row in zip(names, most.tolist(), strict=True)}


def element_counts(pair: Pair, sample: Feeds, tensors: Sequence[str]) -> dict[str, float]:
    """Of a few tensors, which is much quicker."""
    model, names = copy_of(pair.reference), {f"{_RESULT}/{name}": name for name in tensors}
    for size, name in names.items():
        model.graph.node.append(helper.make_node("Size", [name], [size]))
        model.graph.output.add(name=size)
    program = pair.sandbox.prepare(model, outputs=list(names))
    [results] = pair.sandbox.run(program, [probes.widened_feeds(sample)])
    return {name: float(results[size]) for size, name in names.items()}


class _Surveyor:
    def __init__(self, pair: Pair) -> None:
        self._types = pair.flow.types
        self._names = (f"{_RESULT}/{number}" for number in itertools.count())

    def instrument(self, graph: onnx.GraphProto, given: Sequence[str], result: str) -> list[str]:
        """Makes `result` a zero, then the size and peak of each of the tensors that it returns."""
        nodes: list[onnx.NodeProto] = []
        zero, infinity = self._constant(nodes, [0.0]), self._constant(nodes, [math.inf])
        flat = self._constant(nodes, [-1], np.int64)
        names, pieces = [], [zero]
        for node in (None, *map(copy_of, graph.node)):
            made = list(given if node is None else node.output)
            if node is not None:
                nodes.append(node)
            if node is not None and node.op_type == "If":
                names += self._instrument_branches(node)
                pieces.append(node.output[-1])
            if node is not None and node.op_type == "Constant":
                continue
            for name in (name for name in made if self._types.get(name) == TensorProto.FLOAT):
                x = self._apply(nodes, "Abs", self._apply(nodes, "Reshape", name, flat))
                x = self._apply(nodes, "Where", self._apply(nodes, "Less", x, infinity), x, zero)
                peak = self._apply(
                    nodes, "ReduceMax", self._apply(nodes, "Concat", x, zero, axis=0)
                )
                size = self._apply(nodes, "Cast", self._apply(nodes, "Shape", x), to=1)
                names.append(name)
                pieces += [size, peak]
        nodes.append(helper.make_node("Concat", pieces, [result], axis=0))
        probes.set_nodes(graph, nodes)
        return names

    def _instrument_branches(self, node: onnx.NodeProto) -> list[str]:
        """Adds an output that covers both branches, with zeros for the one that did not run."""
        branches = [(graph, next(self._names)) for graph in subgraphs(node)]
        found = [self.instrument(graph, (), result) for graph, result in branches]
        # Each branch's leading zero, and one more, fill a row of its own.
        for index, (graph, result) in enumerate(branches):
            nodes: list[onnx.NodeProto] = []
            zero = self._constant(nodes, [0.0])
            idle = self._constant(nodes, [0.0] * (2 * len(found[1 - index]) + 2))
            pieces = [idle, zero, result] if index else [zero, result, idle]
            graph.output.append(
                helper.make_tensor_value_info(
                    self._apply(nodes, "Concat", *pieces, axis=0), 1, None
                )
            )
            graph.node.extend(nodes)
        node.output.append(next(self._names))
        return ["", *found[0], "", *found[1]]

    def _constant(
        self, nodes: list[onnx.NodeProto], values: Sequence[float], dtype: type = np.float32
    ) -> str:
        return self._apply(
            nodes, "Constant", value=numpy_helper.from_array(np.array(values, dtype))
        )

    def _apply(self, nodes: list[onnx.NodeProto], op: str, *inputs: str, **attrs: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [next(self._names)], **attrs))
        return str(nodes[-1].output[0])
