"""Copies of a model that are edited in order to measure it. None is ever saved.

They share no code with the optimizer's passes, so that a fault there cannot excuse itself here.
"""

import graphlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from onnxfuse.files.protos import (
    all_graphs,
    all_nodes,
    all_tensors,
    copy_of,
    nested_nodes,
    standard_as_empty,
    subgraphs,
)
from onnxfuse.harness.arrays import Feeds
from onnxfuse.parity.spelled_ops import spell_for_the_cpu

NARROW_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT_SUFFIX = "/onnxfuse/float"
FED_SUFFIX = "/onnxfuse/fed"

_NARROW_SUFFIX = "/onnxfuse/narrow"
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# The probes are spelled with Where.
_OLDEST_OPSET = 9
# From here on, an initializer need not be listed as an input.
_OLDEST_IR = 4


def element_types(model: onnx.ModelProto) -> set[int]:
    """The types of the model's inputs, weights and casts."""
    types = {value.type.tensor_type.elem_type for value in model.graph.input}
    types.update(tensor.data_type for tensor in all_tensors(model))
    types.update(attribute.i for attribute in _type_attributes(model))
    return types


def is_narrow(model: onnx.ModelProto) -> bool:
    return not element_types(model).isdisjoint(NARROW_TYPES)


def tensor_types(model: onnx.ModelProto) -> dict[str, int]:
    """The element type of each tensor that has a known one, in subgraphs too."""
    model = copy_of(model)
    del model.functions[:]  # The results of fused nodes are declared.
    # ONNX Runtime does without an import of its own domain, and its optimizers may leave it out.
    imported = {opset.domain for opset in model.opset_import}
    for domain in {standard_as_empty(node.domain) for node in all_nodes(model)} - imported - {""}:
        model.opset_import.add(domain=domain, version=1)
    for graph in all_graphs(model):
        set_nodes(graph, sorted_nodes(graph))
        for value in (*graph.value_info, *graph.output):
            if value.type.HasField("tensor_type"):  # A stale size would end the inference.
                value.type.tensor_type.ClearField("shape")
    found: dict[str, set[int]] = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(model)):
        for tensor in graph.initializer:
            found.setdefault(tensor.name, set()).add(tensor.data_type)
        for value in (*graph.input, *graph.value_info, *graph.output):
            if element_type := value.type.tensor_type.elem_type:
                found.setdefault(value.name, set()).add(element_type)
    # Two subgraphs may each have a tensor of one name.
    return {name: min(types) for name, types in found.items() if len(types) == 1}


def open_zero_sizes(model: onnx.ModelProto) -> None:
    """Some exporters write an open size as 0, to which ONNX Runtime would hold an input."""
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.HasField("dim_value") and dim.dim_value == 0:
                dim.Clear()


