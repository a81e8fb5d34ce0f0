"""Convert the floating-point type that a graph computes in, keeping its inputs and outputs.

Convs and matrix products convert. An op that is safe in the new type follows when all its data
already has that type. Every other op keeps its own type, and gets its inputs cast back. So
does a node that would lose a mask or an epsilon, and one that the user keeps in float32.
"""

from collections.abc import Mapping

import numpy as np
import onnx

from onnxfuse.analysis.convs import regroups_input
from onnxfuse.analysis.extremes import needing_float32
from onnxfuse.analysis.features import NORM_DATA
from onnxfuse.analysis.numerics import in_range, numpy_type, type_name
from onnxfuse.ir.graph import (
    BFLOAT16,
    FLOAT,
    FLOAT16,
    FLOAT_TYPES,
    Constant,
    Graph,
    Node,
    Tensor,
    Variable,
)
from onnxfuse.ir.shapes import op_schema
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input, TensorOrigin
from onnxfuse.report import Leftover

_PRODUCTS = (
    "Conv",
    "ConvTranspose",
    "Gemm",
    "MatMul",
    *schema.WEIGHTED_OPS,
    schema.FUSED_ATTENTION,
)
# Ops that both the CPU and the CUDA provider run in bfloat16.
_MOVES = frozenset(
    "Concat Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze".split()  # noqa: SIM905
)
# Ops that the CUDA provider runs in float16, and that keep any running sum in float32 there.
_SAFE = _MOVES | frozenset(
    """Abs Add AveragePool Clip DepthToSpace Div Elu Erf Expand Gelu GlobalAveragePool GlobalMaxPool
    HardSigmoid HardSwish LayerNormalization LeakyRelu Max MaxPool Min Mul Neg Pad PRelu ReduceMax
    ReduceMin Relu Resize Sigmoid Softmax Softplus SpaceToDepth Sub Sum Tanh Tile Upsample
    Where""".split()  # noqa: SIM905
)
_FIRST_FLOAT16_OPSET = {"Clip": 12}
# Ops that stay in float32 but whose results are no larger than a feature map's values.
_BOUNDED = frozenset(
    """BatchNormalization GroupNormalization InstanceNormalization LayerNormalization LRN Mish
    ReduceMean""".split()  # noqa: SIM905
)
_ANY_TYPE = ("Cast", "Shape", "Size")
_NARROW = (FLOAT16, BFLOAT16)
_BYTES = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8)
# Ops that the passes add between a model's own, and so carry a kept result on.
_COPIES = _MOVES | {schema.CHANNEL_CONCAT, schema.CHANNEL_SPLIT}
_KEPT = "it matches a keep-fp32 pattern"


def convert_to_target(graph: Graph) -> bool:
    return bool(graph.context.target_type) and convert(graph, graph.context.target_type)


def convert(graph: Graph, dtype: int, emulate: bool = False) -> bool:
    """Convert a graph and its subgraphs. Return whether anything changed.

    With `emulate`, an op that has no kernel for the type runs in float32 between roundings.
    """
    changed, objections = False, needing_float32(graph, dtype)
    for inner in list(graph.walk()):
        inner.tidy()
        converter = _Converter(inner, dtype, emulate, objections)
        for node in list(inner.nodes):
            converter.visit(node)
        _drop_idle_casts(inner)
        inner.tidy()
        _narrow_byte_casts(inner, dtype)
        changed |= bool(converter.was)
    return changed


def _narrow_byte_casts(graph: Graph, dtype: int) -> None:
    """Every float type holds a byte exactly, so a stem's input need not pass through float32."""
    for node in (node for node in graph.nodes if node.kind == "Cast"):
        y = node.outputs[0]
        if node.inputs[0].dtype not in _BYTES or y.dtype != FLOAT or y.is_output:
            continue
        conv = y.sole_reader
        if conv is None or conv.kind not in schema.CONV_OPS or conv.inputs[Input.X] is not y:
            continue
        if conv.inputs[Input.W].dtype == dtype:
            y.dtype = node.attrs["to"] = dtype


def _drop_idle_casts(graph: Graph) -> None:
    """Drop the model's own Casts around a node that now has their type."""
    for node in (node for node in list(graph.nodes) if node.kind == "Cast"):
        x, y = node.inputs[0], node.outputs[0]
        if x.dtype == y.dtype in FLOAT_TYPES and x.shape == y.shape:
            graph.bypass(node, x)


