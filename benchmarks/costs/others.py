"""The stages of networks for detection, segmentation, generation, video and sound."""

from functools import partial

from benchmarks.costs.builder import (
    GELU,
    HARD_SIGMOID,
    HARD_SWISH,
    RELU,
    SIGMOID,
    SILU,
    Network,
    Tensor,
)
from benchmarks.costs.classifiers import bottlenecks


def yolov8(net: Network, base: int = 16) -> None:
    net.pads = False
    conv = partial(net.conv, activation=SILU)

    def cross_stage(x: Tensor, width: int, depth: int = 1, adds: bool = False) -> Tensor:
        half = width // 2
        whole = (2 + depth) * half
        y = Tensor(conv(x, width, output_gap=whole - width).size, half, whole - half)
        for _ in range(depth):
            conv(conv(y, half, 3), half, 3, add=y if adds else None, output_gap=y.gap)
        return conv(Tensor(x.size, whole), width)

    x, levels = conv(net.input(3, float32=True), base, 3, 2), []
    for depth in (1, 2, 2, 1):
        x = cross_stage(conv(x, 2 * x.channels, 3, 2), 2 * x.channels, depth, adds=True)
        levels.append(x)
    conv(x, 8 * base, output_gap=24 * base)
    top = conv(Tensor(x.size, 32 * base), 16 * base)
    middle = cross_stage(Tensor(levels[2].size, 24 * base), 8 * base)
    heads = [cross_stage(Tensor(levels[1].size, 12 * base), 4 * base)]
    for other in (middle, top):
        y = conv(heads[-1], heads[-1].channels, 3, 2, output_gap=other.channels)
        heads.append(cross_stage(Tensor(y.size, y.channels + y.gap), other.channels))
    for x in heads:
        for width, results in ((64, 64), (max(80, 4 * base), 80)):
            net.conv(conv(conv(x, width, 3), width, 3), results, output_gap=144 - results)


def yolov4_tiny(net: Network) -> None:
    conv = partial(net.conv, activation="Mish")
    x = conv(conv(net.input(3, float32=True), 32, 6, 2), 64, 3, 2)
    for width in (64, 128, 256):
        half = width // 2
        y = Tensor(conv(x, width, 3, output_gap=width).size, half, 3 * half)
        conv(conv(y, half, 3, output_gap=half), half, 3, output_gap=half)
        conv(Tensor(x.size, width), width, output_gap=width)
        x = Tensor(x.size, 2 * width).scaled(0.5)
    x = conv(conv(x, 512, 3), 256)
    net.conv(conv(x, 512, 3), 255, exact=True)
    net.conv(conv(Tensor(conv(x, 128).scaled(2).size, 384), 256, 3), 255, exact=True)


