"""`bench`: times the original model beside the fused one, at equal precision."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files.atomic import scratch_folder
from onnxfuse.files.model_io import ModelSource, borrow_model, save_model
from onnxfuse.files.protos import copy_of
from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.inputs import Shapes, input_specs
from onnxfuse.harness.runner import RunError
from onnxfuse.harness.supplied import InputSource, timing_inputs
from onnxfuse.measure.profile import Layer, profile_layers
from onnxfuse.measure.timing import Job, Timing, time_in_subprocess
from onnxfuse.ops import schema
from onnxfuse.parity import probes
from onnxfuse.parity.check import Progress, precision_of, verify
from onnxfuse.parity.result import Verification
from onnxfuse.pipeline import convert_precision, optimize
from onnxfuse.report import Leftover
from onnxfuse.runtime import environment

ORIGINAL_DEFAULT = "original, default"
ORIGINAL_BEST = "original, best"
FUSED_DEFAULT = "fused, default"
FUSED_BEST = "fused, best"
_GRAPH_CONTENDERS = (ORIGINAL_BEST, FUSED_BEST)

# Each is tried with a CUDA graph, and the fastest is the original's best.
_BEST_SETTINGS: tuple[dict[str, int], ...] = (
    {},
    {"prefer_nhwc": 1},
    {"prefer_nhwc": 1, "fuse_conv_bias": 1},
)


@dataclass(frozen=True)
class Contender:
    name: str
    settings: str
    timing: Timing
    #: Rows of the first input per second, at the median.
    throughput: float


@dataclass(frozen=True)
class Benchmark:
    """If parity failed, nothing was timed, and `contenders` is empty."""

    device: str
    gpu: str | None
    onnxruntime: str | None
    precision: str
    input_shapes: dict[str, tuple[int, ...]]
    parity: Verification | None
    contenders: tuple[Contender, ...] = ()
    layers: tuple[Layer, ...] = ()
    #: Nodes that ONNX Runtime's own kernels still run, by op.
    standard_ops: dict[str, int] = field(default_factory=dict)
    leftovers: tuple[Leftover, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def speedup(self) -> float | None:
        """The fastest original's median over the fastest fused one's."""
        before, after = self.fastest("original"), self.fastest("fused")
        return before.timing.median_ms / after.timing.median_ms if before and after else None

    def fastest(self, side: str) -> Contender | None:
        matching = (entry for entry in self.contenders if entry.name.startswith(side))
        return min(matching, key=lambda entry: entry.timing.median_ms, default=None)

    def to_dict(self) -> dict[str, Any]:
        result = asdict(self)
        for contender in result["contenders"]:
            contender.update(contender.pop("timing"))
        parity = self.parity.to_dict() if self.parity else None
        return {**result, "parity": parity, "speedup": self.speedup}


def bench(
    original: ModelSource,
    optimized: ModelSource,
    *,
    inputs: InputSource | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    device: str = "auto",
    seconds: float = 1.0,
    check_parity: bool = True,
    progress: Progress = lambda *_: None,
) -> Benchmark:
    """Checks parity, then times each contender for `seconds`, with its tensors on the device."""
    if not 0 < seconds < math.inf:
        raise InputError(f"the time per contender must be positive, and is {seconds}")
    original, optimized = borrow_model(original), borrow_model(optimized)
    device = environment.resolve_device(device)
    precision = precision_of(optimized, device)
    # The inputs are read twice.
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    feeds = timing_inputs(original, optimized, inputs=inputs, shapes=shapes, seed=seed)
    machine = environment.inspect()
    gpu = machine.gpu if device == "cuda" else None

    with scratch_folder() as folder:
        before, after = folder / "original.onnx", folder / "fused.onnx"
        jobs = list(_jobs(Job(str(before), feeds, device, seconds), str(after), precision))
        steps = len(jobs) + 2
        progress("checking parity", 0, steps)
        sizes = {name: array.shape for name, array in feeds.items()}
        parity = None
        if check_parity and inputs is not None:
            parity = verify(original, optimized, inputs=inputs, device=device)
        elif check_parity:
            # Handed the generated inputs, verify would trust them as it does a user's own.
            parity = verify(original, optimized, shapes=sizes, seed=seed, device=device)
        gpu_name = gpu.name if gpu else None
        result = Benchmark(device, gpu_name, machine.onnxruntime, precision, sizes, parity)
        if parity and parity.status == "failed":
            return result
        save_model(_equal_baseline(original, optimized, precision), before)
        save_model(optimized, after)
        contenders, notes = _race(jobs, feeds, lambda name, done: progress(name, done + 1, steps))

    progress("timing layers", steps - 1, steps)
    if precision == "bf16" and not probes.is_narrow(original):
        notes.append("The original was timed in fp16, since ONNX Runtime has few bfloat16 kernels.")
    if not gpu:
        notes.append("Timed on the CPU, through the function bodies: the fused kernels need a GPU.")
    standard = [node for node in optimized.graph.node if node.domain != schema.DOMAIN]
    return replace(
        result,
        contenders=tuple(contenders),
        layers=tuple(profile_layers(optimized, feeds, precision, gpu)) if gpu else (),
        standard_ops=dict(Counter(node.op_type for node in standard).most_common()),
        leftovers=_leftovers(original, standard, precision),
        notes=tuple(notes),
    )


def _jobs(plain: Job, fused_path: str, precision: str) -> Iterator[tuple[str, Job]]:
    on_gpu = plain.device == "cuda"
    if on_gpu and precision == "fp32":
        plain = replace(plain, cuda_options={"use_tf32": 0})
    fused = replace(plain, model_path=fused_path, with_library=on_gpu)
    yield ORIGINAL_DEFAULT, plain
    for settings in _BEST_SETTINGS if on_gpu else ():
        options = {**plain.cuda_options, **settings}
        yield ORIGINAL_BEST, replace(plain, cuda_options=options, cuda_graph=True)
    yield FUSED_DEFAULT, fused
    if on_gpu:
        yield FUSED_BEST, replace(fused, cuda_graph=True)


def _race(
    jobs: Sequence[tuple[str, Job]], feeds: Feeds, progress: Callable[[str, int], None]
) -> tuple[list[Contender], list[str]]:
    """The fastest job of each name, and a note for each setting that could not run."""
    batch = next((array.shape[0] for array in feeds.values() if array.ndim), 1)
    fastest: dict[str, Contender] = {}
    notes = []
    for done, (name, job) in enumerate(jobs):
        progress(f"timing {name}", done)
        settings = [f"{key}={value}" for key, value in job.cuda_options.items()]
        try:
            timing = time_in_subprocess(job)
        except RunError as error:
            if name == FUSED_DEFAULT:
                problem = "the fused model does not run" if fastest else "neither model runs"
                raise RunError(f"{problem} on these inputs: {error}") from None
            notes.append(f"Could not time {name} ({', '.join(settings) or 'no options'}): {error}")
            continue
        settings += ["CUDA graph"] * timing.cuda_graph
        if name not in fastest or timing.median_ms < fastest[name].timing.median_ms:
            throughput = 1e3 * batch / timing.median_ms
            fastest[name] = Contender(name, ", ".join(settings), timing, throughput)
    if any(name in fastest and not fastest[name].timing.cuda_graph for name in _GRAPH_CONTENDERS):
        notes.append("A CUDA graph could not be captured; `optimize --shape` often allows one.")
    return list(fastest.values()), notes


def _equal_baseline(
    original: onnx.ModelProto, optimized: onnx.ModelProto, precision: str
) -> onnx.ModelProto:
    """The unfused model, with the fused one's precision and frozen sizes."""
    if precision in ("fp16", "bf16") and not probes.is_narrow(original):
        # ONNX Runtime has almost no bfloat16 kernels, and emulating them would flatter us.
        baseline = convert_precision(original, "fp16")
    else:
        baseline = copy_of(original)
    frozen = {spec.name: spec.dims or () for spec in input_specs(optimized)}
    for value in baseline.graph.input:
        dims = value.type.tensor_type.shape.dim
        for dim, size in zip(dims, frozen.get(value.name, ()), strict=False):
            if isinstance(size, int):
                dim.dim_value = size
    return baseline


def _leftovers(
    original: onnx.ModelProto, standard: Sequence[onnx.NodeProto], precision: str
) -> tuple[Leftover, ...]:
    """The convs and transposes in the fused model, with the reasons that the optimizer gives."""
    left = [node for node in standard if node.op_type in ("Conv", "ConvTranspose", "Transpose")]
    if not left:
        return ()
    report = optimize(original, precision=precision).report
    leftovers = (*report.unfused_convs, *report.unfused_norms, *report.transposes)
    reasons = {item.node: item.reason for item in leftovers}
    labels = ((node.name or node.output[0], node.op_type) for node in left)
    return tuple(Leftover(label, reasons.get(label, f"a {op_type}")) for label, op_type in labels)
