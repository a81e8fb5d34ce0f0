"""Time per layer, beside the least time that the GPU's peak rates allow."""

import statistics
from dataclasses import dataclass

import onnx

from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.runner import Runner
from onnxfuse.runtime import cuda, native

_RUNS = 9
# Dense float16 tensor-core FLOPs per multiprocessor and clock, by compute capability.
_TENSOR_FLOPS = {80: 2048, 87: 2048, 90: 4096, 100: 8192, 103: 8192}
_OTHER_TENSOR_FLOPS = 1024


@dataclass(frozen=True)
class Layer:
    node: str
    op: str
    kernel: str
    problem: str | None
    microseconds: float
    floor_microseconds: float
    #: "compute" or "memory": whichever sets the floor.
    bound: str


def profile_layers(
    model: onnx.ModelProto, feeds: Feeds, precision: str, gpu: native.Device
) -> list[Layer]:
    """The median time of each node that the library runs on the GPU, in order."""
    runner = Runner(model, "cuda", tf32=precision != "fp32")
    runner.run(feeds)
    traces = []
    for _ in range(_RUNS):
        with native.trace(timed=True) as launches:
            runner.run(feeds)
        traces.append([launch for launch in launches if launch.microseconds is not None])

    flops_per_second = _flops_per_clock(gpu, precision) * cuda.clock_hz(0)
    bytes_per_second = cuda.memory_bytes_per_second(0)
    layers = []
    for repeats in zip(*traces, strict=False):
        first = repeats[0]
        rate = flops_per_second * (2 if "type=i8" in (first.problem or "").split() else 1)
        compute, memory = first.flops / rate, first.bytes / bytes_per_second
        layers.append(
            Layer(
                first.node,
                first.op,
                first.kernel,
                first.problem,
                statistics.median(launch.microseconds or 0.0 for launch in repeats),
                1e6 * max(compute, memory),
                "compute" if compute > memory else "memory",
            )
        )
    return layers


def _flops_per_clock(gpu: native.Device, precision: str) -> float:
    if precision == "fp32":
        return gpu.multiprocessors * (128 if gpu.capability <= 80 else 256)
    tensor_flops = _TENSOR_FLOPS.get(gpu.capability, _OTHER_TENSOR_FLOPS)
    return gpu.multiprocessors * tensor_flops / (2 if precision == "tf32" else 1)
