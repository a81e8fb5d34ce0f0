"""The mobile blocks in some networks' stages, for `--mobile`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from benchmarks.costs.builder import (
    HARD_SIGMOID,
    HARD_SWISH,
    RELU,
    RELU6,
    SIGMOID,
    SILU,
    Network,
    Tensor,
    layer_of,
)
from benchmarks.costs.layers import Layer, Workload

# A stage is an expansion ratio, a width, a depth, a stride, a kernel, an activation and a gate.
_Stage = tuple[float, int, int, int, int, str, bool]


def _stages(text: str, activation: str, gated: bool = False) -> list[_Stage]:
    rows = (stage.split(":") for stage in text.split())
    return [(float(ratio), *map(int, rest), activation, gated) for ratio, *rest in rows]


# The stem's width, the stages, and the settings as SIZE:BATCH.
_ARCHITECTURES = {
    "mobilenet_v2": (
        32,
        _stages("1:16:1:1:3 6:24:2:2:3 6:32:3:2:3 6:64:4:2:3 6:96:3:1:3", RELU6)
        + _stages("6:160:3:2:3 6:320:1:1:3", RELU6),
        "224:1 224:32 224:8 224:128 320:3 256:20",
    ),
    "mobilenet_v3": (
        16,
        _stages("1:16:1:1:3 4:24:1:2:3 3:24:1:1:3 3:40:1:2:5", RELU)
        + _stages("6:80:1:2:3 2.5:80:1:1:3 2.3:80:2:1:3", HARD_SWISH)
        + _stages("6:112:2:1:3 6:160:2:2:5", HARD_SWISH, gated=True),
        "224:1 224:32 224:8 224:128 352:2",
    ),
    "efficientnet_lite": (
        32,
        _stages("1:24:1:1:3 6:32:2:2:3 6:48:2:2:5 6:96:2:2:3 6:136:2:1:5 6:232:2:2:5", RELU6),
        "280:1 240:12 160:64",
    ),
    "efficientnet_b0": (
        40,
        _stages("1:40:1:2:3 1:40:1:2:3", SILU)
        + _stages("6:80:2:2:3 6:112:2:1:5 6:192:2:2:5 6:320:1:1:3", SILU, gated=True),
        "224:32 224:1 224:8 224:128 256:20 160:64",
    ),
    "mobilenet_v4": (
        32,
        _stages(
            "1:32:1:2:3 1:64:1:2:3 3:96:1:2:5 2:96:1:1:3 6:128:1:2:3 4:128:1:1:5 4:128:1:1:3", RELU
        ),
        "224:32 256:4 192:72",
    ),
    "mobilevit": (
        16,
        _stages("4:32:1:1:3 4:64:3:2:3 4:96:1:2:3 4:128:1:2:3 4:160:1:2:3", SILU),
        "256:16 256:1",
    ),
    "lcnet": (
        16,
        _stages("1:32:1:1:3 1:64:2:2:3 1:128:2:2:3 1:256:1:2:3 1:256:2:1:5", HARD_SWISH),
        "640:1 224:32 192:6",
    ),
    "mnasnet": (
        32,
        _stages("1:16:1:1:3 3:24:3:2:3 3:40:3:2:5 6:80:3:2:5 6:96:2:1:3 6:192:4:2:5", RELU),
        "224:1 224:32 288:6",
    ),
}


def _blocks(net: Network, stem: int, stages: list[_Stage]) -> Iterator[str]:
    x, real = Tensor(net.size, stem).scaled(1 / 2), stem
    for ratio, width, depth, first_stride, kernel, activation, gated in stages:
        for stride in (first_stride, *[1] * (depth - 1)):
            wide = net.padded(round(real * ratio)) if ratio > 1 else x.channels
            fields, y = net.describe(
                Tensor(x.size, wide), wide, kernel, stride, activation, groups=wide
            )
            if ratio > 1:
                fields |= {"expand": x.channels, "expand_activation": activation}
            if gated:
                first, second = (SILU, SIGMOID) if activation == SILU else (RELU, HARD_SIGMOID)
                hidden = (real if activation == SILU else round(real * ratio)) // 4
                fields |= {
                    "squeeze": hidden,
                    "squeeze_activation": first,
                    "excite_activation": second,
                }
                y = y.read(input_gate=1)
            projection, x = net.describe(y, width, add=x if (stride, real) == (1, width) else None)
            real = width
            yield f"{layer_of(fields).problem} then {layer_of(projection).problem}"


def _wide_gates(net: Network) -> Iterator[str]:
    """RegNetY's groups of 24."""
    for stage, width in enumerate((48, 120, 336, 888)):
        x = Tensor(net.size, width).scaled(1 / (4 << stage))
        fields, _ = net.describe(x, width, 3, 1, RELU, groups=width // 24)
        gate = {"squeeze": width // 4, "squeeze_activation": RELU, "excite_activation": SIGMOID}
        yield layer_of(fields | gate).problem


def workloads() -> list[Workload]:
    sources = {
        name: (partial(_blocks, stem=stem, stages=stages), settings)
        for name, (stem, stages, settings) in _ARCHITECTURES.items()
    }
    sources["regnet_y"] = _wide_gates, "224:32 224:1 384:8 160:128"
    found = []
    for name, (problems, settings) in sources.items():
        for setting in settings.split():
            size, batch = map(int, setting.split(":"))
            counts = Counter(map(Layer, problems(Network((size, size), batch, "f16"))))
            found.append(Workload(f"{name} {size}x{size} batch {batch} f16", dict(counts)))
    return found
