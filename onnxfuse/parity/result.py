"""The outcome of a parity check."""

import math
import shlex
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from onnxfuse.harness.inputs import format_shapes
from onnxfuse.parity.compare import Comparison
from onnxfuse.report import printable

Status = Literal["passed", "failed", "not verified"]

_TENSORS_SHOWN = 3


@dataclass(frozen=True)
class Divergence:
    """A node of the optimized model, and the original's node that makes the same tensor."""

    node: str
    original_node: str
    tensor: str
    reason: str

    def __str__(self) -> str:
        return f"{self.node} (the original's {self.original_node}): {self.reason}"


@dataclass(frozen=True)
class Overflow:
    first: Divergence
    #: Patterns for `keep_fp32`: the nodes that make or read a value too large for float16.
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class LayerReport:
    compared: int
    first_divergence: Divergence | None
    first_overflow: Divergence | None
    #: Patterns for `--keep-fp32`: the nodes that make or read a value too large for float16.
    overflowing_nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verification:
    status: Status
    #: Why the check failed, or could not be made.
    reason: str
    device: str
    precision: str
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: tuple[Comparison, ...] = ()
    #: How often each of the library's CUDA kernels ran. Empty if only the graph was checked.
    kernels: dict[str, int] = field(default_factory=dict)
    #: Fused nodes that ran on the GPU, each named once however many kernels it launched.
    gpu_nodes: tuple[str, ...] = ()
    #: Fused nodes that ONNX Runtime gave to the library's CPU kernels in a CUDA session.
    cpu_nodes: tuple[str, ...] = ()
    gpu: str | None = None
    layers: LayerReport | None = None
    #: The tensors that go into choices, such as a detector's boxes and scores.
    choices: tuple[Comparison, ...] = ()
    #: Looked for if a float16 model fails, or with `layers`.
    overflow: Overflow | None = None
    #: How many sets of inputs there were. `input_shapes` are the first one's.
    samples: int = 0
    failed_sample: int | None = None
    notes: tuple[str, ...] = ()
    #: The quantized tensors of the first sample, each made from the same ones before it.
    quantized: tuple[Comparison, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def checked(self) -> str:
        """What the result speaks for."""
        if self.kernels:
            return f"the GPU kernels ({sum(self.kernels.values())} launches on {self.gpu})"
        if self.device == "cuda":
            return f"the graph only, on {self.gpu}; no onnxfuse kernel ran"
        return "the graph only, on the CPU; the GPU kernels were not run"

    def to_dict(self) -> dict[str, Any]:
        result = {**asdict(self), "passed": self.passed, "checked": self.checked}
        # JSON has no infinity, which is the relative error against an all-zero reference.
        for kind in ("outputs", "choices", "quantized"):
            result[kind] = [
                {key: None if value == math.inf else value for key, value in comparison.items()}
                for comparison in result[kind]
            ]
        return result

    def to_text(self) -> str:
        lines = [f"Parity: {self.status}" + (f": {self.reason}" if self.reason else "")]
        if self.outputs or self.choices:
            shapes = format_shapes(self.input_shapes)
            if self.samples > 1:
                shapes += f", in {self.samples} samples"
                shapes += "" if self.failed_sample is None else f"; {self.failed_sample} fails"
            lines.append(f"  Checked {self.checked}.")
            lines.append(f"  Arithmetic: {self.precision}. Inputs: {shapes or 'none'}.")
        if self.cpu_nodes:
            lines.append(f"  Ran on the CPU instead: {', '.join(self.cpu_nodes)}")
        lines += [f"  {output.name}: {_describe(output)}" for output in self.outputs]
        for title, inner in (
            ("Tensors that go into choices", self.choices),
            ("Quantized tensors", self.quantized),
        ):
            lines += [f"  {title}: {len(inner)}, the worst first"] * bool(inner)
            worst = sorted(inner, key=_severity, reverse=True)[:_TENSORS_SHOWN]
            lines += [f"    {tensor.name}: {_describe(tensor)}" for tensor in worst]
        lines += [f"  Note: {note}" for note in self.notes]
        if self.layers:
            lines.append(f"Layers compared: {self.layers.compared}")
            lines.append(f"  First to differ: {self.layers.first_divergence or 'none'}")
        if self.overflow:
            lines.append(f"  First float16 overflow: {self.overflow.first}")
        if self.overflow and self.overflow.nodes:
            options = (f"--keep-fp32 {shlex.quote(node)}" for node in self.overflow.nodes)
            lines.append(f"  Optimize again with: {' '.join(options)}")
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.to_text()


def _describe(output: Comparison) -> str:
    parts = [output.reason] if output.reason else []
    for label, error, allowed in (
        ("relative error", output.error, output.allowed_error),
        ("largest error", output.peak_error, output.allowed_peak_error),
    ):
        if error is not None:
            limit = "" if allowed is None else f" (allowed {allowed:.1e})"
            parts.append(f"{label} {error:.1e}{limit}")
    return "; ".join(parts)


def _severity(comparison: Comparison) -> tuple[bool, bool, float]:
    return comparison.verdict == "mismatch", comparison.verdict == "unjudged", comparison.excess
