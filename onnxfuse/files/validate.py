"""Structural checks that every loaded model must pass.

The ONNX checker is no substitute: it rejects unsorted nodes and some models that ONNX Runtime
runs, and it cannot take a model over 2 GiB in memory.
"""

import graphlib
import math

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files.protos import all_graphs, all_nodes, all_tensors, nested_nodes, subgraphs

MAX_NODES = 1_000_000
MAX_SUBGRAPH_DEPTH = 24

_Type = onnx.TensorProto
_BYTES_PER_ELEMENT: dict[int, int] = {
    **dict.fromkeys((_Type.BOOL, _Type.INT8, _Type.UINT8), 1),
    **dict.fromkeys((_Type.FLOAT16, _Type.BFLOAT16, _Type.INT16, _Type.UINT16), 2),
    **dict.fromkeys((_Type.FLOAT, _Type.INT32, _Type.UINT32), 4),
    **dict.fromkeys((_Type.DOUBLE, _Type.INT64, _Type.UINT64), 8),
}
# Element types with one NumPy element per value, which the optimizer may read.
PLAIN_TYPES = frozenset(_BYTES_PER_ELEMENT)


def stored_bytes(tensor: onnx.TensorProto) -> int | None:
    """The size of a tensor's raw data, or None for strings and packed types."""
    width = _BYTES_PER_ELEMENT.get(tensor.data_type)
    return None if width is None else width * math.prod(tensor.dims)


def check_structure(model: onnx.ModelProto) -> None:
    """Raise InputError if the model is incomplete, cyclic or past a limit."""
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise InputError("it has no IR version, outputs or opset, so it is truncated or not ONNX")
    _check_size(model)
    _check_names(model)
    for graph in (model.graph, *map(_as_graph, model.functions)):
        if undefined := _check_graph(graph, depth=0):
            raise InputError(f"tensor {min(undefined)!r} is read, but nothing defines it")
    for tensor in all_tensors(model):
        _check_tensor(tensor)


def check_depth(depth: int) -> None:
    if depth > MAX_SUBGRAPH_DEPTH:
        raise InputError(
            f"the model's subgraphs nest deeper than the limit of {MAX_SUBGRAPH_DEPTH}"
        )


def _as_graph(function: onnx.FunctionProto) -> onnx.GraphProto:
    inputs, outputs = ([{"name": n} for n in names] for names in (function.input, function.output))
    return onnx.GraphProto(node=function.node, input=inputs, output=outputs)


def _check_names(model: onnx.ModelProto) -> None:
    """Protobuf hands back bytes for a string that it cannot decode."""
    names: list[str | bytes] = [opset.domain for opset in model.opset_import]
    for node in all_nodes(model):
        names += (node.name, node.op_type, node.domain, *node.input, *node.output)
        names += (attribute.name for attribute in node.attribute)
    for function in model.functions:
        names += (function.name, *function.input, *function.output)
    for graph in all_graphs(model):
        names += (value.name for value in (*graph.input, *graph.output))
    for tensor in all_tensors(model):
        names += (tensor.name, *(entry.value for entry in tensor.external_data))
    for name in names:
        if isinstance(name, bytes):
            raise InputError(f"the name {name[:80]!r} is not valid UTF-8")


def _check_size(model: onnx.ModelProto) -> None:
    """Count nodes as they will be once the local functions are inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    bodies = {key: nested_nodes(function.node) for key, function in functions.items()}
    calls = {key: [(n.domain, n.op_type, n.overload) for n in body] for key, body in bodies.items()}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = sum(sizes[callee] for callee in calls[key]) if key in calls else 1
    except graphlib.CycleError as error:
        raise InputError(f"local function {error.args[1][0][1]!r} calls itself") from None
    counts = (sizes.get((n.domain, n.op_type, n.overload), 1) for n in all_nodes(model))
    if len(model.graph.node) > MAX_NODES or sum(counts) > MAX_NODES:
        raise InputError(f"it has more than {MAX_NODES:,} nodes, which is the limit")


def _check_graph(graph: onnx.GraphProto, depth: int) -> set[str]:
    """Check one graph, and return the names that it reads from enclosing graphs."""
    check_depth(depth)
    if not all(value.name for value in (*graph.input, *graph.output, *graph.initializer)):
        raise InputError("it has an input, output or initializer with no name")
    given = {value.name for value in graph.input}
    given.update(tensor.name for tensor in graph.initializer)
    given.update(tensor.values.name for tensor in graph.sparse_initializer)
    producers: dict[str, int] = {}
    reads: list[set[str]] = []
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise InputError(f"tensor {name!r} is defined twice")
            producers[name] = index
        reads.append(set(node.input).union(*(_check_graph(g, depth + 1) for g in subgraphs(node))))
    sources = {i: [producers[n] for n in names if n in producers] for i, names in enumerate(reads)}
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        node = graph.node[min(error.args[1])]
        raise InputError(f"its graph has a cycle through {node.name or node.op_type!r}") from None
    read = {value.name for value in graph.output}.union(*reads)
    return read - given - producers.keys() - {""}


def _check_tensor(tensor: onnx.TensorProto) -> None:
    if any(size < 0 for size in tensor.dims):
        raise InputError(f"tensor {tensor.name!r} has the negative shape {list(tensor.dims)}")
    expected = stored_bytes(tensor)
    if expected is None or tensor.data_location == _Type.EXTERNAL:
        return
    if tensor.HasField("raw_data"):
        complete = len(tensor.raw_data) == expected
    else:
        field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        complete = len(getattr(tensor, field)) == math.prod(tensor.dims)
    if not complete:
        raise InputError(f"the data of {tensor.name!r} does not fit its shape {list(tensor.dims)}")
