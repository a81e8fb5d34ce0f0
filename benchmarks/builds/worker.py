"""What a build's processes do. It uses only the parts of onnxfuse that every release has."""

import os
import time
from dataclasses import astuple
from pathlib import Path

import onnx
import torch

from benchmarks import contenders
from benchmarks.networks import Case, unfused_model
from benchmarks.timeline import timeline
from onnxfuse.runtime import native

_runs: dict[Case, contenders.Run] = {}


def export(case: Case, target: Path) -> None:
    torch.set_num_threads(2)
    onnx.save(unfused_model(case), target)


def start() -> None:
    """Imports this module ahead of its use."""


def load(case: Case, source: Path) -> list[tuple[str, str | None, str, str]]:
    """Returns each launch's kernel, problem and node, and the block that it is a part of."""
    model = onnx.load(source)
    with native.trace() as launches:
        _runs[case] = contenders.replayed(model, contenders.input_of(model, case))
    # Capturing a graph runs the model more than once.
    rows = (
        (launch.kernel, launch.problem, launch.node, "".join(getattr(launch, "blocks", ())[:1]))
        for launch in launches
    )
    return list(dict.fromkeys(rows))


def sample_ms(case: Case, seconds: float) -> list[float]:
    """Wall times after a warm-up as long. Every build takes them on the same core."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    run, samples, end = _runs[case], [], time.perf_counter() + 2 * seconds
    while len(samples) < 6 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        samples.append(1e3 * (time.perf_counter() - start))
    return samples[len(samples) // 2 :]


def alone(problem: str) -> dict[str, float]:
    """Each candidate's microseconds when it is replayed by itself on a warm cache."""
    return {result.name: round(result.microseconds, 2) for result in native.measure(problem)}


def profile(case: Case) -> list[tuple[str, float]]:
    """Each GPU kernel's symbol and microseconds. Every later launch in this process is slower."""
    return [astuple(step) for step in timeline(_runs[case])]
