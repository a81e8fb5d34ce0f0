"""The native library's own entry points: device facts, traces, and single kernels."""

import ctypes
import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime.library import get_library_path

# What the positions of a list of buffers stand for; see `launch`.
_POSITIONS = (
    *("X", "W", "B", "Z", "scale", "shift", "slope", "slope2"),
    *("input_scale", "input_shift", "input_gate", "Y", "shortcut.X", "shortcut.W"),
    *("expand.W", "expand.B", "squeeze.W", "squeeze.B", "excite.W", "excite.B", "excite.Y"),
)
LAUNCH_BUFFER_COUNT = len(_POSITIONS)

#: The candidate that runs a block as its parts.
APART = "apart"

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
    #: Machine code, as "sm_90", and the PTX that later GPUs compile, as "compute_80".
    architectures: tuple[str, ...] = ()


@dataclass(frozen=True)
class Op:
    #: By position. An empty name only keeps a position that other ops use.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: All that the library reads, besides `revision`.
    attributes: frozenset[str]


@dataclass(frozen=True)
class OpTable:
    #: The latest that the library runs.
    revision: int
    ops: Mapping[str, Op]


@dataclass(frozen=True)
class Declaration:
    name: str
    #: What a GPU must be able to do.
    needs: frozenset[str]
    #: The lists of steps that it runs, each step as the features that it may use.
    patterns: tuple[tuple[frozenset[str], ...], ...]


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
    #: The problems of the blocks that it ran as a part of, outermost first.
    blocks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidate:
    """A way to run a problem, and the cost model's estimate for it."""

    name: str
    predicted: float | None
    #: A small kernel ahead of this one brings the input to a form that it can read.
    prepares_input: bool = False
    #: A small kernel after this one ends its epilogue, or stores its result.
    finishes_output: bool = False


@dataclass(frozen=True)
class Measurement:
    name: str
    microseconds: float
    correct: bool
    predicted: float | None


def info() -> LibraryInfo:
    """The library's version and architectures, and the calling thread's GPU if they suit it."""
    reply = call("OnnxfuseInfo")
    device = reply.get("device")
    return LibraryInfo(
        reply["version"],
        Device(device["name"], device["capability"], device["multiprocessors"]) if device else None,
        reply.get("device_error"),
        tuple(reply.get("architectures", ())),
    )


@contextmanager
def trace(*, timed: bool = False) -> Iterator[list[Launch]]:
    """Yields a list that, once the block ends, holds every node the library ran during it.

    The trace covers all threads. Graph replays do not appear, and `timed` cannot be used while a
    graph is being captured.
    """
    launches: list[Launch] = []
    with _trace_lock:
        call("OnnxfuseStartTimedTrace" if timed else "OnnxfuseStartTrace")
        try:
            yield launches
        finally:
            reply = call("OnnxfuseStopTrace")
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
            tuple(entry.get("blocks", ())),
        )
        for entry in reply["launches"]
    )


def op_table() -> OpTable:
    """The ops as the library registers and reads them."""
    reply = call("OnnxfuseOps")
    return OpTable(
        reply["revision"],
        {
            op["name"]: Op(tuple(op["inputs"]), tuple(op["outputs"]), frozenset(op["attributes"]))
            for op in reply["ops"]
        },
    )


def declarations() -> list[Declaration]:
    """What each kernel says of itself."""
    return [
        Declaration(
            entry["name"],
            frozenset(entry["needs"]),
            tuple(tuple(map(frozenset, pattern)) for pattern in entry["patterns"]),
        )
        for entry in call("OnnxfuseKernels", b"")["kernels"]
    ]


def candidates(problem: str) -> list[Candidate]:
    """The ways to run `problem`, best first: its kernels, and `APART` for a block."""
    return [
        Candidate(
            entry["name"],
            entry.get("predicted"),
            entry.get("prepares_input", False),
            entry.get("finishes_output", False),
        )
        for entry in call("OnnxfuseKernels", problem.encode())["kernels"]
    ]


def kernels(problem: str = "") -> list[Candidate]:
    """The kernels that can run `problem` whole, best first; every kernel for an empty string."""
    return [candidate for candidate in candidates(problem) if candidate.name != APART]


def measure(problem: str) -> list[Measurement]:
    """Checks and times each candidate on the current GPU. The heuristic's choice is first."""
    reply = call("OnnxfuseMeasure", problem.encode())
    return [
        Measurement(
            entry["name"],
            float("inf") if entry.get("microseconds") is None else entry["microseconds"],
            entry["correct"],
            entry.get("predicted"),
        )
        for entry in reply["kernels"]
    ]


def launch(
    problem: str, kernel: str, buffers: Mapping[str, int | None] | Sequence[int | None]
) -> None:
    """Runs one candidate to completion on device pointers; an absent operand is None or 0.

    Operands have the names of FusedConv's inputs, and the output is "Y". Those of a block's other
    steps follow the step's name, as in "expand.W". A norm is "norm.Y", and is made with
    "norm.scale", "norm.B", "norm.sample_scale" and "norm.sample_shift".

    A list holds FusedConv's first eleven inputs, its output, the shortcut and its weights,
    MobileConv's last six inputs, and its gate.
    """
    if not isinstance(buffers, Mapping):
        if len(buffers) != LAUNCH_BUFFER_COUNT:
            raise ValueError(f"a launch takes {LAUNCH_BUFFER_COUNT} pointers, not {len(buffers)}")
        # A list has places for every step, and what it holds for an absent one means nothing.
        steps = {"", *re.findall(r"\b(shortcut|expand|squeeze)=0*[1-9]", problem)}
        steps |= {"excite"} if "squeeze" in steps else set()
        named = zip(_POSITIONS, buffers, strict=True)
        buffers = {name: address for name, address in named if name.rpartition(".")[0] in steps}
    given = {name.encode(): address for name, address in buffers.items() if address}
    names = (ctypes.c_char_p * len(given))(*given)
    addresses = (ctypes.c_void_p * len(given))(*given.values())
    call("OnnxfuseLaunchNamed", problem.encode(), kernel.encode(), len(given), names, addresses)


@cache
def _load(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise OnnxfuseError(f"cannot load the native library: {error}") from error


def call(name: str, *arguments: object) -> Any:
    """Calls one of the library's entry points, and returns its reply."""
    return entry_point(name)(*arguments)


def entry_point(name: str) -> Callable[..., Any]:
    """Like `call`, for a caller that cannot spend the time to look it up again."""
    path = get_library_path()
    try:
        function = getattr(_load(path), name)
    except AttributeError as error:
        raise OnnxfuseError(f"{path} has no {name}; rebuild it with `pip install .`") from error
    function.restype = ctypes.c_char_p

    def checked(*arguments: object) -> Any:
        text = function(*arguments)
        reply = {} if text == b"{}" else json.loads(text.decode(errors="replace"))
        if "error" in reply:
            raise OnnxfuseError(reply["error"])
        return reply

    return checked
