"""Collects the results of benchmarks, and saves each as it comes, so a stopped run loses none."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch

from benchmarks.running.workers import Task, results
from benchmarks.tables import Row

CORES = len(os.sched_getaffinity(0))
# What a process holds on the GPU before it has a model: its context and the libraries' code.
_PROCESS_BYTES = 1.5e9


@dataclass(frozen=True)
class Plan:
    #: Each yields the keys of rows, with further values for them.
    tasks: Sequence[Task]
    rows: dict[Hashable, Row]
    output: Path | None
    #: Prints the tables, and says whether the rows are complete and free of failed checks.
    report: Callable[[list[Row]], bool]
    #: Tasks that load a profiler, which may slow any process's launches. No timing follows them.
    profiles: Sequence[Task] = ()


def carry_out(plans: Sequence[Plan], processes: int = CORES) -> bool:
    """Earlier plans start first. An interrupt ends the run, and reports what it has."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        machine, memory = pool.apply(_inspect)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start = time.monotonic()
    coming = _in_stages(plans, processes, memory)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(coming):
        for plan, (key, values) in coming:
            row = plan.rows[key]
            row.update(values)
            if plan.output:
                saved = {**machine, "cases": list(plan.rows.values())}
                plan.output.write_text(json.dumps(saved, indent=1) + "\n")
            case = f"{row['model']}:{row['shape'][0]}"
            print(f"{time.monotonic() - start:4.0f} s  {case} {[*values][-1]}", file=sys.stderr)
    reports = [plan.report(list(plan.rows.values())) for plan in plans]
    return all(reports)


def _in_stages(plans: Sequence[Plan], processes: int, memory: int) -> Iterator[tuple[Plan, Any]]:
    for stage in (attrgetter("tasks"), attrgetter("profiles")):
        owners = [plan for plan in plans for _ in stage(plan)]
        tasks = [task for plan in plans for task in stage(plan)]
        spare = 0.8 * memory - _PROCESS_BYTES * min(processes, len(tasks))
        with contextlib.closing(results(tasks, processes, spare)) as coming:
            yield from ((owners[number], result) for number, result in coming)


def _inspect() -> tuple[Row, int]:
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "family": os.environ.get("ONNXFUSE_FAMILY", ""),
        "onnxruntime": ort.__version__,
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
    }
    return machine, torch.cuda.get_device_properties().total_memory
