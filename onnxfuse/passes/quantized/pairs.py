"""Make a float graph of a quantized one, which remembers its grids.

Weights are dequantized once. A Q with its DQ becomes a Clip, since saturation is part of what the
model computes: quantizers let it do a Relu's work. The rounding is not. It comes back only where a
tensor is stored as bytes.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from onnxfuse.analysis.numerics import numpy_type
from onnxfuse.ir.graph import FLOAT_TYPES, Array, Constant, Graph, Node, Tensor, Variable
from onnxfuse.ops.grid import Bounds, Grid
from onnxfuse.ops.schema import TensorOrigin

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# The lowest and the highest value of each.
_BYTES: dict[int, Bounds] = {onnx.TensorProto.UINT8: (0, 255), onnx.TensorProto.INT8: (-128, 127)}
_INTEGERS = (*_BYTES, onnx.TensorProto.INT32)
# The operator form runs these on the bytes themselves. Only their first input is data.
_MOVES = frozenset(
    """DepthToSpace Flatten Gather GlobalMaxPool Identity MaxPool Reshape Resize Slice SpaceToDepth
    Split Squeeze Transpose Unsqueeze""".split()  # noqa: SIM905
)
_MOST_MOVES = 64


@dataclass(frozen=True)
class _Quantizer:
    """The constants of a Q or a DQ, shaped to broadcast with its input."""

    scale: Array
    zero: Array
    dtype: int

    @property
    def is_for_activations(self) -> bool:
        return self.dtype in _BYTES and self.scale.size == 1

    @property
    def grid(self) -> Grid:
        low, high = _BYTES[self.dtype]
        scale, zero = float(self.scale.item()), int(self.zero.item())
        return Grid(scale, int(zero - low), ((low - zero) * scale, (high - zero) * scale))


def has_quantized_convs(graph: Graph) -> bool:
    convs = (
        n for inner in graph.walk() for n in inner.nodes if n.kind in ("Conv", "ConvTranspose")
    )
    return any(_dequantizer_of(tensor) for conv in convs for tensor in conv.inputs[:2])


def replace_pairs(graph: Graph) -> None:
    twins: dict[Tensor, Tensor] = {}
    for node in list(graph.nodes):
        quantizer = _quantizer(node)
        if quantizer is None:
            continue
        x = node.inputs[0]
        if isinstance(x, Constant):
            _fold(graph, node, x, quantizer)
        elif node.op == "DequantizeLinear" and quantizer.is_for_activations:
            twin = _float_twin(graph, x, quantizer.grid, twins, _MOST_MOVES)
            if twin is not None:
                _stand_in(graph, node, twin)
    graph.tidy()


def _dequantizer_of(tensor: Tensor) -> Node | None:
    node = tensor.producer
    if node is not None and node.kind == "Cast":
        node = node.inputs[0].producer
    return node if node is not None and node.kind == "DequantizeLinear" else None


def _quantizer(node: Node) -> _Quantizer | None:
    if node.kind not in ("QuantizeLinear", "DequantizeLinear") or node.attrs.get("block_size"):
        return None
    x, y = node.inputs[0], node.outputs[0]
    stored, real = (y, x) if node.op == "QuantizeLinear" else (x, y)
    scale, zero = node.constant(1), node.constant(2) if node.input(2) else np.zeros(1)
    if scale is None or zero is None or stored.dtype not in _INTEGERS or x.shape is None:
        return None
    scale, zero = scale.astype(np.float64), zero.astype(np.float64)
    is_normal = (scale >= np.finfo(np.float32).tiny) & np.isfinite(scale)
    # ONNX Runtime's quantizer gives a dead filter's bias a scale that underflows.
    if real.dtype not in FLOAT_TYPES or not (is_normal.all() or stored.dtype not in _BYTES):
        return None
    shape = [1] * len(x.shape)
    if scale.size > 1:
        axis = node.attrs.get("axis", 1)
        if not -len(shape) <= axis < len(shape) or x.shape[axis] != scale.size:
            return None
        shape[axis] = -1
    if zero.size not in (1, scale.size):
        return None
    return _Quantizer(scale.reshape(shape), zero.reshape(shape), stored.dtype)


def _fold(graph: Graph, node: Node, x: Constant, quantizer: _Quantizer) -> None:
    y = node.outputs[0]
    if y.is_output or y.dtype == onnx.TensorProto.INT32:
        return
    if node.op == "QuantizeLinear":
        # In the weights' own type, so that ties fall as they do in ONNX Runtime.
        steps = np.rint(x.array.astype(np.float32) / quantizer.scale.astype(np.float32))
        values = np.clip(np.nan_to_num(steps) + quantizer.zero, *_BYTES[y.dtype])
        graph.redirect(y, graph.own(Constant(y.name, np.asarray(values, numpy_type(y.dtype)))))
        return
    steps = (x.array - quantizer.zero).astype(np.float32)
    values = steps * quantizer.scale.astype(np.float32)
    fits = steps.size and steps.min() >= -128 and steps.max() <= 127
    by_filter = np.empty(0)
    if fits and quantizer.scale.size in (1, *quantizer.scale.shape[:1]):
        by_filter = np.resize(quantizer.scale.ravel(), x.shape[:1])
    casts = (cast.outputs[0] for cast in y.readers if cast.kind == "Cast")
    for weights in (y, *casts):
        for reader in weights.readers:
            if reader.kind in _PRODUCTS and reader.inputs[1] is weights:
                reader.weight_steps = by_filter
    graph.redirect(y, graph.own(Constant(y.name, np.asarray(values, numpy_type(y.dtype)))))


def _float_twin(
    graph: Graph, stored: Tensor, grid: Grid, twins: dict[Tensor, Tensor], reach: int
) -> Tensor | None:
    """The values of a tensor of bytes, if a Q made it on this grid."""
    node = stored.producer
    if node is None or not reach:
        return None
    if node.kind in _MOVES:
        is_exact = node.attrs.get("mode", "nearest") in ("nearest", "DCR", "CRD")
        extrapolates = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        if not is_exact or extrapolates or any(y.dtype != stored.dtype for y in node.outputs):
            return None
        x = _float_twin(graph, node.inputs[0], grid, twins, reach - 1)
        if x is not None and stored not in twins:
            outputs = [_values_of(graph, y, x.dtype) for y in node.outputs]
            graph.add(node.op, [x, *node.inputs[1:]], outputs, node.attrs).source = node.source
            twins |= zip(node.outputs, outputs, strict=True)
        return x and twins[stored]
    quantizer = _quantizer(node) if node.kind == "QuantizeLinear" else None
    if quantizer is None or not quantizer.is_for_activations or quantizer.grid != grid:
        return None
    if stored not in twins:
        x = _before_widening(node.inputs[0])
        twins[stored] = y = _values_of(graph, stored, x.dtype)
        y.shape = x.shape
        clip = graph.add("Clip", [x], [y])
        clip.keep_fp32 = node.keep_fp32
        set_grid(graph, clip, grid)
    return twins[stored]


def _values_of(graph: Graph, stored: Tensor, dtype: int) -> Variable:
    values = graph.variable(f"{stored.name}_values", dtype, stored.shape)
    values.origin = TensorOrigin(stored.name) if stored.original else None
    return values


def set_grid(graph: Graph, clip: Node, grid: Grid) -> None:
    dtype = numpy_type(clip.inputs[0].dtype)
    for index, bound in enumerate(grid.bounds, 1):
        clip.set_input(index, graph.constant(f"{clip.label}_bound", np.array(bound, dtype)))
    clip.grid = grid


def _before_widening(x: Tensor) -> Tensor:
    """A float16 model before opset 19 has Casts around its pairs."""
    cast = x.producer
    if cast is None or cast.kind != "Cast" or x.dtype != onnx.TensorProto.FLOAT:
        return x
    source = cast.inputs[0]
    return source if source.dtype == onnx.TensorProto.FLOAT16 and source.shape == x.shape else x


def _stand_in(graph: Graph, dequantizer: Node, twin: Tensor) -> None:
    y: Variable = dequantizer.outputs[0]
    if twin.dtype == y.dtype:
        _bypass(graph, dequantizer, twin)
        return
    graph.add("Cast", [twin], [y], {"to": y.dtype}, [dequantizer])
    for cast in [node for node in y.readers if node.kind == "Cast"]:
        if cast.outputs[0].dtype == twin.dtype:
            _bypass(graph, cast, twin)


def _bypass(graph: Graph, node: Node, twin: Tensor) -> None:
    """The twin may have more readers to come, so a graph output must not take its place."""
    if node.outputs[0].is_output:
        graph.add("Identity", [twin], list(node.outputs), replaces=[node])
    else:
        graph.bypass(node, twin)
