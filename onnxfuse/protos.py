"""Walk and copy ONNX messages without duplicating their weights."""

from collections.abc import Iterator
from typing import Any, TypeVar

import onnx

_Message = TypeVar("_Message", bound=Any)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(model: onnx.ModelProto, functions: bool = True) -> Iterator[onnx.NodeProto]:
    """Every node of the main graph, the local functions and their subgraphs."""
    pending = [*(function.node for function in model.functions if functions), model.graph.node]
    while pending:
        for node in pending.pop():
            yield node
            pending.extend(graph.node for graph in subgraphs(node))


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every stored tensor: initializers and attribute values, dense or sparse, at any depth."""
    sparse = []
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            yield from attribute.tensors
            sparse.extend(attribute.sparse_tensors)
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse.extend(graph.sparse_initializer)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def copy_without(source: _Message, *skipped: str) -> _Message:
    """Copy a message, leaving out the named fields. The copy shares no memory with the source."""
    copy: _Message = type(source)()
    for field in source.DESCRIPTOR.fields:
        if field.name in skipped:
            continue
        value = getattr(source, field.name)
        if hasattr(value, "extend"):
            getattr(copy, field.name).extend(value)
        elif not source.HasField(field.name):
            continue
        elif field.message_type is None:
            setattr(copy, field.name, value)
        else:
            getattr(copy, field.name).CopyFrom(value)
    return copy


def copy_of(source: _Message) -> _Message:
    copy: _Message = type(source)()
    copy.CopyFrom(source)
    return copy
