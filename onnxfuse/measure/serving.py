"""The rate and latency of `run()` on NumPy arrays, with several threads calling it at once."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime as ort

from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.runner import LOG_FATAL_ONLY, runtime_errors
from onnxfuse.measure.timing import Job, batch_of, open_session
from onnxfuse.runtime.environment import CUDA_PROVIDER
from onnxfuse.runtime.session import InferenceSession


@dataclass(frozen=True)
class Point:
    model: str
    batch: int
    threads: int
    #: Rows of the first input per second, over all threads.
    throughput: float
    median_ms: float
    p99_ms: float


@runtime_errors()
def sweep(name: str, job: Job, batches: Sequence[Feeds], threads: Sequence[int]) -> list[Point]:
    """A fused model runs in our session, with graphs, and any other in ONNX Runtime's."""
    if job.with_library:
        options = ort.SessionOptions()
        options.log_severity_level = LOG_FATAL_ONLY
        providers = [(CUDA_PROVIDER, job.cuda_options)]
        session = InferenceSession(
            job.model_path, options, providers, cuda_graph=True, max_graphs=len(batches)
        )
    else:
        session = open_session(job)
    points = []
    for feeds in batches:
        for count in threads:
            run = partial(session.run, None, feeds)
            rate, latencies = under_load(run, count, job.seconds)
            median, p99 = np.percentile(latencies, [50, 99]).tolist()
            batch = batch_of(feeds)
            points.append(Point(name, batch, count, rate * batch, median, p99))
    return points


def under_load(
    run: Callable[[], object], threads: int, seconds: float
) -> tuple[float, list[float]]:
    """Calls a second, and each call's milliseconds, once every thread has warmed up."""
    barrier = threading.Barrier(threads)

    def calls(duration: float) -> list[tuple[float, float]]:
        barrier.wait()
        spans: list[tuple[float, float]] = []
        end = time.perf_counter() + duration
        while len(spans) < 3 or spans[-1][1] < end:
            start = time.perf_counter()
            run()
            spans.append((start, time.perf_counter()))
        return spans

    with ThreadPoolExecutor(threads) as pool:

        def round_of(duration: float) -> list[tuple[float, float]]:
            return [span for own in pool.map(calls, [duration] * threads) for span in own]

        run()
        # One lane is recorded at a time, so each thread may need a round to get its own.
        for _ in range(threads):
            round_of(seconds / 5 / threads)
        spans = round_of(seconds)
    elapsed = max(end for _, end in spans) - min(start for start, _ in spans)
    return len(spans) / elapsed, [1e3 * (end - start) for start, end in spans]
