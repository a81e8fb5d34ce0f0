"""Measures what serving a model costs: `python -m benchmarks.serving resnet50.onnx`.

The model takes one float32 image batch, and is optimized to fp16. Run this alone on the GPU: the
memory figures count every process.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import onnxfuse
from benchmarks.turns import medians_ms
from onnxfuse.files.model_io import load_model, save_model
from onnxfuse.measure.timing import Job, start_cuda, time_in_subprocess
from onnxfuse.pipeline import convert_precision
from onnxfuse.runtime import cuda, environment
from onnxfuse.runtime.environment import CUDA_PROVIDER

SIZES = (224, 256, 192)
MIB = 1 << 20


def image(size: int = 224) -> np.ndarray:
    return np.random.default_rng(size).standard_normal((1, 3, size, size), np.float32)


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

    result = medians_ms(runs, rounds=8)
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
    result = medians_ms({**runs, "alternating": runs_at(SIZES)}, rounds=16)
    alternating = result.pop("alternating")
    staying = statistics.mean(result.values())
    return {"staying_ms": staying, "alternating_ms": alternating, "ratio": alternating / staying}


def open_image_size(model: onnx.ModelProto) -> None:
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[2].dim_param, dims[3].dim_param = "height", "width"
    del model.graph.value_info[:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an unfused ResNet-50")
    original = load_model(parser.parse_args().model)
    open_image_size(original)
    name = original.graph.input[0].name

    def report(figure: str, values: object) -> None:
        print(json.dumps({figure: values}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        fused, unfused = Path(folder, "fused.onnx"), Path(folder, "unfused.onnx")
        onnxfuse.optimize(original, precision="fp16").save(fused)
        save_model(convert_precision(original, "fp16"), unfused)

        # `fuse_conv_bias`, the third of ONNX Runtime's best settings, takes up to 18 s to start.
        for label, path, settings in (
            ("ort_nchw_graph", unfused, {}),
            ("ort_nhwc_graph", unfused, {"prefer_nhwc": 1}),
            ("onnxfuse_graph", fused, {}),
        ):
            job = Job(
                str(path), {name: image()}, "cuda", 0.05, path == fused, settings, cuda_graph=True
            )
            timing = time_in_subprocess(job)
            memory = (timing.gpu_memory_bytes or 0) / MIB
            report(label, {"seconds": timing.first_run_ms / 1e3, "gpu_mib": memory})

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
