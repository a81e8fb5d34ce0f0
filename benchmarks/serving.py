"""Measures what serving a model costs: `python -m benchmarks.serving [resnet50.onnx]`.

The model takes one float32 image batch, and is optimized to fp16. Without a file it is
torchvision's ResNet-50. Run this alone on the GPU: the memory figures count every process.
"""

import argparse
import gc
import json
import math
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import onnxfuse
from benchmarks.turns import medians_ms
from onnxfuse.files.model_io import load_model
from onnxfuse.harness.worker import Worker
from onnxfuse.measure.serving import under_load
from onnxfuse.measure.timing import start_cuda
from onnxfuse.runtime import cuda, environment
from onnxfuse.runtime.environment import CUDA_PROVIDER

SIZES = (224, 256, 192)
MIB = 1 << 20


PIXELS = onnxfuse.Uint8Input((123.7, 116.3, 103.5), (58.4, 57.1, 57.4))


def image(size: int = 224, batch: int = 1) -> np.ndarray:
    return np.random.default_rng(size).standard_normal((batch, 3, size, size), np.float32)


def rates(path: Path, name: str, x: Any, cuda_graph: bool = True) -> dict[str, object]:
    """Images a second from one thread and from eight. Every result must equal the first."""
    session = onnxfuse.InferenceSession(path, providers=[CUDA_PROVIDER], cuda_graph=cuda_graph)
    expected, own = session.run(None, {name: x})[0], threading.local()
    on_host = isinstance(expected, np.ndarray)

    def run() -> None:
        if not hasattr(own, "x"):
            own.x = x.copy() if on_host and x.flags.owndata else x
        [y] = session.run(None, {name: own.x})
        if on_host and y.tobytes() != expected.tobytes():
            raise SystemExit("a result differs from the first")

    found = {f"{n} threads": round(len(x) * under_load(run, n, 0.4)[0]) for n in (1, 8)}
    return {**found, "lanes": session.lane_count}


def throughput(fused: Path, from_bytes: Path, name: str) -> Iterator[tuple[str, object]]:
    import torch

    for batch in (1, 32):
        x = image(batch=batch)
        pinned = onnxfuse.pinned_empty(x.shape)
        pinned[...] = x
        pixels = np.random.default_rng(0).integers(0, 256, (batch, 224, 224, 3), np.uint8)
        yield f"batch {batch}, NumPy, no graph", rates(fused, name, x, cuda_graph=False)
        yield f"batch {batch}, NumPy", rates(fused, name, x)
        yield f"batch {batch}, pinned", rates(fused, name, pinned)
        yield f"batch {batch}, uint8", rates(from_bytes, name, pixels)
        yield f"batch {batch}, on the GPU", rates(fused, name, torch.from_numpy(x).cuda())


