"""onnx-graphsurgeon's graph, with the queries and edits that keep a rewrite safe.

The subclasses compare by identity, and carry what graphsurgeon's own round trip would drop.
A node with subgraphs lists the outer tensors they read as trailing inputs, so a captured tensor
has a reader like any other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from onnxfuse.ops import schema
from onnxfuse.ops.grid import Grid
from onnxfuse.report import Report

Array = NDArray[Any]
# A str is a size known only at run time. Equal strings are provably equal sizes.
Dim = int | str
Shape = tuple[Dim, ...]

FLOAT: int = onnx.TensorProto.FLOAT
FLOAT16: int = onnx.TensorProto.FLOAT16
BFLOAT16: int = onnx.TensorProto.BFLOAT16
INT64: int = onnx.TensorProto.INT64
FLOAT_TYPES = (FLOAT, FLOAT16, BFLOAT16)


class Names:
    """Hands out names that nothing else in the model has."""

    def __init__(self) -> None:
        self._taken: set[str] = {""}
        self._next_suffix: dict[str, int] = {}

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._next_suffix[hint] = self._next_suffix.get(hint, 0) + 1
            name = f"{hint}_{self._next_suffix[hint]}"
        self._taken.add(name)
        return name


@dataclass
class Context:
    """What a graph shares with its subgraphs."""

    opsets: dict[str, int]
    report: Report = field(default_factory=Report)
    keep_fp32: tuple[str, ...] = ()
    #: The element type that convs will be converted to, or 0 if they keep their own.
    target_type: int = 0
    #: Whether several convs may become one node.
    block_fusion: bool = True
    #: Whether quantized convs run on bytes, and not dequantized.
    runs_bytes: bool = False
    #: The quantized convs that gain nothing on bytes, by their fused names, with the reasons.
    spared: Mapping[str, str] = field(default_factory=dict)
    #: Whether the other convs and products keep their type, whatever `target_type` is.
    keeps_unquantized: bool = False
    tensor_names: Names = field(default_factory=Names)
    node_names: Names = field(default_factory=Names)
    folded_bytes: int = 0
    #: Whether ONNX infers a number, anywhere in the model, that the kernels may not produce.
    has_disputed_sizes: bool = False
    #: The symbols of inputs and of sliced axes, which may well be zero.
    maybe_empty: set[str] = field(default_factory=set)
    #: The symbol for each set of symbols that are broadcast together, and the other way round.
    broadcasts: dict[frozenset[str], str] = field(default_factory=dict)
    broadcast_parts: dict[str, frozenset[str]] = field(default_factory=dict)
    #: The spatial symbols of convs' results, which are never zero.
    never_empty: set[str] = field(default_factory=set)
    _symbols: int = 0

    def symbol(self) -> str:
        """A size that is not known to equal any other."""
        self._symbols += 1
        return f"s{self._symbols}"


class _Edge:
    """What variables and constants have in common."""

    name: str
    inputs: list[Node]
    outputs: list[Node]
    is_output = False
    #: The model's own declaration, which is written back as it was.
    declaration: onnx.ValueInfoProto | None = None
    #: The original tensor that this one holds in another layout or type.
    origin: schema.TensorOrigin | None = None
    #: Whether the original model has this tensor, under this name.
    original = False
    #: Whether the tensor lies among our ops, where its neighbours should become ours too.
    in_region = False

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def producer(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def readers(self) -> list[Node]:
        """One entry per input position that reads the tensor."""
        return self.outputs

    @property
    def stands_for(self) -> tuple[str, ...]:
        """The name of the original's tensor that this one holds, if there is one."""
        return (self.origin.name,) if self.origin else (self.name,) * self.original

    @property
    def is_near_region(self) -> bool:
        """Whether the tensor lies in a region, or is the Transpose of one that does."""
        node = self.producer
        is_exit = node is not None and node.kind == "Transpose" and node.inputs[0].in_region
        return self.in_region or is_exit

    def forget_origin(self) -> None:
        """For a tensor that no longer has the original's values."""
        self.origin, self.original = None, False

    def may_disappear_into(self, nodes: Sequence[Node]) -> bool:
        """Whether `nodes` are all that see this tensor: no other node, subgraph or caller."""
        return not self.is_output and all(reader in nodes for reader in self.readers)

    @property
    def sole_reader(self) -> Node | None:
        return self.readers[0] if len(self.readers) == 1 and not self.is_output else None


class Variable(_Edge, gs.Variable):  # type: ignore[misc]
    #: An ONNX element type, or 0 if it is unknown or the value is not a tensor.
    dtype: int
    shape: Shape | None
    #: The elements of an integer scalar or vector that is computed from shapes.
    sizes: Shape | None = None
    #: The type of a sequence, map or optional.
    container: onnx.TypeProto | None = None
    #: Data that is never read: a default for an input, or a sparse or packed initializer.
    stored: onnx.TensorProto | onnx.SparseTensorProto | None = None

    def __init__(self, name: str, dtype: int = 0, shape: Sequence[Dim] | None = None) -> None:
        super().__init__(name, dtype, None if shape is None else tuple(shape))


