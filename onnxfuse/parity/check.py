"""`verify`: runs both models on the same inputs, and judges the difference."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files.model_io import ModelSource, borrow_model
from onnxfuse.files.protos import all_nodes
from onnxfuse.harness.inputs import (
    VERIFY_SIZES,
    Array,
    CannotGenerateError,
    Feeds,
    InputSource,
    InputSpec,
    Shapes,
    format_shapes,
    generate_inputs,
    input_specs,
    load_inputs,
)
from onnxfuse.harness.runner import RunError
from onnxfuse.harness.textures import Texture, patchy_noise, printed_page
from onnxfuse.ops import schema
from onnxfuse.parity import probes
from onnxfuse.parity.candidate import run_candidate
from onnxfuse.parity.compare import Comparison, Noise, Tolerance, compare
from onnxfuse.parity.layers import compare_layers
from onnxfuse.parity.reference import Reference
from onnxfuse.parity.result import Status, Verification
from onnxfuse.runtime import environment

_SUPPLY_INPUTS = "Supply real inputs with --inputs FILE.npz (numpy.savez, one array per input name)"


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
) -> Verification:
    """Compares `optimized` with `original` run in true float32. Neither model is changed.

    The optimized model may be off by a small multiple of the error that the unfused model makes
    at the same precision. `rtol` and `atol` replace that bound with an elementwise one. `layers`
    also compares the tensors between nodes.
    """
    tolerance = _tolerance(rtol, atol)
    original, optimized = borrow_model(original), borrow_model(optimized)
    device = environment.resolve_device(device)
    precision = precision_of(optimized, device)
    specs = input_specs(original, optimized, shapes=shapes)
    supplied = None if inputs is None else load_inputs(inputs, specs)
    gpu = environment.inspect().gpu if device == "cuda" else None
    base = Verification("not verified", "", device, precision, gpu=gpu.name if gpu else None)

    if difference := _interface_difference(original, optimized):
        return replace(base, status="failed", reason=difference)
    try:
        reference = Reference(original)
    except RunError as error:
        return replace(base, reason=f"ONNX Runtime cannot load the original model: {error}")
    guessed = [spec.name for spec in specs if supplied is None and not spec.is_noise_meaningful]
    # A second texture gets a turn if the model's answer to the first was too faint to judge.
    for texture in (patchy_noise, printed_page):
        try:
            feeds, expected = _run_reference(reference, specs, supplied, seed, texture)
        except CannotGenerateError as error:
            return replace(base, reason=f"{error}. {_SUPPLY_INPUTS}")
        result = _judge(base, reference, optimized, feeds, expected, tolerance, guessed)
        if result.status != "not verified" or not result.outputs or guessed or supplied:
            break
    if not (layers and result.outputs):
        return result
    del reference, expected
    report = compare_layers(original, optimized, feeds, device, precision, tolerance)
    return replace(result, layers=report)


def _judge(
    base: Verification,
    reference: Reference,
    optimized: onnx.ModelProto,
    feeds: Feeds,
    expected: Mapping[str, Array],
    tolerance: Tolerance | None,
    guessed: Sequence[str],
) -> Verification:
    base = replace(base, input_shapes={name: array.shape for name, array in feeds.items()})
    try:
        actual, launches = run_candidate(optimized, feeds, base.device, base.precision)
    except RunError as error:
        if (base.device, base.precision) == ("cpu", "bf16") and "NOT_IMPLEMENTED" in str(error):
            return replace(base, reason=f"this bfloat16 model needs a GPU to run: {error}")
        return replace(base, status="failed", reason=f"the optimized model does not run: {error}")
    try:
        outputs = _compare_outputs(reference, feeds, expected, actual, base.precision, tolerance)
    except RunError as error:
        reason = f"no tolerance could be derived, so give --rtol and --atol: {error}"
        return replace(base, reason=reason)
    status, reason = _conclude(outputs, guessed)
    return replace(
        base,
        status=status,
        reason=reason,
        outputs=tuple(outputs),
        kernels=dict(Counter(run.kernel for run in launches if run.provider == "cuda")),
        gpu_nodes=tuple(dict.fromkeys(run.node for run in launches if run.provider == "cuda")),
        cpu_nodes=tuple(dict.fromkeys(run.node for run in launches if run.provider != "cuda")),
    )


def _tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{name} must be finite and not negative, and is {value}")
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)


def precision_of(optimized: onnx.ModelProto, device: str) -> str:
    """The coarsest arithmetic that running the model on `device` involves."""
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


def _run_reference(
    reference: Reference,
    specs: Sequence[InputSpec],
    supplied: Feeds | None,
    seed: int,
    texture: Texture,
) -> tuple[Feeds, dict[str, Array]]:
    if supplied is not None:
        try:
            return supplied, reference.run(supplied)
        except RunError as error:
            raise InputError(f"the original model cannot run on these inputs: {error}") from None
    failures: dict[str, str] = {}
    for sizes in VERIFY_SIZES:
        feeds = generate_inputs(specs, sizes, seed, texture)
        tried = format_shapes({name: array.shape for name, array in feeds.items()})
        if tried not in failures:
            try:
                return feeds, reference.run(feeds)
            except RunError as error:
                failures[tried] = str(error)
    tried, why = next(iter(failures.items()))
    raise CannotGenerateError(f"the original model does not run on random inputs ({tried}: {why})")


def _compare_outputs(
    reference: Reference,
    feeds: Feeds,
    expected: Mapping[str, Array],
    actual: Mapping[str, Array],
    precision: str,
    tolerance: Tolerance | None,
) -> list[Comparison]:
    random = reference.random_outputs(feeds, expected)
    noise: dict[str, Noise] = {} if tolerance else reference.noise(feeds, expected, precision)
    roundoff = probes.ARITHMETIC[precision].roundoff

    def judge(name: str) -> Comparison:
        if name in random:
            return Comparison(name, "unjudged", "it is random, and differs from run to run")
        if name not in actual:
            return Comparison(name, "mismatch", "the optimized model does not return it")
        return compare(name, expected[name], actual[name], tolerance or noise[name], roundoff)

    return [judge(name) for name in expected]


def _conclude(outputs: Sequence[Comparison], guessed: Sequence[str]) -> tuple[Status, str]:
    def explain(output: Comparison) -> str:
        return f"output {output.name!r}: {output.reason}"

    for output in outputs:
        if output.verdict == "mismatch":
            return "failed", explain(output)
    for output in outputs:
        if output.verdict == "unjudged" or all(other.verdict == "blank" for other in outputs):
            return "not verified", f"{explain(output)}. {_SUPPLY_INPUTS}"
    if guessed:
        reason = f"input {guessed[0]!r} holds ids, lengths or flags, which could only be guessed"
        return "not verified", f"{reason}. {_SUPPLY_INPUTS}"
    return "passed", ""
