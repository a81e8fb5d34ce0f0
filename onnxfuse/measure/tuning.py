"""`tune`: times the valid kernels for each distinct problem, and records the winners."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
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

#: A node's position, and the problems of one launch: the blocks that it is a part of, then its own.
NodeLaunch = tuple[int, tuple[str, ...]]


@dataclass(frozen=True)
class Choice:
    """The outcome for one distinct problem. The kernel "apart" runs a block as its parts."""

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
        if node.domain == schema.DOMAIN and node.op_type in schema.PLANNED_OPS
    ]
    if not nodes:
        raise InputError("the model has no fused nodes to tune; run `onnxfuse optimize` first")
    feeds = timing_inputs(model, inputs=inputs, shapes=shapes, seed=seed)
    environment.resolve_device("cuda")
    library = native.info()
    if library.device is None:
        raise OnnxfuseError(f"tuning needs a GPU: {library.device_error}")

    prefix = "|".join((_RECORD_FORMAT, library.device.name, library.version))
    choices = record_winners(nodes, prefix, lambda: _trace(model, nodes, feeds), progress)
    return TuneResult(model, library.device.name, choices)


def record_winners(
    nodes: Sequence[onnx.NodeProto],
    stamp_prefix: str,
    trace: Callable[[], Sequence[NodeLaunch]],
    progress: Callable[[str, int, int], None],
) -> tuple[Choice, ...]:
    """Measures each problem that the nodes will run: a block, and its parts if they are faster."""
    choices: dict[str, Choice] = {}
    users: defaultdict[str, set[int]] = defaultdict(set)
    has_unseen_parts = True
    while has_unseen_parts:
        launches, has_unseen_parts = trace(), False
        total = len({*choices, *(problem for _, problems in launches for problem in problems)})
        for index, problems in launches:
            for problem in problems:
                if problem not in choices:
                    progress(problem, len(choices), total)
                    choices[problem] = choose(problem, 0, native.measure(problem))
                is_apart = choices[problem].kernel == native.APART
                if index not in users[problem]:
                    users[problem].add(index)
                    record(nodes[index], f"{stamp_prefix}|{problem}", choices[problem].kernel)
                    # It ran whole, so only another run can show its parts.
                    has_unseen_parts |= is_apart and problem == problems[-1]
                if not is_apart:
                    break
    return tuple(replace(choice, nodes=len(users[problem])) for problem, choice in choices.items())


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


def _trace(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], feeds: Feeds
) -> list[NodeLaunch]:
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
    found = [
        (numbers[launch.node], (*launch.blocks, launch.problem))
        for launch in launches
        if launch.problem and launch.provider == "cuda" and launch.node in numbers
    ]
    if not found:
        raise OnnxfuseError("no fused node ran on the GPU with these inputs; nothing to tune")
    return found
