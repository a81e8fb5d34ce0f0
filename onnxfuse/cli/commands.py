"""Arguments and exit codes. Each command imports what it needs, so that `--help` is instant."""

import functools
import io
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import typer
from typer import Argument, Option

import onnxfuse
from onnxfuse.cli import files
from onnxfuse.errors import InputError, OnnxfuseError
from onnxfuse.report import printable

if TYPE_CHECKING:
    from onnxfuse.parity.result import Verification

_Number = TypeVar("_Number", int, float)

PARITY_FAILED = 1
BAD_INPUT = 2

app = typer.Typer(
    help="Fuse the convolution chains of an ONNX model, and run them on fast CUDA kernels.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Original = Annotated[Path, Argument(metavar="ORIGINAL", help="The model before optimizing.")]
Optimized = Annotated[Path, Argument(metavar="OPTIMIZED", help="The optimized model.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME:1x3x224x224", help="An input's shape. Repeatable."),
]
Inputs = Annotated[
    list[Path] | None,
    Option(metavar="FILE.npz", help="Real inputs: an .npz, an .npy or a folder. Repeatable."),
]
Rtol = Annotated[float | None, Option(help="A relative tolerance, in place of the derived ones.")]
Atol = Annotated[float | None, Option(help="An absolute tolerance, in place of the derived ones.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The seed of generated inputs.")]
Device = Annotated[str, Option(metavar="auto|cuda|cpu", help="Where to run the model.")]
Layers = Annotated[bool, Option("--layers", help="Name the first node that differs.")]
NoVerify = Annotated[bool, Option("--no-verify", help="Skip the parity check.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A model's names may not fit the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="onnxfuse")
    except OnnxfuseError as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory; try smaller input shapes")
    except OSError as error:
        _fail(str(error))
    except (ImportError, AttributeError):
        from onnxfuse.runtime import environment

        if environment.inspect().onnxruntime is not None:
            raise
        _fail(str(environment.inspect().obstacle))


def _fail(message: str) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(BAD_INPUT)


def _print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def _numbers(option: str, texts: Sequence[str], kind: Callable[[str], _Number]) -> list[_Number]:
    """From lists such as `1,8,32` and `[1, 8]`."""
    try:
        items = (re.split(r"\s*[,;]\s*|\s+", text.strip("[]() ,")) for text in texts)
        return [kind(item) for each in items for item in each]
    except ValueError:
        whole = "whole " * (kind is int)
        raise InputError(
            f"{option} takes {whole}numbers and commas, not {' '.join(texts)!r}"
        ) from None


def _verify_with_bar(*models: Any, **options: Any) -> "Verification":
    from onnxfuse.cli import terminal

    with terminal.progress_bar() as progress:
        return onnxfuse.verify(*models, **options, progress=progress)


def _optimize_with_bar(model: Path, **options: Any) -> Any:
    from onnxfuse.cli import terminal

    with terminal.progress_bar() as progress:
        return onnxfuse.optimize(model, **options, progress=progress)


def _quick_timing(original: Path, optimized: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The model is written by now, so a failure is only reported."""
    from onnxfuse.measure.benchmark import quick_timing

    try:
        before, after = quick_timing(original, optimized, **inputs)
    except OnnxfuseError as error:
        return {"error": str(error)}
    return {"original_ms": before, "optimized_ms": after}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"onnxfuse {onnxfuse.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""


@app.command()
def optimize(
    model: Annotated[Path, Argument(metavar="MODEL", help="The ONNX model to optimize.")],
    output: Annotated[
        Path | None, Option("-o", "--output", help="Where to write.  [default: MODEL.fused.onnx]")
    ] = None,
    precision: Annotated[
        str,
        Option(metavar="keep|fp32|tf32|fp16|bf16|int8", help="The arithmetic of the new model."),
    ] = "keep",
    shapes: Annotated[
        list[str] | None,
        Option("--shape", metavar="NAME:1x3x224x224", help="Freeze an input's shape. Repeatable."),
    ] = None,
    keep_fp32: Annotated[
        list[str] | None,
        Option("--keep-fp32", metavar="PATTERN", help="Keep matching nodes float32. Repeatable."),
    ] = None,
    calibrate: Annotated[
        list[Path] | None,
        Option(metavar="DATA", help="Samples for int8: an .npz, an .npy or a folder. Repeatable."),
    ] = None,
    no_block_fusion: Annotated[
        bool, Option("--no-block-fusion", help="Keep each convolution a node of its own.")
    ] = False,
    no_function_bodies: Annotated[
        bool, Option("--no-function-bodies", help="Make a missing library an error at load.")
    ] = False,
    uint8_input: Annotated[
        bool, Option("--uint8-input", help="Take the image as bytes, in NHWC.")
    ] = False,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Subtract this from those bytes.  [default: 0]")
    ] = None,
    std: Annotated[
        str | None, Option(metavar="R,G,B", help="Then divide them by this.  [default: 1]")
    ] = None,
    image: Annotated[
        str | None, Option(metavar="NAME", help="The input that is the image, of several.")
    ] = None,
    fp16_outputs: Annotated[
        bool, Option("--fp16-outputs", help="Return float16 in place of float32.")
    ] = False,
    no_verify: NoVerify = False,
    no_timing: Annotated[bool, Option("--no-timing", help="Skip the timing on the GPU.")] = False,
    verbose: Annotated[
        bool, Option("-v", "--verbose", help="List every node that is left, with its reason.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Write nothing unless parity passes; exit 2 if unsettled.")
    ] = False,
    verify_shapes: Annotated[
        list[str] | None,
        Option(
            "--verify-shape",
            metavar="NAME:1x3x224x224",
            help="An input's shape for the check alone, which stays open. Repeatable.",
        ),
    ] = None,
    rtol: Rtol = None,
    atol: Atol = None,
    layers: Layers = False,
    inputs: Inputs = None,
    seed: Seed = 0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Fuse a model, check its parity, and save it."""
    from onnxfuse.cli import terminal
    from onnxfuse.harness.inputs import parse_shapes
    from onnxfuse.parity.check import checked_tolerance
    from onnxfuse.parity.repair import optimize_and_check
    from onnxfuse.runtime.environment import resolve_device

    if strict and no_verify:
        raise InputError("--strict needs the check that --no-verify skips")
    if not uint8_input and (mean, std, image) != (None, None, None):
        raise InputError("--mean, --std and --image need --uint8-input")
    pixels = _numbers("--mean", [mean or "0"], float), _numbers("--std", [std or "1"], float)
    output = output or files.fused_name(model)
    files.check_model_output(output, sources=[model, *(inputs or ()), *(calibrate or ())])
    fuse = functools.partial(
        _optimize_with_bar if calibrate else onnxfuse.optimize,
        model,
        calibration=calibrate or None,
        precision=precision.lower(),
        shapes=(frozen := parse_shapes(shapes or (), model)),
        block_fusion=not no_block_fusion,
        uint8_input=onnxfuse.Uint8Input(*pixels, image) if uint8_input else None,
        fp16_outputs=fp16_outputs,
        function_bodies=not no_function_bodies,
    )
    check = None
    if not no_verify:
        checked_tolerance(rtol, atol)
        sizes = parse_shapes(verify_shapes or (), model, "--verify-shape")
        if clash := next((n for n in sizes if sizes[n] != frozen.get(n, sizes[n])), None):
            raise InputError(f"--shape freezes input {clash!r}, so it has no other shape to check")
        given = {"inputs": inputs or None, "shapes": sizes, "seed": seed}
        check = functools.partial(
            _verify_with_bar,
            model,
            **given,
            device=resolve_device(device),
            rtol=rtol,
            atol=atol,
            layers=layers,
        )
    say = (lambda _: None) if as_json else functools.partial(print, flush=True)
    result, parity = optimize_and_check(fuse, keep_fp32 or [], check, say, verbose)
    status = parity.status if parity else "passed"
    is_written = status == "passed" or (status == "not verified" and not strict)
    if is_written:
        result.save(output)
    is_timed = is_written and not no_timing and parity is not None and bool(parity.kernels)
    timing = functools.partial(_quick_timing, model, result.model, given) if is_timed else None

    if as_json:
        _print_json(
            {
                **result.report.to_dict(),
                "parity": parity.to_dict() if parity else None,
                "output": str(output) if is_written else None,
                "timing": timing and timing(),
            }
        )
    else:
        print(parity or "Parity: not checked")
        can_trace = status == "failed" and parity and (parity.outputs or parity.choices)
        hint = " Add --layers to find the first node that differs." * bool(can_trace and not layers)
        print(f"Wrote {printable(str(output))}" if is_written else f"Nothing was written.{hint}")
        if timing:
            terminal.print_quick_timing(timing())
    if not is_written:
        raise typer.Exit(PARITY_FAILED if status == "failed" else BAD_INPUT)
    if status == "not verified":
        print("warning: the model was written, but is not verified", file=sys.stderr)


@app.command()
def verify(
    original: Original,
    optimized: Optimized,
    shapes: Shapes = None,
    inputs: Inputs = None,
    seed: Seed = 0,
    device: Device = "auto",
    rtol: Rtol = None,
    atol: Atol = None,
    layers: Layers = False,
    as_json: Json = False,
) -> None:
    """Compare an optimized model's outputs with the original's."""
    from onnxfuse.harness.inputs import parse_shapes

    result = _verify_with_bar(
        original,
        optimized,
        inputs=inputs or None,
        shapes=parse_shapes(shapes or (), original),
        seed=seed,
        device=device,
        rtol=rtol,
        atol=atol,
        layers=layers,
    )
    if as_json:
        _print_json(result.to_dict())
    else:
        print(result)
    if not result.passed:
        raise typer.Exit(PARITY_FAILED if result.status == "failed" else BAD_INPUT)


@app.command()
def bench(
    original: Annotated[
        Path, Argument(metavar="ORIGINAL", help="The model before optimizing, or any one model.")
    ],
    optimized: Annotated[
        Path | None, Argument(metavar="[OPTIMIZED]", help="The optimized model.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(metavar="keep|fp32|tf32|fp16|bf16", help="To optimize a single model at."),
    ] = None,
    batches: Annotated[
        list[str] | None, Option("--batch", metavar="1,8,32", help="Batch sizes to sweep.")
    ] = None,
    threads: Annotated[
        list[str] | None, Option(metavar="1,4,8", help="Counts of calling threads to sweep.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(metavar="PROVIDER", help="Also time the original on this provider. Repeatable."),
    ] = None,
    shapes: Shapes = None,
    inputs: Inputs = None,
    seed: Seed = 0,
    device: Device = "auto",
    seconds: Annotated[float, Option(help="How long to time each contender.")] = 1.0,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a self-contained page.")
    ] = None,
    no_verify: NoVerify = False,
    as_json: Json = False,
) -> None:
    """Time the original and the optimized model side by side."""
    from onnxfuse.cli import page, terminal
    from onnxfuse.harness.inputs import parse_shapes

    if report:
        files.check_output(report, sources=[original, optimized, *(inputs or ())])
    with terminal.progress_bar() as progress:
        result = onnxfuse.bench(
            original,
            optimized,
            inputs=inputs or None,
            shapes=parse_shapes(shapes or (), original),
            seed=seed,
            device=device,
            seconds=seconds,
            check_parity=not no_verify,
            precision=precision,
            batches=_numbers("--batch", batches or (), int),
            threads=_numbers("--threads", threads or (), int),
            against=against or (),
            progress=progress,
        )
    if as_json:
        _print_json(result.to_dict())
    else:
        terminal.print_benchmark(result)
    if not result.contenders:
        raise typer.Exit(PARITY_FAILED)
    if report:
        files.write_text(report, page.render(result, title=original.name))
        print(f"Wrote {printable(str(report))}", file=sys.stderr if as_json else sys.stdout)


@app.command()
def tune(
    model: Optimized,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Where to write.  [default: OPTIMIZED itself]")
    ] = None,
    shapes: Shapes = None,
    inputs: Inputs = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Record this GPU's fastest kernels in an optimized model."""
    from onnxfuse.cli import terminal
    from onnxfuse.harness.inputs import parse_shapes

    output = output or model
    files.check_model_output(output, sources=inputs or (), replaceable=model)
    with terminal.progress_bar() as progress:
        result = onnxfuse.tune(
            model,
            inputs=inputs or None,
            shapes=parse_shapes(shapes or (), model),
            seed=seed,
            progress=progress,
        )
    result.save(output)
    if as_json:
        _print_json({**result.to_dict(), "output": str(output)})
    else:
        terminal.print_tuning(result)
        print(f"Wrote {printable(str(output))}")


@app.command()
def info(as_json: Json = False) -> None:
    """Show versions, the GPU, and what is missing for a GPU run."""
    from onnxfuse.cli import terminal
    from onnxfuse.runtime import environment

    if as_json:
        _print_json(environment.inspect().to_dict())
    else:
        terminal.print_environment(environment.inspect())
