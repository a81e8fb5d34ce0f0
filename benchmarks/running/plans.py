"""Collects the results of benchmarks, and saves each as it comes, so a stopped run loses none."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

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


def carry_out(plans: Sequence[Plan], processes: int = CORES) -> bool:
    """Earlier plans start first. An interrupt ends the run, and reports what it has."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        machine, memory = pool.apply(_inspect)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    owners = [plan for plan in plans for _ in plan.tasks]
    tasks = [task for plan in plans for task in plan.tasks]
    spare = 0.8 * memory - _PROCESS_BYTES * min(processes, len(tasks))
    start = time.monotonic()
    coming = results(tasks, processes, spare)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(coming):
        for number, (key, values) in coming:
            plan = owners[number]
            row = plan.rows[key]
            row.update(values)
            if plan.output:
                saved = {**machine, "cases": list(plan.rows.values())}
                plan.output.write_text(json.dumps(saved, indent=1) + "\n")
            case = f"{row['model']}:{row['shape'][0]}"
            print(f"{time.monotonic() - start:4.0f} s  {case} {[*values][-1]}", file=sys.stderr)
    reports = [plan.report(list(plan.rows.values())) for plan in plans]
    return all(reports)


def _inspect() -> tuple[Row, int]:
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "family": os.environ.get("ONNXFUSE_FAMILY", ""),
        "onnxruntime": ort.__version__,
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
    }
    return machine, torch.cuda.get_device_properties().total_memory
