"""Small models that split, join and shuffle odd channel counts, for the CPU and the GPU tests."""

import itertools
import random

from tests.support.block_graphs import IMAGE
from tests.support.graphs import build


class Network:
    """Writes ONNX text, and keeps each tensor's channel count."""

    def __init__(self):
        self.lines, self.weights, self.widths, self.read = [], {}, {"x": 3}, set()

    def constant(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = value
        return name

    def op(self, op, *inputs, width=None):
        name = f"t{len(self.widths)}"
        self.widths[name] = width or self.widths[inputs[0]]
        self.lines.append(f"{name} = {op} ({', '.join(inputs)})")
        self.read.update(inputs)
        return name

    def conv(self, x, filters, kernel=1, stride=1, group=1):
        w = self.constant((filters, self.widths[x] // group, kernel, kernel))
        window = f"group = {group}, strides = {[stride] * 2}, pads = {[kernel // 2] * 4}"
        return self.op(f"Conv <{window}>", x, w, self.constant((filters,)), width=filters)

    def depthwise(self, x, kernel=3, stride=1):
        return self.conv(x, self.widths[x], kernel, stride, self.widths[x])

    def concat(self, *parts):
        return self.op("Concat <axis = 1>", *parts, width=sum(self.widths[p] for p in parts))

    def slice(self, x, start, end):
        bounds = (self.constant([value]) for value in (start, end, 1))
        return self.op("Slice", x, *bounds, width=end - start)

    def split(self, x, *widths):
        bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return [self.slice(x, start, end) for start, end in bounds]

    def shuffle(self, x, groups=2):
        shape = self.op("Shape", x)
        area = self.op("Slice", shape, self.constant([2]), self.constant([4]))
        leading = self.constant([0, groups, self.widths[x] // groups])
        rows = self.op("Reshape", x, self.op("Concat <axis = 0>", leading, area, width=1))
        return self.op("Reshape", self.op("Transpose <perm = [0, 2, 1, 3, 4]>", rows), shape)

    def gate(self, x):
        hidden = self.op("Relu", self.conv(self.op("GlobalAveragePool", x), 5))
        return self.op("Mul", x, self.op("Sigmoid", self.conv(hidden, self.widths[x])))

    def head(self, x, target=None):
        mean = self.op("GlobalAveragePool", x)
        flat = (
            self.op("Reshape", mean, self.constant(target)) if target else self.op("Flatten", mean)
        )
        return self.op("Gemm <transB = 1>", flat, self.constant((5, self.widths[x])), width=5)

    def model(self, *maps, scores=(), inputs=IMAGE, **options):
        outputs = [f"float[?,?,?,?] {y}" for y in maps] + [f"float[?,?] {y}" for y in scores]
        return build("\n".join(self.lines), inputs, ", ".join(outputs), **self.weights, **options)


def shuffle_stage(**options):
    """ShuffleNetV2: a unit of stride 2 and two of stride 1, with halves of 14 channels."""
    n = Network()

    def branch(x, stride):
        wide = n.op("Relu", n.conv(x, 14))
        return n.op("Relu", n.conv(n.depthwise(wide, stride=stride), 14))

    x = n.conv("x", 8)
    x = n.shuffle(n.concat(n.conv(n.depthwise(x, stride=2), 14), branch(x, 2)))
    for _ in range(2):
        left, right = n.split(x, 14, 14)
        x = n.shuffle(n.concat(left, branch(right, 1)))
    return n.model(n.conv(x, 8), **options)


def ghost_block(**options):
    """GhostNet: two ghost modules with a gate between them, a residual and a head."""
    n = Network()

    def ghost(x, half):
        primary = n.op("Relu", n.conv(x, half))
        return n.concat(primary, n.depthwise(primary))

    x = n.conv("x", 24)
    y = n.op("Add", ghost(n.gate(ghost(x, 18)), 12), x)
    return n.model(scores=[n.head(y)], **options)


def scales_block(**options):
    """Res2Net: each slice's conv also reads the result of the slice before."""
    n = Network()
    a, b, c = n.split(n.conv("x", 39), 13, 13, 13)
    first = n.op("Sigmoid", n.conv(a, 13, 3))
    second = n.conv(n.op("Add", first, b), 13, 3)
    return n.model(n.conv(n.concat(first, second, c), 8), **options)


def growing_residuals(**options):
    """ReXNet: a residual is added to the first channels of a wider tensor."""
    n = Network()
    x = n.conv("x", 14)
    for width in (27, 38):
        old, new = n.split(n.conv(x, width), n.widths[x], width - n.widths[x])
        x = n.concat(n.op("Add", old, x), new)
    return n.model(n.conv(x, 8), **options)


def dual_path(sliced=True, late=None, **options):
    """DPN: each block adds to the first channels and appends some.

    With `sliced`, it takes the two paths from the last block's Concat. `late` names a tensor of the
    first block that is read again at the end.
    """
    n = Network()
    joined, first = n.conv("x", 28), {}
    total, dense = n.split(joined, 14, 14)
    for _ in range(3):
        update, new = n.split(n.conv(joined, 21, 3), 14, 7)
        total, dense = n.op("Add", total, update), n.concat(dense, new)
        joined = n.concat(total, dense)
        first = first or {"sum": total, "joined": joined}
        if sliced:
            total, dense = n.split(joined, 14, n.widths[dense])
    y = n.conv(joined, 8)
    return n.model(y, *([n.conv(first[late], 8)] if late else []), **options)


def random_updates(seed):
    """Lists of parts that are updated, extended, joined and sliced again, with stray readers."""
    rng, n = random.Random(seed), Network()
    joined = n.conv("x", 24)
    parts, made = list(n.split(joined, 8, 8, 8)), [joined]
    for _ in range(rng.randint(1, 5)):
        fresh = n.split(n.conv(joined if rng.random() < 0.9 else rng.choice(made), 16, 3), 8, 8)
        for index in rng.sample(range(len(parts)), rng.choice([1, 1, 2])):
            other = fresh[0] if rng.random() < 0.8 else rng.choice(parts)
            operands = rng.sample([parts[index], other], 2)
            if rng.random() < 0.1:
                parts[index] = n.op("MaxPool <kernel_shape = [1, 3], pads = [0, 1, 0, 1]>", other)
            else:
                parts[index] = n.op("Add", *operands)
            made.append(parts[index])
        if rng.random() < 0.7:
            parts.append(fresh[1] if rng.random() < 0.5 else n.conv(joined, 8))
        joined = n.concat(*(parts if rng.random() < 0.9 else rng.sample(parts, len(parts))))
        made.append(joined)
        if rng.random() < 0.5:
            parts = list(n.split(joined, *[8] * len(parts)))
    return n.model(n.conv(joined, 4), *(n.conv(t, 4) for t in made if rng.random() < 0.06))


def mixed_kernels(**options):
    """MixNet: slices with depthwise filters of their own sizes, then halves with dense ones."""
    n = Network()
    thirds = n.split(n.conv("x", 60), 20, 20, 20)
    mixed = n.concat(*(n.depthwise(x, 3 + 2 * i) for i, x in enumerate(thirds)))
    halves = n.split(n.op("HardSigmoid", mixed), 30, 30)
    return n.model(n.conv(n.concat(*(n.conv(x, 10) for x in halves)), 8), **options)


MODELS = {
    make.__name__: make
    for make in (
        shuffle_stage,
        ghost_block,
        scales_block,
        growing_residuals,
        dual_path,
        mixed_kernels,
    )
}


def random_network(seed):
    """Odd slices, joins, shuffles, gates and heads that share their tensors in every way."""
    rng, n = random.Random(seed), Network()
    tensors, scores = [n.conv("x", rng.randint(10, 40))], []

    def pick():
        return rng.choice(tensors[-3:] if rng.random() < 0.7 else tensors)

    def like(x):
        others = [t for t in tensors if n.widths[t] == n.widths[x] and t != x]
        return rng.choice(others) if others else n.conv(pick(), n.widths[x])

    def cut(x):
        first = rng.randint(1, n.widths[x] - 1)
        return n.split(x, first, n.widths[x] - first)

    def shuffle(x):
        groups = [g for g in (2, 3, 5, 7) if n.widths[x] % g == 0 and n.widths[x] > g]
        return n.shuffle(x, rng.choice(groups)) if groups else x

    def unit(x):
        kept, changed = cut(shuffle(x))
        wide = n.depthwise(n.conv(changed, rng.choice([n.widths[changed], 30])))
        tensors.extend(t for t in (kept, changed) if rng.random() < 0.15)
        parts = [kept, n.conv(wide, n.widths[changed])]
        return n.concat(*parts[:: rng.choice([1, 1, 1, -1])])

    def pre_activation(x):
        scaled = n.op("Mul", x, n.constant((1, n.widths[x], 1, 1)))
        return n.conv(n.op("Sigmoid", scaled), rng.randint(5, 30))

    steps = [
        *[lambda x: n.conv(x, rng.choice([1, 8, 16, *range(5, 30)]), rng.choice([1, 3]))] * 2,
        *[lambda x: n.concat(x, *(pick() for _ in range(rng.randint(1, 2))))] * 2,
        lambda x: n.concat(x, n.depthwise(x)),
        lambda x: n.slice(x, *sorted(rng.sample(range(n.widths[x] + 1), 2))),
        lambda x: n.concat(*map(n.depthwise, cut(x))),
        lambda x: n.op(rng.choice(["Add", "Mul"]), n.op("Tanh", x), like(x)),
        lambda x: n.op("Mul", x, n.op("Sigmoid", n.conv(pick(), 1))),
        lambda x: n.op("PRelu", x, n.constant((1, n.widths[x], 1, 1))),
        lambda x: n.op(rng.choice(["Sigmoid", "Sigmoid", "Abs"]), x),
        lambda x: n.op("MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", x),
        *(n.depthwise, n.gate, shuffle, unit, pre_activation),
    ]
    for _ in range(rng.randint(3, 10)):
        x = pick()
        tensors.append(rng.choice(steps)(x) if 1 < n.widths[x] <= 80 else n.conv(x, 12))
    maps = []
    for x in dict.fromkeys(tensors):
        if x not in n.read and rng.random() < 0.3:
            scores.append(n.head(x, rng.choice([None, [0, -1], [-1, n.widths[x]]])))
        elif x not in n.read:
            maps.append(n.conv(x, 4))
        elif rng.random() < 0.03:
            maps.append(x)
    return n.model(*maps, scores=scores)
