"""Times one layer of each kind beside cuDNN's fused call: `python -m benchmarks.layers [KIND]`.

A time is the median of the kernels' own microseconds, in fp16 and channels-last, with L2 emptied
before each call. cuDNN runs through torch: "fused" is its one call for bias, residual and Relu, and
"bare" the convolution alone. "CUTLASS" is the best of four tiles of its stock Ampere kernel, which
nvcc compiles first. The copy is an elementwise kernel that moves as many bytes.
"""

import contextlib
import math
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from benchmarks import stock_cutlass
from benchmarks.markdown import markdown
from benchmarks.tables import floor_ms, geometric_mean
from onnxfuse.runtime import native

_CALLS = 9


@dataclass(frozen=True)
class Layer:
    kind: str
    shape: tuple[int, ...]  # of the input, channels last
    filters: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    leaky: bool = False
    residual: bool = False
    transposed: bool = False

    @property
    def pad(self) -> int:
        return 0 if self.transposed else self.kernel // 2 * self.dilation

    @property
    def suits_cutlass(self) -> bool:
        """Whether it is dense, in one or two dimensions, with channels in runs of 16 bytes."""
        is_plain = self.groups == self.dilation == 1 and not self.transposed
        return is_plain and len(self.shape) < 5 and self.shape[-1] % 8 == self.filters % 8 == 0


LAYERS = (
    Layer("1x1", (32, 56, 56, 256), 64),
    Layer("1x1 with residual", (32, 14, 14, 256), 1024, residual=True),
    Layer("1x1, narrow", (32, 56, 56, 24), 144),
    Layer("1x1, odd channels", (32, 28, 28, 58), 58),
    Layer("1x1 on a 1x1 map", (32, 1, 1, 1152), 48),
    Layer("3x3", (32, 56, 56, 64), 64, 3),
    Layer("3x3 with residual", (32, 14, 14, 256), 256, 3, residual=True),
    Layer("3x3, batch 1", (1, 7, 7, 512), 512, 3),
    Layer("3x3 stride 2, LeakyRelu", (32, 416, 416, 64), 16, 3, 2, leaky=True),
    Layer("3x3 stride 2", (64, 16, 16, 128), 128, 3, 2),
    Layer("7x7 stride 2 stem", (32, 224, 224, 3), 64, 7, 2),
    Layer("3x3 stride 2 stem", (32, 224, 224, 3), 32, 3, 2),
    Layer("3x3, groups of 4", (32, 56, 56, 128), 128, 3, groups=32),
    Layer("3x3, groups of 16", (32, 14, 14, 512), 512, 3, groups=32),
    Layer("3x3, groups of 24", (32, 14, 14, 336), 336, 3, groups=14),
    Layer("Depthwise 3x3", (128, 56, 56, 144), 144, 3, groups=144),
    Layer("Depthwise 3x3 stride 2", (128, 112, 112, 96), 96, 3, 2, groups=96),
    Layer("Depthwise 3x3 dilation 2", (32, 64, 64, 384), 384, 3, groups=384, dilation=2),
    Layer("Depthwise 3x3 multiplier 2", (128, 56, 56, 64), 128, 3, groups=64),
    Layer("Depthwise 5x5", (128, 28, 28, 240), 240, 5, groups=240),
    Layer("Depthwise 5x5 stride 2", (128, 56, 56, 144), 144, 5, 2, groups=144),
    Layer("Depthwise 7x7", (128, 56, 56, 96), 96, 7, groups=96),
    Layer("Depthwise 7x7 stride 2", (128, 56, 56, 192), 192, 7, 2, groups=192),
    Layer("Depthwise 1-D, 15 taps", (64, 2048, 256), 256, 15, groups=256),
    Layer("1-D, 7 taps", (32, 2048, 128), 128, 7),
    Layer("3x3x3", (4, 16, 56, 56, 64), 64, 3),
    Layer("Transposed 2x2 stride 2", (8, 64, 64, 128), 64, 2, 2, transposed=True),
    Layer("Head, 1x1", (8, 256, 256, 32), 2),
    Layer("Head, 3x3", (8, 256, 256, 64), 3, 3),
    Layer("Head, transposed 2x2", (8, 320, 320, 24), 1, 2, 2, transposed=True),
)


def microseconds(call: Callable[[], object]) -> float:
    filler = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    call()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_CALLS):
            filler.view(4096, -1).amax(1)
            torch.cuda.synchronize()
            call()
            torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    calls: list[float] = []
    for event in events:
        if event.name == events[0].name:
            calls.append(0)
        else:
            calls[-1] += event.time_range.elapsed_us()
    return statistics.median(calls)


def problem_text(layer: Layer, output: Tensor) -> str:
    sizes = zip(layer.shape[1:-1], output.shape[1:-1], strict=True)
    axes = [f"{n}:{m}:{layer.kernel}:{layer.stride}:{layer.dilation}:{layer.pad}" for n, m in sizes]
    activation = "LeakyRelu:0.1" if layer.leaky else "Relu"
    fields = {
        **dict(zip("dhw"[-len(axes) :], axes, strict=True)),
        **(
            {"residual": "Add", "activation2": activation}
            if layer.residual
            else {"activation": activation}
        ),
        "batch": layer.shape[0],
        "channels": layer.shape[-1],
        "filters": layer.filters,
        "groups": layer.groups,
        "transposed": int(layer.transposed),
    }
    return "type=f16 input_type=f16 constant=1 " + " ".join(f"{k}={v}" for k, v in fields.items())


