"""The body of FusedAttention. It needs opset 11."""

import onnx

from onnxfuse.ops.body import Body

_INT64 = onnx.TensorProto.INT64
_BIAS, _MASK, _TOKENS, _HEAD_SCALES = range(3, 7)


def fused_attention(body: Body) -> list[str]:
    heads, keys, values = (body.attrs[n] for n in ("heads", "key_channels", "value_channels"))
    q, k, v = (_heads(body, index, size) for index, size in enumerate((keys, keys, values)))
    if "min_norm" in body.attrs:
        least = body.floats(body.attrs["min_norm"])
        q, k = (
            body.op("Div", x, body.op("Max", body.with_axes("ReduceL2", x, [3], since=18), least))
            for x in (q, k)
        )
    scores = body.op(
        "MatMul",
        body.op("Transpose", q, perm=[0, 2, 1, 3]),
        body.op("Transpose", k, perm=[0, 2, 3, 1]),
    )
    scores = body.op("Mul", scores, body.floats(body.attrs.get("scale", 1.0)))
    if body.has(_HEAD_SCALES):
        scores = body.op("Mul", scores, body.reshape(body.load(_HEAD_SCALES), [-1, 1, 1]))
    for index in filter(body.has, (_BIAS, _MASK)):
        scores = _add_repeated(body, scores, body.load(index))
    weights = body.op("Softmax", scores, axis=3)
    if body.attrs.get("zero_nan"):
        weights = body.op("Where", body.op("IsNaN", weights), body.floats(0.0), weights)
    y = body.op("MatMul", weights, body.op("Transpose", v, perm=[0, 2, 1, 3]))
    y = body.op("Transpose", y, perm=[0, 2, 1, 3])
    if body.has(_TOKENS):
        order = body.op("Cast", body.reshape(f"i{_TOKENS}", [-1]), to=_INT64)
        zero, one = (body.with_axes("Squeeze", body.ints([n]), [0], since=13) for n in (0, 1))
        places = body.op("Range", zero, body.op("Size", order), one)
        inverse = body.op("ScatterElements", order, order, places)
        y = _reshape(body, y, [-1], body.op("Shape", order), [heads * values])
        y = body.op("Gather", y, inverse, axis=1)
    leading = body.slice(body.op("Shape", "i0"), 0, -1, 0)
    return [body.store(_reshape(body, y, leading, [heads * values]))]


def _reshape(body: Body, x: str, *parts: str | list[int]) -> str:
    sizes = (part if isinstance(part, str) else body.ints(part) for part in parts)
    return body.op("Reshape", x, body.op("Concat", *sizes, axis=0))


def _heads(body: Body, index: int, size: int) -> str:
    """An operand as [sequences, tokens, heads, size]."""
    heads, start, step = (
        body.attrs["heads"],
        body.attrs["starts"][index],
        body.attrs["steps"][index],
    )
    channels = [start + head * step + i for head in range(heads) for i in range(size)]
    x = body.op("Gather", body.load(index), body.ints(channels), axis=-1)
    positions = body.op("ReduceProd", body.slice(body.op("Shape", x), 1, -1, 0))
    x = _reshape(body, x, [-1], positions, [heads, size])
    if not body.has(_TOKENS):
        return x
    length = body.slice(body.op("Shape", f"i{_TOKENS}"), 1, 2, 0)
    return _reshape(body, body.op("Gather", x, f"i{_TOKENS}", axis=1), [-1], length, [heads, size])


def _add_repeated(body: Body, scores: str, term: str) -> str:
    """Add a term whose first axis repeats along the sequences, and is empty only if they are."""
    shape, period = body.op("Shape", scores), body.slice(body.op("Shape", term), 0, 1, 0)
    is_empty = body.op("Cast", body.op("Equal", period, body.ints([0])), to=_INT64)
    runs = _reshape(
        body, scores, [-1], body.op("Add", period, is_empty), body.slice(shape, 1, 4, 0)
    )
    return body.op("Reshape", body.op("Add", runs, term), shape)
