"""The stages of image classifiers."""

from functools import partial

from benchmarks.costs.builder import (
    GELU,
    HARD_SIGMOID,
    HARD_SWISH,
    RELU,
    RELU6,
    SIGMOID,
    SILU,
    Network,
    Tensor,
)


def resnet18(net: Network) -> None:
    x = net.pooled_stem(net.input(3), 64)
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // x.channels
        y = net.conv(x, width, 3, stride, RELU)
        if stride > 1:
            x = net.with_shortcut(y, width, 3, x, stride, activation2=RELU)
        else:
            x = net.conv(y, width, 3, add=x, activation2=RELU)
    net.classifier(x)


def bottlenecks(net: Network, width: int, groups: int = 1, dilated: bool = False) -> Tensor:
    x = net.pooled_stem(net.input(3), 64)
    for stage, depth in enumerate((3, 4, 6, 3)):
        inner, outer = width << stage, 256 << stage
        dilation = 1 << max(stage - 1, 0) if dilated else 1
        for block in range(depth):
            stride = 2 if stage and not block and dilation == 1 else 1
            if groups > 1 and inner <= 8 * groups and x.channels <= inner and net.is_half:
                y = net.mobile(x, inner, 3, stride, RELU, groups=groups)
            else:
                y = net.conv(x, inner, 1, 1, RELU)
                y = net.conv(y, inner, 3, stride, RELU, groups=groups, dilation=dilation)
            if block:
                x = net.conv(y, outer, add=x, activation2=RELU)
            else:
                x = net.with_shortcut(y, outer, 1, x, stride, activation2=RELU)
    return x


def resnet50(net: Network) -> None:
    net.classifier(bottlenecks(net, 64))


def resnext50(net: Network) -> None:
    net.classifier(bottlenecks(net, 128, 32))


def resnet_v2(net: Network) -> None:
    """Pre-activation bottlenecks behind a deep stem."""
    x = net.conv(net.input(3, float32=True), 32, 3, 2, RELU)
    x = net.conv(net.conv(x, 32, 3, 1, RELU), 64, 3).scaled(0.5)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            y = x.read(input_affine=1, input_activation=RELU) if block else x
            y = net.conv(net.conv(y, 64 << stage, 1, 1, RELU), 64 << stage, 3, stride, RELU)
            if block:
                x = net.conv(y, 256 << stage, add=x)
            else:
                x = net.with_shortcut(y, 256 << stage, 1, x, stride)
    net.classifier(x)


