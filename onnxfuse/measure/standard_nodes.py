"""The time of each node that ONNX Runtime's own kernels run, from its profiler."""

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxfuse.files.atomic import scratch_folder
from onnxfuse.harness.runner import runtime_errors
from onnxfuse.harness.worker import Worker
from onnxfuse.measure.timing import Job, open_session
from onnxfuse.ops import schema

_RUNS = 9
_SUFFIX = "_kernel_time"


@dataclass(frozen=True)
class StandardNode:
    node: str
    op: str
    provider: str
    #: From its start on the host until its last kernel has finished.
    microseconds: float


def profile_standard_nodes(job: Job) -> list[StandardNode]:
    """The slowest first."""
    # The profiler reads the host's clock, so each launch must wait for its kernel.
    with Worker(CUDA_LAUNCH_BLOCKING="1") as worker:
        return worker.call(_profile, job)


@runtime_errors()
def _profile(job: Job) -> list[StandardNode]:
    with scratch_folder() as folder:
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
        session = open_session(job, options)
        for _ in range(_RUNS):
            session.run(None, job.feeds)
        # The profiler does not escape the names that it writes.
        lines = Path(session.end_profiling()).read_text(errors="replace").splitlines()
    times: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
    for event in filter(None, map(_event, lines)):
        facts = event.get("args", {})
        if event["name"].endswith(_SUFFIX) and facts.get("op_name") not in schema.OPS:
            key = event["name"].removesuffix(_SUFFIX), facts["op_name"], facts["provider"]
            times[key].append(event["dur"])
    # A node in a loop runs several times in each run.
    nodes = (StandardNode(*key, statistics.median(t) * len(t) / _RUNS) for key, t in times.items())
    return sorted(nodes, key=lambda node: -node.microseconds)


def _event(line: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(line.rstrip(",")))
    except ValueError:
        return None
