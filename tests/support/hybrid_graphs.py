"""Seeded networks of convs and transformer blocks, in the spellings that exporters write."""

import itertools
import random

import numpy as np
import onnx
from onnx import helper

CHOICES = {
    "opset": (11, 13, 17, 18, 20),
    # The input's axes that are left open.
    "open_axes": ((), (0,), (0, 2, 3)),
    "tokens": ("flat", "patches", "windows", "shifted", "grid"),
    "projection": ("apart", "packed", "by_head", "reduced"),
    "heads": (1, 2, 4),
    "channels": (16, 24, 32, 60),
    "scale": ("query", "both", "scores", "cosine"),
    "terms": ("none", "bias", "bias and mask"),
    "merges_heads": (False, True),
    "casts": (False, True),
    "guards": (False, True),
    "turns": (False, True),
    "gated": (False, True),
}
SHAPE = (3, 3, 8, 12)


class HybridGraph:
    """A conv, two transformer blocks and a conv. The choices that are not given are drawn."""

    def __init__(self, seed, **given):
        pick, self.numbers = random.Random(seed), np.random.default_rng(seed)
        vars(self).update({name: pick.choice(values) for name, values in CHOICES.items()} | given)
        if self.tokens != "flat":
            self.open_axes = self.open_axes[:1]
            self.projection = self.projection.replace("reduced", "apart")
        if 2 in self.open_axes:
            self.terms = "none"
        self.nodes, self.weights, self.serial = [], [], itertools.count()
        self.feeds = {"x": self.numbers.normal(size=SHAPE).astype(np.float32)}
        x = self.op("Relu", self.conv("x", 3, 3, pads=[1] * 4))
        self.batch, self.height, self.width = (self.size(x, axis) for axis in (0, 2, 3))
        self.result = self.conv(self.blocks(x), self.channels, 1)

    def model(self, outputs=()):
        sizes = [f"x{axis}" if axis in self.open_axes else size for axis, size in enumerate(SHAPE)]
        results = [(self.result, 4), *outputs]
        graph = helper.make_graph(
            self.nodes,
            "hybrid",
            [helper.make_tensor_value_info("x", 1, sizes)],
            [helper.make_tensor_value_info(name, 1, [None] * rank) for name, rank in results],
            self.weights,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def op(self, op, *inputs, **attrs):
        self.nodes.append(helper.make_node(op, inputs, [f"t{next(self.serial)}"], **attrs))
        return self.nodes[-1].output[0]

    def constant(self, values, dtype=np.float32):
        name = f"c{len(self.weights)}"
        self.weights.append(onnx.numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def ints(self, *values):
        return self.constant(values, np.int64)

    def normal(self, *shape, scale=1.0):
        return self.constant(self.numbers.normal(scale=scale, size=shape))

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.ints(axis))

    def reshape(self, x, *sizes):
        parts = (size if isinstance(size, str) else self.ints(size) for size in sizes)
        return self.op("Reshape", x, self.op("Concat", *parts, axis=0))

    def times(self, size, number):
        return self.op("Mul", size, self.ints(number))

    def transpose(self, x, *perm):
        return self.op("Transpose", x, perm=perm)

    def slice(self, x, axis, start, end):
        return self.op("Slice", x, self.ints(start), self.ints(end), self.ints(axis))

    def conv(self, x, channels, taps, **attrs):
        weight = self.normal(self.channels, channels, taps, taps, scale=channels**-0.5 / taps)
        return self.op("Conv", x, weight, **attrs)

    def linear(self, x, filters, channels=None):
        channels = channels or self.channels
        product = self.op("MatMul", x, self.normal(channels, filters, scale=channels**-0.5))
        return self.op("Add", self.normal(filters, scale=0.3), product)

    def norm(self, x):
        scale, bias = (
            self.constant(self.numbers.uniform(0.5, 1.5, self.channels)),
            self.normal(self.channels, scale=0.3),
        )
        if self.opset >= 17:
            return self.op("LayerNormalization", x, scale, bias)
        centred = self.op("Sub", x, self.op("ReduceMean", x, axes=[-1]))
        variance = self.op("ReduceMean", self.op("Mul", centred, centred), axes=[-1])
        deviation = self.op("Sqrt", self.op("Add", variance, self.constant(1e-3)))
        return self.op("Add", self.op("Mul", self.op("Div", centred, deviation), scale), bias)

    def flat(self, x):
        return self.transpose(self.reshape(x, self.size(x, 0), self.channels, -1), 0, 2, 1)

    def as_map(self, x):
        x = self.reshape(x, self.batch, self.height, self.width, -1)
        return self.transpose(x, 0, 3, 1, 2)

    def blocks(self, x):
        """MobileViT moves its tokens once for all its blocks, and Swin and MaxViT in each."""
        channels, in_patches = self.channels, self.tokens == "patches"
        if in_patches:
            x = self.reshape(x, self.times(self.batch, channels * 4), 2, 6, 2)
            x = self.reshape(self.transpose(x, 0, 2, 1, 3), self.batch, channels, 24, 4)
            x = self.reshape(self.transpose(x, 0, 3, 2, 1), self.times(self.batch, 4), 24, channels)
        else:
            x = self.flat(x)
        mix = self.attention if self.tokens in ("flat", "patches") else self.in_windows
        for _ in range(2):
            x = self.op("Add", x, mix(self.norm(x)))
            x = self.op("Add", self.perceptron(self.norm(x)), x)
        if not in_patches:
            return self.as_map(x)
        x = self.transpose(self.reshape(x, self.batch, 4, 24, channels), 0, 3, 2, 1)
        x = self.transpose(
            self.reshape(x, self.times(self.batch, channels * 4), 6, 2, 2), 0, 2, 1, 3
        )
        return self.reshape(x, self.batch, channels, 8, 12)

    def perceptron(self, x):
        hidden = self.linear(x, 80 if self.gated else 40)
        if not self.gated:
            return self.linear(self.op("Relu", hidden), self.channels, 40)
        gate = self.op("Sigmoid", self.slice(hidden, -1, 40, 80))
        return self.linear(self.op("Mul", self.slice(hidden, -1, 0, 40), gate), self.channels, 40)

    def roll(self, x, rows, columns):
        for axis, by in ((1, rows), (2, columns)) if self.tokens == "shifted" else ():
            x = self.op(
                "Concat", self.slice(x, axis, by, 99), self.slice(x, axis, 0, by), axis=axis
            )
        return x

    def in_windows(self, x):
        channels, is_grid = self.channels, self.tokens == "grid"
        split, perm = (
            ((4, 2, 6, 2), (0, 2, 4, 1, 3, 5)) if is_grid else ((2, 4, 2, 6), (0, 1, 3, 2, 4, 5))
        )
        x = self.roll(self.reshape(x, self.batch, 8, 12, channels), 2, 3)
        x = self.transpose(self.reshape(x, self.batch, *split, channels), *perm)
        x = self.attention(self.reshape(x, -1, 24, channels))
        x = self.transpose(self.reshape(x, -1, 2, 2, 4, 6, channels), *np.argsort(perm).tolist())
        return self.reshape(
            self.roll(self.reshape(x, -1, 8, 12, channels), -2, -3), self.batch, 96, channels
        )

    def project(self, x):
        """q, k and v as [sequences, heads, tokens, size]."""
        heads, size = self.heads, self.channels // self.heads

        def split(y, *sizes):
            return self.reshape(y, self.size(y, 0), self.size(y, 1), *sizes)

        if self.projection == "packed":
            y = self.transpose(
                split(self.linear(x, 3 * self.channels), 3, heads, size), 2, 0, 3, 1, 4
            )
            return [self.op("Gather", y, self.constant(i, np.int64)) for i in range(3)]
        if self.projection == "by_head":
            y = split(self.linear(x, 3 * self.channels), heads, 3 * size)
            parts = [self.slice(y, 3, i * size, (i + 1) * size) for i in range(3)]
        else:
            context = x
            if self.projection == "reduced":
                context = self.flat(self.conv(self.as_map(x), self.channels, 2, strides=[2, 2]))
            parts = [
                split(self.linear(y, self.channels), heads, size) for y in (x, context, context)
            ]
        return [self.transpose(y, 0, 2, 1, 3) for y in parts]

    def direction(self, x):
        if self.opset < 18:
            length = self.op("ReduceL2", x, axes=[-1])
        else:
            length = self.op("ReduceL2", x, self.ints(-1))
        length = self.op("Expand", self.op("Clip", length, self.constant(0.5)), self.op("Shape", x))
        return self.op("Div", x, length)

    def attention(self, x):
        heads, size = self.heads, self.channels // self.heads
        sequences, length = self.size(x, 0), self.size(x, 1)
        q, k, v = self.project(x)
        if self.scale == "cosine":
            self.merges_heads = False
            q, k = map(self.direction, (q, k))
        if self.merges_heads:
            merged = self.times(sequences, heads)
            q, k, v = (self.reshape(y, merged, self.size(y, 2), size) for y in (q, k, v))
        swap = (0, 2, 1) if self.merges_heads else (0, 1, 3, 2)
        k = self.transpose(k, *swap)
        if self.scale == "both":
            q, k = (self.op("Mul", y, self.constant(size**-0.25)) for y in (q, k))
        elif self.scale == "query":
            q = self.op("Mul", self.constant(size**-0.5), q)
        scores = self.op("MatMul", q, k)
        if self.scale == "scores":
            scores = self.op("Div", scores, self.constant(size**0.5))
        elif self.scale == "cosine":
            scores = self.op(
                "Mul", scores, self.constant(self.numbers.uniform(2, 6, (heads, 1, 1)))
            )
        if self.terms != "none":
            scores = self.op("Reshape", self.add_terms(scores, sequences), self.op("Shape", scores))
        if self.casts:
            scores = self.op("Cast", scores, to=onnx.TensorProto.FLOAT16)
        self.softmax = weights = self.op("Softmax", scores, axis=len(swap) - 1)
        if self.casts:
            weights = self.op("Cast", weights, to=onnx.TensorProto.FLOAT)
        if self.guards:
            weights = self.op("Where", self.op("IsNaN", weights), self.constant(0.0), weights)
        if self.turns:
            y = self.op("MatMul", self.transpose(v, *swap), self.transpose(weights, *swap))
            y = self.transpose(y, *swap)
        else:
            y = self.op("MatMul", weights, v)
        y = self.transpose(self.reshape(y, sequences, heads, length, size), 0, 2, 1, 3)
        return self.linear(self.reshape(y, sequences, length, self.channels), self.channels)

    def add_terms(self, scores, sequences):
        groups, queries = (1, 96) if self.tokens == "flat" else (4, 24)
        keys = 24 if self.projection == "reduced" else queries
        scores = self.reshape(scores, sequences, self.heads, queries, keys)
        scores = self.op("Add", scores, self.normal(self.heads, queries, keys))
        if self.terms == "bias":
            return scores
        mask = self.constant(-100.0 * (self.numbers.random((1, groups, 1, queries, keys)) < 0.3))
        batch = self.op("Div", sequences, self.ints(groups))
        return self.op("Add", self.reshape(scores, batch, groups, self.heads, queries, keys), mask)
