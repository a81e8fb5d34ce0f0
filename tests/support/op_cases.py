"""Seeded random nodes of the standard ops, in the spelling of any opset.

A maker gets a `Draw` and returns a node's operands by their names in the op's schema. Whether each
is an input or an attribute, or exists at all, is read from the schema at the opset.
"""

import functools
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from onnxfuse.analysis.op_kinds import ELEMENTWISE
from tests.support.graphs import run

MAKERS = {}
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


class Draw(random.Random):
    """With `x`, every op that takes any float tensor first gets that one."""

    def __init__(self, seed, x=None):
        super().__init__(seed)
        self.x, self.op, self.opset = x, "", 0

    def sizes(self, rank, low=1, high=5):
        return [self.randint(low, high) for _ in range(rank)]

    def floats(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).normal(0, 3, shape).astype(np.float32)

    def data(self, low=1, high=4, largest=6, empty=0.1):
        if self.x is not None:
            return self.x
        shape = self.sizes(self.randint(low, high), high=largest)
        if shape and self.random() < empty:
            shape[self.randrange(len(shape))] = 0
        return self.floats(*shape)

    def image(self, low=3, high=5):
        return self.data(low, high, largest=9, empty=0)

    def axis(self, rank):
        return self.randrange(-rank if self.opset >= 11 else 0, rank)

    def axes(self, rank, fewest=1):
        chosen = self.sample(range(rank), self.randint(fewest, rank))
        return [axis - rank * (self.opset >= 11 and self.flag()) for axis in chosen]

    def flag(self):
        return self.randint(0, 1)

    def maybe(self, value):
        return value if self.flag() else None

    def partner(self, x):
        """A shape that broadcasts with x, in both directions."""
        shape = [self.randint(1, 3) if n == 1 else self.choice([1, n]) for n in x.shape]
        return shape[self.randint(0, len(shape)) * self.flag() :]


