"""Build the editable graph from a model. The result shares no memory with the model."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files.protos import all_graphs, all_nodes, copy_of, copy_without, standard_as_empty
from onnxfuse.files.validate import PLAIN_TYPES
from onnxfuse.ir.graph import Constant, Context, Graph, Node, Tensor, Variable
from onnxfuse.ir.inliner import inline_functions

_Attribute = onnx.AttributeProto


def import_model(model: onnx.ModelProto, context: Context) -> tuple[onnx.ModelProto, Graph]:
    """Return the model without its graph, and the graph with local functions inlined."""
    light = copy_without(model, "graph")
    light.graph.CopyFrom(copy_without(model.graph, "initializer"))
    for opset in light.opset_import:
        context.opsets[standard_as_empty(opset.domain)] = opset.version
    importer = _Importer(context)
    importer.reserve_names(light, model.graph.initializer)
    if light.functions:
        inline_functions(light, context)
    graph, _ = importer.read_graph(light.graph, model.graph.initializer, outer=None)
    importer.check_patterns()
    _settle_defaults(graph, light.ir_version)
    graph.tidy()
    return copy_without(light, "graph"), graph


def decode_attribute(attribute: onnx.AttributeProto) -> Any:
    """A Python value for numbers and strings, and the message itself for anything else."""
    if attribute.type in (_Attribute.INT, _Attribute.FLOAT, _Attribute.INTS, _Attribute.FLOATS):
        return onnx.helper.get_attribute_value(attribute)
    if attribute.type == _Attribute.STRING:
        return attribute.s.decode(errors="surrogateescape")
    return attribute


def read_type(variable: Variable, declared: onnx.TypeProto) -> None:
    """Take a declared element type. Shapes are inferred, since declared ones are often stale."""
    if declared.HasField("tensor_type"):
        variable.dtype = declared.tensor_type.elem_type
    elif declared.WhichOneof("value"):
        variable.container = without_shapes(declared)


def without_shapes(container: onnx.TypeProto) -> onnx.TypeProto:
    """A sequence's or an optional's type, with nothing about the shapes of its tensors."""
    bare = inner = copy_of(container)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bare


def _settle_defaults(graph: Graph, ir_version: int) -> None:
    """Decide whether the initializers that are listed as inputs are weights or defaults.

    IR 3 had to list them all, and some exporters still do, which shows in a listed conv weight.
    """
    listed = [v for v in graph.inputs if isinstance(v.stored, onnx.TensorProto)]
    if not listed or (ir_version >= 4 and not _has_conv_weight(listed)):
        return
    for variable in listed:
        stored = variable.stored
        assert isinstance(stored, onnx.TensorProto)
        if stored.data_type in PLAIN_TYPES and variable.readers and not variable.is_output:
            graph.redirect(variable, graph.own(Constant(variable.name, stored)))
            variable.stored = None
        elif not variable.readers:
            graph.spare.append(variable)
    frozen = set(listed)
    graph.inputs = [variable for variable in graph.inputs if variable not in frozen]
    graph.context.report.notes.append(
        f"{len(listed)} initializers that were also listed as inputs are now constants"
    )


def _has_conv_weight(tensors: Sequence[Tensor]) -> bool:
    found = list(tensors)
    for tensor in found:  # The list grows as it is read.
        for node in dict.fromkeys(tensor.readers):
            if node.op in ("Conv", "ConvTranspose") and tensor in node.inputs[1:]:
                return True
            if node.op in ("Identity", "Cast", "Transpose", "Reshape") and node.inputs[0] is tensor:
                found += node.outputs
            for graph, outer in node.captures():
                found += (i for i, o in zip(graph.captured, outer, strict=True) if o is tensor)
    return False


class _Scope:
    """The tensors of one graph, by their names in the model."""

    def __init__(self, graph: Graph, outer: "_Scope | None") -> None:
        self.graph = graph
        self.outer = outer
        self.tensors: dict[str, Tensor] = {}
        self.captures: list[Tensor] = []

    def find(self, name: str) -> Tensor:
        if not name:
            return Variable("")
        if name not in self.tensors:
            assert self.outer is not None, "validate.py rejects undefined tensors"
            self.captures.append(self.outer.find(name))
            self.tensors[name] = Variable(self.captures[-1].name)
            self.graph.captured.append(self.tensors[name])
        return self.tensors[name]


class _Importer:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.defined: set[str] = set()
        self.node_names: set[str] = set()
        self.matched_patterns: set[str] = set()

    def reserve_names(self, model: onnx.ModelProto, weights: Sequence[onnx.TensorProto]) -> None:
        for node in all_nodes(model):
            self.context.node_names.reserve([node.name])
            self.context.tensor_names.reserve([*node.input, *node.output])
        for graph in all_graphs(model):
            self.context.tensor_names.reserve(v.name for v in (*graph.input, *graph.initializer))
            self.context.tensor_names.reserve(t.values.name for t in graph.sparse_initializer)
        self.context.tensor_names.reserve(tensor.name for tensor in weights)

    def check_patterns(self) -> None:
        for pattern in self.context.keep_fp32:
            if pattern not in self.matched_patterns:
                raise InputError(f"keep-fp32 pattern {pattern!r} matches no node or output name")

    def read_graph(
        self, proto: onnx.GraphProto, weights: Sequence[onnx.TensorProto], outer: _Scope | None
    ) -> tuple[Graph, list[Tensor]]:
        """Return the graph, and the outer tensors that it captures."""
        parts = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")
        graph = Graph(self.context, copy_without(proto, *parts))
        scope = _Scope(graph, outer)
        for declaration in proto.input:
            variable = self._declare(scope, declaration.name)
            variable.declaration = declaration
            read_type(variable, declaration.type)
            graph.inputs.append(variable)
        stored = [self._store(scope, tensor) for tensor in (*weights, *proto.sparse_initializer)]
        declarations = {value.name: value for value in (*proto.value_info, *proto.output)}
        for name in (name for node in proto.node for name in node.output if name):
            variable = self._declare(scope, name)
            if name in declarations:
                variable.declaration = declarations[name]
                read_type(variable, declarations[name].type)
        graph.nodes = [self._read_node(node, scope) for node in proto.node]
        graph.outputs = [scope.find(value.name) for value in proto.output]
        graph.header.output.extend(proto.output)
        for tensor in graph.outputs:
            tensor.is_output = True
        inputs = set(graph.inputs)
        graph.spare = [t for t in stored if not (t.readers or t.is_output or t in inputs)]
        if outer is not None:
            graph.tidy()
        return graph, scope.captures

    def _unique(self, name: str) -> str:
        """Keep a name, unless another graph has it too: a subgraph may shadow an outer tensor."""
        name = self.context.tensor_names.fresh(name) if name in self.defined else name
        self.defined.add(name)
        return name

    def _declare(self, scope: _Scope, name: str) -> Variable:
        variable = scope.tensors[name] = Variable(self._unique(name))
        variable.original = True
        return variable

    def _store(self, scope: _Scope, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
        dense = tensor if isinstance(tensor, onnx.TensorProto) else tensor.values
        listed = scope.tensors.get(dense.name)
        if isinstance(listed, Variable):
            listed.stored = copy_of(tensor)
            return listed
        if dense is tensor and dense.data_type in PLAIN_TYPES:
            constant = scope.graph.own(Constant(self._unique(dense.name), copy_of(dense)))
            scope.tensors[dense.name] = constant
            return constant
        variable = self._declare(scope, dense.name)
        variable.dtype, variable.shape = dense.data_type, tuple(tensor.dims)
        variable.stored = copy_of(tensor)
        return variable

    def _read_node(self, proto: onnx.NodeProto, scope: _Scope) -> Node:
        inputs = [scope.find(name) for name in proto.input]
        attrs: dict[str, Any] = {}
        for attribute in proto.attribute:
            if attribute.graphs:
                raise InputError(f"{proto.op_type!r} has a list of graphs, which is not supported")
            if attribute.HasField("g"):
                subgraph, captures = self.read_graph(attribute.g, attribute.g.initializer, scope)
                attrs[attribute.name] = subgraph
                inputs += captures
            else:
                attrs[attribute.name] = decode_attribute(attribute)
        name = proto.name
        if name and name in self.node_names:  # ONNX Runtime rejects a repeated name.
            name = self.context.node_names.fresh(name)
        self.node_names.add(name)
        outputs = [scope.find(output) for output in proto.output]
        node = Node(proto.op_type, name, attrs, inputs, outputs, standard_as_empty(proto.domain))
        node.source = proto
        node.opaque = bool(node.domain) or not onnx.defs.has(node.op)
        node.pattern = (node.op,)
        node.keep_fp32 = self._is_kept([proto.name, *proto.output], node.fused_name)
        return node

    def _is_kept(self, names: Sequence[str], fused_name: str) -> bool:
        matched = {
            pattern
            for pattern in self.context.keep_fp32
            for name in filter(None, names)
            if pattern in (name, fused_name) or fnmatch.fnmatchcase(name, pattern)
        }
        self.matched_patterns |= matched
        return bool(matched)


def declare_inputs(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give the main graph's inputs their shapes, frozen to `shapes` where that names them."""
    by_name = {variable.name: variable for variable in graph.inputs}
    for name, sizes in shapes.items():
        if name not in by_name:
            raise InputError(f"the model has no input {name!r}; its inputs are {list(by_name)}")
        _freeze(by_name[name], sizes)
    for variable in graph.inputs:
        assert variable.declaration is not None
        declared = variable.declaration.type.tensor_type
        if declared.HasField("shape"):
            # ONNX Runtime does not check that sizes with one name are equal, so each is its own.
            variable.shape = tuple(
                dim.dim_value if dim.dim_value > 0 else graph.context.symbol()
                for dim in declared.shape.dim
            )
            graph.context.maybe_empty.update(dim for dim in variable.shape if isinstance(dim, str))


def _freeze(variable: Variable, sizes: Sequence[int]) -> None:
    assert variable.declaration is not None
    if variable.container is not None:
        raise InputError(f"input {variable.name!r} is not a tensor, so it has no shape")
    declared = variable.declaration.type.tensor_type
    if not declared.HasField("shape"):
        declared.shape.SetInParent()
        declared.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in sizes)
    dims = declared.shape.dim
    if len(dims) != len(sizes):
        raise InputError(
            f"input {variable.name!r} has rank {len(dims)}, but its shape was given as {sizes}"
        )
    for axis, (dim, size) in enumerate(zip(dims, sizes, strict=True)):
        if dim.dim_value > 0 and dim.dim_value != size:
            raise InputError(
                f"the model fixes axis {axis} of input {variable.name!r} at {dim.dim_value}, "
                f"not {size}; export it again with that size, or with the axis dynamic"
            )
        dim.dim_value = size
