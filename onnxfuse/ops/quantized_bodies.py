"""The bodies of the ops on bytes. Float32 holds every byte and every product exactly."""

from onnxfuse.ops.body import Body, clip
from onnxfuse.ops.conv_bodies import shortcut_product
from onnxfuse.ops.schema import QuantizedInput


def _bounded(body: Body, x: str, attribute: str) -> str:
    bounds = body.attrs.get(attribute)
    return clip(body, x, min=bounds[0], max=bounds[1]) if bounds else x


def _shortcut_product(body: Body) -> str:
    return shortcut_product(body, QuantizedInput.SHORTCUT, QuantizedInput.SHORTCUT_W)


def _shortcut(body: Body) -> str:
    z = body.apply("Add", _shortcut_product(body), QuantizedInput.SHORTCUT_B)
    return body.quantize(body.apply("Mul", z, QuantizedInput.SHORTCUT_W_SCALE), "residual_grid")


def quantized_conv(body: Body) -> list[str]:
    x = body.channels_first(body.load(QuantizedInput.X))
    weight, count = body.channels_first(body.load(QuantizedInput.W)), body.call.rank - 2
    if value := body.attrs.get("pad_value"):
        pads = body.attrs.get("pads", [0, 0] * count)
        amounts = body.ints([0, 0, *pads[:count], 0, 0, *pads[count:]])
        x = body.op("Pad", x, amounts, body.floats(value))
        y = body.windowed("Conv", x, weight, pads=[0, 0] * count)
    else:
        y = body.windowed("Conv", x, weight)
    y = body.apply("Add", body.channels_last(y), QuantizedInput.B)
    if body.attrs.get("shortcut_summed"):
        y = body.op("Add", y, _shortcut_product(body))
    y = _bounded(body, body.apply("Mul", y, QuantizedInput.W_SCALE), "sum_bounds")
    y = _bounded(body, body.activate(y, "activation"), "activation_bounds")
    if "residual_grid" in body.attrs:
        z = body.load(QuantizedInput.Z) if body.has(QuantizedInput.Z) else _shortcut(body)
        y = body.op("Add", y, body.dequantize(z, "residual_grid"))
    return [body.place(body.quantize(body.activate(y, "activation2")))]


def requantize(body: Body) -> list[str]:
    x = body.dequantize(body.load(0), "input_grid")
    return [body.place(body.quantize(body.activate(x, "activation")))]
