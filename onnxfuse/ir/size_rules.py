"""Which of the sizes that ONNX infers are the ones that ONNX Runtime's kernels produce.

An op is in AGREED, has a rule in RULES, or gets no shape. tests/ir/test_size_rules.py runs every op
of the first two kinds, at every opset, and compares.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxfuse.ir.graph import Dim, Node, Shape
from onnxfuse.ir.products import Product
from onnxfuse.ir.size_vectors import sizes_of

#: A shape with None for each size that is not known.
Sizes = list[Dim | None]
#: Takes a node, its opset and ONNX's sizes for one of its outputs. Returns those that are certain.
Rule = Callable[[Node, int, Sizes], Sizes | None]

AGREED = frozenset(
    """Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention
    BatchNormalization Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow
    Cast CastLike Ceil Celu CenterCropPad Clip Col2Im Compress Concat ConcatFromSequence
    ConstantOfShape Conv ConvInteger Cos Cosh CumSum DeformConv DepthToSpace DequantizeLinear Det
    Div Dropout DynamicQuantizeLinear Elu Equal Erf Exp Expand EyeLike Floor GRU Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish
    Hardmax Identity InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax LpNormalization MatMul MatMulInteger Max MaxRoiPool MaxUnpool Mean
    MelWeightMatrix Min Mish Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow
    QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RNN RandomNormal RandomNormalLike
    RandomUniform RandomUniformLike Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape ReverseSequence
    RoiAlign RotaryEmbedding Round Scatter ScatterElements ScatterND Selu SequenceAt
    SequenceConstruct Shape Shrink Sigmoid Sign Sin Sinh Size Softmax Softplus Softsign SpaceToDepth
    Split SplitToSequence Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu
    Unsqueeze Where Xor""".split()  # noqa: SIM905
)

# ONNX Runtime takes either as "to the end", whichever way the slice runs.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def is_agreed(node: Node) -> bool:
    if node.op == "SplitToSequence" and node.input(1) is not None:
        return bool(node.attrs.get("keepdims", 1))  # ONNX ignores it here, and the kernel does not.
    return node.op in AGREED


def _by_spatial_axis(node: Node, name: str, count: int, default: int) -> list[int]:
    values = node.attrs.get(name) or [default] * count
    if len(values) != count:
        raise ValueError(f"its {name} have {len(values)} values, not {count}")
    return list(values)


def _pool(node: Node, version: int, inferred: Sizes) -> Sizes:
    kernel, source = node.attrs["kernel_shape"], node.inputs[0].shape or ()
    rank, auto_pad = len(kernel), node.attrs.get("auto_pad") or "NOTSET"
    strides, dilations = (_by_spatial_axis(node, n, rank, 1) for n in ("strides", "dilations"))
    pads, ceil_mode = _by_spatial_axis(node, "pads", 2 * rank, 0), node.attrs.get("ceil_mode")

    def windows(axis: int, size: Dim) -> int | None:
        stride, extent = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        if isinstance(size, str) or stride < 1 or (auto_pad != "NOTSET" and any(pads)):
            return None
        if auto_pad.startswith("SAME"):
            # ONNX Runtime pads for the undilated window, and by a negative amount if need be.
            is_plain = extent == kernel[axis] and not (ceil_mode and stride > extent)
            return -(-size // stride) if is_plain else None
        travel = size + pads[axis] + pads[rank + axis] - extent
        if travel < 0:
            return None
        steps: int = -(-travel // stride) if ceil_mode else travel // stride
        if ceil_mode and steps * stride >= size + pads[axis]:
            # The kernels drop a window that starts in the padding, and ONNX does from opset 22.
            return steps if version >= 22 else None
        return steps + 1

    return [*inferred[:2], *(windows(axis, size) for axis, size in enumerate(source[2:]))]


def _conv_transpose(node: Node, version: int, inferred: Sizes) -> Sizes:
    if wanted := node.attrs.get("output_shape"):
        return [*inferred[:2], *wanted]  # ONNX stops at a size that is below the input's.
    if not node.attrs.get("auto_pad", "").startswith("SAME"):
        return inferred
    source, weight = node.inputs[0].shape or (), node.inputs[1].shape or ()
    rank = len(source) - 2
    strides, dilations = (_by_spatial_axis(node, n, rank, 1) for n in ("strides", "dilations"))
    extra = _by_spatial_axis(node, "output_padding", rank, 0)
    sizes = inferred[:2]
    for axis, (size, taps) in enumerate(zip(source[2:], weight[2:], strict=True)):
        # ONNX adds output_padding to the size, and the kernels stop where the taps do.
        fills = isinstance(taps, int) and (taps - 1) * dilations[axis] + 1 >= strides[axis]
        sizes.append(
            size * strides[axis] if fills and isinstance(size, int) and not extra[axis] else None
        )
    return sizes


def _scaled(size: Dim, scale: float) -> Dim | None:
    """The kernels multiply in float32 and ONNX in float64: 20 * 0.7 is 14 or 13."""
    if scale == 1:
        return size
    if isinstance(size, str) or not 0 < scale * max(size, 1) < 2**62:
        return None
    narrow = int(np.float32(size) * np.float32(scale))
    return narrow if narrow == int(size * scale) else None


def _fitted(sizes: Shape, limits: Shape, policy: str) -> Sequence[Dim | None]:
    """The sizes under one scale, the largest within `limits` or the smallest that covers them."""
    if not all(isinstance(size, int) and size > 0 for size in (*sizes, *limits)):
        return [None] * len(sizes)
    old = np.array(sizes, np.float32)
    scales = np.array(limits, np.float32) / old
    products = old * (scales.min() if policy == "not_larger" else scales.max())
    return [None if abs(p % 1 - 0.5) < p * 2**-20 else round(p) for p in products.tolist()]


def _resize(node: Node, version: int, inferred: Sizes) -> Sizes:
    source, given = node.inputs[0].shape or (), node.attrs.get("axes") or range(len(inferred))
    axes = [axis % len(source) for axis in given]
    old = tuple(source[axis] for axis in axes)
    scales = node.attrs.get("scales") or node.constant(1 if version < 11 else 2)
    wanted, policy = sizes_of(node.input(3)), node.attrs.get("keep_aspect_ratio_policy", "stretch")
    new: Sequence[Dim | None] = [None] * len(axes)
    if scales is not None and np.shape(scales) == (len(axes),):
        new = [_scaled(size, float(scale)) for size, scale in zip(old, scales, strict=True)]
    elif wanted and len(wanted) == len(axes):
        if policy == "stretch":
            new = wanted
        elif min(given) >= 0:  # The kernels do not apply a policy to a negative axis.
            new = _fitted(old, wanted, policy)
    changed = dict(zip(axes, new, strict=True))
    return [changed.get(axis, size) for axis, size in enumerate(source)]


def _sliced(size: Dim, start: int, end: int, step: int) -> Dim | None:
    if isinstance(size, str):
        return size if (start, step) == (0, 1) and end in _OPEN_ENDS else None
    if step < 0 and (end in _OPEN_ENDS or start < -size):
        return None
    return len(range(size)[start:end:step])


def _slice(node: Node, version: int, inferred: Sizes) -> Sizes:
    """At opset 10, ONNX gives a sliced axis the symbol that it had."""
    source = node.inputs[0].shape or ()
    starts, ends = node.ints("starts", 1), node.ints("ends", 2)
    count = len(starts) if starts is not None else (node.inputs[1].shape or ("",))[0]
    axes = node.ints("axes", 3, range(count if isinstance(count, int) else len(source)))
    if axes is None or not all(-len(source) <= axis < len(source) for axis in axes):
        return [None] * len(source)
    sizes: Sizes = list(source)
    steps = node.ints("steps", 4, [1] * len(axes))
    for index, axis in enumerate(axes):
        sizes[axis] = None
        if starts and ends and steps and len(starts) == len(ends) == len(steps) == len(axes):
            sizes[axis] = _sliced(source[axis], starts[index], ends[index], steps[index])
    return sizes


def _range(node: Node, version: int, inferred: Sizes) -> Sizes:
    """The count is certain where it does not depend on the precision of the arithmetic."""
    operands = [node.constant(index) for index in range(3)]
    start, limit, delta = (math.nan if v is None or v.size != 1 else v.item() for v in operands)
    with np.errstate(all="ignore"):
        counts = {
            float(np.ceil(quotient(difference(limit) - difference(start)) / quotient(delta)))
            for difference in (np.float32, np.float64)
            for quotient in (np.float32, np.float64)
        }
    count = counts.pop()
    return [max(int(count), 0) if not counts and math.isfinite(count) else None]


def _flatten(node: Node, version: int, inferred: Sizes) -> Sizes:
    source, axis = node.inputs[0].shape or (), node.attrs.get("axis", 1)
    return [Product.of(source[:axis]).dim, Product.of(source[axis:]).dim]


def _squeeze(node: Node, version: int, inferred: Sizes) -> Sizes | None:
    """ONNX needs the axes in order before opset 11, and takes an empty list for none, not all."""
    source, axes = node.inputs[0].shape or (), node.ints("axes", 1)
    if axes:
        return [size for i, size in enumerate(source) if not {i, i - len(source)} & set(axes)]
    return inferred if node.input(1) is None and "axes" not in node.attrs else None


def _einsum(node: Node, version: int, inferred: Sizes) -> Sizes:
    """ONNX takes a label's first size, though a 1 broadcasts to the later ones."""
    left, arrow, right = node.attrs["equation"].replace(" ", "").partition("->")
    found: dict[str | int, set[Dim]] = {}
    for term, tensor in zip(left.split(","), node.inputs, strict=True):
        if tensor.shape is None:
            return [None] * len(inferred)
        for label, size in zip(_labels(term, len(tensor.shape)), tensor.shape, strict=True):
            found.setdefault(label, set()).add(size)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return [_broadcast(found.get(label, set())) for label in _labels(right, len(inferred))]