def cspdarknet53(net: Network) -> None:
    conv = partial(net.conv, activation="LeakyRelu:0.01")
    x = conv(net.input(3), 32, 3)
    for stage, depth in enumerate((1, 2, 8, 8, 4)):
        width = 64 << stage
        half = width // 2 if stage else width
        y = Tensor(conv(conv(x, width, 3, 2), 2 * half).size, half, half)
        for _ in range(depth):
            y = conv(conv(y, width // 2), half, 3, add=y)
        x = conv(Tensor(conv(y, half, output_gap=half).size, 2 * half), width)
    net.classifier(x)


def densenet(net: Network, growth: int = 32, depths: tuple[int, ...] = (6, 12, 24, 16)) -> None:
    net.pads = False
    x = net.pooled_stem(net.input(3), 2 * growth)
    normalized = {"input_affine": 1, "input_activation": RELU}
    for stage, depth in enumerate(depths, 1):
        whole = x.channels + depth * growth
        for channels in range(x.channels, whole, growth):
            y = Tensor(x.size, channels, whole - channels).read(**normalized)
            net.conv(net.conv(y, 4 * growth, 1, 1, RELU), growth, 3, output_gap=whole - growth)
        x = Tensor(x.size, whole)
        if stage < len(depths):
            x = net.conv(x.read(**normalized), whole // 2).scaled(0.5)
    net.classifier(x)


def _inverted_residuals(net: Network, x: Tensor, stages, activation: str, gate=None) -> Tensor:
    """Each stage is an expansion ratio, a width, a depth, a stride and a kernel."""
    real = x.channels
    for ratio, width, depth, first_stride, kernel in stages:
        for stride in (first_stride, *[1] * (depth - 1)):
            hidden = (max(1, real // 4), *gate) if gate else None
            y = net.mobile(x, real * ratio * (ratio > 1), kernel, stride, activation, hidden)
            x = net.conv(y, width, add=x if (stride, real) == (1, width) else None)
            real = width
    return x


def _mobile_classifier(net: Network, stages, activation: str, gate=None) -> None:
    x = net.conv(net.input(3), 32, 3, 2, activation)
    x = _inverted_residuals(net, x, stages, activation, gate)
    net.classifier(net.conv(x, 1280, 1, 1, activation))


def mobilenet_v1(net: Network) -> None:
    x = net.conv(net.input(3, float32=True), 24, 3, 2, RELU6)
    for width in (48, 96, 96, 192, 192, 384, 384, 384, 384, 384, 384, 768, 768):
        stride = 2 if 48 < width != x.channels else 1
        x = net.conv(net.depthwise(x, 3, stride, RELU6), width, 1, 1, RELU6)
    net.classifier(x)


def mobilenet_v2(net: Network) -> None:
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    stages += [(6, 160, 3, 2), (6, 320, 1, 1)]
    _mobile_classifier(net, [(*stage, 3) for stage in stages], RELU6)


def mnasnet(net: Network) -> None:
    stages = [(1, 16, 1, 1, 3), (3, 24, 3, 2, 3), (3, 40, 3, 2, 5), (6, 80, 3, 2, 5)]
    stages += [(6, 96, 2, 1, 3), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    _mobile_classifier(net, stages, RELU)


def efficientnet_b0(net: Network) -> None:
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
    stages += [(6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    _mobile_classifier(net, stages, SILU, (SILU, SIGMOID))


def efficientnet_v2(net: Network) -> None:
    x = net.conv(net.input(3, float32=True), 24, 3, 2, SILU)
    for _ in range(2):
        x = net.conv(x, 24, 3, 1, SILU, add=x)
    for width in (48, 64):
        for stride in (2, 1, 1, 1):
            y = net.conv(x, 4 * x.channels, 3, stride, SILU)
            x = net.conv(y, width, add=x if stride == 1 else None)
    stages = [(4, 128, 6, 2, 3), (6, 160, 9, 1, 3), (6, 256, 15, 2, 3)]
    x = _inverted_residuals(net, x, stages, SILU, (SILU, SIGMOID))
    net.classifier(net.conv(x, 1280, 1, 1, SILU))


def mobilenet_v3(net: Network) -> None:
    # The kernel, the expanded width, the gate's width, the result's width and the stride.
    blocks = [(3, 0, 0, 16, 1), (3, 64, 0, 24, 2), (3, 72, 0, 24, 1), (5, 72, 24, 40, 2)]
    blocks += [(5, 120, 32, 40, 1)] * 2 + [(3, 240, 0, 80, 2), (3, 200, 0, 80, 1)]
    blocks += [(3, 184, 0, 80, 1)] * 2 + [(3, 480, 120, 112, 1), (3, 672, 168, 112, 1)]
    blocks += [(5, 672, 168, 160, 2)] + [(5, 960, 240, 160, 1)] * 2
    x = net.conv(net.input(3), 16, 3, 2, HARD_SWISH)
    for index, (kernel, wide, hidden, width, stride) in enumerate(blocks):
        gate = (hidden, RELU, HARD_SIGMOID) if hidden else None
        y = net.mobile(x, wide, kernel, stride, RELU if index < 6 else HARD_SWISH, gate)
        x = net.conv(y, width, add=x if (stride, x.channels) == (1, net.padded(width)) else None)
    x = net.conv(x, 960, 1, 1, HARD_SWISH)
    net.classifier(net.conv(x.flat(), 1280, 1, 1, HARD_SWISH))


def _regnet(net: Network, stages, group: int, gated: bool) -> None:
    net.pads = False
    x = net.conv(net.input(3), 32, 3, 2, RELU)
    for width, depth in stages:
        for stride in (2, *[1] * (depth - 1)):
            y = net.conv(
                net.conv(x, width, 1, 1, RELU), width, 3, stride, RELU, groups=width // group
            )
            if gated:
                hidden = round(x.channels / 4)
                hidden += -hidden % 8 * (hidden > 32)
                net.conv(net.conv(y.flat(), hidden, 1, 1, RELU), width, 1, 1, SIGMOID)
                y = y.read(input_gate=1)
            if stride > 1 and not gated:
                x = net.with_shortcut(y, width, 1, x, stride, activation2=RELU)
            else:
                side = net.conv(x, width, 1, stride) if stride > 1 else x
                x = net.conv(y, width, add=side, activation2=RELU)
    net.classifier(x)


def regnet_y(net: Network) -> None:
    _regnet(net, [(48, 2), (120, 6), (336, 17), (888, 2)], 24, gated=True)


def regnet_x(net: Network) -> None:
    _regnet(net, [(64, 1), (128, 3), (288, 7), (672, 5)], 16, gated=False)


def shufflenet_v2(net: Network) -> None:
    x = net.conv(net.input(3), 24, 3, 2, RELU).scaled(0.5)
    for real, depth in ((58, 4), (116, 8), (232, 4)):
        half = {58: 64, 116: 128, 232: 240}[real]
        last = partial(net.conv, filters=half, activation=RELU, exact=True, output_gap=half)
        last(net.depthwise(x, 3, 2))
        size = last(net.mobile(x, real, 3, 2, RELU, linear=True)).size
        for _ in range(depth - 1):
            last(net.mobile(Tensor(size, half, half), real, 3, 1, RELU, linear=True))
        x = Tensor(size, 2 * half)
    net.classifier(net.conv(x, 1024, 1, 1, RELU))


def xception(net: Network) -> None:
    x = net.conv(net.conv(net.input(3), 32, 3, 2, RELU, pad=0), 64, 3, 1, RELU, pad=0)
    for width, stride in ((128, 2), (256, 2), (728, 2), *[(728, 1)] * 8, (1024, 2)):
        y = net.depthwise(x.read(input_activation=RELU) if width > 128 else x, 3)
        for _ in range(3 - stride):
            y = net.mobile(y, min(width, 728), 3, 1, RELU, linear=True)
        y = net.conv(y, width, add=x if stride == 1 else None)
        x = y if stride == 1 else net.conv(x, width, 1, 2, add=y)
    for width in (1536, 2048):
        x = net.conv(net.depthwise(x, 3), width, 1, 1, RELU)
    net.classifier(x)


def vgg11(net: Network) -> None:
    x = net.input(3)
    for widths in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
        for width in widths:
            x = net.conv(x, width, 3, 1, RELU)
        x = x.scaled(0.5)
    x = net.conv(Tensor((1, 1), 512 * 7 * 7), 4096, 1, 1, RELU)
    net.classifier(net.conv(x, 4096, 1, 1, RELU))


def inception_v3(net: Network) -> None:
    net.pads = False
    conv = partial(net.conv, activation=RELU)

    def mixed(x: Tensor, *branches, passed: int = 0) -> Tensor:
        """Each branch lists its layers' filters and kernels. With `passed`, it ends at stride 2."""
        whole = sum(branch[-1][0] for branch in branches) + passed
        for *inner, (filters, kernel) in branches:
            y = x
            for layer in inner:
                y = conv(y, *layer)
            window = {"stride": 2, "pad": 0} if passed else {}
            y = conv(y, filters, kernel, output_gap=whole - filters, **window)
        return Tensor(y.size, whole)

    x = conv(conv(conv(net.input(3), 32, 3, 2, pad=0), 32, 3, pad=0), 64, 3)
    x = conv(conv(x.scaled(0.5), 80), 192, 3, pad=0).scaled(0.5)
    for pooled in (32, 64, 64):
        x = mixed(x, [(64, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)], [(pooled, 1)])
    x = mixed(x, [(384, 3)], [(64, 1), (96, 3), (96, 3)], passed=x.channels)
    row, column = (1, 7), (7, 1)
    for n in (128, 160, 160, 192):
        twice = [(n, 1), (n, column), (n, row), (n, column), (192, row)]
        x = mixed(x, [(192, 1)], [(n, 1), (n, row), (192, column)], twice, [(192, 1)])
    long = [(192, 1), (192, row), (192, column), (192, 3)]
    x = mixed(x, [(192, 1), (320, 3)], long, passed=x.channels)
    for _ in range(2):
        for y in (conv(x, 384), conv(conv(x, 448), 384, 3)):
            for kernel in ((1, 3), (3, 1)):
                conv(y, 384, kernel, output_gap=2048 - 384)
        for filters in (320, 192):
            conv(x, filters, output_gap=2048 - filters)
        x = Tensor(x.size, 2048)
    net.classifier(x)


def convnext(net: Network) -> None:
    x = net.input(3)
    for stage, depth in enumerate((3, 3, 9, 3)):
        patch = 2 if stage else 4
        x = net.conv(x, 96 << stage, patch, patch, pad=0)
        for _ in range(depth):
            y = net.conv(net.depthwise(x, 7), 4 * x.channels, 1, 1, GELU)
            x = net.conv(y, x.channels, add=x)
    net.classifier(x)


def squeezenet(net: Network) -> None:
    x = net.conv(net.input(3, float32=True), 64, 3, 2, RELU, pad=0)
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = x.scaled(0.5)
        for width in widths:
            y = net.conv(x, width, 1, 1, RELU)
            for kernel in (1, 3):
                net.conv(y, 4 * width, kernel, 1, RELU, output_gap=4 * width)
            x = Tensor(x.size, 8 * width)
    net.conv(x, 1000, 1, 1, RELU, exact=True)


def iresnet(net: Network) -> None:
    """A face recognizer: PRelu, and a scale and shift ahead of each block."""
    x = net.conv(net.input(3, float32=True), 64, 3, 1, "PRelu")
    for width in (64, 128, 256, 512):
        for stride in (2, 1, 1):
            y = net.conv(x.read(input_affine=1), width, 3, 1, "PRelu")
            side = net.conv(x, width, 1, 2) if stride > 1 else x
            x = net.conv(y, width, 3, stride, add=side)
    net.conv(Tensor((1, 1), 512 * x.size[0] * x.size[1]), 512)
