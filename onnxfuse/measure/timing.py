"""Times one model under one setting, in a process of its own.

A fresh process makes first-run time and GPU memory independent of what was timed before, and
keeps a failed graph capture from spoiling the other contenders.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.runner import LOG_FATAL_ONLY, RunError, runtime_errors
from onnxfuse.harness.worker import Worker
from onnxfuse.runtime import cuda, environment
from onnxfuse.runtime.environment import CPU_PROVIDER, CUDA_PROVIDER
from onnxfuse.runtime.library import get_library_path

_MIN_RUNS = 10


@dataclass(frozen=True)
class Job:
    model_path: str
    feeds: Feeds
    device: str
    seconds: float
    with_library: bool = False
    cuda_options: dict[str, int] = field(default_factory=dict)
    #: Tries ONNX Runtime's CUDA graph, and does without if the model cannot be captured.
    cuda_graph: bool = False
    #: Another provider, to go ahead of the device's own.
    provider: str | None = None
    provider_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p95_ms: float
    runs: int
    #: Creating the session and running it once, with CUDA already started.
    first_run_ms: float
    #: Growth of the GPU's used memory, which counts other processes too.
    gpu_memory_bytes: int | None
    cuda_graph: bool
    p99_ms: float | None = None
    #: The median with the inputs copied from NumPy arrays, and the outputs to new ones.
    with_copies_ms: float | None = None


def batch_of(feeds: Feeds) -> int:
    return next((int(array.shape[0]) for array in feeds.values() if array.ndim), 1)


def time_in_subprocess(job: Job) -> Timing:
    try:
        with Worker() as worker:
            return worker.call(_time, job)
    except RunError:
        if not job.cuda_graph:
            raise
    return time_in_subprocess(replace(job, cuda_graph=False))


def sample_ms(run: Callable[[], object], seconds: float) -> list[float]:
    """Wall times of `run` over about `seconds`, after a warm-up a fifth as long."""
    samples: list[float] = []
    for duration, least in ((seconds / 5, 3), (seconds, _MIN_RUNS)):
        samples, end = [], time.perf_counter() + duration
        while len(samples) < least or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            samples.append(1e3 * (time.perf_counter() - start))
    return samples


def start_cuda() -> ort.InferenceSession:
    """Pays the costs that a process pays once, whatever model it serves. Keep the result alive."""
    environment.resolve_device("cuda")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "start", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = ort.InferenceSession(model.SerializeToString(), providers=[CUDA_PROVIDER])
    session.run(None, {"x": np.zeros(1, np.float32)})
    return session


def open_session(job: Job, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    options = options or ort.SessionOptions()
    options.log_severity_level = LOG_FATAL_ONLY
    if job.with_library:
        options.register_custom_ops_library(get_library_path())
    settings = {**job.cuda_options, **({"enable_cuda_graph": 1} if job.cuda_graph else {})}
    on_gpu = environment.resolve_device(job.device) == "cuda"
    providers = {CUDA_PROVIDER: settings} if on_gpu else {CPU_PROVIDER: {}}
    if job.provider:
        providers = {job.provider: job.provider_options} | providers
    session = ort.InferenceSession(job.model_path, options, [*providers.items()], enable_fallback=0)
    if missing := providers.keys() - session.get_providers():
        raise RunError(f"ONNX Runtime could not start its {min(missing)}")
    return session


@runtime_errors()
def _time(job: Job) -> Timing:
    on_gpu = job.device == "cuda"
    started = start_cuda() if on_gpu else None
    values = {
        name: ort.OrtValue.ortvalue_from_numpy(array, job.device, 0)
        for name, array in job.feeds.items()
    }
    memory_before = cuda.used_memory_bytes() if on_gpu else 0

    start = time.perf_counter()
    session = open_session(job)
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, job.device)
    run_options = ort.RunOptions()
    # Without the entry, every call would pay for a failed look-up of it.
    run_options.add_run_config_entry("gpu_graph_id", "1")
    session.run_with_iobinding(binding, run_options)
    first_run_ms = 1e3 * (time.perf_counter() - start)

    samples = sample_ms(lambda: session.run_with_iobinding(binding, run_options), job.seconds)
    memory = cuda.used_memory_bytes() - memory_before if started else None

    def with_copies() -> object:
        for name, value in values.items():
            value.update_inplace(job.feeds[name])
        # The copies take the default stream, which a run does not wait for.
        cuda.synchronize(cuda.DEFAULT_STREAM)
        session.run_with_iobinding(binding, run_options)
        return binding.copy_outputs_to_cpu()

    # NumPy cannot take every kind of output.
    outputs = session.get_outputs()
    can_copy = on_gpu and not any("bfloat16" in output.type for output in outputs)
    copying = statistics.median(sample_ms(with_copies, job.seconds / 2)) if can_copy else None
    median, p95, p99 = np.percentile(samples, [50, 95, 99]).tolist()
    return Timing(median, p95, len(samples), first_run_ms, memory, job.cuda_graph, p99, copying)