def as_reference(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model in float32 and in sorted standard form, with no local functions."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else copy_of(model)
    for graph in all_graphs(model)[::-1]:
        set_nodes(graph, sorted_nodes(graph))
    versions = [o.version for o in model.opset_import if not standard_as_empty(o.domain)]
    if not versions:
        model.opset_import.add(domain="", version=_OLDEST_OPSET)
    elif min(versions) < _OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return widened(model)


def widened(model: onnx.ModelProto, *, casts_round: bool = False) -> onnx.ModelProto:
    """The model with float32 in place of float16 and bfloat16, in ops that the CPU runs.

    With `casts_round`, a Cast to one of those still rounds and overflows as that type does.
    """
    model = copy_of(model)
    model.ir_version = max(model.ir_version, _OLDEST_IR)
    for graph in all_graphs(model):
        for value in (*graph.input, *graph.output, *graph.value_info):
            _widen_type(value.type)
    for tensor in all_tensors(model):
        if tensor.data_type in NARROW_TYPES and not _is_external(tensor):
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in _type_attributes(model, but="Cast" if casts_round else ""):
        if attribute.i in NARROW_TYPES:
            attribute.i = TensorProto.FLOAT
    for graph in all_graphs(model)[::-1]:
        set_nodes(graph, _cast_weights(graph, _cast_results(spell_for_the_cpu(graph))))
    for function in model.functions:
        del function.value_info[:]
        set_nodes(function, list(_cast_results(function.node)))
    return model


def widened_feeds(feeds: Feeds) -> Feeds:
    return {
        name: array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array
        for name, array in feeds.items()
    }


def with_outputs(
    model: onnx.ModelProto, names: Iterable[str], *, as_float: bool = False
) -> onnx.ModelProto:
    """Makes tensors graph outputs. `as_float` gives each as float32, named with FLOAT_SUFFIX."""
    outputs = {value.name for value in model.graph.output}
    model = copy_of(model)
    for name in dict.fromkeys(names):
        if as_float:
            model.graph.node.append(cast(name, name + FLOAT_SUFFIX, TensorProto.FLOAT))
            model.graph.output.add(name=name + FLOAT_SUFFIX)
        elif name not in outputs:
            model.graph.output.add(name=name)
    return model


def with_fed(
    model: onnx.ModelProto, readers: Iterable[tuple[int, str]], fed: Feeds
) -> onnx.ModelProto:
    """Each node, given by its position, reads a new input in place of the tensor beside it.

    That input is named with FED_SUFFIX, and has the type and rank of its array in `fed`. The
    tensor's other readers still get the computed one.
    """
    model, names = copy_of(model), {}
    for position, name in readers:
        names[name] = new = name + FED_SUFFIX
        for node in nested_nodes([model.graph.node[position]]):
            node.input[:] = [new if given == name else given for given in node.input]
    for name in names.values():
        element_type = helper.np_dtype_to_tensor_dtype(fed[name].dtype)
        value = helper.make_tensor_value_info(name, element_type, [None] * fed[name].ndim)
        model.graph.input.append(value)
    return model


def cast(source: str, target: str, element_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=element_type)


def label(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and every name that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from reads(inner)


def sorted_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes with producers before readers; in their own order if that already holds."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    sources = {
        index: [producers[name] for name in reads(node) if producers.get(name, index) != index]
        for index, node in enumerate(graph.node)
    }
    if all(source < index for index in sources for source in sources[index]):
        return list(graph.node)
    return [graph.node[index] for index in graphlib.TopologicalSorter(sources).static_order()]


def set_nodes(
    holder: onnx.GraphProto | onnx.FunctionProto, nodes: Sequence[onnx.NodeProto]
) -> None:
    """The nodes are copied, so edit subgraphs before the graph that holds them."""
    copies = [copy_of(node) for node in nodes]
    del holder.node[:]
    holder.node.extend(copies)


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _widen_type(declared: onnx.TypeProto) -> None:
    if declared.HasField("sequence_type"):
        _widen_type(declared.sequence_type.elem_type)
    elif declared.tensor_type.elem_type in NARROW_TYPES:
        declared.tensor_type.elem_type = TensorProto.FLOAT


def _cast_results(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Widens what is still narrow: the results of Casts, and of Constants stored in a file."""
    for node in map(copy_of, nodes):
        yield node
        made = (a.i if a.name == "to" else a.t.data_type for a in node.attribute)
        if node.op_type in ("Cast", "Constant") and any(kind in NARROW_TYPES for kind in made):
            result = node.output[0]
            node.output[0] += _NARROW_SUFFIX
            yield cast(node.output[0], result, TensorProto.FLOAT)


def _cast_weights(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Widens each stored weight just before its first reader, so that few are wide at a time."""
    casts = {}
    for tensor in graph.initializer:
        if tensor.data_type in NARROW_TYPES:
            casts[tensor.name] = cast(tensor.name + _NARROW_SUFFIX, tensor.name, TensorProto.FLOAT)
            tensor.name += _NARROW_SUFFIX
    inputs = [copy_of(value) for value in graph.input if value.name not in casts]
    del graph.input[:]
    graph.input.extend(inputs)
    ordered: list[onnx.NodeProto] = []
    for node in list(nodes):
        ordered += [*(casts.pop(name) for name in reads(node) if name in casts), node]
    return [*ordered, *casts.values()]


def _type_attributes(model: onnx.ModelProto, but: str = "") -> Iterator[onnx.AttributeProto]:
    for node in all_nodes(model):
        if node.op_type != but:
            yield from (a for a in node.attribute if a.name in _TYPE_ATTRIBUTES and a.type == a.INT)
