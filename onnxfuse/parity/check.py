"""`verify`: runs both models on the same inputs, and judges the difference."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx
import onnxruntime

from onnxfuse.calibration.scheme import is_calibrated, with_scheme_of
from onnxfuse.errors import InputError
from onnxfuse.files.model_io import ModelSource, borrow_model
from onnxfuse.files.protos import all_nodes
from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.inputs import (
    CannotGenerateError,
    InputSpec,
    Shapes,
    concrete_shapes,
    format_shapes,
    generate_inputs,
    input_specs,
)
from onnxfuse.harness.runner import RunError
from onnxfuse.harness.sandbox import open_sandbox
from onnxfuse.harness.supplied import InputSource, load_samples
from onnxfuse.harness.textures import patchy_noise, printed_page
from onnxfuse.ir.interface import with_interface_of
from onnxfuse.ops import links, schema
from onnxfuse.ops.exact_bodies import restore_bodies
from onnxfuse.parity import probes
from onnxfuse.parity.compare import Tolerance
from onnxfuse.parity.layers import compare_layers, in_turns
from onnxfuse.parity.noise import NoiseError, judge_trial
from onnxfuse.parity.overflow import find_overflow
from onnxfuse.parity.pair import Pair
from onnxfuse.parity.result import Verification
from onnxfuse.parity.sizes import sizes_to_try
from onnxfuse.parity.stir import stir
from onnxfuse.parity.survey import element_counts, survey
from onnxfuse.parity.trial import OptimizedError, OriginalError, Trial
from onnxfuse.parity.verdict import SUPPLY_INPUTS, Tally
from onnxfuse.runtime import environment

# Called with what is about to be done, how many steps are finished, and how many there are.
Progress = Callable[[str, int, int], None]

# Samples share each session, and their results share the disk.
_SAMPLES_IN_A_TRIAL = 16
# Thresholds in a row: a detector has one for its proposals, its scores and its suppression.
_MOST_STIRS = 4
# The original, the optimized model, the same with default options, and one draw of the rounding.
_STEPS_IN_A_TRIAL = 4
# The values of a ResNet-50's quantized tensors at a batch of about 64, which take eight turns.
_MOST_FOLLOWED = 1 << 29
_UNFOLLOWED = "the quantized tensors are too large to judge one by one; smaller inputs allow that"
_STIRRED = "nothing passed a threshold, so values were also moved across it to check what follows"


def verify(
    original: ModelSource,
    optimized: ModelSource,
    *,
    inputs: InputSource | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    device: str = "auto",
    rtol: float | None = None,
    atol: float | None = None,
    layers: bool = False,
    progress: Progress = lambda *_: None,
) -> Verification:
    """Compares `optimized` with `original` run in true float32. Neither model is changed.

    The optimized model may be off by a small multiple of the error that the unfused model makes
    at the same precision. `rtol` and `atol` replace that bound with an elementwise one. `layers`
    also compares the tensors between nodes.
    """
    tolerance = checked_tolerance(rtol, atol)
    with open_sandbox() as sandbox:
        optimized = sandbox.hold(optimized)
        if is_calibrated(optimized):
            adapted = with_interface_of(borrow_model(original), optimized)
            original = with_scheme_of(adapted, optimized)
        original = with_interface_of(sandbox.hold(original), optimized)
        for model in (original, optimized):
            probes.open_zero_sizes(model)
        environment.require_current_runtime(onnxruntime.__version__)
        device = environment.resolve_device(device)
        if device == "cpu" and not optimized.functions:
            restore_bodies(optimized)
        specs = input_specs(original, optimized, shapes=shapes)
        supplied = None if inputs is None else load_samples(inputs, specs)
        gpu = environment.inspect().gpu if device == "cuda" else None
        base = Verification("not verified", "", device, precision_of(optimized, device))
        base = replace(
            base, gpu=gpu.name if gpu else None, notes=tuple(supplied.notes if supplied else ())
        )

        if difference := _interface_difference(original, optimized):
            return replace(base, status="failed", reason=difference)
        try:
            pair = Pair(sandbox, original, optimized, device, base.precision)
        except RunError as error:
            return replace(base, reason=f"the original model cannot be probed: {error}")
        check = _Check(pair, base, tolerance, progress)
        result = check.on_supplied(supplied.feeds) if supplied else check.on_generated(specs, seed)
        return check.diagnosed(result, layers)


class _Check:
    def __init__(
        self, pair: Pair, base: Verification, tolerance: Tolerance | None, progress: Progress
    ) -> None:
        self._pair, self._base, self._tolerance, self._progress = pair, base, tolerance, progress
        self._done, self._planned = 0, _STEPS_IN_A_TRIAL
        #: All that the original has run on for the latest result, with a failing sample first.
        self._samples: Sequence[Feeds] = ()

    def on_supplied(self, samples: Sequence[Feeds]) -> Verification:
        self._planned *= math.ceil(len(samples) / _SAMPLES_IN_A_TRIAL)
        try:
            return self._judge(samples, guessed=(), is_supplied=True)
        except OriginalError as error:
            raise InputError(f"the original model cannot run on these inputs: {error}") from None

    def on_generated(self, specs: Sequence[InputSpec], seed: int) -> Verification:
        guessed = [spec.name for spec in specs if not spec.is_noise_meaningful]
        failures: dict[str, str] = {}
        try:
            self._step("choosing sizes")
            choices = sizes_to_try(self._pair, specs)
        except CannotGenerateError as error:
            return replace(self._base, reason=f"{error}. {SUPPLY_INPUTS}")
        for sizes in choices:
            shapes = zip((spec.name for spec in specs), concrete_shapes(specs, sizes), strict=True)
            if (tried := format_shapes(dict(shapes))) in failures:
                continue
            try:
                result = self._judge([generate_inputs(specs, sizes, seed, patchy_noise)], guessed)
                is_faint = result.status == "not verified" and result.outputs and not guessed
                if is_faint and any(len(shape) == 4 for shape in result.input_shapes.values()):
                    result = self._judge(
                        [generate_inputs(specs, sizes, seed, printed_page)], guessed
                    )
                return result
            except OriginalError as error:
                failures[tried] = str(error)
        tried, why = next(iter(failures.items()))
        problem = f"the original model does not run on random inputs ({tried}: {why})"
        return replace(self._base, reason=f"{problem}. {SUPPLY_INPUTS}")

    def diagnosed(self, result: Verification, layers: bool) -> Verification:
        """Adds the overflow that explains a failure, and the layers if they are wanted."""
        pair, may_overflow = self._pair, result.precision in ("fp16", "int8")
        if not self._samples or not (layers or (may_overflow and result.status == "failed")):
            return result
        self._step("finding the largest values")
        try:
            extents = survey(pair, self._samples)
            result = replace(
                result, overflow=find_overflow(pair, extents) if may_overflow else None
            )
            if not layers:
                return result
            report = compare_layers(
                pair, self._samples[0], extents, result.overflow, self._tolerance, self._step
            )
        except RunError as error:
            return replace(result, notes=(*result.notes, f"the layers were not examined: {error}"))
        return replace(result, layers=report)

    def _step(self, description: str) -> None:
        self._progress(description, self._done, max(self._planned, self._done + 1))
        self._done += 1

    def _judge(
        self, samples: Sequence[Feeds], guessed: Sequence[str], is_supplied: bool = False
    ) -> Verification:
        pair, self._samples = self._pair, ()
        tally = Tally(pair.flow)
        shapes = {name: array.shape for name, array in samples[0].items()}
        result = replace(self._base, input_shapes=shapes, samples=len(samples))
        try:
            for start in range(0, len(samples), _SAMPLES_IN_A_TRIAL):
                some = samples[start : start + _SAMPLES_IN_A_TRIAL]
                trial = Trial(pair, some, self._tolerance, self._step)
                tally.add(judged := judge_trial(trial))
                result = _with_runs(result, trial)
                if wrong := [start + case.sample for case, c in judged if c.verdict == "mismatch"]:
                    self._samples = [samples[wrong[0]], *samples]
                    result = replace(result, failed_sample=wrong[0])
                    break
            else:
                result = self._stirred(result, trial, tally)
                result = self._followed(result, samples[0], tally)
        except OriginalError:
            raise
        except OptimizedError as error:
            self._samples = samples
            return replace(result, status="failed", reason=str(error))
        except NoiseError as error:
            reason = f"no tolerance could be derived, so give --rtol and --atol: {error}"
            return replace(result, reason=reason)
        except RunError as error:
            problem = "ONNX Runtime cannot load the original model, or a probed copy of either"
            return replace(result, reason=f"{problem}: {error}")
        self._samples = self._samples or samples
        status, reason = tally.conclude(guessed, is_supplied)
        outputs, choices = tuple(tally.outputs.values()), tuple(tally.choices.values())
        result = replace(result, outputs=outputs, choices=choices)
        return replace(
            result, status=status, reason=reason, quantized=tuple(tally.quantized.values())
        )

    def _followed(self, result: Verification, sample: Feeds, tally: Tally) -> Verification:
        """Judges each layer of a quantized model by itself. Given bounds are for the outputs."""
        pair, followable = self._pair, self._pair.followable
        if not followable or tally.has_failed or self._tolerance:
            return result
        counts = element_counts(pair, sample, [c.tensor for c in followable])
        if sum(counts.values()) > _MOST_FOLLOWED:
            return replace(result, notes=(*result.notes, _UNFOLLOWED))
        turns = list(in_turns(followable, counts))
        self._planned += len(turns) * (_STEPS_IN_A_TRIAL - 1)
        judged = []
        for turn in turns:
            names, is_last = {c.tensor for c in turn}, turn is turns[-1]
            earlier = pair.quantized.feeding([*names, *pair.outputs * is_last], followable) - names
            followed = [c for c in followable if c.tensor in names | earlier]
            trial = Trial(pair, [sample], None, self._step, followed=followed)
            judged += [
                (case, found)
                for case, found in judge_trial(trial)
                if case.name in names or (is_last and not (case.inner and case.name in earlier))
            ]
        tally.add_followed(judged, {c.tensor for c in followable})
        return result

    def _stirred(self, result: Verification, trial: Trial, tally: Tally) -> Verification:
        """Runs what lies behind the thresholds that let nothing through."""
        for _ in range(_MOST_STIRS):
            if tally.has_failed or not (forced := stir(trial, tally.blank)):
                break
            self._planned += _STEPS_IN_A_TRIAL - 1
            samples, forced = trial.samples[:1], [*trial.forced, *forced]
            try:
                trial = Trial(self._pair, samples, self._tolerance, self._step, forced=forced)
                # The values are not the model's own, so only a clear answer counts.
                tally.add(pair for pair in judge_trial(trial) if pair[1].verdict != "unjudged")
            except OptimizedError:
                raise
            except RunError:
                break
            result = replace(result, notes=tuple(dict.fromkeys((*result.notes, _STIRRED))))
        return result


def _with_runs(result: Verification, trial: Trial) -> Verification:
    """With the trial's notes, and what the library launched for one sample."""
    on_gpu = [launch for launch in trial.launches if launch.provider == "cuda"]
    return replace(
        result,
        kernels=dict(Counter(launch.kernel for launch in on_gpu)),
        gpu_nodes=tuple(dict.fromkeys(launch.node for launch in on_gpu)),
        cpu_nodes=tuple(
            dict.fromkeys(run.node for run in trial.launches if run.provider != "cuda")
        ),
        notes=tuple(dict.fromkeys((*result.notes, *trial.notes))),
    )


