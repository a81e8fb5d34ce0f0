"""Write the editable graph back as ONNX messages, keeping what the passes did not touch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxfuse.files.protos import copy_without, standard_as_empty
from onnxfuse.ir.graph import Constant, Graph, Node, Shape, Tensor, Variable
from onnxfuse.ir.importer import decode_attribute
from onnxfuse.ops import links, schema
from onnxfuse.ops.exact_bodies import replace_bodies
from onnxfuse.ops.functions import Call, Functions, operand_position

# IR 4 lets an initializer be something other than an input, and IR 10 has function overloads.
_IR_WITH_CONSTANTS = 4
_IR_WITH_OVERLOADS = 10


def export_model(header: onnx.ModelProto, graph: Graph, frozen: bool) -> onnx.ModelProto:
    """Build the model. The graph is spent afterwards: each weight is freed as it is written.

    With `frozen` inputs, the outputs are declared with the sizes that follow from them.
    """
    model = copy_without(header)
    if frozen:
        for declaration, tensor in zip(graph.header.output, graph.outputs, strict=True):
            _declare_sizes(declaration, tensor)
    functions = Functions(graph.version)
    _write_graph(graph, model.graph, functions)
    for opset in model.opset_import:
        if not standard_as_empty(opset.domain):
            opset.version = graph.version
    model.ir_version = max(model.ir_version, _IR_WITH_CONSTANTS)
    if bodies := functions.to_protos():
        model.functions.extend(bodies)
        replace_bodies(model, functions.to_protos(quick=True))
        model.ir_version = max(model.ir_version, _IR_WITH_OVERLOADS)
        if schema.DOMAIN not in graph.context.opsets:
            model.opset_import.add(domain=schema.DOMAIN, version=schema.DOMAIN_VERSION)
    return model


def _declare_sizes(declaration: onnx.ValueInfoProto, tensor: Tensor) -> None:
    dims = declaration.type.tensor_type.shape.dim
    if tensor.shape is not None and len(tensor.shape) == len(dims):
        for dim, size in zip(dims, tensor.shape, strict=True):
            if isinstance(size, int):
                dim.dim_value = size


def _write_graph(graph: Graph, proto: onnx.GraphProto, functions: Functions) -> None:
    proto.CopyFrom(graph.header)
    for declaration, tensor in zip(proto.output, graph.outputs, strict=True):
        declaration.name = tensor.name
    for variable in graph.inputs:
        assert variable.declaration is not None
        proto.input.append(variable.declaration)
        proto.input[-1].name = variable.name
    for node in graph.nodes:
        _write_node(node, proto.node.add(), functions)
        for variable in node.outputs:
            if variable.name and not variable.is_output:
                _write_value_info(variable, node, proto)
    read = (tensor for node in graph.nodes for tensor in node.inputs)
    captured = set(graph.captured)
    for tensor in dict.fromkeys([*graph.inputs, *read, *graph.outputs, *graph.spare]):
        if tensor not in captured:
            _write_initializer(tensor, proto)


def tensor_type(dtype: int, shape: Shape | None) -> onnx.TypeProto:
    """A type with the static sizes of `shape`. Symbols are internal, so they become unknowns."""
    sizes = None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]
    return onnx.helper.make_tensor_type_proto(dtype, sizes)


def tensor_proto(constant: Constant) -> onnx.TensorProto:
    if constant.source is not None:
        return constant.source
    stored = onnx.helper.tensor_dtype_to_np_dtype(constant.dtype)
    return onnx.numpy_helper.from_array(np.asarray(constant.array, stored))


def encode_attribute(node: Node, name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, onnx.AttributeProto):
        return value
    originals: Sequence[onnx.AttributeProto] = node.source.attribute if node.source else ()
    for original in originals:
        # The original keeps its doc string, the type of an empty list, and bytes outside UTF-8.
        if original.name == name and decode_attribute(original) == value:
            return original
    return onnx.helper.make_attribute(name, value)


def _write_node(node: Node, proto: onnx.NodeProto, functions: Functions) -> None:
    if node.source is not None:
        proto.CopyFrom(copy_without(node.source, "input", "output", "attribute"))
    if node.name:
        proto.name = node.name
    proto.op_type = node.op
    explicit = len(node.inputs)
    for subgraph, outer in node.captures():
        explicit -= len(outer)
        for stand_in, tensor in zip(subgraph.captured, outer, strict=True):
            stand_in.name = tensor.name
    proto.input.extend(tensor.name for tensor in node.inputs[:explicit])
    proto.output.extend(tensor.name for tensor in node.outputs)
    for name, value in node.attrs.items():
        if isinstance(value, Graph):
            attribute = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH)
            _write_graph(value, attribute.g, functions)
        else:
            proto.attribute.append(encode_attribute(node, name, value))
    ours = node.domain == schema.DOMAIN
    if ours:
        call = _call(node.op, node.inputs, node.attrs, node.outputs)
        proto.domain, proto.overload = schema.DOMAIN, functions.overload_for(call)
        revision = schema.revision_needed(node.op, node.attrs, len(node.inputs))
        if onnx.TensorProto.UINT8 in call.input_types:
            revision = max(revision, schema.BYTES_REVISION)
        proto.attribute.append(onnx.helper.make_attribute("revision", revision))
    origins = {
        tensor.name: tensor.origin or schema.TensorOrigin(tensor.name)
        for tensor in node.outputs
        if tensor.origin or (ours and tensor.original)
    }
    if origins:
        schema.record_origins(proto, origins)
    if node.inner_tensors:
        links.record_inner_tensors(proto, node.inner_tensors)


def _call(
    op: str, inputs: Sequence[Tensor], attrs: Mapping[str, Any], outputs: Sequence[Variable]
) -> Call:
    types, rank = tuple(tensor.dtype for tensor in inputs), len(inputs[0].shape or ())
    if op == schema.CONV_CHAIN:
        parts = links.links_of(inputs, attrs, Variable(""))
        calls = tuple(_call(link.op, link.inputs, link.attrs, outputs) for link in parts)
        return Call(op, types, outputs[0].dtype, rank, attrs, links=calls, outputs=len(outputs))
    operand = inputs[operand_position(op, types)]
    return Call(op, types, outputs[0].dtype, rank, attrs, operand.shape or ())


def _write_value_info(variable: Variable, producer: Node, proto: onnx.GraphProto) -> None:
    declared = variable.declaration
    if declared is not None and variable.dtype in (0, declared.type.tensor_type.elem_type):
        proto.value_info.append(declared)
        proto.value_info[-1].name = variable.name
    elif producer.domain == schema.DOMAIN:
        proto.value_info.add(name=variable.name, type=tensor_type(variable.dtype, variable.shape))


def _write_initializer(tensor: Tensor, proto: onnx.GraphProto) -> None:
    stored = tensor_proto(tensor) if isinstance(tensor, Constant) else tensor.stored
    if isinstance(stored, onnx.TensorProto):
        # CopyFrom has no size limit, while append serialises the message.
        proto.initializer.add().CopyFrom(stored)
        proto.initializer[-1].name = tensor.name
    elif stored is not None:
        proto.sparse_initializer.append(stored)
        proto.sparse_initializer[-1].values.name = tensor.name
    if isinstance(tensor, Constant):
        tensor.release()
