"""Small networks whose convolutions form chains, shared by the CPU and the GPU tests."""

import random

import numpy as np

from tests.support.graphs import build

IMAGE = "float[N,3,H,W] x"
SIZES = {"N": 2, "H": 9, "W": 11}


class Net:
    """Writes a graph down, a layer at a time."""

    def __init__(self):
        self.lines, self.weights, self.widths = [], {}, {"x": 3}

    def op(self, op, *inputs, width=None):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {op} ({', '.join(inputs)})")
        self.widths[name] = width or self.widths[inputs[0]]
        return name

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def activate(self, x, name):
        if name == "Silu":
            return self.op("Mul", x, self.op("Sigmoid", x))
        return self.op(name, x) if name else x

    def conv(self, x, filters, kernel=1, then="Relu", stride=1, group=1):
        w = self.constant((filters, self.widths[x] // group, kernel, kernel))
        window = f"pads = {[kernel // 2] * 4}, strides = {[stride] * 2}, group = {group}"
        y = self.op(f"Conv <{window}>", x, w, self.constant((filters,)), width=filters)
        return self.activate(y, then)

    def depthwise(self, x, kernel=3, **options):
        return self.conv(x, self.widths[x], kernel, group=self.widths[x], **options)

    def add(self, x, z, then=""):
        return self.activate(self.op("Add", x, z), then)

    def gate(self, x, hidden=12):
        squeezed = self.conv(self.op("GlobalAveragePool", x), hidden)
        return self.conv(squeezed, self.widths[x], then="Sigmoid")

    def excite(self, x):
        return self.op("Mul", x, self.gate(x))

    def preactivate(self, x):
        vectors = [*((self.widths[x],),) * 3, np.linspace(0.5, 2, self.widths[x]).tolist()]
        return self.op("Relu", self.op("BatchNormalization", x, *map(self.constant, vectors)))

    def concat(self, *parts):
        return self.op("Concat <axis = 1>", *parts, width=sum(map(self.widths.get, parts)))

    def halves(self, x):
        half = self.widths[x] // 2
        self.lines.append(f"{x}a, {x}b = Split <axis = 1> ({x}, {self.constant([half, half])})")
        self.widths |= {f"{x}a": half, f"{x}b": half}
        return f"{x}a", f"{x}b"

    def stem(self, filters):
        return self.conv("x", filters, 3)

    def model(self, *results):
        """Each result ends in a convolution that is in no chain."""
        ends = [self.conv(result, 4, 3, "") for result in results]
        outputs = ", ".join(f"float[?,?,?,?] {name}" for name in ends)
        return build("\n".join(self.lines), IMAGE, outputs, **self.weights)


def bottlenecks(width=64, group=1):
    net = Net()
    x = net.stem(width)
    for stride, filters in ((1, 2 * width), (0, 2 * width), (2, 4 * width), (0, 4 * width)):
        inner = net.conv(net.conv(x, width), width, 3, stride=stride or 1, group=group)
        side = net.conv(x, filters, then="", stride=stride) if stride else x
        x = net.add(net.conv(inner, filters, then=""), side, "Relu")
    return net.model(x)


def cross_stage(units=2, width=32):
    net = Net()
    x = net.conv(net.stem(16), width, 3, "LeakyRelu", stride=2)
    left, x = net.halves(net.conv(x, 2 * width, then="LeakyRelu"))
    for _ in range(units):
        x = net.add(net.conv(net.conv(x, 16, then="LeakyRelu"), width, 3, "LeakyRelu"), x)
    joined = net.concat(left, net.conv(x, width, then="LeakyRelu"))
    return net.model(net.conv(joined, width, then="LeakyRelu"))


def yolo_stage(width=32):
    net = Net()
    parts = list(net.halves(net.conv(net.conv(net.stem(16), 32, 3, "Silu"), 2 * width, 1, "Silu")))
    for _ in range(2):
        inner = net.conv(net.conv(parts[-1], width, 3, "Silu"), width, 3, "Silu")
        parts.append(net.add(inner, parts[-1]))
    y = net.conv(net.concat(*parts), width, then="Silu")
    return net.model(net.concat(y, net.conv(y, 16, 3)))


def inverted_residuals(filters=32):
    net = Net()
    x = net.conv(net.depthwise(net.stem(32)), 16, then="")
    x = net.conv(net.depthwise(net.conv(x, 96), stride=2), filters, then="")
    x = net.add(net.conv(net.depthwise(net.conv(x, 2 * filters), 5), filters, then=""), x)
    return net.model(x)


def gated_blocks():
    """On a map so small that a cluster holds a sample."""
    net = Net()
    x = net.conv(net.stem(16), 32, 3, stride=3)
    x = net.add(net.conv(net.excite(net.depthwise(net.conv(x, 128), 5)), 32, then=""), x)
    wide = net.depthwise(net.conv(x, 192, then="Silu"), then="Silu", stride=2)
    return net.model(net.conv(net.excite(wide), 48, then=""))


def perceptron(width=32):
    net = Net()
    x = net.op("Transpose <perm = [0, 2, 3, 1]>", net.stem(width))
    hidden = net.op("MatMul", x, net.constant((width, 320)))
    hidden = net.op("Relu", net.op("Add", hidden, net.constant((320,))))
    y = net.add(net.op("MatMul", hidden, net.constant((320, width))), x)
    return net.model(net.op("Transpose <perm = [0, 3, 1, 2]>", y, width=width))


def dense_block(growth=32):
    net = Net()
    x = net.stem(64)
    for _ in range(4):
        x = net.concat(x, net.conv(net.conv(net.preactivate(x), 128), growth, 3, ""))
    return net.model(x)


MODELS = {
    "bottlenecks": bottlenecks,
    "grouped_bottlenecks": lambda: bottlenecks(group=4),
    "cross_stage": cross_stage,
    "short_cross_stage": lambda: cross_stage(1),
    "yolo_stage": yolo_stage,
    "inverted_residuals": inverted_residuals,
    "gated_blocks": gated_blocks,
    "perceptron": perceptron,
    "dense_block": dense_block,
}


def exact_bottlenecks(summed=False):
    """Two quantized units, the first with a projection, whose float32 arithmetic is exact."""
    rng, net = np.random.default_rng(0), Net()
    step, unit = net.constant(1 / 8), net.constant(1 / 16)
    odd, lowest = (net.constant(np.array(zero, np.int8)) for zero in (-27, -128))

    def pair(x, zero):
        return net.op("DequantizeLinear", net.op("QuantizeLinear", x, step, zero), step, zero)

    def conv(x, filters, kernel=1):
        stored = rng.integers(-2, 3, (filters, net.widths[x], kernel, kernel), np.int8)
        w = net.op("DequantizeLinear", net.constant(stored), unit, width=filters)
        return net.op(f"Conv <pads = {[kernel // 2] * 4}>", x, w, width=filters)

    net.widths["x"] = 32
    x = pair("x", odd)
    for projects in (True, False):
        inner = pair(net.op("Relu", conv(pair(conv(x, 48), odd), 48, 3)), lowest)
        side = conv(x, 80) if projects else x
        side = pair(side, odd) if projects and not summed else side
        x = pair(net.add(conv(inner, 80), side, "Relu"), lowest)
    y = conv(x, 16)
    return build("\n".join(net.lines), "float[2,32,9,7] x", f"float[?,?,?,?] {y}", **net.weights)


def random_network(seed):
    """Mostly 1x1 convolutions, with residuals, joins and slices in every order."""
    rng, net = random.Random(seed), Net()
    made, read = [net.stem(16)], set()

    def pick():
        read.add(name := rng.choice(made[-2:] if rng.random() < 0.75 else made))
        return name

    def conv(x, filters):
        return net.conv(x, filters, rng.choice([1, 1, 3]), rng.choice(["Relu", "", "Silu"]))

    for _ in range(rng.randint(4, 14)):
        x, kind = (
            pick(),
            rng.choice(["conv"] * 4 + ["add", "add", "join", "stage", "depthwise", "grow"]),
        )
        if kind == "grow" and net.widths[x] <= 64:
            made.append(net.concat(x, conv(x, 16)))
            made.append(net.conv(net.preactivate(made[-1]), 32))
        elif kind == "add":
            z = pick()
            made.append(net.add(conv(x, net.widths[z]), z))
        elif kind == "join" and net.widths[x] <= 64 and (other := pick()) != x:
            made.append(net.concat(*rng.sample([x, other], 2)))
        elif kind == "stage":
            left, right = net.halves(conv(x, 32))
            inner = conv(right, 16)
            inner = net.add(inner, right) if rng.random() < 0.5 else inner
            made.append(net.concat(left, conv(inner, 16)))
        else:
            made.append(net.depthwise(x) if kind == "depthwise" else conv(x, rng.choice([16, 32])))
    return net.model(*(name for name in made if name not in read or rng.random() < 0.1))


def random_projections(seed):
    """Residual units with projections, whose two inputs may be slices, joins, or one tensor."""
    rng, net = random.Random(seed), Net()
    made = [net.stem(48)]
    for _ in range(rng.randint(2, 4)):
        x, filters = made[-1], rng.choice([40, 64, 96])
        kind = rng.choice(["same", "inner", "inner", "slice", "join"])
        inner, side = x, rng.choice(made[-2:])
        if kind == "slice":
            inner, side = net.halves(net.conv(x, 96))
        elif kind != "same":
            inner = net.conv(x, 48, rng.choice([1, 3]), rng.choice(["Relu", "Silu"]))
            side = net.concat(side, inner) if kind == "join" else side
        terms = [
            net.conv(inner, filters, rng.choice([1, 1, 3]), ""),
            net.conv(side, filters, 1, ""),
        ]
        made.append(net.add(*rng.sample(terms, 2), rng.choice(["Relu", "Silu", ""])))
        if rng.random() < 0.3:
            made.append(net.add(made[-1], net.conv(x, filters), "Relu"))
    return net.model(made[-1])
