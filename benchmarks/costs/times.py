"""The measuring half: times every kernel on every layer, and keeps the times in a file.

The file is JSON lines, compressed with xz. The first holds the device, and each other one a problem
and its kernels' microseconds, in the order in which the measuring library ranked them.
"""

import json
import lzma
import math
import multiprocessing
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.costs.layers import Workload
from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import native

_LAYERS_A_SAVE = 250


@dataclass(frozen=True)
class Times:
    device: dict[str, Any]
    #: By problem, and then by kernel.
    microseconds: dict[str, dict[str, float]]


def read(path: Path) -> Times:
    try:
        with lzma.open(path, "rt") as file:
            device, *rows = map(json.loads, file)
    except (lzma.LZMAError, EOFError, ValueError) as error:
        raise OnnxfuseError(f"{path} is no file of times: {error}") from error
    return Times(device, dict(rows))


def time_kernels(problem: str) -> dict[str, float]:
    results = native.measure(problem)
    for result in results:
        if not result.correct:
            print(f"{result.name} gives a wrong answer for {problem}", file=sys.stderr)
    return {
        result.name: float(f"{result.microseconds:.3g}")
        for result in results
        if result.microseconds < math.inf
    }


def leading_kernels(problem: str) -> set[str]:
    """This build's choice, and the next. Their estimates matter most."""
    return {candidate.name for candidate in native.candidates(problem)[:2]}


def in_measuring_order(workloads: Sequence[Workload]) -> list[str]:
    """Every architecture's first two workloads, then its third, and so on, each round shuffled."""
    seen: Counter[str] = Counter()
    rounds: dict[int, list[str]] = {}
    for workload in workloads:
        rounds.setdefault(max(seen[workload.architecture], 1), []).extend(workload.problems())
        seen[workload.architecture] += 1
    for problems in rounds.values():
        random.Random(0).shuffle(problems)
    return list(dict.fromkeys(problem for _, own in sorted(rounds.items()) for problem in own))


def _rows(problems: list[str], timer: Callable, deadline: float) -> Iterator[tuple[str, Any]]:
    """A failed kernel spoils its process's CUDA context, so a new process goes on after it."""
    pending = problems[::-1]
    while pending and time.monotonic() < deadline:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            try:
                while pending and time.monotonic() < deadline:
                    problem = pending.pop()
                    yield problem, worker.submit(timer, problem).result()
            except (OnnxfuseError, BrokenProcessPool) as error:
                print(f"left out {problem}: {error}", file=sys.stderr)


def measure(
    workloads: Sequence[Workload],
    path: Path,
    device: dict[str, Any],
    seconds: float = math.inf,
    timer: Callable[[str], dict[str, float]] = time_kernels,
    leaders: Callable[[str], set[str]] = lambda _: set(),
) -> None:
    """Adds the layers that the file lacks, until all are there or the time is up.

    First it times a layer again if the file lacks one of its `leaders`. The later row counts.
    """
    deadline = time.monotonic() + seconds
    if not path.exists():
        _append(path, [device])
    saved = read(path)
    theirs, ours = (f"{facts['name']} as {facts['family']}" for facts in (saved.device, device))
    if theirs != ours:
        raise OnnxfuseError(f"{path} holds times of {theirs}, not of {ours}")
    order, known = in_measuring_order(workloads), saved.microseconds
    problems = [text for text in order if text in known and leaders(text) - known[text].keys()]
    problems += [text for text in order if text not in known]
    rows, done = _rows(problems, timer, deadline), 0
    while batch := list(islice(rows, _LAYERS_A_SAVE)):
        _append(path, batch)
        done += len(batch)
        print(f"measured {done} of {len(problems)} layers", file=sys.stderr)


def _append(path: Path, rows: list[Any]) -> None:
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    with path.open("ab") as file:
        file.write(lzma.compress(text.encode()))
