"""Copies of a model that are edited in order to measure it. None is ever saved.

They share no code with the optimizer's passes, so that a fault there cannot excuse itself here.
"""

import graphlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from onnxfuse.files.protos import all_nodes, all_tensors, copy_of, copy_without, subgraphs

# The scalar input of a model from `with_rounding`. Each value in (0.5, 1] rounds differently.
DITHER_INPUT = "onnxfuse/dither"
FLOAT_SUFFIX = "/onnxfuse/float"

NARROW_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These return values that they were given, so they add no rounding of their own.
_EXACT_OPS = {
    *("Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GlobalMaxPool"),
    *("Identity", "If", "Loop", "MaxPool", "Pad", "Relu", "Reshape", "Scan", "Slice", "Split"),
    *("SpaceToDepth", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    *("Cast", "Ceil", "Floor", "Round", "Sign"),
}
# The CPU provider's Sigmoid is a rational fit with about this absolute error, which is all that
# the reference holds where the true value is nearly zero.
_SIGMOID_ERROR = 2.0**-22
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# Rounding is spelled with Where and IsNaN.
_OLDEST_OPSET = 9


@dataclass(frozen=True)
class Arithmetic:
    """How a precision rounds. Without `rounds_results`, only the operands of products are."""

    significand_bits: int
    rounds_results: bool
    smallest_step: float = 0.0

    @property
    def roundoff(self) -> float:
        return 2.0**-self.significand_bits


ARITHMETIC = {
    # A float32 sum of some thousands of products, in any order, keeps about 18 of its 24 bits.
    "fp32": Arithmetic(18, rounds_results=True),
    "tf32": Arithmetic(11, rounds_results=False),
    "fp16": Arithmetic(11, rounds_results=True, smallest_step=2.0**-24),
    "bf16": Arithmetic(8, rounds_results=True),
}


def element_types(model: onnx.ModelProto) -> set[int]:
    """The types of the model's inputs, weights and casts."""
    types = {value.type.tensor_type.elem_type for value in model.graph.input}
    types.update(tensor.data_type for tensor in all_tensors(model))
    types.update(attribute.i for attribute in _type_attributes(model))
    return types


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with float32 in place of float16 and bfloat16; itself if it has neither."""
    if element_types(model).isdisjoint(NARROW_TYPES):
        return model
    model = copy_of(model)
    for tensor in all_tensors(model):
        if tensor.data_type in NARROW_TYPES:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in _type_attributes(model):
        if attribute.i in NARROW_TYPES:
            attribute.i = TensorProto.FLOAT
    for scope in (*_graphs(model), *model.functions):
        del scope.value_info[:]
    for graph in _graphs(model):
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in NARROW_TYPES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def with_outputs(
    model: onnx.ModelProto, names: Iterable[str], *, as_float: bool = False
) -> onnx.ModelProto:
    """Makes tensors graph outputs. `as_float` gives each as float32, named with FLOAT_SUFFIX."""
    outputs = {value.name for value in model.graph.output}
    added = [name for name in dict.fromkeys(names) if as_float or name not in outputs]
    if not added:
        return model
    model = copy_of(model)
    for name in added:
        if as_float:
            cast = helper.make_node("Cast", [name], [name + FLOAT_SUFFIX], to=TensorProto.FLOAT)
            model.graph.node.append(cast)
        model.graph.output.add(name=name + FLOAT_SUFFIX if as_float else name)
    return model


def with_rounding(model: onnx.ModelProto, arithmetic: Arithmetic) -> onnx.ModelProto:
    """A float32 model that rounds as the unfused model would at a precision, but never overflows.

    The CPU provider computes float16 ops in float32, so it cannot show this error by itself.
    """
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if min(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")) < _OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    skeleton = _typed_skeleton(model)
    rounder = _Rounder(arithmetic)
    images = {value.name for value in skeleton.graph.input if _may_be_image(value)}
    rounder.rewrite(skeleton.graph, set(), images - {t.name for t in model.graph.initializer})

    result = copy_without(model, "graph")
    result.graph.name = model.graph.name
    result.graph.node.extend([*rounder.constants(), *skeleton.graph.node])
    result.graph.input.extend(model.graph.input)
    result.graph.input.append(helper.make_tensor_value_info(DITHER_INPUT, TensorProto.FLOAT, []))
    result.graph.output.extend(model.graph.output)
    result.graph.initializer.extend(model.graph.initializer)
    result.graph.sparse_initializer.extend(model.graph.sparse_initializer)
    return result


def sorted_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes with producers before readers; in their own order if that already holds."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    sources = {
        index: [producers[name] for name in _reads(node) if name and name in producers]
        for index, node in enumerate(graph.node)
    }
    if all(source < index for index in sources for source in sources[index]):
        return list(graph.node)
    return [graph.node[index] for index in graphlib.TopologicalSorter(sources).static_order()]


class _Rounder:
    """Inserts rounding on the tensors that carry data, and leaves shape arithmetic exact."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._names = (f"onnxfuse/rounding/{number}" for number in itertools.count())
        self._splitter, self._step, self._sigmoid_error = itertools.islice(self._names, 3)

    def constants(self) -> list[onnx.NodeProto]:
        values = {
            self._splitter: 2.0 ** (24 - self._arithmetic.significand_bits) + 1,
            # Float32 values near this one are `smallest_step` apart.
            self._step: 1.5 * 2.0**23 * self._arithmetic.smallest_step,
            self._sigmoid_error: _SIGMOID_ERROR,
        }
        return [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
            for name, array in ((n, np.array(v, np.float32)) for n, v in values.items())
        ]

    def rewrite(self, graph: onnx.GraphProto, floats: set[str], data: set[str]) -> None:
        declared = (*graph.input, *graph.value_info, *graph.output)
        floats = floats | {v.name for v in declared if _is_float(v)}
        floats.update(t.name for t in graph.initializer if t.data_type == TensorProto.FLOAT)
        data = set(data)
        nodes: list[onnx.NodeProto] = []
        for node in map(copy_of, sorted_nodes(graph)):
            is_product = node.op_type in _PRODUCTS and not floats.isdisjoint(node.input[:2])
            if is_product:
                floats.update(node.output)
                for position in (0, 1):
                    operand, node.input[position] = node.input[position], next(self._names)
                    nodes += self._rounding(operand, node.input[position])
            for inner in subgraphs(node):
                self.rewrite(inner, floats, data)
            nodes.append(node)
            if node.op_type == "Sigmoid" and node.output[0] in floats:
                result, node.output[0] = node.output[0], next(self._names)
                node = helper.make_node("Add", [node.output[0], self._sigmoid_error], [result])
                data.add(node.input[0])
                nodes.append(node)
            reads_data = node.op_type not in ("Shape", "Size") and not data.isdisjoint(_reads(node))
            if not (is_product or reads_data):
                continue
            data.update(node.output)
            if self._arithmetic.rounds_results and node.op_type not in _EXACT_OPS:
                for position, name in enumerate(node.output):
                    if name in floats:
                        node.output[position] = next(self._names)
                        nodes += self._rounding(node.output[position], name)
        del graph.node[:]
        graph.node.extend(nodes)

    def _rounding(self, source: str, target: str) -> list[onnx.NodeProto]:
        """Veltkamp's split: with c = x * (2^k + 1), c - (c - x) is x without its last k bits."""
        nodes: list[onnx.NodeProto] = []

        def apply(op_type: str, *inputs: str) -> str:
            output = next(self._names)
            nodes.append(helper.make_node(op_type, inputs, [output]))
            return output

        x = apply("Mul", source, DITHER_INPUT)
        c = apply("Mul", x, self._splitter)
        x = apply("Sub", c, apply("Sub", c, x))
        if self._arithmetic.smallest_step:
            x = apply("Sub", apply("Add", x, self._step), self._step)
        x = apply("Div", x, DITHER_INPUT)
        # The split turns an infinity, as in an attention mask, into NaN.
        apply("Where", apply("IsNaN", x), source, x)
        nodes[-1].output[0] = target
        return nodes


def _typed_skeleton(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with inferred types, and with its weights declared as inputs."""
    skeleton = copy_without(model, "graph")
    graph = skeleton.graph
    graph.CopyFrom(copy_without(model.graph, "initializer", "node", "value_info"))
    graph.node.extend(sorted_nodes(model.graph))
    inputs = {value.name for value in graph.input}
    graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
        if tensor.name not in inputs
    )
    return onnx.shape_inference.infer_shapes(skeleton)


def _is_float(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == TensorProto.FLOAT


def _may_be_image(value: onnx.ValueInfoProto) -> bool:
    """Scalars and vectors are more often scales or thresholds, which must stay exact."""
    tensor = value.type.tensor_type
    return not tensor.HasField("shape") or len(tensor.shape.dim) > 1


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from _reads(inner)


def _graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def _type_attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for node in all_nodes(model):
        yield from (a for a in node.attribute if a.name in _TYPE_ATTRIBUTES and a.type == a.INT)
