"""Walk and copy ONNX messages without duplicating their weights."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import onnx

_Message = TypeVar("_Message", bound=Any)
_LENGTH_DELIMITED = 2


def standard_as_empty(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, then those of their subgraphs at any depth."""
    pending = [nodes]
    while pending:
        for node in pending.pop():
            yield node
            pending.extend(graph.node for graph in subgraphs(node))


def all_nodes(model: onnx.ModelProto, functions: bool = True) -> Iterator[onnx.NodeProto]:
    """Every node of the main graph, the local functions and their subgraphs."""
    for holder in (model.graph, *(model.functions if functions else ())):
        yield from nested_nodes(holder.node)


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
        elif field.type == field.TYPE_STRING and isinstance(value, bytes):
            # A string outside UTF-8 can be parsed, but not assigned.
            copy.MergeFromString(_prefix(source, field.name, len(value)) + value)
        elif field.message_type is None:
            setattr(copy, field.name, value)
        else:
            getattr(copy, field.name).CopyFrom(value)
    return copy


def copy_of(source: _Message) -> _Message:
    copy: _Message = type(source)()
    copy.CopyFrom(source)
    return copy


def serialized(model: onnx.ModelProto) -> Iterator[bytes]:
    """The bytes of a model, in pieces that hold one initializer at most."""
    graph = model.graph
    start, end = _around(model, "graph")
    graph_start, graph_end = _around(graph, "initializer")
    sizes = [tensor.ByteSize() for tensor in graph.initializer]
    prefixes = [_prefix(graph, "initializer", size) for size in sizes]
    total = sum(sizes) + sum(map(len, (graph_start, *prefixes, graph_end)))
    yield from (start, _prefix(model, "graph", total), graph_start)
    for prefix, tensor in zip(prefixes, graph.initializer, strict=True):
        yield from (prefix, tensor.SerializeToString(deterministic=True))
    yield from (graph_end, end)


def _around(message: Any, name: str) -> Iterator[bytes]:
    """The bytes of the fields before a field, then of those after it."""
    fields = sorted(message.DESCRIPTOR.fields, key=lambda field: field.number)
    names = [field.name for field in fields]
    for skipped in (names[names.index(name) :], names[: names.index(name) + 1]):
        yield copy_without(message, *skipped).SerializeToString(deterministic=True)


def _prefix(message: Any, name: str, size: int) -> bytes:
    number = message.DESCRIPTOR.fields_by_name[name].number
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(size)


def _varint(number: int) -> bytes:
    rest = number >> 7
    return bytes([number & 0x7F | 0x80]) + _varint(rest) if rest else bytes([number])
