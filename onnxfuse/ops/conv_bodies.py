"""The bodies of the ops with weights or an epilogue."""

import math

from onnxfuse.ops import schema
from onnxfuse.ops.body import EXPAND_W, Body
from onnxfuse.ops.norm_bodies import apply_norm, make_norm
from onnxfuse.ops.schema import Input


def _own_bias(body: Body, index: int = Input.B) -> list[str]:
    """The bias, where the convolution adds it itself, which ONNX Runtime does sooner."""
    return [body.load(index)] if body.half and body.has(index) else []


def _biased(body: Body, y: str) -> str:
    """A convolution's result, channels last and with its bias."""
    y = body.channels_last(y)
    return y if body.half else body.apply("Add", y, Input.B)


def shortcut_product(body: Body, x: int, weight: int) -> str:
    operands = (body.channels_first(body.load(index)) for index in (x, weight))
    product = body.op("Conv", *operands, strides=body.attrs.get("shortcut_strides"))
    return body.channels_last(product)


def _epilogue(body: Body, x: str) -> list[str]:
    """The steps after the bias."""
    x = body.activate(x, "activation")
    if body.has(Input.Z):
        z = body.activate(body.load(Input.Z), "residual_activation")
        x = body.op(body.attrs.get("residual", "Add"), x, z)
    if body.has(Input.SHORTCUT):
        x = body.op("Add", x, shortcut_product(body, Input.SHORTCUT, Input.SHORTCUT_W))
    x = body.activate(x, "activation2")
    x = body.apply("Add", body.apply("Mul", x, Input.SCALE), Input.SHIFT)
    window = {name: body.attrs.get(f"pool_{name}") for name in schema.POOL_WINDOW}
    if window["kernel_shape"]:
        x = body.channels_last(body.op("MaxPool", body.channels_first(x), **window))
    return _outputs(body, x)


def _outputs(body: Body, y: str) -> list[str]:
    channels = body.call.widths[1] if body.call.widths else 0
    if "kept_filters" in body.attrs:
        channels = body.attrs["kept_filters"]
        y = body.slice(y, 0, channels, body.call.rank - 1)
    if factors := body.attrs.get("shuffle"):
        channels //= math.prod(factors)
        y = _shuffle(body, y, factors, channels)
    if body.attrs.get("output_layout") == "channels_first":
        y = body.channels_first(y)
    if body.call.output_type != body.call.type:  # A kernel may round here, and so overflow.
        y = body.round(y)
    outputs = [body.place(body.quantize(y), channels)]
    if "norm_group_channels" in body.attrs:
        outputs.append(make_norm(body, body.round(y), channels, "norm_", Input.NORM_SCALE))
    return outputs


def _shuffle(body: Body, y: str, factors: list[int], channels: int) -> str:
    """[N, sizes..., factors..., channels] becomes [N, size * factor..., channels]."""
    count = len(factors)
    sizes = body.op("Mul", body.slice(body.op("Shape", y), 1, count + 1, 0), body.ints(factors))
    shape = body.op("Concat", body.ints([0]), sizes, body.ints([channels]), axis=0)
    y = body.reshape(y, [*[0] * (count + 1), *factors, channels])
    pairs = (axis + offset for axis in range(1, count + 1) for offset in (0, count))
    return body.op("Reshape", body.op("Transpose", y, perm=[0, *pairs, 2 * count + 1]), shape)


def _conv_input(body: Body) -> str:
    """X' of docs/ops.md, channels first."""
    x = body.load(Input.X)
    if body.call.input_types[Input.X] != body.call.type:
        x = body.round(x)
    channels_first = body.attrs.get("input_layout") == "channels_first"
    prologue = (*schema.INPUT_VECTORS, Input.INPUT_NORM, Input.INPUT_GATE)
    if not any(map(body.has, prologue)) and "input_activation" not in body.attrs:
        return x if channels_first else body.channels_first(x)
    x = apply_norm(body, body.channels_last(x) if channels_first else x)
    x = body.affine(x, Input.INPUT_SCALE, Input.INPUT_SHIFT)
    x = body.apply("Mul", body.activate(x, "input_activation"), Input.INPUT_GATE)
    return body.channels_first(body.round(x))


