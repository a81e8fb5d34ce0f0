"""Steps for RandomGraph: what lies around a convolution in restoration and audio networks.

Each takes the graph and a value, and returns the name and shape of its result, or None.
"""

import math


def _spatial(values, leading):
    return [leading, leading, *values]


def _pad(graph, x, mode, before, after):
    amounts = _spatial(before, 0) + _spatial(after, 0)
    if graph.opset >= 11:
        return graph.op("Pad", x, graph.ints(amounts), mode=mode)
    return graph.op("Pad", x, pads=amounts, mode=mode)


def _padded_conv(graph, x, channels, sizes, filters):
    """A conv that keeps the sizes, with its padding in a Pad."""
    kernel = [graph.random.choice([1, 3, 3, 4] if size > 2 else [1]) for size in sizes]
    mode = graph.random.choice(["constant", "reflect", "edge"])
    x = _pad(graph, x, mode, [(k - 1) // 2 for k in kernel], [k // 2 for k in kernel])
    shape = (filters, channels, *kernel)
    return graph.op("Conv", x, graph.normal(shape, math.prod(shape[1:]) ** -0.5))


def padded_conv(graph, x):
    batch, channels, *sizes = x.shape
    return _padded_conv(graph, x, channels, sizes, channels), (batch, channels, *sizes)


def repeated_conv(graph, x):
    if math.prod(x.shape[2:]) > 60 or graph.opset < 11:
        return None
    wide, factors = graph.conv(x, 8), _spatial(graph.each_axis([1, 2, 2, 3]), 1)
    absent = "" if graph.opset >= 13 else graph.constant([])
    amounts = [graph.constant(factors)]
    if graph.chance(0.5):
        amounts = [absent, graph.op("Mul", graph.op("Shape", wide), graph.ints(factors))]
    y = graph.op("Resize", wide, absent, *amounts)
    sizes = [size * factor for size, factor in zip(wide.shape, factors, strict=True)]
    return _padded_conv(graph, y, 8, sizes[2:], 8), tuple(sizes)


def _regroup(graph, x, shape, split, merged, perm):
    """`split` and `merged` give each size as an axis of x or None, and a factor or a divisor."""

    def target(entries):
        if graph.opset < 9 or graph.chance(0.5):
            return graph.ints(
                [round(k * (1 if axis is None else shape[axis])) for axis, k in entries]
            )
        sizes, parts = graph.op("Shape", x), []
        for axis, k in entries:
            part = graph.ints([round(k if k >= 1 else 1 / k)])
            if axis is not None:
                size = graph.op("Gather", sizes, graph.ints([axis]))
                part = graph.op("Mul" if k >= 1 else "Div", size, part)
            parts.append(part)
        return graph.op("Concat", *parts, axis=0)

    moved = graph.op("Transpose", graph.op("Reshape", x, target(split)), perm=perm)
    return graph.op("Reshape", moved, target(merged))


def pixel_shuffle(graph, x):
    if math.prod(x.shape[2:]) > 60:
        return None
    count, factors, channels = (
        graph.axes,
        graph.each_axis([1, 2, 2, 3]),
        graph.random.choice([1, 3]),
    )
    packed = graph.conv(x, channels * math.prod(factors))
    packed = graph.activation(packed) if graph.chance(0.3) else packed
    depth = graph.random.sample(range(count + 1), count + 1)  # Any order of offsets and channels.
    split = [(0, 1), *((None, [*factors, channels][i]) for i in depth)]
    split += [(2 + i, 1) for i in range(count)]
    pairs = (axis for i in range(count) for axis in (count + 2 + i, 1 + depth.index(i)))
    merged = [(0, 1), (None, channels), *enumerate(factors, 2)]
    y = _regroup(graph, packed, packed.shape, split, merged, [0, 1 + depth.index(count), *pairs])
    sizes = (size * factor for size, factor in zip(packed.shape[2:], factors, strict=True))
    return y, (x.shape[0], channels, *sizes)


def pixel_unshuffle(graph, x):
    batch, channels, *sizes = x.shape
    factors = [next((f for f in (2, 3) if size % f == 0 and size > f), 1) for size in sizes]
    packed = channels * math.prod(factors)
    if packed > 48:
        return None
    split = [(0, 1), (None, channels)]
    split += [entry for i, f in enumerate(factors, 2) for entry in ((i, 1 / f), (None, f))]
    depth = graph.random.sample(range(1, len(split), 2), len(sizes) + 1)
    merged = [(0, 1), (None, packed), *((i, 1 / f) for i, f in enumerate(factors, 2))]
    y = _regroup(graph, x, x.shape, split, merged, [0, *depth, *range(2, len(split), 2)])
    sizes = [size // factor for size, factor in zip(sizes, factors, strict=True)]
    if graph.chance(0.3):
        return y, (batch, packed, *sizes)
    return _padded_conv(graph, y, packed, sizes, 4), (batch, 4, *sizes)


def cropped_conv(graph, x):
    y = graph.conv_transpose(x) if graph.chance(0.5) else graph.conv(x)
    if y is None or y.shape[-1] < 3 or graph.opset < 10:
        return None
    start = graph.random.randint(0, 1)
    bounds = (graph.ints([value]) for value in (start, -1, len(y.shape) - 1))
    return graph.op("Slice", y, *bounds), (*y.shape[:-1], y.shape[-1] - 1 - start)


def snake(graph, x):
    vector = (x.shape[1], *[1] * graph.axes)
    frequency, slope = (graph.constant(graph.numbers.uniform(0.3, 1, vector)) for _ in range(2))
    sine = graph.op("Sin", graph.either_way("Mul", x, frequency))
    square = graph.op("Pow", sine, graph.constant(2))
    return graph.either_way("Add", x, graph.either_way("Mul", square, slope)), x.shape


def gated_unit(graph, x):
    channels = graph.random.choice([3, 4, 8])
    first = graph.split(graph.conv(x, 2 * channels), 1, channels)
    second = graph.op("Sigmoid", graph.values.pop())
    return graph.either_way("Mul", graph.op("Tanh", first), second), first.shape


def residual_of_its_shape(graph, x):
    if graph.opset < 13:
        return None
    y = graph.conv(x, x.shape[1])
    shape = graph.op("Shape", y)
    if graph.chance(0.5):
        return graph.either_way("Add", y, graph.op("ConstantOfShape", shape)), y.shape
    return graph.either_way("Add", y, graph.op("Resize", x, "", "", shape)), y.shape


STEPS = (
    *(padded_conv, repeated_conv, pixel_shuffle, pixel_unshuffle, cropped_conv),
    *(snake, gated_unit, residual_of_its_shape),
)
