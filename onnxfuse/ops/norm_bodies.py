"""The bodies that normalize, and how a norm is made and applied."""

from onnxfuse.ops.body import Body
from onnxfuse.ops.schema import Input


def layer_norm(body: Body) -> list[str]:
    x, last = body.load(Input.X), body.call.rank - 1
    counted = body.attrs.get("counted_channels")

    def mean(values: str) -> str:
        return body.mean(body.slice(values, 0, counted, last) if counted else values, last)

    centred = body.op("Sub", x, mean(x))
    variance = mean(body.op("Mul", centred, centred))
    variance = body.op("Add", variance, body.floats(body.attrs.get("epsilon", 1e-5)))
    y = body.op("Div", centred, body.op("Sqrt", variance))
    return [body.store(body.apply("Add", body.apply("Mul", y, Input.W), Input.B))]


def norm_statistics(body: Body) -> list[str]:
    assert body.call.widths is not None
    return [make_norm(body, body.load(Input.X), body.call.widths[0], "", 1)]


def make_norm(body: Body, x: str, channels: int, prefix: str, first_input: int) -> str:
    """The norm of x, given where the node has NormStatistics' attributes and further inputs."""
    size, rank = body.attrs[f"{prefix}group_channels"], body.call.rank

    def mean(values: str) -> str:
        """[N, 1..., C]. Taking one axis at a time keeps each sum short."""
        for axis in range(1, rank - 1):
            values = body.mean(values, axis)
        if size == 1:
            return values
        groups = body.mean(body.reshape(values, [0, channels // size, size]), 2)
        spread = body.op("Mul", groups, body.floats([1.0] * size))
        return body.reshape(spread, [0, *[1] * (rank - 2), channels])

    def row(values: str) -> str:
        return body.reshape(values, [0, 1, channels])

    # A large mean is summed with a large error, which the mean of what is left takes back.
    rough = mean(x)
    x = body.op("Sub", x, rough)
    error = mean(x)
    x = body.op("Sub", x, error)
    epsilon = body.floats(body.attrs.get(f"{prefix}epsilon", 1e-5))
    deviation = body.op("Sqrt", body.op("Add", row(mean(body.op("Mul", x, x))), epsilon))

    weight, bias, sample_scale, sample_shift = range(first_input, first_input + 4)
    scale = body.op("Div", body.load(weight) if body.has(weight) else body.floats(1.0), deviation)
    shift = body.op("Neg", body.op("Mul", row(body.op("Add", rough, error)), scale))
    shift = body.apply("Add", shift, bias)
    if body.has(sample_scale):
        factor = row(body.load(sample_scale))
        scale, shift = body.op("Mul", scale, factor), body.op("Mul", shift, factor)
    if body.has(sample_shift):
        shift = body.op("Add", shift, row(body.load(sample_shift)))
    return body.op("Concat", scale, shift, axis=1)


def apply_norm(body: Body, x: str) -> str:
    """Apply the node's input_norm, if it has one, to a channels-last x."""
    if not body.has(Input.INPUT_NORM):
        return x
    for row, op in enumerate(("Mul", "Add")):
        values = body.slice(body.load(Input.INPUT_NORM), row, row + 1, 1)
        if body.call.rank == 2:
            values = body.op("Flatten", values)
        elif body.call.rank > 3:
            values = body.with_axes("Unsqueeze", values, range(1, body.call.rank - 2), since=13)
        x = body.op(op, x, values)
    return x