def text_detector(net: Network) -> None:
    """A light backbone with a scale and shift after each activation, and a DB head."""
    x, levels = net.conv(net.input(3, float32=True), 16, 3, 2), []
    stages = ((32, 3, 1), (48, 3, 2), (96, 3, 2), (192, 5, 5), (384, 5, 4))
    for stage, (width, kernel, depth) in enumerate(stages):
        for block in range(depth):
            if stage and not block:
                y = net.depthwise(x, 5 if width == 384 else 3, 2)
            else:
                y = net.depthwise(x, kernel, 1, HARD_SWISH, affine=1)
            x = net.conv(y, width, 1, 1, HARD_SWISH, affine=1)
        levels.append(x)
    for x, thin in zip(levels[1:], (12, 18, 42, 360), strict=True):
        y = net.conv(net.conv(x, thin), 96)
        for z in (y, net.conv(y, 24, 3)):
            net.conv(
                net.conv(z.flat(), z.channels // 4, 1, 1, RELU), z.channels, 1, 1, HARD_SIGMOID
            )
    x = net.conv(Tensor(levels[1].size, 128), 24, 3, 1, RELU)
    x = net.conv(x, 24, 2, 2, RELU, transposed=1)
    net.conv(x, 1, 2, 2, SIGMOID, transposed=1, exact=True)


def retinanet(net: Network) -> None:
    """The pyramid and its heads, without the backbone."""
    for level, channels in enumerate((512, 1024, 2048, 0, 0)):
        x = Tensor(net.size, channels or 256).scaled(1 / (8 << level))
        if channels:
            x = net.conv(net.conv(x, 256, add=x if level < 2 else None), 256, 3)
        for results in (36, 180):
            for _ in range(4):
                net.conv(x, 256, 3, 1, RELU)
            net.conv(x, results, 3, exact=True)


def deeplab(net: Network) -> None:
    x = bottlenecks(net, 64, dilated=True)
    for kernel, dilation in ((1, 1), (3, 12), (3, 24), (3, 36)):
        net.conv(x, 256, kernel, 1, RELU, dilation=dilation, output_gap=1024)
    x = net.conv(net.conv(Tensor(x.size, 1280), 256, 1, 1, RELU), 256, 3, 1, RELU)
    net.conv(x, 21, exact=True)


def hrnet(net: Network) -> None:
    x = net.conv(net.conv(net.input(3), 64, 3, 2, RELU), 64, 3, 2, RELU)
    branches = [net.conv(x, 18, 3, 1, RELU)]
    for width in (36, 72, 144):
        branches.append(net.conv(branches[-1], width, 3, 2, RELU))
    for index, x in enumerate(branches):
        for _ in range(16):
            net.conv(net.conv(x, x.channels, 3, 1, RELU), x.channels, 3, add=x, activation2=RELU)
        for finer in branches[:index]:
            net.conv(x, finer.channels)
    net.conv(branches[0], 17, exact=True)


def lite_segmenter(net: Network) -> None:
    """Depthwise layers with dilations, multipliers and large windows."""
    x = net.conv(net.input(3), 16, 3, 2, RELU)
    for width, kernel in ((32, 3), (64, 5), (128, 7)):
        y = net.conv(x, 4 * x.channels, kernel, 2, groups=x.channels)
        x = net.conv(y, width, 1, 1, RELU)
        for window, dilation in ((3, 2), (3, 4), (5, 2), (kernel + 2, 1), ((1, 11), 1)):
            net.conv(net.depthwise(x, window, 1, RELU, dilation=dilation), width, add=x)
    net.conv(x, 19, exact=True)


def unet(net: Network, widths: tuple[int, ...] = (32, 64, 128, 256, 512), inputs: int = 3) -> None:
    x, skips = net.input(inputs), []
    for width in widths:
        y = net.conv(x.scaled(0.5) if skips else x, width, 3, 1, RELU)
        x = net.conv(y, width, 3, 1, RELU, output_gap=width * (width < widths[-1]))
        skips.append(x)
    for skip in skips[-2::-1]:
        width = skip.channels
        net.conv(x, width, 2, 2, transposed=1, output_gap=width)
        x = net.conv(net.conv(Tensor(skip.size, 2 * width), width, 3, 1, RELU), width, 3, 1, RELU)
    net.conv(x, 2, exact=True)


def vae_decoder(net: Network) -> None:
    x = net.conv(net.conv(net.input(4), 4), 512, 3)
    for width in (512, 512, 256, 128):
        for _ in range(3):
            y = net.conv(x, width, 3)
            if x.channels == width:
                x = net.conv(y, width, 3, add=x)
            else:
                x = net.with_shortcut(y, width, 3, x, 1)
        x = net.conv(x.scaled(2), width, 3) if width > 128 else x
    net.conv(x, 3, 3, exact=True)


def esrgan(net: Network) -> None:
    leaky = "LeakyRelu:0.2"
    x = net.conv(net.input(3), 64, 3)
    for _ in range(69):
        for channels in range(64, 192, 32):
            net.conv(Tensor(x.size, channels, 192 - channels), 32, 3, 1, leaky, output_gap=160)
        net.conv(Tensor(x.size, 192), 64, 3, add=Tensor(x.size, 64, 128), output_gap=128)
    for _ in range(2):
        x = net.conv(x.scaled(2), 64, 3, 1, leaky)
    net.conv(x, 3, 3, exact=True)


def style_transfer(net: Network) -> None:
    x = net.conv(net.conv(net.conv(net.input(3), 32, 7), 64, 3, 2), 128, 3, 2)
    for _ in range(10):
        net.conv(x, 128, 3)
    for width in (64, 32):
        x = net.conv(x, width, 4, 2, transposed=1)
    net.conv(x, 3, 7, 1, "Tanh", exact=True)


def r3d18(net: Network) -> None:
    x = net.conv(net.input(3), 64, (3, 7, 7), (1, 2, 2), RELU)
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // x.channels
        y = net.conv(x, width, 3, stride, RELU)
        side = net.conv(x, width, 1, stride) if stride > 1 else x
        x = net.conv(y, width, 3, add=side, activation2=RELU)
    net.conv(x.flat(), 400)


def x3d(net: Network) -> None:
    x = net.conv(net.input(3), 24, (1, 3, 3), (1, 2, 2))
    x = net.depthwise(x, (5, 1, 1), 1, RELU)
    for width in (24, 48, 96, 192):
        for stride in (2, 1, 1):
            y = net.depthwise(net.conv(x, width * 9 // 4, 1, 1, RELU), 3, (1, stride, stride), SILU)
            side = net.conv(x, width, 1, (1, 2, 2)) if stride > 1 else x
            x = net.conv(y, width, add=side, activation2=RELU)


def hifigan(net: Network) -> None:
    leaky = "LeakyRelu:0.1"
    x = net.conv(net.input(80), 512, 7, 1, leaky)
    for rate in (8, 8, 2, 2):
        x = net.conv(x, x.channels // 2, 2 * rate, rate, pad=rate // 2, transposed=1)
        for kernel, dilation in ((3, 1), (7, 3), (11, 5)):
            y = x.read(input_activation=leaky)
            y = net.conv(y, x.channels, kernel, 1, leaky, dilation=dilation)
            net.conv(y, x.channels, kernel, add=x)
    net.conv(x, 1, 7, 1, "Tanh", exact=True)


def wav2vec2(net: Network) -> None:
    x = net.input(1)
    for kernel, stride in ((10, 5), *[(3, 2)] * 4, (2, 2), (2, 2)):
        x = net.conv(x, 512, kernel, stride, GELU, pad=0)
    net.conv(net.conv(x, 768), 768, 128, 1, GELU, pad=64, groups=16)


def conformer(net: Network) -> None:
    """The convolution modules of two sizes of speech model."""
    for width, kernel in ((176, 15), (512, 31)):
        x = net.conv(net.conv(net.input(80), width, 3, 2, RELU), width, 3, 2, RELU)
        for _ in range(8):
            net.conv(x, 2 * width)
            net.conv(net.depthwise(x, kernel, 1, SILU), width, add=x)
            net.conv(net.conv(x, 4 * width, 1, 1, SILU), width, add=x)