def _labels(term: str, rank: int) -> list[str | int]:
    """An Einsum term's label for each axis. Those of an ellipsis count back from its end."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]


def _broadcast(sizes: set[Dim]) -> Dim | None:
    wide = sizes - {1}
    options: set[Dim] = {size for size in wide if isinstance(size, int)} or wide or sizes
    return next(iter(options)) if len(options) == 1 else None


def _length(node: Node, index: int, default: Dim | None = None) -> int | None:
    """The number that an optional scalar input holds, or that stands in for it."""
    values = [default] if node.input(index) is None else node.ints("", index)
    return values[0] if values and isinstance(values[0], int) and values[0] > 0 else None


def _dft(node: Node, version: int, inferred: Sizes) -> Sizes:
    source, onesided = node.inputs[0].shape or (), node.attrs.get("onesided")
    axes = node.ints("axis", 2, [-2]) if version >= 20 else [node.attrs.get("axis", 1)]
    if not axes or not -len(source) <= axes[0] < len(source):
        return [None] * len(source)
    sizes: Sizes = [*source[:-1], 2]
    sizes[axes[0]] = length = _length(node, 1, source[axes[0]])
    if onesided and node.attrs.get("inverse"):
        sizes[axes[0]] = sizes[-1] = None
    elif onesided and length:
        sizes[axes[0]] = length // 2 + 1
    return sizes


def _stft(node: Node, version: int, inferred: Sizes) -> Sizes:
    batch, samples = (node.inputs[0].shape or ())[:2]
    window, step = node.input(2), _length(node, 1)
    length = _length(node, 3, window.shape[0] if window is not None and window.shape else None)
    frames = bins = None
    if length and step and isinstance(samples, int) and samples >= length:
        frames = (samples - length) // step + 1
    if length and "onesided" in node.attrs:  # Versions of ONNX differ on its default.
        bins = length // 2 + 1 if node.attrs["onesided"] else length
    return [batch, frames, bins, 2]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "ConvTranspose": _conv_transpose,
    "DFT": _dft,
    "Einsum": _einsum,
    "Flatten": _flatten,
    "Range": _range,
    "STFT": _stft,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
