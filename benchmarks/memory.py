"""Times the ops that only move memory: `python -m benchmarks.memory`.

Each node runs many times in one CUDA graph, in fp16, on the same input. So a small tensor stays in
L2, and a launch overlaps the one ahead as it does in a network.
"""

import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from benchmarks.markdown import markdown
from onnxfuse.harness.arrays import Feeds
from onnxfuse.measure.timing import sample_ms
from onnxfuse.ops import schema
from onnxfuse.runtime import environment, native
from onnxfuse.runtime.library import get_library_path

_REPEATS = 48
_SECONDS = 0.03


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    shape: tuple[int, ...]  # of X
    attributes: dict[str, Any] = field(default_factory=dict)
    #: The other inputs, by position. Those with X's rank have its type.
    operands: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def feeds(self) -> Feeds:
        random = np.random.default_rng(0)
        return {
            f"x{index}": np.resize(
                random.normal(size=4099).astype(
                    np.float16 if len(shape) == len(self.shape) else np.float32
                ),
                shape,
            )
            for index, shape in {0: self.shape, **self.operands}.items()
        }

    def model(self, feeds: Feeds) -> onnx.ModelProto:
        names = [
            f"x{i}" if f"x{i}" in feeds else "" for i in range(max(self.operands, default=0) + 1)
        ]
        nodes = [
            helper.make_node(
                self.op, names, [f"y{i}"], domain=schema.DOMAIN, revision=4, **self.attributes
            )
            for i in range(_REPEATS)
        ]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
            if x.ndim > 1
        ]
        vectors = [numpy_helper.from_array(x, name) for name, x in feeds.items() if x.ndim == 1]
        graph = helper.make_graph(nodes, self.op, inputs, [onnx.ValueInfoProto(name="y0")], vectors)
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid(schema.DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _statistics(group: int, *shape: int) -> Node:
    vectors = dict.fromkeys((1, 2), shape[-1:])
    return Node(f"Groups of {group}", "NormStatistics", shape, {"group_channels": group}, vectors)


def _apply(*shape: int) -> Node:
    norm = (shape[0], 2, shape[-1])
    return Node("Norm and SiLU", "Pointwise", shape, {"activation": "Silu"}, {14: norm})


def _resize(mode: str, scale: float, *shape: int) -> Node:
    scales = [scale] * (len(shape) - 2)
    return Node(f"{mode}, {scale:g}x", "SpatialResize", shape, {"mode": mode, "scales": scales})


def _layer_norm(rows: int, channels: int) -> Node:
    return Node("", "LayerNorm", (rows, channels), {}, dict.fromkeys((1, 2), (channels,)))


_MAPS = [(1, 32, 32, 512), (1, 128, 128, 128), (1, 128, 128, 512), (1, 512, 512, 128)]
_GATED_UNIT = {"activation": "Tanh", "residual": "Mul", "residual_activation": "Sigmoid"}
NODES = [
    *(_statistics(shape[-1] // 32, *shape) for shape in _MAPS),
    _statistics(10, 2, 64, 64, 320),
    _statistics(40, 2, 16, 16, 1280),
    _statistics(1, 1, 128, 128, 128),
    _statistics(1, 1, 96, 96, 96, 32),
    _statistics(1, 1, 12, 12, 12, 256),
    _statistics(8, 32, 56, 56, 256),
    _statistics(64, 32, 7, 7, 2048),
    _statistics(256, 1, 16000, 256),
    _statistics(1, 4, 512, 512, 3),
    *(_apply(*shape) for shape in _MAPS),
    Node("Gate", "Pointwise", (32, 28, 28, 240), {}, {10: (32, 1, 1, 240)}),
    Node("Sum", "Pointwise", (32, 56, 56, 64), {}, {3: (32, 56, 56, 64)}),
    Node("Gated unit", "Pointwise", (1, 16000, 256), _GATED_UNIT, {3: (1, 16000, 256)}),
    Node("Snake", "Pointwise", (1, 44100, 192), {"activation": "Snake"}, {6: (192,), 15: (192,)}),
    *(_layer_norm(65536 >> i, 32 << i // 2) for i in (0, 2, 4, 6)),
    *(_layer_norm(16384, channels) for channels in (144, 256)),
    _layer_norm(100352, 128),
    _resize("linear", 2.0, 1, 32, 32, 128),
    *(_resize("linear", scale, 4, *[int(128 / scale)] * 2, 256) for scale in (2.0, 8.0)),
    _resize("linear", 8.0, 4, 64, 64, 21),
    _resize("linear", 8.0, 84, 64, 64, 1),
    _resize("linear", 2.0, 1, 48, 48, 48, 32),
    _resize("linear", 4.0, 1, 16000, 256),
    _resize("nearest", 2.0, 1, 256, 256, 128),
    _resize("nearest", 2.0, 1, 48, 48, 48, 32),
]


def measure(node: Node) -> list[str]:
    feeds = node.feeds()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.register_custom_ops_library(get_library_path())
    provider = (environment.CUDA_PROVIDER, {"enable_cuda_graph": 1})
    session = ort.InferenceSession(node.model(feeds).SerializeToString(), options, [provider])
    binding = session.io_binding()
    values = {
        given.name: ort.OrtValue.ortvalue_from_numpy(feeds[given.name], "cuda", 0)
        for given in session.get_inputs()
    }
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0", "cuda")
    with native.trace() as launches:
        session.run_with_iobinding(binding)
    size = sum(x.nbytes for x in feeds.values()) + binding.get_outputs()[0].tensor_size_in_bytes()
    times = sample_ms(lambda: session.run_with_iobinding(binding), _SECONDS)
    microseconds = 1e3 * statistics.median(times) / _REPEATS
    figures = (f"{size / 1e6:.1f}", f"{microseconds:.1f}", f"{size / microseconds / 1e6:.2f}")
    return [node.op, node.name, "x".join(map(str, node.shape)), launches[0].kernel, *figures]


def main() -> None:
    environment.resolve_device("cuda")
    header = ["Op", "Kind", "Input", "Kernel", "MB moved", "µs", "TB/s"]
    print(markdown(header, [measure(node) for node in NODES]))


if __name__ == "__main__":
    main()
