"""Seeded random graphs of the ops that the optimizer rewrites."""

import itertools
import math
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from tests.support import random_around, random_norms


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]


class RandomGraph:
    """Grows a graph of [N, C, spatial...] tensors, each step reading recent or shared ones."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.random.choice([7, 9, 10, 11, 12, 13, 17, 18, 20, 22, 24])
        self.axes = self.random.choice([1, 2, 2, 2, 3])
        self.nodes, self.weights, self.inputs, self.feeds = [], [], [], {}
        self.serial = itertools.count()
        spatial = self.random.sample(range(3, 10 if self.axes < 3 else 7), self.axes)
        shape = (self.random.choice([1, 2]), self.random.choice([1, 3, 4, 6]), *spatial)
        self.values = [self.conv(self.input(shape))]
        self.grow(self.random.randint(3, 18))

    def grow(self, count):
        steps = [self.conv] * 5 + [self.activation] * 5 + [self.affine, self.binary] * 3
        steps += [self.batch_norm, self.conv_transpose, self.pool, self.squeeze_excite, self.concat]
        steps += [self.split, self.slice, self.pad, self.resize, self.shuffle, self.depth_to_space]
        steps += [self.linear, self.reduce, self.no_rule, self.no_op, self.flatten_and_back]
        steps += [self.head, self.split_and_join, self.control_flow, self.shuffle_unit]
        steps += [self.layer_norm, self.radix_sum, self.gated_residual, self.rms_norm]
        steps += [self.sequence_first, self.masked_softmax, self.guarded_log]
        steps += [self.group_norm] * 3 + [self.around] * 6
        for _ in range(count):
            x = self.values[-1] if self.chance(0.75) else self.random.choice(self.values)
            result = self.random.choice(steps)(x)
            if result is not None:
                self.values.append(result)

    def model(self):
        read = {name for node in self.nodes for name in node.input}
        outputs = [v for v in self.values if v.name not in read or self.chance(0.08)]
        graph = helper.make_graph(
            self.nodes,
            "random",
            self.inputs,
            [helper.make_tensor_value_info(v.name, 1, [None] * len(v.shape)) for v in outputs],
            self.weights,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def chance(self, probability):
        return self.random.random() < probability

    def input(self, shape):
        name = f"input{len(self.inputs)}"
        dynamic = self.random.choice([(), (0,), (0, 2, 3, 4), (0, 1, 2, 3, 4)])
        declared = [
            f"{name}_{axis}" if axis in dynamic else size for axis, size in enumerate(shape)
        ]
        self.inputs.append(helper.make_tensor_value_info(name, 1, declared))
        self.feeds[name] = self.numbers.normal(size=shape).astype(np.float32)
        return Value(name, tuple(shape))

    def constant(self, values, dtype=np.float32):
        tensor = onnx.numpy_helper.from_array(np.asarray(values, dtype))
        if dtype == np.float32 and self.chance(0.2):
            return self.op("Constant", value=tensor)
        tensor.name = f"c{len(self.weights)}"
        self.weights.append(tensor)
        return tensor.name

    def ints(self, values):
        return self.constant(values, np.int64)

    def normal(self, shape, scale=1.0):
        return self.constant(self.numbers.normal(scale=scale, size=shape))

    def op(self, op, *inputs, **attrs):
        names = [getattr(value, "name", value) for value in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{next(self.serial)}"], **attrs))
        return self.nodes[-1].output[0]

    def either_way(self, op, a, b):
        return self.op(op, *self.random.sample([a, b], 2))

    def each_axis(self, choices):
        return [self.random.choice(choices) for _ in range(self.axes)]

    def conv(self, x, filters=None, kernel=None):
        batch, channels, *sizes = x.shape
        group = self.random.choice([1, 1, 1, channels, 2 - channels % 2]) if not filters else 1
        filters = filters or (
            self.random.choice([channels, 1, 4, 6])
            if group == 1
            else group * self.random.randint(1, 2)
        )
        kernel = kernel or self.random.choice([[1] * self.axes, self.each_axis([1, 2, 3])])
        strides = self.each_axis([1] * 7 + [2 if max(kernel) > 1 else 1])
        attrs = {"strides": strides, "group": group}
        if self.chance(0.2):
            attrs["auto_pad"] = self.random.choice(["SAME_UPPER", "SAME_LOWER"])
        else:
            attrs["dilations"] = self.each_axis([1, 1, 1, 2])
            totals = [(k - 1) * d for k, d in zip(kernel, attrs["dilations"], strict=True)]
            attrs["pads"] = [t // 2 for t in totals] + [t - t // 2 for t in totals]
        shape = (filters, channels // group, *kernel)
        inputs = [x, self.normal(shape, math.prod(shape[1:]) ** -0.5)]
        inputs += [self.normal(filters)] if self.chance(0.6) else []
        sizes = [-(-size // stride) for size, stride in zip(sizes, strides, strict=True)]
        return Value(self.op("Conv", *inputs, **attrs), (batch, filters, *sizes))

    def conv_transpose(self, x):
        batch, channels, *sizes = x.shape
        if math.prod(sizes) > 100:
            return None
        group = self.random.choice([1, 2 - channels % 2, channels])
        kernel, strides = self.each_axis([2, 3]), self.each_axis([1, 2])
        pads, extra = self.each_axis([0, 1]), [self.random.randrange(s) for s in strides]
        per_group = self.random.randint(1, 3)
        weight = self.normal((channels, per_group, *kernel), (channels * 4 / group) ** -0.5)
        attrs = {"strides": strides, "group": group, "output_padding": extra}
        y = self.op("ConvTranspose", x, weight, pads=pads + [0] * self.axes, **attrs)
        rows = zip(sizes, strides, kernel, pads, extra, strict=True)
        sizes = [(size - 1) * s + k - p + e for size, s, k, p, e in rows]
        return Value(y, (batch, per_group * group, *sizes))

    def clip(self, x, low, high):
        if self.opset < 11:
            return self.op("Clip", x, min=low, max=high)
        return self.op("Clip", x, self.constant(low), self.constant(high))

    def activation(self, x):
        op, scalar, mul = self.op, self.constant, lambda a, b: self.either_way("Mul", a, b)
        spellings = [
            lambda: op(self.random.choice(["Relu", "Sigmoid", "Tanh", "Softsign", "Abs"]), x),
            lambda: op("Relu", x),
            lambda: op(self.random.choice(["LeakyRelu", "Elu"]), x, alpha=0.3),
            lambda: op("HardSigmoid", x, alpha=0.3),
            lambda: op("PRelu", x, self.normal((x.shape[1], *[1] * self.axes))),
            lambda: self.clip(x, -0.5, 1.5),
            lambda: mul(x, op("Sigmoid", x)),
            lambda: mul(x, op("HardSigmoid", x, alpha=self.random.choice([0.2, 1 / 6]))),
            lambda: op("Div", mul(x, self.clip(op("Add", x, scalar(3)), 0.0, 6.0)), scalar(6)),
            lambda: mul(x, op("Tanh", op("Softplus", x))),
        ]
        if self.opset >= 9:
            erf = lambda: op("Erf", op("Div", x, scalar(2**0.5)))  # noqa: E731
            spellings.append(lambda: mul(mul(x, op("Add", erf(), scalar(1))), scalar(0.5)))
        first = len(self.nodes)
        y = Value(self.random.choice(spellings)(), x.shape)
        if self.chance(0.15):  # Let later steps, or the caller, see inside the spelling.
            inner = [node for node in self.nodes[first:-1] if node.op_type != "Constant"]
            self.values += [Value(node.output[0], x.shape) for node in inner[:1]]
        return y

    def broadcast_shape(self, shape):
        shape = [size if self.chance(0.5) else 1 for size in shape]
        return shape[self.random.randint(0, len(shape)) :] if self.chance(0.3) else shape

    def affine(self, x):
        per_channel = (x.shape[1], *[1] * self.axes)
        shape = self.random.choice(
            [(), per_channel, (1, *per_channel), self.broadcast_shape(x.shape)]
        )
        values = self.numbers.uniform(0.5, 1.5, shape) * self.numbers.choice([-1, 1], shape)
        op = self.random.choice(["Add", "Sub", "Mul", "Div"])
        if op == "Div":
            return Value(self.op(op, x, self.constant(values)), x.shape)
        return Value(self.either_way(op, x, self.constant(values)), x.shape)

    def batch_norm(self, x):
        channels = x.shape[1]
        vectors = [self.normal(channels) for _ in range(3)]
        variance = self.constant(self.numbers.uniform(0.5, 2, channels))
        return Value(self.op("BatchNormalization", x, *vectors, variance), x.shape)

    def binary(self, x):
        def fits(other):
            return all(a == b or 1 in (a, b) for a, b in zip(x.shape, other.shape, strict=True))

        other = self.random.choice(list(filter(fits, self.values)))
        if self.chance(0.25):
            other = self.input(self.random.choice([x.shape, self.broadcast_shape(x.shape)]))
        op = self.random.choice(["Add", "Add", "Mul", "Sub", *["Sum", "Max"] * (self.opset > 7)])
        shape = np.broadcast_shapes(x.shape, other.shape)
        if op == "Sum" and self.chance(0.5):
            return Value(self.op(op, x, other, x), shape)
        return Value(self.either_way(op, x, other), shape)

    def pool(self, x):
        kernel, strides = self.each_axis([2, 3]), self.each_axis([1, 2])
        attrs = {"kernel_shape": kernel, "strides": strides}
        op = self.random.choice(["MaxPool", "AveragePool"])
        if op == "AveragePool":
            attrs["count_include_pad"] = self.random.randint(0, 1)
        if self.chance(0.3):
            attrs["auto_pad"] = "SAME_UPPER"
        else:
            attrs["pads"] = [(k - 1) // 2 for k in kernel] + [k // 2 for k in kernel]
        sizes = [-(-size // stride) for size, stride in zip(x.shape[2:], strides, strict=True)]
        return Value(self.op(op, x, **attrs), (*x.shape[:2], *sizes))

    def with_axes(self, op, x, axes, since, **attrs):
        if self.opset >= since:
            return self.op(op, x, self.ints(axes), **attrs)
        return self.op(op, x, axes=axes, **attrs)

    def squeeze_excite(self, x):
        spatial = list(range(2, len(x.shape)))
        if self.chance(0.5):
            mean = self.op(self.random.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
        else:
            flat = self.with_axes("ReduceMean", x, spatial, 18, keepdims=0)
            mean = self.with_axes("Unsqueeze", flat, spatial, 13)
        pooled = Value(mean, (*x.shape[:2], *[1] * self.axes))
        gate = self.op("Sigmoid", self.conv(pooled, x.shape[1], [1] * self.axes))
        if self.opset >= 8 and self.chance(0.3):
            gate = self.op("Expand", gate, self.op("Shape", x))
        gated = self.either_way("Mul", x, gate)
        return Value(self.either_way("Add", x, gated) if self.chance(0.3) else gated, x.shape)

    def gated_residual(self, x):
        return Value(self.either_way("Add", self.squeeze_excite(x), x), x.shape)

    def layer_norm(self, x):
        """Over the channels. A large epsilon keeps nearly equal values from magnifying errors."""
        rank, channels = len(x.shape), x.shape[1]
        last = self.op("Transpose", x, perm=[0, *range(2, rank), 1])
        scale, bias = self.normal(channels), self.normal(channels)
        if self.opset >= 17 and self.chance(0.7):
            y = self.op("LayerNormalization", last, scale, bias, epsilon=0.5)
        else:
            centred = self.op("Sub", last, self.with_axes("ReduceMean", last, [rank - 1], 18))
            squares = self.op("Pow", centred, self.constant(2))
            variance = self.with_axes("ReduceMean", squares, [rank - 1], 18)
            root = self.op("Sqrt", self.either_way("Add", variance, self.constant(0.5)))
            y = self.either_way("Add", self.op("Mul", self.op("Div", centred, root), scale), bias)
        return Value(self.op("Transpose", y, perm=[0, rank - 1, *range(1, rank - 1)]), x.shape)

    def around(self, x):
        result = self.random.choice(random_around.STEPS)(self, x)
        return result and Value(*result)

    def group_norm(self, x):
        step = self.random.choice([random_norms.group_norm] * 2 + [random_norms.modulated_norm])
        return Value(step(self, x), x.shape)

    def rms_norm(self, x):
        """Over the last axis, where no region has the channels, centred first or not."""
        last, size = [len(x.shape) - 1], x.shape[-1]
        is_centred = self.chance(0.5)
        y = self.op("Sub", x, self.with_axes("ReduceMean", x, last, 18)) if is_centred else x
        variance = self.with_axes("ReduceMean", self.op("Pow", y, self.constant(2)), last, 18)
        root = self.op("Sqrt", self.op("Add", variance, self.constant(0.5)))
        y = self.op("Mul", self.op("Div", y, root), self.normal(size))
        return Value(self.op("Add", y, self.normal(size)) if is_centred else y, x.shape)

    def sequence_first(self, x):
        """Matrix products on a tensor whose batch axis has moved, as in a text recognizer."""
        rank = len(x.shape)
        perm = self.random.choice([[*range(2, rank), 0, 1], [*range(1, rank), 0]])
        moved, size = self.op("Transpose", x, perm=perm), x.shape[perm[-1]]

        def product():
            return self.op("MatMul", moved, self.normal((size, size), size**-0.5))

        other = self.random.choice([product, lambda: moved, lambda: self.normal(size)])
        y = self.op("Add", product(), other())
        return Value(self.op("Transpose", y, perm=np.argsort(perm).tolist()), x.shape)

    def masked_softmax(self, x):
        """The mask is an input's, so that no rounding can flip it."""
        source = self.input(self.random.choice([x.shape, (x.shape[0], 1, *x.shape[2:])]))
        hidden = self.op("Greater", source, self.constant(0))
        lowest = self.constant(self.random.choice([-1e9, np.finfo(np.float32).min]))
        if self.opset >= 9 and self.chance(0.5):
            mask = self.op("Where", hidden, lowest, self.constant(0))
        else:
            mask = self.either_way("Mul", self.op("Cast", hidden, to=1), lowest)
        y = self.either_way("Add", self.op("Tanh", x), mask)
        return Value(self.op("Softmax", y, axis=self.any_axis()), x.shape)

    def guarded_log(self, x):
        """The Clip leaves zeros, so that no rounding before it is magnified."""
        silence = self.op("Relu", self.op("Sub", self.clip(x, -1.0, 1.0), self.constant(2)))
        if self.chance(0.5):
            floored = self.clip(silence, 1e-10, 1e4)
        else:
            floored = self.either_way("Add", silence, self.constant(1e-10))
        level = self.op("Mul", self.op("Log", floored), self.constant(0.04))
        return Value(self.op("Add", x, level), x.shape)

    def radix_sum(self, x):
        radix, channels = self.random.randint(2, 3), self.random.choice([1, 3, 4])
        ones = [1] * self.axes
        wide = self.conv(x, radix * channels, ones)
        terms = self.op("Reshape", wide, self.ints([0, radix, channels, *x.shape[2:]]))
        if self.chance(0.5):
            gate = self.op("Sigmoid", self.op("GlobalAveragePool", wide))
            gate = self.op("Reshape", gate, self.ints([0, radix, channels, *ones]))
            terms = self.either_way("Mul", terms, gate)
        y = self.with_axes("ReduceSum", terms, [1], 13, keepdims=0)
        return Value(y, resized(x, 1, channels))

    def head(self, x):
        size, filters = math.prod(x.shape[1:]), self.random.choice([3, 4])
        weight = self.normal((filters, size), size**-0.5)
        y = self.op("Gemm", self.op("Flatten", x), weight, self.normal(filters), transB=1)
        y = self.with_axes("Unsqueeze", y, list(range(2, len(x.shape))), 13)
        return Value(y, (x.shape[0], filters, *[1] * self.axes))

    def split_and_join(self, x):
        other = self.activation(x)
        joined = Value(self.op("Concat", x, other, axis=1), resized(x, 1, 2 * x.shape[1]))
        first = self.split(joined, 1, self.random.choice([1, x.shape[1]]))
        parts = [first, self.values.pop()][:: self.random.choice([1, 1, -1])]
        if self.chance(0.5) or x.shape[1] > 8:
            return parts[0]
        return Value(self.op("Concat", other, *parts, axis=1), resized(x, 1, 3 * x.shape[1]))

    def body(self, x, inputs=()):
        """A subgraph that reads outer tensors, and gives one with the shape of x."""
        outer, self.nodes, self.values = (self.nodes, self.values), [], [*self.values, x]
        self.grow(self.random.randint(1, 3))
        y = next(value for value in reversed(self.values) if value.shape == x.shape)
        results = [self.op("Identity", value.name) for value in (*inputs[1:2], y)]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        graph = helper.make_graph(self.nodes, "body", inputs, outputs)
        self.nodes, self.values = outer
        return graph

    def control_flow(self, x):
        if self.opset < 11:
            return None
        if self.chance(0.6):
            threshold = self.constant(self.random.choice([-1e30, 1e30]))
            flag = self.op("Greater", self.op("ReduceMax", x, keepdims=0), threshold)
            y = self.op("If", flag, then_branch=self.body(x), else_branch=self.body(x))
            return Value(y, x.shape)
        kinds = ((onnx.TensorProto.INT64, []), (onnx.TensorProto.BOOL, []), (1, x.shape))
        inputs = [helper.make_tensor_value_info(f"t{next(self.serial)}", *kind) for kind in kinds]
        body = self.body(Value(inputs[-1].name, x.shape), inputs)
        always = self.constant(True, bool)
        return Value(self.op("Loop", self.ints(2), always, x, body=body), x.shape)

    def reduce(self, x):
        axes = self.random.sample(range(len(x.shape)), self.random.randint(1, 2))
        keep = self.random.randint(0, 1)
        y = self.with_axes(
            self.random.choice(["ReduceMean", "ReduceMax"]), x, axes, 18, keepdims=keep
        )
        y = y if keep else self.with_axes("Unsqueeze", y, sorted(axes), 13)
        return Value(y, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))

    def any_axis(self):
        return self.random.choice([1, 1, self.random.randrange(self.axes + 2)])

    def concat(self, x):
        axis = self.any_axis()
        fitting = [v for v in self.values if resized(v, axis, 0) == resized(x, axis, 0)]
        parts = [x, *self.random.choices(fitting, k=self.random.randint(0, 2))]
        size = sum(part.shape[axis] for part in parts)
        return (
            None
            if size > 24
            else Value(self.op("Concat", *parts, axis=axis), resized(x, axis, size))
        )

    def split(self, x, axis=None, first=None):
        axis = axis or self.any_axis()
        if x.shape[axis] < 2:
            return None
        first = first or self.random.randrange(1, x.shape[axis])
        sizes = [first, x.shape[axis] - first]
        if self.opset >= 13:
            y = self.op("Split", x, self.ints(sizes), axis=axis)
        else:
            y = self.op("Split", x, split=sizes, axis=axis)
        self.nodes[-1].output.append(f"{y}_rest")
        self.values.append(Value(f"{y}_rest", resized(x, axis, sizes[1])))
        return Value(y, resized(x, axis, first))

    def slice(self, x):
        axis = self.any_axis()
        start = self.random.randrange(x.shape[axis])
        end = self.random.choice([1000, self.random.randint(start + 1, x.shape[axis])])
        step = self.random.choice([1, 1, 2]) if self.opset >= 10 else 1
        if self.opset >= 10:
            bounds = (start - x.shape[axis], end, axis, step)
            y = self.op("Slice", x, *(self.ints([value]) for value in bounds))
        else:
            y = self.op("Slice", x, starts=[start], ends=[end], axes=[axis])
        return Value(y, resized(x, axis, len(range(x.shape[axis])[start:end:step])))

    def pad(self, x):
        before, after = [0, 0, *self.each_axis([0, 1, 2])], [0, 0, *self.each_axis([0, 1])]
        mode = self.random.choice(["constant", "constant", "edge"])
        after[1] = int(mode == "constant" and self.chance(0.2))
        value = self.random.choice([0.0, 0.0, 0.5])
        if self.opset >= 11:
            y = self.op("Pad", x, self.ints(before + after), self.constant(value), mode=mode)
        else:
            y = self.op("Pad", x, pads=before + after, value=value, mode=mode)
        return Value(y, tuple(map(sum, zip(x.shape, before, after, strict=True))))

    def resize(self, x):
        if math.prod(x.shape[2:]) > 100:
            return None
        scales = [1, 1, *self.each_axis([1, 2, 3] if self.axes < 3 else [1, 2])]
        shape = tuple(size * scale for size, scale in zip(x.shape, scales, strict=True))
        mode = self.random.choice(["nearest", "linear"]) if self.axes > 1 else "nearest"
        if self.opset < 9:
            return Value(self.op("Upsample", x, scales=list(map(float, scales)), mode=mode), shape)
        if self.opset < 11:
            op = "Upsample" if self.opset == 9 else "Resize"
            return Value(self.op(op, x, self.constant(scales), mode=mode), shape)
        absent = "" if self.opset >= 13 else self.constant([])
        leading = self.op("Slice", self.op("Shape", x), self.ints([0]), self.ints([2]))
        amounts = self.random.choice(
            [
                lambda: [self.constant(scales)],
                lambda: [absent, self.ints(shape)],
                lambda: [absent, self.op("Concat", leading, self.ints(shape[2:]), axis=0)],
            ]
        )()
        coordinates = self.random.choice(["half_pixel", "asymmetric", "align_corners"])
        y = self.op(
            "Resize", x, absent, *amounts, mode=mode, coordinate_transformation_mode=coordinates
        )
        return Value(y, shape)

    def shuffle(self, x):
        batch, channels, *sizes = x.shape
        if channels % 2:
            return None
        groups = self.op("Reshape", x, self.ints([0, 2, channels // 2, *sizes]))
        swapped = self.op("Transpose", groups, perm=[0, 2, 1, *range(3, len(x.shape) + 1)])
        target = self.op("Shape", x) if self.chance(0.5) else self.ints([batch, -1, *sizes])
        return Value(self.op("Reshape", swapped, target), x.shape)

    def shuffle_unit(self, x):
        """Odd parts, wide enough to be padded, that are split, joined and shuffled."""
        wide = self.conv(x, self.random.choice([10, 14, 18, 22]), [1] * self.axes)
        kept = self.split(wide, 1)
        other = self.values.pop()
        changed = self.activation(self.conv(other, other.shape[1], [1] * self.axes))
        parts = self.random.sample([kept, changed], 2)
        return self.shuffle(Value(self.op("Concat", *parts, axis=1), wide.shape))

    def flatten_and_back(self, x):
        target = self.random.choice([[0, 0, -1], [0, -1], [-1, x.shape[-1]]])
        flat = self.op("Tanh", self.op("Reshape", x, self.ints(target)))
        return Value(self.op("Reshape", flat, self.op("Shape", x)), x.shape)

    def depth_to_space(self, x):
        if self.axes != 2 or math.prod(x.shape[2:]) > 100:
            return None
        wide = self.conv(x, filters=12, kernel=[1, 1])
        attrs = {"mode": self.random.choice(["DCR", "CRD"])} if self.opset >= 11 else {}
        y = self.op("DepthToSpace", wide, blocksize=2, **attrs)
        return Value(y, (x.shape[0], 3, 2 * x.shape[2], 2 * x.shape[3]))

    def linear(self, x):
        """A matrix product over some axis, between the model's own transposes."""
        rank = len(x.shape)
        perm = (
            [0, *range(2, rank), 1] if self.chance(0.6) else self.random.sample(range(rank), rank)
        )
        moved = Value(self.op("Transpose", x, perm=perm), tuple(x.shape[axis] for axis in perm))
        size = moved.shape[-1]
        y = (
            self.op("MatMul", moved, self.normal((size, size), size**-0.5))
            if self.chance(0.7)
            else moved
        )
        y = self.op("Relu", self.op("Add", y, self.normal(size)))
        return Value(self.op("Transpose", y, perm=np.argsort(perm).tolist()), x.shape)

    def no_rule(self, x):
        return Value(self.op("Softmax", x, axis=self.any_axis()), x.shape)

    def no_op(self, x):
        return Value(self.op(self.random.choice(["Identity", "Dropout"]), x), x.shape)


def resized(value, axis, size):
    return (*value.shape[:axis], size, *value.shape[axis + 1 :])