class _Converter:
    def __init__(
        self, graph: Graph, dtype: int, emulate: bool, objections: Mapping[Node, str]
    ) -> None:
        self.graph = graph
        self.dtype = dtype
        self.emulate = emulate
        self.objections = objections
        self.was: dict[Tensor, int] = {}
        self.casts: dict[tuple[Tensor, int], Tensor] = {}
        #: Tensors in another type that an op may cast to the new one.
        self.castable: set[Tensor] = set()

    def visit(self, node: Node) -> None:
        if node.kind in schema.BYTE_OPS:  # They read any float type but bfloat16, and write one.
            if node.inputs[0].dtype == BFLOAT16:
                node.inputs[0] = self._cast(node.inputs[0], FLOAT)
            if node.outputs[0].dtype in (FLOAT, BFLOAT16):
                self._retype(node, 0, FLOAT16, emulated=False)
            return
        if self._widens(node):
            self._widen(node)
            return
        positions = self._data_positions(node)
        data = [node.inputs[index] for index in positions]
        converts = bool(data) and self._converts(node, data)
        # A conv that regroups its input rounds it on the way, so no Cast is needed.
        reads_any = node.kind in schema.CONV_OPS and regroups_input(node)
        emulated = converts and not self._has_kernel(node)
        for index, tensor in enumerate(node.inputs):
            if converts and index in positions:
                if not (reads_any and index == Input.X and tensor.dtype == FLOAT):
                    tensor = self._cast(tensor, self.dtype)
                tensor = self._cast(tensor, FLOAT) if emulated else tensor
            elif tensor in self.was and node.kind not in _ANY_TYPE:
                tensor = self._cast(tensor, self.was[tensor])
            if tensor is not node.inputs[index]:
                node.inputs[index] = tensor
        if node.kind == schema.NORM_STATISTICS:
            return  # A norm is float32 at any precision.
        if converts:
            for index in range(len(node.outputs)):
                self._retype(node, index, self.dtype, emulated)
        elif self._is_bounded(node, data):
            self.castable.add(node.outputs[0])

    def _widens(self, node: Node) -> bool:
        """Whether a node that the model has in 16 bits is to be kept in float32."""
        tensors = [t for t in (*node.inputs, *node.outputs) if t.name]
        if self.dtype == FLOAT or not any(self.was.get(t, t.dtype) in _NARROW for t in tensors):
            return False
        if not node.keep_fp32:
            return node.kind in _COPIES and any(
                tensor.dtype == FLOAT and tensor in self.was for tensor in node.inputs
            )
        names_type = node.attrs.keys() & {"dtype", "output_dtype", "value"} and node.op != "Pad"
        is_known = bool(node.kind) and all(tensor.dtype for tensor in tensors)
        return is_known and not node.graphs and not names_type

    def _widen(self, node: Node) -> None:
        for index, tensor in enumerate(node.inputs):
            if tensor.dtype in _NARROW and node.op not in _ANY_TYPE:
                node.inputs[index] = self._cast(tensor, FLOAT)
        for index, tensor in enumerate(node.outputs):
            if tensor.dtype in _NARROW:
                self._retype(node, index, FLOAT, emulated=False)
                node.attrs |= {"to": FLOAT} if node.op == "Cast" else {}
        if node.keep_fp32:
            self._keep(node, _KEPT)

    def _keep(self, node: Node, reason: str) -> None:
        node.reason = reason if node.op in _PRODUCTS else node.reason
        self.graph.context.report.kept_wide.append(Leftover(node.label, reason))

    def _data_positions(self, node: Node) -> list[int]:
        """The inputs that have the result's type. A Resize's scales, for one, do not."""
        if not node.kind or node.graphs or node.outputs[0].dtype not in FLOAT_TYPES:
            return []
        present = [index for index, tensor in enumerate(node.inputs) if tensor.name]
        if node.op == schema.CHANNEL_CONCAT:
            return present
        if node.op == schema.NORM_STATISTICS:
            return [index for index in present if index in NORM_DATA]
        if node.op == schema.FUSED_ATTENTION:
            return present[:3]
        if node.domain == schema.DOMAIN:
            typed = [Input.X, Input.Z, Input.INPUT_GATE]
            typed += [Input.W] if node.op in schema.WEIGHTED_OPS else []
            return [index for index in present if index in typed]
        definition = op_schema(node.op, self.graph.version)
        assert definition is not None
        formals, result = definition.inputs, definition.outputs[0].type_str
        return [i for i in present if formals[min(i, len(formals) - 1)].type_str == result]

    def _is_ready(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype or tensor in self.castable

    def _converts(self, node: Node, data: list[Tensor]) -> bool:
        if node.op == schema.NORM_STATISTICS:
            return self._is_ready(data[0]) and self._objection(node, data) is None
        if node.outputs[0].dtype == self.dtype or not (self._has_kernel(node) or self.emulate):
            return False
        variables = [tensor for tensor in data if isinstance(tensor, Variable)]
        if node.op == schema.POINTWISE:
            variables = [tensor for tensor in variables if not _is_mask(tensor)]
        if node.op in _PRODUCTS:
            if self.graph.context.keeps_unquantized and node.weight_steps is None:
                node.reason = "it is not quantized"
                return False
            if any(t.producer and t.producer.op == "DequantizeLinear" for t in variables):
                node.reason = "it reads a quantized tensor"
                return False
        elif not self._is_safe(node):
            return False
        elif node.op == schema.CHANNEL_CONCAT and _stays_in_region(node.outputs[0]):
            if not any(map(self._is_ready, variables)):
                return False
        elif not variables or not all(map(self._is_ready, variables)):
            return False
        reason = self._objection(node, data)
        if reason is not None:
            self._keep(node, reason)
        return reason is None

    def _objection(self, node: Node, data: list[Tensor]) -> str | None:
        if self.dtype == FLOAT:
            return None
        if node.keep_fp32:
            return _KEPT
        for tensor in (*data, *_norm_scale(node)):
            if isinstance(tensor, Constant) and not in_range(
                tensor.array, self.dtype, is_addend=_is_addend(node, tensor)
            ):
                return f"the values of {tensor.name!r} are out of range for {type_name(self.dtype)}"
        return self.objections.get(node)

    def _has_kernel(self, node: Node) -> bool:
        if node.domain == schema.DOMAIN or self.dtype == FLOAT:
            return True
        if self.dtype == BFLOAT16:
            return node.op in _MOVES
        return self.graph.version >= _FIRST_FLOAT16_OPSET.get(node.op, 0)

    def _is_safe(self, node: Node) -> bool:
        if node.domain == schema.DOMAIN:
            return True
        if node.op != "Split" and any(tensor.name for tensor in node.outputs[1:]):
            return False
        if self.dtype == FLOAT:
            return node.op in _SAFE or node.op in ("ReduceMean", "InstanceNormalization")
        is_square = node.op == "Mul" and node.inputs[0] is node.inputs[1]
        is_quotient = node.op == "Div" and isinstance(node.inputs[1], Variable)
        return node.op in _SAFE and not is_square and not is_quotient

    def _is_bounded(self, node: Node, data: list[Tensor]) -> bool:
        """Whether a node kept its type only for want of a kernel, or for its inner sums."""
        if not data or node.keep_fp32 or node in self.objections:
            return False
        if _norm_scale(node) and node.op == schema.POINTWISE:
            return self._objection(node, data) is None
        lacks_kernel = self._is_safe(node) and not self._has_kernel(node)
        variables = [tensor for tensor in data if isinstance(tensor, Variable)]
        fits = node.op in _BOUNDED or (lacks_kernel and self._objection(node, data) is None)
        return fits and bool(variables) and all(map(self._is_ready, variables))

    def _cast(self, tensor: Tensor, dtype: int) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        if (tensor, dtype) not in self.casts:
            name = f"{tensor.name}_{type_name(dtype)}"
            cast: Tensor
            if isinstance(tensor, Constant):
                cast = self.graph.constant(name, np.asarray(tensor.array, numpy_type(dtype)))
            else:
                cast = self.graph.variable(name, dtype, tensor.shape)
                self.graph.add("Cast", [tensor], [cast], {"to": dtype})
            self.casts[tensor, dtype] = cast
        return self.casts[tensor, dtype]

    def _retype(self, node: Node, index: int, dtype: int, emulated: bool) -> None:
        output = node.outputs[index]
        if not output.name:
            return
        converted, was = output, output.dtype
        if output.is_output:
            name = f"{output.name}_{type_name(dtype)}"
            converted = node.outputs[index] = self.graph.variable(name, was, output.shape)
            converted.origin = TensorOrigin(output.name)
            self.graph.redirect(output, converted)
            self.graph.add("Cast", [converted], [output], {"to": was})
            self.casts[converted, was] = output
        converted.dtype = dtype
        self.was[converted] = was
        if emulated:
            exact = self.graph.variable(f"{output.name}_unrounded", FLOAT, output.shape)
            node.outputs[index] = exact
            self.graph.add("Cast", [exact], [converted], {"to": dtype})


def _norm_scale(node: Node) -> list[Tensor]:
    """The vectors of a norm stay float32, but they set the size of its result."""
    if node.op == schema.LAYER_NORM:
        return node.inputs[1:]
    norm = node.input(Input.INPUT_NORM) if node.op == schema.POINTWISE else None
    if norm is None or norm.producer is None or node.input(Input.Z) is not None:
        return []
    return norm.producer.inputs[1:2]


def _is_addend(node: Node, constant: Constant) -> bool:
    if node.op in schema.EPILOGUE_OPS:
        return constant is node.input(Input.Z) and node.attrs["residual"] == "Add"
    has_bias = node.op in (*_PRODUCTS, "LayerNormalization", schema.LAYER_NORM)
    return node.op in ("Add", "Sub", "Sum") or (has_bias and constant not in node.inputs[:2])


def _is_mask(tensor: Tensor) -> bool:
    """Whether the tensor holds only 0 and 1, which every type holds exactly."""
    while (node := tensor.producer) and node.kind in (_MOVES - {"Concat"}) | {"Cast"}:
        tensor = node.inputs[0]
    return tensor.dtype == onnx.TensorProto.BOOL


def _stays_in_region(tensor: Tensor) -> bool:
    """Whether only our ops read the tensor, so that it would soon be narrowed anyway."""
    return not tensor.is_output and all(node.domain == schema.DOMAIN for node in tensor.readers)
