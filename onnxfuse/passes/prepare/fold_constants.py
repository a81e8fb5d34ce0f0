"""Evaluate the nodes whose inputs are all constant, on ONNX Runtime's own CPU kernels.

16-bit values are computed in float32. The next folded node reads them unrounded, so an expression
is rounded once, or where a Cast says so.
"""

import functools
from typing import Any

import numpy as np
import onnx

from onnxfuse.files.validate import PLAIN_TYPES
from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Array, Constant, Graph, Node, Variable
from onnxfuse.ir.shapes import positional_proto, volume

# Any constant expression folds up to the first size. Only conv weights are worth the second.
MAX_FOLDED_ELEMENTS = 1 << 16
MAX_FOLDED_WEIGHT_BYTES = 256 << 20
MAX_FOLDED_TOTAL_BYTES = 4 << 30

# Deterministic ops that exporters leave on constants. DequantizeLinear is left out on purpose:
# it marks a quantized conv.
FOLDABLE = frozenset(
    """Abs Add And BatchNormalization Cast CastLike Ceil Clip Concat ConstantOfShape Div Equal Exp
    Expand Flatten Floor Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg
    Not Or Pad Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape ScatterElements Sigmoid Slice Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze
    Where""".split()  # noqa: SIM905
)
_NARROW = (FLOAT16, BFLOAT16)
_IR_VERSION = 8


class Folder:
    def __init__(
        self, graph: Graph, large: set[Node] | None = None, ops: frozenset[str] = FOLDABLE
    ) -> None:
        """The nodes in `large`, or else those that make conv weights, may have large results."""
        self._graph = graph
        self._weights = _weight_expressions(graph) if large is None else large
        self._ops = ops
        self._unrounded: dict[Constant, Array] = {}

    def fold(self, node: Node) -> list[Constant]:
        """The node's outputs if it can be folded within the limits, or else nothing."""
        if node.op not in self._ops or any(t.name and isinstance(t, Variable) for t in node.inputs):
            return []
        if not self._reserve(node) or _traps(node):
            return []
        feeds = {
            f"i{index}": self._widened(tensor)
            for index, tensor in enumerate(node.inputs)
            if isinstance(tensor, Constant)
        }
        values = _run(_widened_proto(node), self._graph.version, feeds)
        if [value.shape for value in values] != [output.shape for output in node.outputs]:
            return []
        return [self._rounded(node, *pair) for pair in zip(node.outputs, values, strict=True)]

    def _reserve(self, node: Node) -> bool:
        context, size = self._graph.context, 0
        for output in node.outputs:
            elements, symbols = volume(output.shape or ())
            if output.shape is None or symbols or output.dtype not in PLAIN_TYPES:
                return False
            if elements > MAX_FOLDED_ELEMENTS and node not in self._weights:
                return False
            size += elements * onnx.helper.tensor_dtype_to_np_dtype(output.dtype).itemsize
        if size > min(MAX_FOLDED_WEIGHT_BYTES, MAX_FOLDED_TOTAL_BYTES - context.folded_bytes):
            node.reason = "too large to fold"
            return False
        context.folded_bytes += size
        return True

    def _widened(self, constant: Constant) -> Array:
        if constant in self._unrounded:
            return self._unrounded[constant]
        return constant.array.astype(np.float32) if constant.dtype in _NARROW else constant.array

    def _rounded(self, node: Node, output: Variable, value: Array) -> Constant:
        with np.errstate(over="ignore", invalid="ignore"):
            stored = value.astype(onnx.helper.tensor_dtype_to_np_dtype(output.dtype), copy=False)
        constant = Constant(output.name, stored)
        if output.dtype in _NARROW and node.op != "Cast" and not np.array_equal(stored, value):
            self._unrounded[constant] = value
        return constant


def _weight_expressions(graph: Graph) -> set[Node]:
    """The nodes that a conv's weight is computed by."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        operands = node.inputs if node in found else []
        if node.kind in ("Conv", "ConvTranspose") or node.op == "NhwcConv":
            operands = node.inputs[1:]
        found.update(t.producer for t in operands if t.producer and t.producer.kind in FOLDABLE)
    return found


def _traps(node: Node) -> bool:
    """Whether the lowest integer may be divided by -1, which ends the process on x86."""
    if node.op not in ("Div", "Mod"):
        return False
    x, y = node.constant(0), node.constant(1)
    if x is None or y is None or x.dtype.kind != "i":
        return False
    return bool((y == -1).any() and (x == np.iinfo(x.dtype).min).any())


def _widened_proto(node: Node) -> onnx.NodeProto:
    """The node with float32 in place of a 16-bit type that its attributes name."""
    proto = positional_proto(node)
    for attribute in proto.attribute:
        if attribute.name == "to" and attribute.i in _NARROW:
            attribute.i = FLOAT
        elif attribute.t.data_type in _NARROW:
            values = onnx.numpy_helper.to_array(attribute.t).astype(np.float32)
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(values))
    return proto


def _run(node: onnx.NodeProto, version: int, feeds: dict[str, Array]) -> list[Array]:
    """The outputs, or nothing if ONNX Runtime refuses. It will then say why when the model runs."""
    inputs = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None
        )
        for name, x in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    model = onnx.ModelProto(
        ir_version=_IR_VERSION,
        opset_import=[onnx.helper.make_opsetid("", version)],
        graph=onnx.helper.make_graph([node], node.op_type, inputs, outputs),
    )
    try:
        return list(_session(model.SerializeToString()).run(None, feeds))
    except Exception:  # ONNX Runtime's errors have no common base of their own.
        return []


@functools.lru_cache(maxsize=128)
def _session(model: bytes) -> Any:
    import onnxruntime as ort  # Most models never need it.

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