def activation_bytes(model: onnx.ModelProto, name: str, batch: int) -> int:
    """The most that a run must hold at once, with its input."""
    graph = onnxfuse.optimize(
        model, precision="fp16", shapes={name: (batch, 3, 224, 224)}
    ).model.graph
    sizes = {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        sizes[value.name] = itemsize * math.prod(dim.dim_value for dim in tensor.shape.dim)
    last_read = {each: index for index, node in enumerate(graph.node) for each in node.input}
    live, most = {name}, 0
    for index, node in enumerate(graph.node):
        live |= set(node.output)
        most = max(most, sum(sizes.get(each, 0) for each in live))
        live = {each for each in live if each == name or last_read.get(each, math.inf) > index}
    return most


def graphs_mib(path: Path, name: str, batches: Iterable[int]) -> float:
    """What graphs for these batch sizes add to a session that has run them all."""
    session = onnxfuse.InferenceSession(path, providers=[CUDA_PROVIDER], cuda_graph=True)
    feeds = [{name: image(batch=batch)} for batch in batches]
    for feed in feeds * 2:
        session.run(None, feed, ort.RunOptions())  # which records nothing
    before = cuda.used_memory_bytes()
    for feed in feeds:
        session.run(None, feed)
    if session.graph_count != len(feeds):
        raise SystemExit("the model was not captured")
    return (cuda.used_memory_bytes() - before) / MIB


def graph_memory(original: onnx.ModelProto, path: Path, name: str) -> dict[str, float]:
    from benchmarks.serving import graphs_mib  # by a name that another process can import

    batches = range(1, 9)
    result = {
        "weights_mib": path.stat().st_size / MIB,
        "activations_mib": activation_bytes(original, name, 1) * sum(batches) / MIB,
    }
    for label, variables in (("", {}), ("_small_cublas", {"CUBLAS_WORKSPACE_CONFIG": ":16:8"})):
        with Worker(**variables) as worker:
            result[f"graphs{label}_mib"] = worker.call(graphs_mib, path, name, batches)
    return result


def start_up(path: Path, name: str, cuda_graph: bool) -> tuple[Any, dict[str, float]]:
    """Creates a session and runs it once."""
    x, memory, start = image(), cuda.used_memory_bytes(), time.perf_counter()
    session = onnxfuse.InferenceSession(path, providers=[CUDA_PROVIDER], cuda_graph=cuda_graph)
    session.run(None, {name: x})
    seconds = time.perf_counter() - start
    for _ in range(3):
        session.run(None, {name: x})
    if session.graph_count != cuda_graph:
        raise SystemExit("the model was not captured")
    return session, {"seconds": seconds, "gpu_mib": (cuda.used_memory_bytes() - memory) / MIB}


def call_overhead(path: Path, name: str, session: Any) -> dict[str, float]:
    """`run()` against IO binding and ONNX Runtime's own graph, making the same copies by hand."""
    x = image()
    expected = session.run(None, {name: x})[0]
    options = ort.SessionOptions()
    options.register_custom_ops_library(onnxfuse.get_library_path())
    manual = ort.InferenceSession(path, options, [(CUDA_PROVIDER, {"enable_cuda_graph": 1})])
    bound_x = ort.OrtValue.ortvalue_from_numpy(x, "cuda", 0)
    bound_y = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(expected), "cuda", 0)
    binding = manual.io_binding()
    binding.bind_ortvalue_input(name, bound_x)
    binding.bind_ortvalue_output(manual.get_outputs()[0].name, bound_y)
    run_options = ort.RunOptions()
    run_options.add_run_config_entry("gpu_graph_id", "1")

    def by_hand_numpy() -> np.ndarray:
        bound_x.update_inplace(x)
        manual.run_with_iobinding(binding, run_options)
        return np.asarray(bound_y.numpy())

    np.testing.assert_array_equal(by_hand_numpy(), expected)
    runs = {
        "replay_without_copies_ms": lambda: manual.run_with_iobinding(binding, run_options),
        "numpy_by_hand_ms": by_hand_numpy,
        "numpy_run_ms": lambda: session.run(None, {name: x}),
    }
    try:
        import torch
        from torch.utils.dlpack import from_dlpack
    except ImportError:
        pass
    else:
        source = torch.from_numpy(x).cuda()
        x_view, y_view = from_dlpack(bound_x), from_dlpack(bound_y)

        def by_hand_torch() -> torch.Tensor:
            x_view.copy_(source)
            torch.cuda.current_stream().synchronize()
            manual.run_with_iobinding(binding, run_options)
            y = y_view.clone()
            torch.cuda.current_stream().synchronize()
            return y

        runs["torch_by_hand_ms"] = by_hand_torch
        runs["torch_run_ms"] = lambda: from_dlpack(session.run(None, {name: source})[0])

    result = medians_ms(runs, rounds=8, seconds=0.04)
    for kind in ("numpy", "torch"):
        if f"{kind}_run_ms" in result:
            result[f"{kind}_ratio"] = result[f"{kind}_run_ms"] / result[f"{kind}_by_hand_ms"]
    return result


def alternating_sizes(session: Any, name: str) -> dict[str, float]:
    """Three runs at a size each, against the mean time of three runs at one size.

    Both sides read three arrays and time three runs, so that only the sizes differ.
    """

    def runs_at(sizes: Iterable[int]) -> Callable[[], object]:
        feeds = [{name: image(size)} for size in sizes]
        return lambda: [session.run(None, feed) for feed in feeds]

    runs = {str(size): runs_at([size] * len(SIZES)) for size in SIZES}
    result = medians_ms({**runs, "alternating": runs_at(SIZES)}, rounds=16, seconds=0.04)
    alternating = result.pop("alternating")
    staying = statistics.mean(result.values())
    return {"staying_ms": staying, "alternating_ms": alternating, "ratio": alternating / staying}


def open_image_size(model: onnx.ModelProto) -> None:
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_param, dims[2].dim_param, dims[3].dim_param = "batch", "height", "width"
    del model.graph.value_info[:]


def resnet50() -> onnx.ModelProto:
    from benchmarks.networks import Case, unfused_model

    return unfused_model(Case.parse("resnet50:1:script"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="an unfused ResNet-50")
    file = parser.parse_args().model
    original = load_model(file) if file else resnet50()
    open_image_size(original)
    name = original.graph.input[0].name

    def report(figure: str, values: object) -> None:
        print(json.dumps({figure: values}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        fused = Path(folder, "fused.onnx")
        onnxfuse.optimize(original, precision="fp16").save(fused)

        from_bytes = Path(folder, "bytes.onnx")
        onnxfuse.optimize(original, precision="fp16", uint8_input=PIXELS).save(from_bytes)
        for figure, values in throughput(fused, from_bytes, name):
            report(figure, values)
        gc.collect()
        report("eight_graphs", graph_memory(original, fused, name))

        started = start_cuda()
        report("gpu", environment.inspect().to_dict()["library"]["device"])
        plain, plain_cost = start_up(fused, name, cuda_graph=False)
        report("start_up", plain_cost)
        # The library's kernels are loaded by now, so this leaves their time and memory out.
        replaying, graph_cost = start_up(fused, name, cuda_graph=True)
        report("start_up_of_a_second_session_with_cuda_graph", graph_cost)
        report("call_overhead", call_overhead(fused, name, replaying))
        report("alternating_sizes", alternating_sizes(plain, name))
        report("alternating_sizes_with_cuda_graph", alternating_sizes(replaying, name))

        start = time.perf_counter()
        tuned = onnxfuse.tune(fused, inputs={name: image()})
        report("tune", {"seconds": time.perf_counter() - start, "problems": len(tuned.choices)})
        del started


if __name__ == "__main__":
    main()
