"""Builds the sample models: `python sample_models/generate.py [FOLDER]`.

They are small, untrained versions of four common architectures, spelled as PyTorch's exporter
spells them. Weights, biases and BatchNorm statistics are seeded and random, since default values
would hide a folding fault. Batch and image size are symbolic; sizes must be multiples of 16.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

INPUT = "image"


class Network:
    """Appends named nodes to a graph, and remembers each tensor's channel count."""

    def __init__(self, name: str, seed: int) -> None:
        self.name = name
        self.random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.channels = {INPUT: 3}

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, op_type: str, *inputs: str, channels: int = 0, **attributes: Any) -> str:
        name = f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        self.channels[f"{name}_out"] = channels or self.channels[inputs[0]]
        return f"{name}_out"

    def weight(self, shape: Sequence[int], fan_in: int, gain: float = 1.0) -> str:
        return self.constant(self.random.normal(0, gain / np.sqrt(fan_in), shape))

    def bias(self, channels: int) -> str:
        return self.constant(self.random.normal(0, 0.2, channels))

    def conv(
        self, x: str, channels: int, size: int, stride: int = 1, group: int = 1, bias: bool = False
    ) -> str:
        depth = self.channels[x] // group
        inputs = [x, self.weight((channels, depth, size, size), depth * size * size, gain=1.2)]
        if bias:
            inputs.append(self.bias(channels))
        geometry = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.op("Conv", *inputs, channels=channels, group=group, **geometry)

    def norm(self, x: str, gain: float = 1.0) -> str:
        channels = self.channels[x]
        scale = self.constant(gain * self.random.uniform(0.7, 1.3, channels))
        variance = self.constant(self.random.uniform(0.6, 1.4, channels))
        shift, mean = self.bias(channels), self.bias(channels)
        return self.op("BatchNormalization", x, scale, shift, mean, variance)

    def activate(self, x: str, activation: str | None) -> str:
        if activation == "Silu":
            return self.op("Mul", x, self.op("Sigmoid", x))
        return self.op(activation, x) if activation else x

    def block(
        self,
        x: str,
        channels: int,
        size: int,
        activation: str | None,
        stride: int = 1,
        group: int = 1,
        gain: float = 1.0,
    ) -> str:
        """Conv, BatchNorm and an activation."""
        x = self.conv(x, channels, size, stride, group)
        return self.activate(self.norm(x, gain), activation)

    def max_pool(self, x: str, size: int, stride: int, pad: int) -> str:
        return self.op("MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad] * 4)

    def concat(self, *parts: str) -> str:
        return self.op("Concat", *parts, axis=1, channels=sum(self.channels[x] for x in parts))

    def halves(self, x: str) -> list[str]:
        name, half = f"split_{len(self.nodes)}", self.channels[x] // 2
        outputs = [f"{name}_first", f"{name}_second"]
        sizes = self.constant([half, half], np.int64)
        self.nodes.append(helper.make_node("Split", [x, sizes], outputs, name, axis=1))
        self.channels.update(dict.fromkeys(outputs, half))
        return outputs

    def classify(self, x: str, classes: int) -> str:
        features = self.op("Flatten", self.op("GlobalAveragePool", x))
        weight = self.weight((classes, self.channels[x]), self.channels[x])
        return self.op("Gemm", features, weight, self.bias(classes), transB=1, channels=classes)

    def finish(self, **outputs: tuple[str, Sequence[int | str]]) -> onnx.ModelProto:
        """Each keyword names a graph output, and gives its tensor and its shape."""
        public = {tensor: name for name, (tensor, _) in outputs.items()}
        for node in self.nodes:
            node.output[:] = [public.get(name, name) for name in node.output]
        graph = helper.make_graph(
            self.nodes,
            self.name,
            [_declare(INPUT, ["batch", 3, "height", "width"])],
            [_declare(name, shape) for name, (_, shape) in outputs.items()],
            self.weights,
        )
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def _declare(name: str, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def resnet() -> onnx.ModelProto:
    """A 7x7 stem, bottlenecks with and without a projection, and a classifier."""
    net = Network("resnet", seed=1)
    x = net.max_pool(net.block(INPUT, 64, 7, "Relu", stride=2), 3, 2, 1)
    for width, channels, stride in [(32, 128, 1), (32, 128, 1), (64, 256, 2), (64, 256, 1)]:
        y = net.block(x, width, 1, "Relu")
        y = net.block(y, width, 3, "Relu", stride)
        y = net.block(y, channels, 1, None, gain=0.5)
        if net.channels[x] != channels:
            x = net.block(x, channels, 1, None, stride, gain=0.7)
        x = net.op("Relu", net.op("Add", y, x))
    return net.finish(logits=(net.classify(x, 10), ["batch", 10]))


def mobilenet() -> onnx.ModelProto:
    """Inverted residuals with depthwise convs, squeeze-excite gates and HardSwish."""
    net = Network("mobilenet", seed=2)
    x = net.block(INPUT, 16, 3, "HardSwish", stride=2)
    for expanded, channels, size, stride, squeezed, activation in [
        (64, 24, 3, 2, 0, "Relu"),
        (72, 24, 3, 1, 0, "Relu"),
        (72, 40, 5, 2, 18, "HardSwish"),
        (120, 40, 5, 1, 32, "HardSwish"),
        (240, 80, 3, 2, 0, "HardSwish"),
    ]:
        y = net.block(x, expanded, 1, activation)
        y = net.block(y, expanded, size, activation, stride, group=expanded)
        if squeezed:
            gate = net.conv(net.op("GlobalAveragePool", y), squeezed, 1, bias=True)
            gate = net.conv(net.op("Relu", gate), expanded, 1, bias=True)
            y = net.op("Mul", net.op("HardSigmoid", gate, alpha=1 / 6), y)
        y = net.block(y, channels, 1, None, gain=1.5 if squeezed else 1.0)
        x = net.op("Add", y, x) if stride == 1 else y
    x = net.block(x, 320, 1, "HardSwish")
    return net.finish(logits=(net.classify(x, 10), ["batch", 10]))


def yolo() -> onnx.ModelProto:
    """Split-and-concat stages with SiLU, a pooling pyramid, an upsampling neck and two heads."""
    net = Network("yolo", seed=3)

    def stage(x: str, channels: int) -> str:
        kept, worked = net.halves(net.block(x, channels, 1, "Silu"))
        y = net.block(net.block(worked, channels // 2, 3, "Silu"), channels // 2, 3, "Silu")
        return net.block(net.concat(kept, worked, net.op("Add", worked, y)), channels, 1, "Silu")

    x = net.block(INPUT, 16, 3, "Silu", stride=2, gain=1.5)
    x = net.block(x, 32, 3, "Silu", stride=2, gain=1.5)
    fine = stage(net.block(x, 64, 3, "Silu", stride=2, gain=1.5), 64)
    pyramid = [net.block(stage(net.block(fine, 128, 3, "Silu", stride=2), 128), 64, 1, "Silu")]
    for _ in range(3):
        pyramid.append(net.max_pool(pyramid[-1], 5, 1, 2))
    coarse = net.block(net.concat(*pyramid), 128, 1, "Silu")
    rule: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    enlarged = net.op("Resize", coarse, "", net.constant([1, 1, 2, 2]), mode="nearest", **rule)
    fine = stage(net.concat(enlarged, fine), 64)
    return net.finish(
        fine=(net.conv(fine, 18, 1, bias=True), ["batch", 18, "height/8", "width/8"]),
        coarse=(net.conv(coarse, 18, 1, bias=True), ["batch", 18, "height/16", "width/16"]),
    )


def unet() -> onnx.ModelProto:
    """Two levels of pooling, skip connections, and transposed convs on the way up."""
    net = Network("unet", seed=4)

    def double(x: str, channels: int) -> str:
        return net.block(net.block(x, channels, 3, "Relu"), channels, 3, "Relu")

    x, skips = INPUT, []
    for channels in (16, 32):
        skips.append(double(x, channels))
        x = net.max_pool(skips[-1], 2, 2, 0)
    x = double(x, 64)
    for skip in reversed(skips):
        channels = net.channels[skip]
        weight = net.weight((net.channels[x], channels, 2, 2), net.channels[x])
        geometry = {"kernel_shape": [2, 2], "strides": [2, 2]}
        x = net.op("ConvTranspose", x, weight, net.bias(channels), channels=channels, **geometry)
        x = double(net.concat(skip, x), channels)
    mask = net.op("Sigmoid", net.conv(x, 1, 1, bias=True))
    return net.finish(mask=(mask, ["batch", 1, "height", "width"]))


BUILDERS: dict[str, Callable[[], onnx.ModelProto]] = {
    "resnet": resnet,
    "mobilenet": mobilenet,
    "yolo": yolo,
    "unet": unet,
}


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    folder.mkdir(parents=True, exist_ok=True)
    for name, build in BUILDERS.items():
        onnx.save(build(), folder / f"{name}.onnx")
        print(folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
