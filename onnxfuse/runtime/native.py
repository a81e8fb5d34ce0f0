"""The native library's own entry points: device facts, traces, and single kernels."""

import ctypes
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime.library import get_library_path

# FusedConv's first eleven inputs, its output, the shortcut and its weights, MobileConv's last six
# inputs, and its gate.
LAUNCH_BUFFER_COUNT = 21

# The library keeps one trace for the whole process.
_trace_lock = threading.Lock()


@dataclass(frozen=True)
class Device:
    name: str
    capability: int
    multiprocessors: int


@dataclass(frozen=True)
class LibraryInfo:
    version: str
    device: Device | None
    device_error: str | None


@dataclass(frozen=True)
class Launch:
    """One node that the library ran. Only convolutions have a `problem`."""

    node: str
    op: str
    provider: str
    kernel: str
    problem: str | None
    flops: float
    bytes: float
    microseconds: float | None


@dataclass(frozen=True)
class Candidate:
    """A kernel that can run a problem, and the cost model's estimate for it."""

    name: str
    predicted: float | None


@dataclass(frozen=True)
class Measurement:
    name: str
    microseconds: float
    correct: bool
    predicted: float | None


def info() -> LibraryInfo:
    """The library's version, and the calling thread's current GPU."""
    reply = _call("OnnxfuseInfo")
    device = reply.get("device")
    return LibraryInfo(
        reply["version"],
        Device(device["name"], device["capability"], device["multiprocessors"]) if device else None,
        reply.get("device_error"),
    )


@contextmanager
def trace(*, timed: bool = False) -> Iterator[list[Launch]]:
    """Yields a list that, once the block ends, holds every node the library ran during it.

    The trace covers all threads. Graph replays do not appear, and `timed` cannot be used while a
    graph is being captured.
    """
    launches: list[Launch] = []
    with _trace_lock:
        _call("OnnxfuseStartTimedTrace" if timed else "OnnxfuseStartTrace")
        try:
            yield launches
        finally:
            reply = _call("OnnxfuseStopTrace")
    launches.extend(
        Launch(
            entry["node"],
            entry["op"],
            entry["provider"],
            entry["kernel"],
            entry.get("problem") or None,
            entry.get("flops", 0),
            entry.get("bytes", 0),
            entry.get("microseconds"),
        )
        for entry in reply["launches"]
    )


def kernels(problem: str = "") -> list[Candidate]:
    """The kernels that can run `problem`, best first; every kernel for an empty string."""
    reply = _call("OnnxfuseKernels", problem.encode())
    return [Candidate(entry["name"], entry.get("predicted")) for entry in reply["kernels"]]


def measure(problem: str) -> list[Measurement]:
    """Checks and times each valid kernel on the current GPU. The heuristic's choice is first."""
    reply = _call("OnnxfuseMeasure", problem.encode())
    return [
        Measurement(
            entry["name"],
            float("inf") if entry.get("microseconds") is None else entry["microseconds"],
            entry["correct"],
            entry.get("predicted"),
        )
        for entry in reply["kernels"]
    ]


def launch(problem: str, kernel: str, buffers: Sequence[int | None]) -> None:
    """Runs one kernel to completion on device pointers; an absent input is None or 0."""
    if len(buffers) != LAUNCH_BUFFER_COUNT:
        raise ValueError(f"a launch takes {LAUNCH_BUFFER_COUNT} pointers, not {len(buffers)}")
    pointers = (ctypes.c_void_p * LAUNCH_BUFFER_COUNT)(*buffers)
    _call("OnnxfuseLaunch", problem.encode(), kernel.encode(), pointers)


@cache
def _load(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise OnnxfuseError(f"cannot load the native library: {error}") from error


def _call(name: str, *arguments: object) -> Any:
    path = get_library_path()
    try:
        function = getattr(_load(path), name)
    except AttributeError as error:
        raise OnnxfuseError(f"{path} has no {name}; rebuild it with `pip install .`") from error
    function.restype = ctypes.c_char_p
    reply = json.loads(function(*arguments).decode(errors="replace"))
    if "error" in reply:
        raise OnnxfuseError(reply["error"])
    return reply
