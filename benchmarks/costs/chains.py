"""The chains of dense convolutions in some networks' stages, for `--chains`."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.costs.builder import GELU, RELU, SILU, Network, Tensor, layer_of
from benchmarks.costs.layers import Layer, Workload
from benchmarks.costs.quantized import in_int8, with_summed

# A chain's links are the fields of their problems.
Chain = list[dict[str, object]]


def _bottlenecks(net: Network, base: int = 64, has_head: bool = True) -> Iterator[Chain]:
    for stage in range(3):
        inner, outer = base << stage, 256 << stage
        y = Tensor(net.size, inner).scaled(1 / (4 << stage))
        for stride, following in ((2 if stage else 1, inner), (0, inner), (0, 2 * inner)):
            x = y.scaled(stride or 1)
            head, _ = net.describe(x, inner, 3, stride or 1, RELU)
            body, z = net.describe(y, outer, add=None if stride else y, activation2=RELU)
            if stride:
                side = Tensor(x.size, outer // 2 if stage else 64)
                body |= net.shortcut(side, z, stride)
            tail, _ = net.describe(z, following, 1, 1, RELU)
            links = [head] * has_head + [body] + [tail] * (following <= 256)
            yield links
            if len(links) == 3:
                yield links[1:]


def _cross_stages(net: Network) -> Iterator[Chain]:
    conv = partial(net.describe, activation="LeakyRelu:0.01")
    for stage in range(4):
        width = 64 << stage
        half, thin = width // 2 if stage else width, width // 2
        x = Tensor(net.size, width // 2).scaled(1 / (1 << stage))
        down, x = conv(x, width, 3, 2)
        spread, _ = conv(x, 2 * half)
        first, y = conv(Tensor(x.size, half, half), thin, offset=-half)
        unit, x = conv(y, half, 3, add=Tensor(x.size, half))
        inner, _ = conv(x, half, output_gap=half)
        outer, _ = conv(Tensor(x.size, 2 * half), width, offset=half)
        yield from ([down, spread, first], [spread, first], [unit, conv(x, thin)[0]])
        yield from ([unit, inner, outer], [inner, outer])


def _yolo(net: Network, base: int = 16) -> Iterator[Chain]:
    conv = partial(net.describe, activation=SILU, exact=True)
    for stage in range(4):
        half = base << stage
        down, x = conv(Tensor(net.size, half).scaled(1 / (2 << stage)), 2 * half, 3, 2)
        yield [down, conv(x, 2 * half, output_gap=half)[0]]
        y = Tensor(x.size, half, 2 * half)
        last, _ = conv(Tensor(x.size, half), half, 3, add=y, output_gap=y.gap)
        yield [last, conv(Tensor(x.size, 3 * half), 2 * half, offset=2 * half)[0]]
        if stage:
            head, y = conv(Tensor(x.size, 80), 80, 3)
            yield [head, net.describe(y, 80, output_gap=64)[0]]


def _perceptrons(net: Network, widths: tuple[int, ...]) -> Iterator[Chain]:
    for stage, width in enumerate(widths):
        x = Tensor(net.size, width).scaled(1 / (4 << stage))
        wide, y = net.describe(x, 4 * width, 1, 1, GELU)
        yield [wide, net.describe(y, width, add=x)[0]]


def _fused_mobile(net: Network) -> Iterator[Chain]:
    for stage, width in enumerate((32, 48, 64)):
        x = Tensor(net.size, width).scaled(1 / (2 << stage))
        wide, y = net.describe(x, 4 * width, 3, 1, SILU)
        yield [wide, net.describe(y, width, add=x)[0]]


def _dense_blocks(net: Network, growth: int = 32) -> Iterator[Chain]:
    for stage, (first, layers) in enumerate(((2, 6), (4, 12), (8, 24), (16, 16))):
        size, whole = Tensor(net.size, 0).scaled(1 / (4 << stage)).size, (first + layers) * growth
        for channels in range((first + 1) * growth, whole, layers // 3 * growth):
            head, _ = net.describe(Tensor(size, 4 * growth), growth, 3, output_gap=whole - growth)
            x = Tensor(size, channels, whole - channels).read(input_affine=1, input_activation=RELU)
            yield [head, net.describe(x, 4 * growth, 1, 1, RELU, offset=channels - growth)[0]]


# Each setting is SIZE:BATCH. The first ones also serve for int8.
_ARCHITECTURES: dict[str, tuple[Callable[[Network], Iterator[Chain]], str]] = {
    "resnet50": (_bottlenecks, "224:1 224:32 224:256 256:8 288:3 160:128"),
    "cspdarknet53": (_cross_stages, "224:32 416:2 224:1 256:8 192:96"),
    "resnext50": (partial(_bottlenecks, base=128, has_head=False), "224:32 224:1 256:8 192:128"),
    "densenet121": (_dense_blocks, "224:32 224:1 256:8 224:128"),
    "densenet_bc": (partial(_dense_blocks, growth=48), "192:24 320:2"),
    "yolov8n": (_yolo, "640:1 640:8 320:48"),
    "yolov8m": (partial(_yolo, base=48), "512:12 640:1"),
    "convnext": (partial(_perceptrons, widths=(96, 192)), "224:8 288:1 256:48"),
    "conformer": (partial(_perceptrons, widths=(32, 64, 160, 256)), "512:4 224:1 320:24"),
    "efficientnet_v2": (_fused_mobile, "384:1 300:16"),
    "resnet_v2": (partial(_bottlenecks, base=48), "320:20 192:2"),
}
_INT8_SETTINGS = {"resnet50": 4, "cspdarknet53": 2, "resnext50": 1, "yolov8n": 2, "resnet_v2": 1}


def _text(links: Chain, int8: bool) -> str:
    """A result is stored where it has a residual, or channels that the next link does not read."""
    texts = []
    for fields, following in zip(links, [*links[1:], {}], strict=True):
        layer = layer_of({name: value for name, value in fields.items() if name != "offset"})
        text = next(in_int8(layer, ranges=True)).problem if int8 else layer.problem
        joins = {"residual", "shortcut"} & fields.keys() and not fields.get("output_gap")
        stored = joins or following.get("input_gap")
        offset = fields.get("offset") if texts else 0
        texts.append(
            text + " stored=1" * bool(following and stored) + f" offset={offset}" * bool(offset)
        )
    return " then ".join(texts)


def workloads(int8: bool = False) -> list[Workload]:
    found = []
    for name, (stages, settings) in _ARCHITECTURES.items():
        for setting in settings.split()[: _INT8_SETTINGS.get(name, 0) if int8 else None]:
            size, batch = map(int, setting.split(":"))
            chains = stages(Network((size, size), batch, "f16"))
            layers = [Layer(_text(links, int8)) for links in chains if len(links) > 1]
            counts = Counter(y for x in layers for y in (with_summed(x) if int8 else [x]))
            precision = "i8" if int8 else "f16"
            found.append(Workload(f"{name} {size}x{size} batch {batch} {precision}", dict(counts)))
    return found