class Constant(_Edge, gs.Constant):  # type: ignore[misc]
    """A value that is never edited. It may be held wider than `dtype`, and is rounded on export."""

    def __init__(self, name: str, values: Array | onnx.TensorProto, dtype: int = 0) -> None:
        self.source = values if isinstance(values, onnx.TensorProto) else None
        if isinstance(values, onnx.TensorProto):
            # graphsurgeon's own lazy values print a warning for bfloat16.
            super().__init__(name, np.empty(0))
            self._dtype = values.data_type
        else:
            super().__init__(name, values)
            self._dtype = dtype or onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
        self._shape = tuple(values.dims if isinstance(values, onnx.TensorProto) else values.shape)

    @property
    def dtype(self) -> int:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def array(self) -> Array:
        """The value. A stored tensor is decoded on each call, so that no weight is held twice."""
        if self.source is not None:
            return onnx.numpy_helper.to_array(self.source)
        return np.asarray(self._values)

    values = array

    def alias(self, name: str) -> Constant:
        return Constant(name, self.array if self.source is None else self.source, self.dtype)

    def release(self) -> None:
        """Free the data now; graphsurgeon's reference cycles would keep it until a collection."""
        self.source = self._values = None


Tensor = Variable | Constant


class Node(gs.Node):  # type: ignore[misc]
    op: str
    name: str
    domain: str
    attrs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Variable]
    #: The original message, for its doc string, metadata and attribute types.
    source: onnx.NodeProto | None = None
    #: Set for an op that the passes must not interpret: another domain's, or a malformed one.
    opaque = False
    keep_fp32 = False
    #: The original ops that the node replaces, in order.
    pattern: tuple[str, ...] = ()
    #: The original's tensors that the node rounds to its type, but has no output for.
    inner_tensors: tuple[str, ...] = ()
    #: Why the node is still there, for the report.
    reason = ""
    #: Of a Clip that stands for a Q and its DQ, and whether its input is always within the bounds.
    grid: Grid | None = None
    is_idle = False
    #: Of a product whose weights were quantized: each filter's step, or none if they are not int8.
    weight_steps: Array | None = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def kind(self) -> str:
        """The op's name if its meaning is known, or else the empty string."""
        return "" if self.opaque else self.op

    @property
    def label(self) -> str:
        return self.name or next((t.name for t in self.outputs if t.name), self.op)

    @property
    def fused_name(self) -> str:
        return f"{self.label}_fused"

    @property
    def graphs(self) -> list[Graph]:
        return [value for value in self.attrs.values() if isinstance(value, Graph)]

    def input(self, index: int) -> Tensor | None:
        present = index < len(self.inputs) and self.inputs[index].name
        return self.inputs[index] if present else None

    def set_input(self, index: int, tensor: Tensor) -> None:
        while len(self.inputs) <= index:
            self.inputs.append(Variable(""))
        self.inputs[index] = tensor

    def constant(self, index: int) -> Array | None:
        tensor = self.input(index)
        return tensor.array if isinstance(tensor, Constant) else None

    def ints(self, name: str, index: int, default: Sequence[int] = ()) -> list[int] | None:
        """Integers that old opsets give as an attribute and new ones as an input.

        None means that they are computed at run time.
        """
        if self.input(index) is None:
            return list(self.attrs.get(name, default))
        values = self.constant(index)
        return None if values is None else [int(value) for value in values.ravel()]

    def captures(self) -> Iterator[tuple[Graph, list[Tensor]]]:
        """Each subgraph, with the outer tensors that its `captured` list stands for."""
        start = len(self.inputs) - sum(len(graph.captured) for graph in self.graphs)
        for graph in self.graphs:
            end = start + len(graph.captured)
            yield graph, self.inputs[start:end]
            start = end


