"""Checks that an optimized model's writes in place are safe in every order of execution.

A run shows only the one order that ONNX Runtime happens to pick.
"""

import functools
import math

import onnx

from onnxfuse.files.protos import all_nodes
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from tests.support.links import link_nodes, unchained

_UNWEIGHTED = (
    schema.POINTWISE,
    schema.POOL,
    schema.CHANNEL_INSERT,
    schema.NORM_STATISTICS,
    schema.SPATIAL_RESIZE,
    schema.REQUANTIZE,
)
# ONNX Runtime may replace these by constants, and then they order nothing.
_FOLDABLE = ("Shape", "Size")


def _integers(node):
    return {a.name: a.i for a in node.attribute if a.type == onnx.AttributeProto.INT}


def _destination_index(node):
    return schema.destination_position(node.op_type) if "output_start" in _integers(node) else None


def _destination(node):
    return dict(enumerate(node.input)).get(_destination_index(node), "")


def _subgraphs(node):
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]


def _captures(node):
    """Every name that the node's subgraphs read."""
    names = set()
    for graph in _subgraphs(node):
        names.update(value.name for value in graph.output)
        for inner in graph.node:
            names |= {*inner.input, *_captures(inner)}
    return names


class _Memory:
    def __init__(self, graph, outer_shapes):
        self.graph = graph
        self.shapes = dict(outer_shapes)
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        self.shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        self.producers = {name: node for node in graph.node for name in node.output if name}

    def widths(self, node):
        """The channels that a node reads of X, and those that it computes."""
        attrs = _integers(node)
        if node.op_type in _UNWEIGHTED:
            if "input_channels" in attrs:
                return attrs["input_channels"], attrs["input_channels"]
            return [self.shapes[node.input[Input.X]][-1]] * 2
        weight = self.shapes[node.input[Input.W]]
        if node.op_type == schema.MOBILE_CONV and any(node.input[3:4]):
            return self.shapes[node.input[3]][-1], weight[0]
        return weight[-1] * attrs.get("group", 1), weight[0]

    def read(self, node, index, channels):
        """The channels that a node reads of one input, which has `channels`."""
        attrs = _integers(node)
        name = {Input.X: "input_start", Input.Z: "residual_start"}.get(index)
        if name not in attrs:
            return set(range(channels))
        return set(range(attrs[name], attrs[name] + self.widths(node)[index == Input.Z]))

    def written(self, node):
        start = _integers(node)["output_start"]
        factors = [factor for a in node.attribute if a.name == "shuffle" for factor in a.ints]
        kept = _integers(node).get("kept_filters", self.widths(node)[1])
        return set(range(start, start + kept // math.prod(factors)))

    @functools.cached_property
    def needs(self):
        """The tensors that must be complete before each one is."""
        needs = {}
        for node in self.graph.node:
            inputs = () if node.op_type in _FOLDABLE else filter(None, node.input)
            before = {name for given in inputs for name in (given, *needs.get(given, ()))}
            needs |= dict.fromkeys(node.output, before)
        return needs

    def races(self, writer):
        """The nodes that may read a value after the writer has replaced it."""
        written, channels = self.written(writer), _integers(writer)["output_channels"]
        earlier, node = set(), writer
        while name := _destination(node):
            earlier.add(name)
            node = self.producers[name]
            assert node.domain == schema.DOMAIN, name
        assert earlier.isdisjoint(value.name for value in self.graph.output)
        for node in self.graph.node:
            if node.domain == schema.DOMAIN and self.needs[writer.output[0]] & {*node.output}:
                continue
            if earlier & _captures(node):
                yield node.name
            for index, name in enumerate(node.input):
                if name in earlier and index != _destination_index(node):
                    read = self.read(node, index, channels)
                    is_own = node.output == writer.output and node.op_type == schema.POINTWISE
                    if read & written and not (is_own and read == written):
                        yield node.name


def assert_no_races(model):
    nodes = (link for node in all_nodes(model, functions=False) for link in link_nodes(node))
    if any(map(_destination, nodes)):
        _check(unchained(onnx.shape_inference.infer_shapes(model, data_prop=True)).graph, {})


def _check(graph, outer_shapes):
    memory = _Memory(graph, outer_shapes)
    writers = [node for node in graph.node if _destination(node)]
    assert len({_destination(node) for node in writers}) == len(writers)
    for writer in writers:
        readers = list(memory.races(writer))
        assert not readers, f"{readers} may read what {writer.name} overwrites"
    for node in graph.node:
        for inner in _subgraphs(node):
            _check(inner, memory.shapes)
