"""Steps of a random graph that hold group and instance norms.

Each takes the graph and a value, and returns the name of a tensor of that value's shape. A large
epsilon keeps nearly equal values from magnifying errors.
"""

from dataclasses import replace

EPSILON = 0.5


def group_norm(graph, x):
    channels, ones = x.shape[1], [1] * graph.axes
    groups = graph.random.choice([n for n in range(1, channels + 1) if channels % n == 0])
    spelling = graph.random.choice(["instance", "op", "torch", "torch", "means"])
    if spelling == "instance":
        vectors = graph.normal(channels), graph.normal(channels)
        return graph.op("InstanceNormalization", x, *vectors, epsilon=EPSILON)
    if spelling == "op" and graph.opset >= 21:
        vectors = graph.normal(channels), graph.normal(channels)
        return graph.op("GroupNormalization", x, *vectors, num_groups=groups, epsilon=EPSILON)
    grouped = graph.op("Reshape", x, graph.ints([0, groups, -1]))
    if spelling == "means":
        y = _by_means(graph, grouped)
    else:
        vectors = graph.normal(groups), graph.normal(groups)
        y = graph.op("InstanceNormalization", grouped, *vectors, epsilon=EPSILON)
    y = graph.op("Reshape", y, graph.op("Shape", x))
    for op in ("Mul", "Add"):
        y = graph.either_way(op, y, graph.normal((channels, *ones))) if graph.chance(0.7) else y
    return y


def _by_means(graph, x):
    def mean(values):
        return graph.with_axes("ReduceMean", values, [2], 18)

    centre = mean(x)
    centred = graph.op("Sub", x, centre)
    variance = mean(graph.op("Mul", centred, centred))
    root = graph.op("Sqrt", graph.either_way("Add", variance, graph.constant(EPSILON)))
    if graph.chance(0.5):
        return graph.op("Div", centred, root)
    inverse = graph.op("Reciprocal", root)
    return graph.op("Sub", *(graph.either_way("Mul", term, inverse) for term in (x, centre)))


def modulated_norm(graph, x):
    """A shift ahead of a norm, and a scale and shift after it, each projected from one code."""
    batch, channels = x.shape[:2]
    spatial = list(range(2, len(x.shape)))
    if graph.chance(0.3):
        code = graph.op("Flatten", graph.op("GlobalAveragePool", x))
    else:
        code = graph.input((graph.random.choice([1, batch]), channels))

    def projected():
        weight = graph.normal((channels, channels), channels**-0.5)
        y = graph.op("Gemm", graph.op("Tanh", code), weight, graph.normal(channels), transB=1)
        return graph.with_axes("Unsqueeze", y, spatial, 13)

    if graph.chance(0.5):
        x = replace(x, name=graph.either_way("Add", x, projected()))
    y = group_norm(graph, x)
    if graph.chance(0.7):
        y = graph.either_way("Mul", y, graph.either_way("Add", projected(), graph.constant(1)))
    return graph.either_way("Add", y, projected()) if graph.chance(0.7) else y
