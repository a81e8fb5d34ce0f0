"""`tune`: times the valid kernels for each distinct problem, and records the winners."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx

from onnxfuse.errors import InputError, OnnxfuseError
from onnxfuse.files.model_io import ModelSource, load_model, save_model
from onnxfuse.files.protos import all_nodes
from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.inputs import Shapes
from onnxfuse.harness.runner import Runner
from onnxfuse.harness.supplied import InputSource, timing_inputs
from onnxfuse.ops import schema
from onnxfuse.runtime import environment, native

_RECORD_FORMAT = "1"
# A smaller lead than this is timing noise, and would make the choice vary from run to run.
_MIN_GAIN = 0.02
# Kernels are timed alone. In a network the heuristic's choice, which leaves its neighbours room to
# start early, more than makes up a smaller lead than this.
_MIN_GAIN_MICROSECONDS = 0.6


@dataclass(frozen=True)
class Choice:
    """The outcome for one distinct problem."""

    problem: str
    nodes: int
    default_kernel: str
    default_microseconds: float | None
    kernel: str
    microseconds: float
    #: Kernels that gave a wrong answer, and so were not considered.
    rejected: tuple[str, ...]


@dataclass(frozen=True)
class TuneResult:
    model: onnx.ModelProto
    gpu: str
    choices: tuple[Choice, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        save_model(self.model, path)

    def to_dict(self) -> dict[str, Any]:
        return {"gpu": self.gpu, "choices": [asdict(choice) for choice in self.choices]}


def tune(
    model: ModelSource,
    *,
    inputs: InputSource | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> TuneResult:
    """Returns a copy of an optimized model that names the fastest kernels for these shapes."""
    model = load_model(model)
    nodes = [
        node
        for node in all_nodes(model)
        if node.domain == schema.DOMAIN and node.op_type in schema.TUNABLE_OPS
    ]
    if not nodes:
        raise InputError("the model has no fused nodes to tune; run `onnxfuse optimize` first")
    feeds = timing_inputs(model, inputs=inputs, shapes=shapes, seed=seed)
    environment.resolve_device("cuda")
    library = native.info()
    if library.device is None:
        raise OnnxfuseError(f"tuning needs a GPU: {library.device_error}")

    users = _nodes_by_problem(model, nodes, feeds)
    choices = []
    for done, (problem, indices) in enumerate(users.items()):
        progress(problem, done, len(users))
        choice = choose(problem, len(indices), native.measure(problem))
        stamp = "|".join((_RECORD_FORMAT, library.device.name, library.version, problem))
        for index in indices:
            record(nodes[index], stamp, choice.kernel)
        choices.append(choice)
    return TuneResult(model, library.device.name, tuple(choices))


def choose(problem: str, nodes: int, measurements: Sequence[native.Measurement]) -> Choice:
    """The fastest correct kernel. The first measurement is of the heuristic's choice."""
    usable = [entry for entry in measurements if entry.correct and entry.microseconds < math.inf]
    if not usable:
        raise OnnxfuseError(f"no kernel gave a correct result for {problem}")
    default = measurements[0]
    best = min(usable, key=lambda entry: entry.microseconds)
    margin = max(_MIN_GAIN * default.microseconds, _MIN_GAIN_MICROSECONDS)
    if default in usable and default.microseconds - best.microseconds < margin:
        best = default
    return Choice(
        problem,
        nodes,
        default.name,
        default.microseconds if default in usable else None,
        best.name,
        best.microseconds,
        tuple(entry.name for entry in measurements if not entry.correct),
    )


def record(node: onnx.NodeProto, stamp: str, kernel: str) -> None:
    """Sets the kernel for one stamp, and keeps the records of other GPUs and problems."""
    attribute = next((entry for entry in node.attribute if entry.name == "tuning"), None)
    if attribute is None:
        attribute = node.attribute.add(name="tuning", type=onnx.AttributeProto.STRINGS)
    prefix = f"{stamp}|".encode()
    kept = [entry for entry in attribute.strings if not entry.startswith(prefix)]
    attribute.strings[:] = sorted([*kept, prefix + kernel.encode()])


def _nodes_by_problem(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], feeds: Feeds
) -> dict[str, set[int]]:
    """Traces one run. Names may be empty or repeated, so the nodes carry numbers meanwhile."""
    names = [node.name for node in nodes]
    numbers = {f"onnxfuse/tuned/{index}": index for index in range(len(nodes))}
    for node, label in zip(nodes, numbers, strict=True):
        node.name = label
    runner = Runner(model, "cuda")
    for node, name in zip(nodes, names, strict=True):
        node.name = name

    with native.trace() as launches:
        runner.run(feeds)
    users: dict[str, set[int]] = {}
    for launch in launches:
        if launch.problem and launch.provider == "cuda" and launch.node in numbers:
            users.setdefault(launch.problem, set()).add(numbers[launch.node])
    if not users:
        raise OnnxfuseError("no fused node ran on the GPU with these inputs; nothing to tune")
    return users