class Graph(gs.Graph):  # type: ignore[misc]
    nodes: list[Node]
    inputs: list[Variable]
    outputs: list[Tensor]

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, context: Context, header: onnx.GraphProto) -> None:
        super().__init__(name=header.name)
        self.context = context
        #: The original message without its nodes and tensors.
        self.header = header
        #: This subgraph's stand-ins for tensors of the enclosing graph.
        self.captured: list[Tensor] = []
        self.constants: list[Constant] = []
        #: Initializers that the original model never reads.
        self.spare: list[Tensor] = []

    @property
    def version(self) -> int:
        """The version of the standard opset."""
        return self.context.opsets[""]

    def walk(self) -> Iterator[Graph]:
        """This graph and all below it, innermost first."""
        for node in self.nodes:
            for graph in node.graphs:
                yield from graph.walk()
        yield self

    def variable(self, hint: str, dtype: int, shape: Sequence[Dim] | None) -> Variable:
        return Variable(self.context.tensor_names.fresh(hint), dtype, shape)

    def constant(self, hint: str, values: Array, dtype: int = 0) -> Constant:
        return self.own(Constant(self.context.tensor_names.fresh(hint), values, dtype))

    def ints(self, hint: str, values: Sequence[int]) -> Constant:
        return self.constant(hint, np.array(values, np.int64))

    def own(self, constant: Constant) -> Constant:
        self.constants.append(constant)
        return constant

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Variable],
        attrs: Mapping[str, Any] | None = None,
        replaces: Sequence[Node] = (),
    ) -> Node:
        """Append a node, named after the first of those it `replaces`, which are removed."""
        ours = op in schema.ATTRIBUTES
        if not replaces:
            name = self.context.node_names.fresh(f"{outputs[0].name}_{op}")
        elif replaces[0].domain == schema.DOMAIN:
            name = replaces[0].name
        else:
            name = self.context.node_names.fresh(replaces[0].fused_name)
        given = [Variable("") if tensor is None else tensor for tensor in inputs]
        while given and not given[-1].name:
            given.pop()
        outputs = list(outputs)
        for old in replaces:
            self.remove(old)
        node = Node(op, name, dict(attrs or {}), given, outputs, schema.DOMAIN if ours else "")
        node.keep_fp32 = any(old.keep_fp32 for old in replaces)
        node.pattern = replaces[0].pattern if replaces else ()
        node.weight_steps = replaces[0].weight_steps if replaces else None
        self.nodes.append(node)
        return node

    def reshape(
        self, x: Tensor, target: Sequence[int], y: Variable, replaces: Sequence[Node] = ()
    ) -> Node:
        return self.add("Reshape", [x, self.ints(f"{y.name}_shape", target)], [y], {}, replaces)

    def remove(self, node: Node) -> None:
        """Detach a node. It leaves `nodes` at the next `tidy`."""
        node.inputs.clear()
        node.outputs.clear()
        node.opaque = True

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """Make every reader of `old` read `new`."""
        for reader in dict.fromkeys(old.readers):
            for index, tensor in enumerate(reader.inputs):
                if tensor is old:
                    reader.inputs[index] = new

    def bypass(self, node: Node, source: Tensor) -> None:
        """Drop a node whose first output equals `source`, keeping a graph output's name."""
        result = node.outputs[0]
        producer = source.producer
        if not result.is_output:
            self.remove(node)
            self.redirect(result, source)
        elif producer is not None and isinstance(source, Variable) and not source.is_output:
            self.remove(node)
            producer.outputs[producer.outputs.index(source)] = result
            result.shape, result.in_region = source.shape, source.in_region
            result.dtype = result.dtype or source.dtype
            self.redirect(source, result)
        elif node.op == "Identity":
            node.inputs[0] = source
        else:
            self.add("Identity", [source], [result], replaces=[node])

    def tidy(self) -> None:
        """Sort the nodes and drop the dead ones, in linear time and without recursion.

        The order is depth first from the outputs, which keeps producers next to their readers.
        An opaque node may have side effects, so it is never dead.
        """
        for node in self.nodes:
            if node.inputs:
                self._prune_captures(node)
        roots = [tensor.producer for tensor in self.outputs]
        roots += [node for node in self.nodes if node.opaque and (node.inputs or node.outputs)]
        order: list[Node] = []
        seen: set[Node | None] = {None}
        stack: list[tuple[Node | None, Iterator[Node | None]]] = [(None, iter(roots))]
        while stack:
            current, producers = stack[-1]
            following = next((p for p in producers if p not in seen), None)
            if following is not None:
                seen.add(following)
                stack.append((following, (tensor.producer for tensor in following.inputs)))
            else:
                stack.pop()
                order += [current] if current is not None else []
        # Rebuilding the reader lists avoids a search in each for every dead node.
        for node in self.nodes:
            for tensor in node.inputs:
                list.clear(tensor.outputs)
        for node in order:
            for tensor in node.inputs:
                list.append(tensor.outputs, node)
        self.nodes = order
        self._release_constants()

    def _prune_captures(self, node: Node) -> None:
        if not node.graphs:
            return
        captures = list(node.captures())
        inputs = node.inputs[: len(node.inputs) - sum(len(outer) for _, outer in captures)]
        for graph, outer in captures:
            pairs = zip(graph.captured, outer, strict=True)
            kept = [(inner, tensor) for inner, tensor in pairs if inner.readers or inner.is_output]
            graph.captured = [inner for inner, _ in kept]
            inputs += [tensor for _, tensor in kept]
        node.inputs = inputs

    def _release_constants(self) -> None:
        spare = set(self.spare)
        needed = []
        for constant in self.constants:
            if constant.readers or constant.is_output or constant in spare:
                needed.append(constant)
            else:
                constant.release()
        self.constants = needed
