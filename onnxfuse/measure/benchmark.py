"""`bench`: times the original model beside the fused one, at equal precision."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from onnxfuse.calibration.optimize import optimize
from onnxfuse.calibration.scheme import is_calibrated
from onnxfuse.errors import InputError
from onnxfuse.files.atomic import scratch_folder
from onnxfuse.files.model_io import ModelSource, borrow_model, save_model
from onnxfuse.files.protos import copy_of
from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.inputs import Shapes, check_size, input_specs
from onnxfuse.harness.runner import RunError
from onnxfuse.harness.supplied import InputSource, timing_inputs
from onnxfuse.harness.worker import Worker
from onnxfuse.ir.interface import with_interface_of
from onnxfuse.measure.profile import Layer, profile_layers
from onnxfuse.measure.serving import Point, sweep
from onnxfuse.measure.standard_nodes import StandardNode, profile_standard_nodes
from onnxfuse.measure.timing import Job, Timing, batch_of, time_in_subprocess
from onnxfuse.ops import schema
from onnxfuse.ops.exact_bodies import restore_bodies
from onnxfuse.parity import probes
from onnxfuse.parity.check import Progress, precision_of, verify
from onnxfuse.parity.result import Verification
from onnxfuse.pipeline import convert_precision, is_optimized
from onnxfuse.report import Leftover
from onnxfuse.runtime import environment

ORIGINAL_DEFAULT = "original, default"
ORIGINAL_BEST = "original, best"
FUSED_DEFAULT = "fused, default"
FUSED_BEST = "fused, best"
_GRAPH_CONTENDERS = (ORIGINAL_BEST, FUSED_BEST)
_SUFFIX = "executionprovider"
_QUICK_SECONDS = 0.2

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
    #: `run()` with NumPy arrays, for each model, batch size and count of threads.
    sweep: tuple[Point, ...] = ()
    standard_nodes: tuple[StandardNode, ...] = ()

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
    optimized: ModelSource | None = None,
    *,
    inputs: InputSource | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    device: str = "auto",
    seconds: float = 1.0,
    check_parity: bool = True,
    progress: Progress = lambda *_: None,
    precision: str | None = None,
    batches: Sequence[int] = (),
    threads: Sequence[int] = (),
    against: Sequence[str] = (),
) -> Benchmark:
    """Checks parity, then times each contender for `seconds`, with its tensors on the device.

    A single model is timed alone if it is optimized, and else beside what `optimize` makes of it
    at `precision`. `batches` and `threads` add a sweep of `run()` on NumPy arrays. Each provider in
    `against` also runs the original.
    """
    if not 0 < seconds < math.inf:
        raise InputError(f"the time per contender must be positive, and is {seconds}")
    batches, threads = _counts("batch size", batches), _counts("count of threads", threads)
    device = environment.resolve_device(device)
    rivals = [_provider(name) for name in ([against] if isinstance(against, str) else against)]
    unfused, fused = _both(original, optimized, precision)
    if rivals and unfused is None:
        raise InputError("another provider runs the original model, so give that too")
    precision = precision_of(fused, device)
    # ONNX Runtime has few bfloat16 kernels, and no int8 convolution on the GPU.
    is_halved = precision == "bf16" or (precision == "int8" and is_calibrated(fused))
    peers_precision = "fp16" if is_halved else precision
    # The inputs are read twice.
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    models = [fused] if unfused is None else [with_interface_of(unfused, fused), fused]
    feeds = timing_inputs(*models, inputs=inputs, shapes=shapes, seed=seed)
    swept = [_at_batch(feeds, batch, fused) for batch in batches] or [feeds] * bool(threads)
    machine = environment.inspect()
    gpu = machine.gpu if device == "cuda" else None

    with scratch_folder() as folder:
        before, after = folder / "original.onnx", folder / "fused.onnx"
        jobs = list(_jobs(Job(str(before), feeds, device, seconds), str(after), precision))
        plain = jobs[0][1]
        jobs += [_rival_job(plain, provider, peers_precision) for provider in rivals]
        jobs = [(name, job) for name, job in jobs if unfused or name.startswith("fused")]
        steps = len(jobs) + 2 + bool(swept)
        progress("checking parity", 0, steps)
        sizes = {name: array.shape for name, array in feeds.items()}
        parity = None
        if check_parity and unfused and inputs is not None:
            parity = verify(unfused, fused, inputs=inputs, device=device)
        elif check_parity and unfused:
            # Handed the generated inputs, verify would trust them as it does a user's own.
            parity = verify(unfused, fused, shapes=sizes, seed=seed, device=device)
        gpu_name = gpu.name if gpu else None
        result = Benchmark(device, gpu_name, machine.onnxruntime, precision, sizes, parity)
        if parity and parity.status == "failed":
            return result
        if unfused:
            save_model(_equal_baseline(unfused, fused, peers_precision), before)
        if not (gpu or fused.functions):
            restore_bodies(fused := copy_of(fused))
        save_model(fused, after)
        contenders, notes = _race(jobs, feeds, lambda name, done: progress(name, done + 1, steps))
        timed = {entry.name for entry in contenders} - set(_GRAPH_CONTENDERS)
        served = {name: job for name, job in jobs if name in timed}
        points: list[Point] = []
        for name, job in served.items() if swept else ():
            progress(f"sweeping {name}", steps - 2, steps)
            try:
                with Worker() as worker:
                    label = name.removesuffix(", default")
                    points += worker.call(sweep, label, job, swept, threads or [1])
            except RunError as error:
                notes.append(f"Could not sweep {name}: {error}")
        progress("timing layers", steps - 1, steps)
        standard_nodes = profile_standard_nodes(served[FUSED_DEFAULT]) if gpu else []

    if is_halved and unfused and not probes.is_narrow(unfused):
        kind = "bfloat16" if precision == "bf16" else precision
        notes.append(f"The original was timed in fp16, since ONNX Runtime has few {kind} kernels.")
    if not gpu:
        notes.append("Timed on the CPU, through the function bodies: the fused kernels need a GPU.")
    standard = [node for node in fused.graph.node if node.domain != schema.DOMAIN]
    return replace(
        result,
        contenders=tuple(contenders),
        layers=tuple(profile_layers(fused, feeds, precision, gpu)) if gpu else (),
        standard_ops=dict(Counter(node.op_type for node in standard).most_common()),
        leftovers=_leftovers(unfused and models[0], standard, peers_precision),
        notes=tuple(notes),
        sweep=tuple(points),
        standard_nodes=tuple(standard_nodes),
    )


def quick_timing(
    original: ModelSource, optimized: onnx.ModelProto, **inputs: Any
) -> tuple[float, float]:
    """Milliseconds on the GPU before and after, each as it is and with no options.

    `inputs` are the arguments of `timing_inputs`.
    """
    models = with_interface_of(borrow_model(original), optimized), optimized
    feeds, times = timing_inputs(*models, **inputs), []
    with scratch_folder() as folder:
        for model in models:
            save_model(model, path := folder / "model.onnx")
            job = Job(str(path), feeds, "cuda", _QUICK_SECONDS, with_library=model is optimized)
            times.append(time_in_subprocess(job).median_ms)
    return times[0], times[1]


def _both(
    first: ModelSource, second: ModelSource | None, precision: str | None
) -> tuple[onnx.ModelProto | None, onnx.ModelProto]:
    """The original, if there is one, and the optimized model."""
    model = borrow_model(first)
    if second is None and not is_optimized(model):
        return model, optimize(model, precision=precision or "keep").model
    if precision is not None:
        raise InputError("a precision is for a single model that is not optimized yet")
    return (None, model) if second is None else (model, borrow_model(second))


def _counts(what: str, values: Sequence[int]) -> list[int]:
    if wrong := [n for n in values if not isinstance(n, numbers.Integral) or n < 1]:
        raise InputError(f"a {what} must be a positive integer, and is {wrong[0]!r}")
    return sorted(set(map(int, values)))


def _provider(name: str) -> str:
    """Its full name, from one such as `tensorrt`."""
    installed = environment.inspect().providers
    for provider in installed:
        if name.strip().lower() in (provider.lower(), provider.lower().removesuffix(_SUFFIX)):
            return provider
    raise InputError(f"this ONNX Runtime has no provider {name!r}, only {', '.join(installed)}")


def _rival_job(plain: Job, provider: str, precision: str) -> tuple[str, Job]:
    name = provider[: -len(_SUFFIX)]
    # TensorRT computes a float16 model in float32 unless it is told otherwise.
    allowed = {"fp16": ["fp16"], "int8": ["fp16", "int8"]}.get(precision, [])
    options = {f"trt_{kind}_enable": True for kind in allowed if name == "Tensorrt"}
    return name, replace(plain, provider=provider, provider_options=options)


def _at_batch(feeds: Feeds, batch: int, model: onnx.ModelProto) -> Feeds:
    """The samples repeated or cut, in each input whose first size is open and is the batch."""
    given, specs = batch_of(feeds), input_specs(model)
    names = [s.name for s in specs if feeds[s.name].shape[:1] == (given,)]
    free = [s.name for s in specs if s.name in names and not isinstance((s.dims or [""])[0], int)]
    if batch != given and (not names or names[0] not in free):
        raise InputError(f"the model's batch size is fixed, so it cannot be timed at {batch}")
    check_size(sum(feeds[name].nbytes for name in free) * batch // given, f"a batch of {batch}")
    return feeds | {name: feeds[name].take(np.arange(batch) % given, 0) for name in free}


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
    fastest: dict[str, Contender] = {}
    notes = []
    for done, (name, job) in enumerate(jobs):
        progress(f"timing {name}", done)
        settings = [
            f"{key}={value}"
            for key, value in (job.provider_options if job.provider else job.cuda_options).items()
        ]
        try:
            timing = time_in_subprocess(job)
        except RunError as error:
            if name == FUSED_DEFAULT:
                problem = (
                    "neither model runs" if done and not fastest else "the fused model does not run"
                )
                raise RunError(f"{problem} on these inputs: {error}") from None
            notes.append(f"Could not time {name} ({', '.join(settings) or 'no options'}): {error}")
            continue
        settings += ["CUDA graph"] * timing.cuda_graph
        if name not in fastest or timing.median_ms < fastest[name].timing.median_ms:
            throughput = 1e3 * batch_of(feeds) / timing.median_ms
            fastest[name] = Contender(name, ", ".join(settings), timing, throughput)
    if any(name in fastest and not fastest[name].timing.cuda_graph for name in _GRAPH_CONTENDERS):
        notes.append("A CUDA graph could not be captured; `optimize --shape` often allows one.")
    return list(fastest.values()), notes


def _equal_baseline(
    original: onnx.ModelProto, optimized: onnx.ModelProto, precision: str
) -> onnx.ModelProto:
    """The unfused model, with the fused one's precision and frozen sizes."""
    if precision in ("fp16", "bf16") and not probes.is_narrow(original):
        baseline = convert_precision(original, "fp16")
    else:
        baseline = copy_of(original)
    baseline = with_interface_of(baseline, optimized)
    frozen = {spec.name: spec.dims or () for spec in input_specs(optimized)}
    for value in baseline.graph.input:
        dims = value.type.tensor_type.shape.dim
        for dim, size in zip(dims, frozen.get(value.name, ()), strict=False):
            if isinstance(size, int):
                dim.dim_value = size
    return baseline


def _leftovers(
    original: onnx.ModelProto | None, standard: Sequence[onnx.NodeProto], precision: str
) -> tuple[Leftover, ...]:
    """The convs and transposes in the fused model, with the reasons that the optimizer gives."""
    left = [node for node in standard if node.op_type in ("Conv", "ConvTranspose", "Transpose")]
    reasons = {}
    if left and original is not None:
        report = optimize(original, precision=precision).report
        leftovers = (*report.unfused_convs, *report.unfused_norms, *report.transposes)
        reasons = {item.node: item.reason for item in leftovers}
    labels = ((node.name or node.output[0], node.op_type) for node in left)
    return tuple(Leftover(label, reasons.get(label, f"a {op_type}")) for label, op_type in labels)