def _convolve(body: Body, op: str, weight: str) -> str:
    x, count = _conv_input(body), body.call.rank - 2
    if body.call.pad_mode == "zeros":
        return body.windowed(op, x, weight, *_own_bias(body))
    pads = body.attrs.get("pads", [0, 0] * count)
    if op == "Conv":
        margins, pads = pads, [0, 0] * count
    else:
        # The input gains every pixel that a tap can reach, and the output loses what they add.
        strides, dilations = (body.attrs.get(key, [1] * count) for key in ("strides", "dilations"))
        extra, kernel = body.attrs.get("output_padding", [0] * count), body.call.operand_shape[1:]
        margins = [((kernel[i] - 1) * dilations[i] + extra[i]) // strides[i] for i in range(count)]
        margins *= 2
        pads = [pad + margins[i] * strides[i % count] for i, pad in enumerate(pads)]
    x = body.pad(x, [0, 0, *margins[:count], 0, 0, *margins[count:]], body.call.pad_mode)
    return body.windowed(op, x, weight, *_own_bias(body), pads=pads)


def fused_conv(body: Body) -> list[str]:
    y = _convolve(body, "Conv", body.channels_first(body.load(Input.W)))
    return _epilogue(body, _biased(body, y))


def fused_conv_transpose(body: Body) -> list[str]:
    # ConvTranspose takes [C, K / group, kernel...], and W is [K, kernel..., C / group].
    weight, last = body.load(Input.W), body.call.rank - 1
    group = body.attrs.get("group", 1)
    if group == 1:
        weight = body.op("Transpose", weight, perm=[last, *range(last)])
    else:
        shape = body.op("Shape", weight)
        split = body.op("Concat", body.ints([group, -1]), body.slice(shape, 1, last + 1, 0), axis=0)
        weight = body.op("Reshape", weight, split)
        weight = body.op("Transpose", weight, perm=[0, last + 1, *range(1, last + 1)])
        tail = body.slice(body.op("Shape", weight), 2, last + 2, 0)
        weight = body.op("Reshape", weight, body.op("Concat", body.ints([-1]), tail, axis=0))
    y = _convolve(body, "ConvTranspose", weight)
    return _epilogue(body, _biased(body, y))


def fused_gemm(body: Body) -> list[str]:
    return _epilogue(body, body.apply("Add", body.dense(body.load(Input.X), Input.W), Input.B))


def mobile_conv(body: Body) -> list[str]:
    def layer(x: str, name: str) -> str:
        index = schema.MOBILE_LAYERS[name]
        if body.half:  # A MatMul would keep ONNX Runtime from cancelling the Transposes.
            unit = body.with_axes("Unsqueeze", body.load(index), range(2, body.call.rank), since=13)
            y = body.op("Conv", body.channels_first(x), unit, *_own_bias(body, index + 1))
            y = body.channels_last(y)
        else:
            y = body.apply("Add", body.dense(x, index), index + 1)
        return body.activate(y, f"{name}_activation")

    x = body.load(Input.X)
    if body.has(EXPAND_W):
        x = body.round(layer(x, "expand"))
    x, weight = body.channels_first(x), body.channels_first(body.load(Input.W))
    y = body.windowed("Conv", x, weight, *_own_bias(body))
    y = body.activate(_biased(body, y), "activation")
    if not body.has(schema.MOBILE_LAYERS["squeeze"]):
        return [body.store(y)]
    mean = body.channels_last(body.op("GlobalAveragePool", body.channels_first(y)))
    hidden = body.round(layer(body.round(mean), "squeeze"))
    return [body.store(y), body.store(layer(hidden, "excite"))]


def pointwise(body: Body) -> list[str]:
    x = body.apply("Mul", apply_norm(body, body.load(Input.X)), Input.INPUT_GATE)
    return _epilogue(body, body.affine(x, Input.W, Input.B))