def checked_tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{name} must be finite and not negative, and is {value}")
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)


def precision_of(optimized: onnx.ModelProto, device: str) -> str:
    """The coarsest arithmetic that running the model on `device` involves."""
    if any(map(links.runs_bytes, all_nodes(optimized))):
        return "int8"
    types = probes.element_types(optimized)
    if onnx.TensorProto.BFLOAT16 in types:
        return "bf16"
    if onnx.TensorProto.FLOAT16 in types:
        return "fp16"
    wants_fp32 = [
        any(attribute.name == "math" and attribute.s == b"fp32" for attribute in node.attribute)
        for node in all_nodes(optimized)
        if node.domain == schema.DOMAIN and node.op_type in schema.TUNABLE_OPS
    ]
    return "fp32" if device == "cpu" or (wants_fp32 and all(wants_fp32)) else "tf32"


def _interface_difference(original: onnx.ModelProto, optimized: onnx.ModelProto) -> str | None:
    def describe(name: str, element_type: int) -> str:
        return f"{name} ({onnx.TensorProto.DataType.Name(element_type).lower()})"

    def inputs(model: onnx.ModelProto) -> list[str]:
        return [describe(spec.name, spec.element_type) for spec in input_specs(model)]

    def outputs(model: onnx.ModelProto) -> list[str]:
        return [describe(v.name, v.type.tensor_type.elem_type) for v in model.graph.output]

    for kind, listing in (("inputs", inputs), ("outputs", outputs)):
        before, after = ", ".join(listing(original)), ", ".join(listing(optimized))
        if before != after:
            return f"the original's {kind} are {before}, but the optimized model's are {after}"
    return None