@dataclass
class Case:
    """`inputs` has the value of each of the first node's inputs. The last node is under test."""

    nodes: list[onnx.NodeProto]
    inputs: dict[str, np.ndarray]

    def model(self, opset):
        """With no shapes declared, so that ONNX Runtime's own inference rejects nothing."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        )

    def __repr__(self):
        values = {n: x.tolist() if x.ndim < 2 else x.shape for n, x in self.inputs.items()}
        return f"{[helper.printable_node(node) for node in self.nodes]} of {values}"


def opsets_of(op):
    """One opset for each definition of the op that ONNX Runtime loads."""
    schemas = (onnx.defs.get_schema(op, v) for v in _loadable_opsets() if onnx.defs.has(op, v))
    return sorted({max(s.since_version, 7) for s in schemas if not s.deprecated})


@functools.cache
def _loadable_opsets():
    case = Case([helper.make_node("Neg", ["x"], ["y"])], {"x": np.zeros(1, np.float32)})
    return [
        v
        for v in range(7, onnx.defs.onnx_opset_version() + 1)
        if try_run(case.model(v), case.inputs)
    ]


def try_run(model, inputs, **options):
    """The outputs, None if ONNX Runtime refuses the values, or [] if it has no kernel."""
    try:
        return run(model, inputs, **options)
    except errors.NotImplemented:
        return []
    except (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.RuntimeException):
        return None


def draw_case(draw, op, opset):
    draw.op, draw.opset = op, opset
    operands = {name: v for name, v in MAKERS[op](draw).items() if v is not None}
    definition = onnx.defs.get_schema(op, opset)
    outputs = [f"y{i}" for i in range(operands.pop("results", 1))][: definition.max_output]
    values = [*operands.pop("inputs", ())]
    values += [operands.get(formal.name) for formal in definition.inputs[len(values) :]]
    while values and values[-1] is None:
        values.pop()
    names = ["" if value is None else f"x{i}" for i, value in enumerate(values)]
    inputs = {
        name: np.asarray(value, np.int64 if isinstance(value, list) else None)
        for name, value in zip(names, values, strict=True)
        if name
    }
    attributes = {
        name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for name, value in operands.items()
        if name in definition.attributes and not (isinstance(value, list) and not value)
    }
    nodes = [helper.make_node(op, names, outputs, **attributes)]
    if op in ("SequenceConstruct", "SplitToSequence"):  # Only a tensor has a shape to compare.
        inputs["at"] = np.array(draw.choice([0, -1]))
        nodes.append(helper.make_node("SequenceAt", ["y0", "at"], ["part"]))
    elif op in ("SequenceAt", "ConcatFromSequence"):
        nodes.insert(0, helper.make_node("SplitToSequence", ["x0"], ["parts"], keepdims=1))
        nodes[1].input[0] = "parts"
    return Case(nodes, inputs)


def makes(ops):
    def register(maker):
        MAKERS.update(dict.fromkeys(ops.split() if isinstance(ops, str) else ops, maker))
        return maker

    return register


def _typed(draw, x):
    if draw.op in ("And", "Not", "Or", "Xor"):
        return x > 0
    if draw.op.startswith("Bit") or (draw.op == "Equal" and draw.opset < 11):
        return np.abs(x).astype(np.int32 if draw.op == "Equal" else np.uint8)
    return x


@makes(ELEMENTWISE)
@makes("Bernoulli BitwiseNot Dropout NonZero RandomNormalLike RandomUniformLike Size")
def _unary(draw):
    x = draw.data(low=int(draw.op == "NonZero"))
    return {"inputs": [np.asarray(_typed(draw, x))], "to": onnx.TensorProto.INT32}


@makes("Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub")
@makes("BitShift BitwiseAnd BitwiseOr BitwiseXor CastLike Sum Xor")
def _binary(draw):
    x = draw.data(low=0)
    is_broadcast = draw.opset > 7 or draw.op not in ("Max", "Mean", "Min", "Sum")
    pair = [x, draw.floats(*(draw.partner(x) if is_broadcast else x.shape))]
    inputs = [np.asarray(_typed(draw, operand)) for operand in pair]
    return {"inputs": inputs[:: 1 if draw.x is not None else draw.choice([1, -1])]} | {
        "fmod": 1,
        "direction": "LEFT",
    }


@makes("Where")
def _where(draw):
    x = draw.data()
    return {"inputs": [draw.floats(*draw.partner(x)) > 0, x, draw.floats()]}


@makes("PRelu")
def _prelu(draw):
    x = draw.data()
    return {"X": x, "slope": draw.floats(*(draw.choice([1, n]) for n in x.shape[1:]))}


@makes("Reduce" + name for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min"))
@makes("ArgMax ArgMin ReduceProd ReduceSum ReduceSumSquare")
def _reduce(draw):
    x = draw.data()
    # On an empty tensor, older runtimes overlook a negative axis and `noop_with_empty_axes`.
    axes = [axis if x.size else axis % x.ndim for axis in draw.axes(x.ndim)]
    return {
        "data": x,
        "axes": draw.choice([None, [], *[axes] * 4]),
        "axis": draw.maybe(axes[0]),
        "keepdims": draw.maybe(draw.flag()),
        "noop_with_empty_axes": draw.maybe(draw.flag() * min(x.size, 1)),
    }


@makes("Flatten Hardmax LogSoftmax LpNormalization Softmax")
def _along_an_axis(draw):
    x = draw.data(low=2)
    return {"inputs": [x], "axis": draw.maybe(draw.axis(x.ndim))}


def _window(draw, rank):
    kernel, auto_pad = draw.sizes(rank, high=4), draw.maybe(draw.choice(_AUTO_PADS))
    pads = None if auto_pad else draw.maybe([draw.randrange(taps) for taps in kernel * 2])
    return {"kernel_shape": kernel, "auto_pad": auto_pad, "pads": pads} | {
        "strides": draw.maybe(draw.sizes(rank, high=4)),
        "dilations": draw.maybe(draw.sizes(rank, high=2)),
    }


_AUTO_PADS = ("VALID", "SAME_UPPER", "SAME_LOWER")


@makes("AveragePool LpPool MaxPool")
def _pool(draw):
    x = draw.image()
    flags = {"ceil_mode": draw.flag(), "count_include_pad": draw.flag()}
    return {"X": x, "results": draw.choice([1, 1, 2]), **flags, **_window(draw, x.ndim - 2)}


@makes("Conv ConvInteger ConvTranspose DeformConv QLinearConv")
def _conv(draw):
    x = draw.image(*(4, 4) if draw.op == "DeformConv" else (3, 5))
    channels, window = x.shape[1], _window(draw, x.ndim - 2)
    group = draw.choice([1, channels])
    w = draw.floats(2 * group, channels // group, *window["kernel_shape"])
    window |= {"group": group, "kernel_shape": draw.maybe(window["kernel_shape"])}
    if draw.op == "ConvTranspose":
        w, strides = draw.floats(channels, 2, *w.shape[2:]), window["strides"] or [1] * (x.ndim - 2)
        window["output_padding"] = draw.maybe([draw.randrange(step) for step in strides])
        wanted = [n * s + draw.randint(-2, 1) for n, s in zip(x.shape[2:], strides, strict=True)]
        window["output_shape"] = draw.choice([None, None, wanted])
    elif draw.op == "DeformConv":
        fits = [max(n - k + 1, 1) for n, k in zip(x.shape[2:], w.shape[2:], strict=True)]
        return {"inputs": [x, w, draw.floats(len(x), 2 * w[0, 0].size, *fits)], "group": group}
    return {"inputs": _product_operands(draw, x, w), **window}


def _product_operands(draw, a, b):
    if "Integer" in draw.op or "QLinear" in draw.op:
        a, b = (np.abs(x).astype(np.uint8) for x in (a, b))
    unit = [np.float32(1), np.uint8(0)]
    return [a, *unit, b, *unit, *unit] if "QLinear" in draw.op else [a, b]


@makes("MatMul MatMulInteger QLinearMatMul")
def _matmul(draw):
    a = draw.data(empty=0)
    batch = draw.partner(np.empty(a.shape[:-2]))
    b = draw.floats(*draw.choice([[a.shape[-1]], [*batch, a.shape[-1], 3]]))
    return {"inputs": _product_operands(draw, a, b)}


@makes("Gemm")
def _gemm(draw):
    (m, k, n), flips = draw.sizes(3), {"transA": draw.flag(), "transB": draw.flag()}
    a, b = draw.floats(m, k), draw.floats(k, n)
    pair = [x.T.copy() if flip else x for x, flip in zip((a, b), flips.values(), strict=True)]
    return {"inputs": [*pair, draw.floats(n)], **flips}


@makes("Einsum")
def _einsum(draw):
    explicit = ["ij,jk->ik", "ij,ij->ij", "bij, bkj -> bik", "...j,j->...", "i...,k...->k...i"]
    equation = draw.choice([*explicit, "kj,ji", "j...,...k"])
    sizes = dict(zip("bijk.", draw.sizes(5), strict=True))
    terms = equation.replace(" ", "").replace("...", "..").partition("->")[0].split(",")
    shapes = [[sizes[label] if draw.random() < 0.8 else 1 for label in term] for term in terms]
    return {"inputs": [draw.floats(*shape) for shape in shapes], "equation": equation}


@makes("Resize Upsample")
def _resize(draw):
    x = draw.data(4, 4, largest=20, empty=0)
    axes = draw.choice([None, [2, 3], [3, 2], [-2, -1], [3], [3, 2, 1, 0]])
    axes = axes if draw.opset >= 18 else None
    factors = [1, 2, 1.5, 1.3, 2.1] + [0.5, 0.7, 0.9, 1 / 3] * (draw.op == "Resize")
    is_spatial = [axis % 4 > 1 for axis in axes or range(4)]
    operands = {"X": x, "axes": axes, "mode": draw.choice(["nearest", "linear"])}
    if draw.opset >= 11:
        operands["mode"] = draw.choice(["nearest", "linear", "cubic"])
        operands["antialias"] = int(operands["mode"] != "nearest" and draw.random() < 0.3)
        nothing = np.zeros(0, np.float32) if draw.opset < 13 else None
        operands |= {"roi": nothing, "scales": nothing}
        if draw.random() < 0.15:
            roi = [0.25 * s for s in is_spatial] + [1 - 0.25 * s for s in is_spatial]
            operands["roi"] = np.float32(roi)
            operands["coordinate_transformation_mode"] = "tf_crop_and_resize"
        if draw.flag():
            policy = draw.maybe(draw.choice(["not_larger", "not_smaller"])) if axes else None
            kept = [x.shape[axis] for axis in axes or range(4)]
            sizes = [draw.randint(1, 25) if s else n for s, n in zip(is_spatial, kept, strict=True)]
            return operands | {"sizes": sizes, "keep_aspect_ratio_policy": policy}
    return operands | {"scales": np.float32([draw.choice(factors) if s else 1 for s in is_spatial])}


@makes("Slice")
def _slice(draw):
    x = draw.data()
    axes = draw.maybe(draw.axes(x.ndim))
    count = len(axes) if axes else draw.randint(1, x.ndim)
    bounds = [0, 0, 0, *range(-8, 9), INT32_MAX, INT64_MAX, INT64_MAX, -INT64_MAX, -INT64_MAX - 1]
    starts, ends = (draw.choices(bounds, k=count) for _ in range(2))
    steps = draw.maybe(draw.choices([1, 1, 2, 3, -1, -2], k=count))
    return {"data": x, "starts": starts, "ends": ends, "axes": axes, "steps": steps}


@makes("Pad")
def _pad(draw):
    x = draw.data()
    axes = draw.maybe(draw.axes(x.ndim)) if draw.opset >= 18 else None
    mode = draw.choice(["constant", "reflect", "edge", "wrap"][: 3 + (draw.opset >= 19)])
    amounts = [0, 0, 1, 1, *[2, -1] * (mode == "constant")]
    pads = draw.choices(amounts, k=2 * len(axes or x.shape))
    return {"data": x, "pads": pads, "axes": axes, "mode": mode}


@makes("Split SplitToSequence")
def _split(draw):
    x = draw.data(largest=9)
    axis, count = draw.axis(x.ndim), draw.randint(1, 4)
    cuts = sorted(draw.randint(0, x.shape[axis]) for _ in range(count - 1))
    split = draw.maybe(np.diff([0, *cuts, x.shape[axis]]).tolist())
    if draw.op == "SplitToSequence":
        split = draw.choice([split, np.int64(count)])
        return {"input": x, "axis": axis, "split": split, "keepdims": draw.flag()}
    operands = {"input": x, "axis": axis, "split": split, "results": count}
    return operands | {"num_outputs": None if split else count}


@makes("Concat SequenceConstruct")
def _concat(draw):
    x = draw.data()
    axis, shape = draw.axis(x.ndim), list(x.shape)
    shape[axis] = draw.randint(0, 3)
    return {"inputs": [x, draw.floats(*shape), x][: draw.randint(1, 3)], "axis": axis}


@makes("ConcatFromSequence SequenceAt")
def _from_a_sequence(draw):
    x = draw.data(empty=0)
    operands = {"position": np.int64(0), "axis": draw.axis(x.ndim), "new_axis": draw.flag()}
    return {"inputs": [x], **operands}


@makes("Reshape")
def _reshape(draw):
    x = draw.data()
    cut = draw.randint(0, x.ndim)
    copies = [draw.choice([0, size]) for size in x.shape[:cut]]
    rest = draw.choice([[-1], [1, -1], [-1, x.shape[-1]], list(x.shape[cut:][::-1])])
    return {"data": x, "shape": copies + rest, "allowzero": int(draw.random() < 0.2)}


@makes("Squeeze")
def _squeeze(draw):
    x = draw.data(largest=2)
    ones = [axis for axis in draw.axes(x.ndim) if x.shape[axis] == 1]
    return {"data": x, "axes": draw.choice([ones, ones, None])}


@makes("Unsqueeze")
def _unsqueeze(draw):
    x, count = draw.data(low=0), draw.randint(1, 2)
    return {"data": x, "axes": draw.axes(x.ndim + count, fewest=count)[:count]}


@makes("Range")
def _range(draw):
    if draw.flag():
        return {"inputs": np.array([*draw.sizes(2, -9, 9), draw.choice([1, 2, -3])])}
    start, delta = draw.choice([0, 0.1, -1]), draw.choice([0.1, 0.3, 0.7, -0.2, 1])
    return {"inputs": np.float32([start, start + delta * draw.randint(-1, 30), delta])}


@makes("DFT")
def _dft(draw):
    x = draw.floats(*draw.sizes(draw.randint(2, 3), high=7), draw.randint(1, 2))
    flags = {"onesided": draw.maybe(draw.flag()), "inverse": draw.maybe(draw.flag())}
    axis, length = draw.choice([None, np.int64(1), np.int64(-2)]), np.int64(draw.randint(2, 9))
    return {"input": x, "dft_length": draw.maybe(length), "axis": axis, **flags}


@makes("STFT")
def _stft(draw):
    length, step = np.array([draw.randint(2, 8), draw.randint(1, 4)])
    given = draw.choice([(draw.floats(length), None), (None, length)])
    signal = draw.floats(2, draw.randint(8, 20), 1)
    return {"inputs": [signal, step, *given], "onesided": draw.maybe(draw.flag())}


@makes("BatchNormalization GroupNormalization InstanceNormalization")
def _channel_norm(draw):
    x = draw.image()
    count = 4 if draw.op == "BatchNormalization" else 2
    vectors = [np.abs(draw.floats(x.shape[1])) for _ in range(count)]
    return {"inputs": [x, *vectors], "num_groups": x.shape[1]}


@makes("LayerNormalization RMSNormalization")
def _layer_norm(draw):
    x = draw.data(empty=0)
    axis = draw.axis(x.ndim)
    return {"inputs": [x, draw.floats(*x.shape[axis:])], "axis": axis, "results": 3}


@makes("GRU LSTM RNN")
def _recurrent(draw):
    (steps, batch, width, hidden), ways = draw.sizes(4), draw.randint(1, 2)
    rows = hidden * {"GRU": 3, "LSTM": 4, "RNN": 1}[draw.op]
    weights = [draw.floats(ways, rows, columns) for columns in (width, hidden)]
    return {"inputs": [draw.floats(steps, batch, width), *weights], "results": 3} | {
        "hidden_size": hidden,
        "direction": "bidirectional" if ways == 2 else "forward",
    }


@makes("Gather GatherElements Scatter ScatterElements")
def _indexed(draw):
    x = draw.data(empty=0)
    shape = [draw.randint(1, size) for size in x.shape]
    indices = np.zeros(draw.sizes(draw.randint(0, 2)) if draw.op == "Gather" else shape, np.int64)
    updates = [draw.floats(*shape)] * draw.op.startswith("Scatter")
    return {"inputs": [x, indices - draw.flag(), *updates], "axis": draw.axis(x.ndim)}


@makes("GatherND ScatterND")
def _indexed_by_tuples(draw):
    x = draw.data(low=2, empty=0)
    skipped = draw.flag() * (draw.op == "GatherND" and draw.opset >= 12)
    depth = draw.randint(1, x.ndim - skipped)
    indices = np.zeros([*x.shape[:skipped], 1, depth], np.int64)
    updates = [draw.floats(1, *x.shape[depth:])] * (draw.op == "ScatterND")
    return {"inputs": [x, indices, *updates], "batch_dims": int(skipped)}


def _of_any_tensor(ops, operands, low=1, high=4):
    """Registers `operands(draw, x)` for ops whose first input is x."""

    def maker(draw):
        x = draw.data(low, high, empty=0.1 * (low == 1))
        return {"inputs": [x], **operands(draw, x)}

    makes(ops)(maker)


_UNIT = np.float32(1)
_of_any_tensor("Expand", lambda d, x: {"shape": d.partner(x)})
_of_any_tensor("Tile", lambda d, x: {"repeats": d.sizes(x.ndim, 0 if d.x is None else 1, 2)})
_of_any_tensor("Transpose", lambda d, x: {"perm": d.maybe(d.sample(range(x.ndim), x.ndim))})
_of_any_tensor("Shape", lambda d, x: {n: d.maybe(d.randint(-5, 5)) for n in ("start", "end")})
_of_any_tensor("CumSum", lambda d, x: {"axis": np.int64(d.axis(x.ndim))})
_of_any_tensor("Compress", lambda d, x: {"condition": d.floats(1) > 0, "axis": d.maybe(0)})
_of_any_tensor(
    "QuantizeLinear DynamicQuantizeLinear", lambda d, x: {"y_scale": _UNIT, "results": 3}
)
_of_any_tensor("EyeLike Trilu", lambda d, x: {}, 2, 2)
_of_any_tensor("GlobalAveragePool GlobalLpPool GlobalMaxPool", lambda d, x: {}, 3, 5)
_of_any_tensor("LRN", lambda d, x: {"size": 3}, 4, 4)
_of_any_tensor("ReverseSequence", lambda d, x: {"sequence_lens": [1] * x.shape[1]}, 2)
_of_any_tensor(
    "CenterCropPad", lambda d, x: {"shape": d.sizes(2), "axes": d.axes(x.ndim, 2)[:2]}, 2
)
_of_any_tensor("GridSample", lambda d, x: {"grid": d.floats(len(x), *d.sizes(2), 2)}, 4, 4)
_of_any_tensor(
    "TopK",
    lambda d, x: (
        {"K": [(k := d.randint(1, min(x.shape)))], "k": k, "axis": d.axis(x.ndim)} | {"results": 2}
    ),
    low=2,
)
_of_any_tensor(
    "MaxRoiPool RoiAlign",
    lambda d, x: (
        {"rois": np.zeros((3, 4 + (d.op == "MaxRoiPool")), np.float32)}
        | {"batch_indices": [0] * 3, "pooled_shape": d.sizes(2), "output_height": d.randint(1, 4)}
    ),
    4,
    4,
)

MAKERS |= {
    "AffineGrid": lambda d: {"theta": d.floats(2, 2, 3), "size": [2, *d.sizes(3)]},
    "Attention": lambda d: {"inputs": [d.floats(2, 2, n, 4) for n in (d.randint(1, 4), 5, 5)]},
    "MaxUnpool": lambda d: {
        "inputs": [x := d.image(4, 4), np.zeros(x.shape, np.int64)],
        **{name: d.sizes(2, high=3) for name in ("kernel_shape", "strides")},
    },
    "Col2Im": lambda d: {"inputs": [d.floats(2, 4 * d.randint(1, 3), 6), [3, 4], [2, 2]]},
    "ConstantOfShape": lambda d: {"input": d.sizes(d.randint(0, 3), low=0)},
    "DepthToSpace": lambda d: {"inputs": [d.floats(2, 8, *d.sizes(2))], "blocksize": 2},
    "DequantizeLinear": lambda d: {"x": np.abs(d.data()).astype(np.uint8), "x_scale": _UNIT},
    "Det": lambda d: {"X": d.floats(*d.sizes(d.randint(0, 2)), 3, 3)},
    "MelWeightMatrix": lambda d: {
        "inputs": [*np.array([d.randint(2, 8), d.randint(9, 20), 8000]), *np.float32([0, 3000])]
    },
    "NonMaxSuppression": lambda d: {"inputs": [d.floats(1, 5, 4), d.floats(1, 2, 5), [3]]},
    "OneHot": lambda d: {
        "inputs": [np.zeros(d.sizes(2), np.int64), d.choice([np.int64(4), np.float32(3.7)])],
        "values": d.floats(2),
        "axis": d.randint(-1, 2),
    },
    "RotaryEmbedding": lambda d: {
        "inputs": [d.floats(2, d.randint(1, 3), 3, 4), d.floats(2, 3, 2), d.floats(2, 3, 2)]
    },
    "SpaceToDepth": lambda d: {"inputs": [d.floats(*d.sizes(2), 4, 6)], "blocksize": 2},
}
makes("RandomNormal RandomUniform")(lambda d: {"shape": d.sizes(d.randint(1, 3))})
makes("BlackmanWindow HammingWindow HannWindow")(lambda d: {"size": np.int64(d.randint(2, 9))})