def compare(layer: Layer, stock: list[stock_cutlass.Kernel]) -> dict[str, float]:
    """Microseconds by contender."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.half, device="cuda")

    def for_torch(tensor: Tensor) -> Tensor:
        return (tensor.unsqueeze(1) if tensor.dim() == 3 else tensor).movedim(-1, 1)

    rank = len(layer.shape) - 2
    x, bias = random(*layer.shape), random(layer.filters)
    w = random(layer.filters, *[layer.kernel] * rank, layer.shape[-1] // layer.groups)
    w /= math.sqrt(w[0].numel())
    # torch has no channels-last form of a 1-D convolution, so that runs as a 2-D one.
    stride, pad, dilation = (
        [fill] * (rank == 1) + [n] * rank
        for n, fill in ((layer.stride, 1), (layer.pad, 0), (layer.dilation, 1))
    )
    window = (stride, pad, dilation, layer.groups)
    tx, tw = for_torch(x), for_torch(w)
    if layer.transposed:
        tw = tw.transpose(0, 1).contiguous(memory_format=torch.channels_last)

    def unfused(bias: Tensor | None = None) -> Tensor:
        geometry = (stride, pad, dilation, layer.transposed, [0] * len(pad), layer.groups)
        return torch.convolution(tx, tw, bias, *geometry)

    def fused() -> Tensor:
        if z is None:
            return torch.cudnn_convolution_relu(tx, tw, bias, *window)
        return torch.cudnn_convolution_add_relu(tx, tw, z, 1, bias, *window)

    plain = unfused(bias)
    z = torch.randn_like(plain) if layer.residual else None
    expected = functional.leaky_relu(plain if z is None else plain + z, 0.1 * layer.leaky).movedim(
        1, -1
    )
    expected = expected.squeeze(1) if rank == 1 else expected
    y, wide_bias = torch.empty(expected.shape, dtype=torch.half, device="cuda"), bias.float()
    problem = problem_text(layer, y)
    tensors = {"X": x, "W": w, "B": wide_bias, "Y": y} | ({} if z is None else {"Z": z})
    pointers = {name: tensor.data_ptr() for name, tensor in tensors.items()}

    def checked(call: Callable[[], object], expected: Tensor) -> float:
        y.fill_(math.nan)
        time = microseconds(call)
        torch.testing.assert_close(y, expected, rtol=2**-8, atol=2**-7)
        return time

    times = {"cuDNN bare": microseconds(unfused)}
    for name, family in (("onnxfuse", ""), ("As sm86", "sm86")):
        with mock.patch.dict(os.environ, ONNXFUSE_FAMILY=family):
            kernel = native.kernels(problem)[0].name
            times[name] = checked(partial(native.launch, problem, kernel, pointers), expected)
    if not layer.transposed:
        with contextlib.suppress(RuntimeError):  # cuDNN has no fused kernel for some shapes
            times["cuDNN fused"] = microseconds(fused)
    if layer.suits_cutlass:
        operands = (tx, tw, bias, z, for_torch(y), stride, pad)
        times["CUTLASS"] = min(checked(partial(tile, *operands), expected.relu()) for tile in stock)

    size = sum(tensor.nbytes for tensor in tensors.values())
    flops = 2 * (x if layer.transposed else y)[..., 0].numel() * w.numel()
    source = torch.empty(size // 8 * 4, dtype=torch.uint8, device="cuda").view(torch.float)
    target = torch.empty_like(source)
    copy = microseconds(lambda: torch.neg(source, out=target))
    return times | {"Floor": 1e3 * floor_ms(flops, size), "Copy": copy}


def main() -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    chosen = [layer for layer in LAYERS if layer.kind.startswith("".join(sys.argv[1:]))]
    stock = stock_cutlass.build() if any(layer.suits_cutlass for layer in chosen) else []
    results = {layer: compare(layer, stock) for layer in chosen}
    columns = ("cuDNN fused", "cuDNN bare", "onnxfuse", "CUTLASS", "As sm86", "Floor", "Copy")

    def cells(times: dict[str, float]) -> list[str]:
        return [f"{times[name]:.1f}" if name in times else "" for name in columns]

    lines = [
        [layer.kind, f"{'x'.join(map(str, layer.shape))} to {layer.filters}", *cells(times)]
        for layer, times in results.items()
    ]
    if shared := [times for times in results.values() if "CUTLASS" in times]:
        means = {name: geometric_mean(t.get(name, math.nan) for t in shared) for name in columns}
        lines.append(["**Geometric mean**", f"The {len(shared)} that CUTLASS runs", *cells(means)])
    print(torch.cuda.get_device_name(), "with cuDNN", torch.backends.cudnn.version())
    print(markdown(["Layer", "Sizes", *columns], lines))


if __name__ == "__main__":
    main()
