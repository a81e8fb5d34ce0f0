"""Tables and progress bars. Output is plain when piped, and names are never read as markup."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from onnxfuse.report import printable

if TYPE_CHECKING:
    from onnxfuse.measure.benchmark import Benchmark, Contender
    from onnxfuse.measure.serving import Point
    from onnxfuse.measure.tuning import TuneResult
    from onnxfuse.runtime.environment import Environment

CONTENDER_COLUMNS = (
    *("Median ms", "p95 ms", "p99 ms", "With copies ms"),
    *("Items/s", "First run ms", "GPU MiB"),
)
POINT_COLUMNS = ("Batch", "Threads", "Items/s", "Median ms", "p99 ms")
# A pipe has no width to wrap to.
_PIPE_WIDTH = 1000
# A quick timing cannot tell less than this from noise.
_LEAST_GAIN = 1.03


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Shows progress on standard error, if that is a terminal."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("loading", total=None)
        yield lambda step, done, total: bar.update(
            task, description=printable(step), completed=done, total=total
        )


def contender_cells(contender: Contender) -> list[str]:
    timing, memory = contender.timing, contender.timing.gpu_memory_bytes
    return [
        *map(
            _milliseconds, (timing.median_ms, timing.p95_ms, timing.p99_ms, timing.with_copies_ms)
        ),
        rate(contender.throughput),
        f"{timing.first_run_ms:,.0f}",
        "-" if memory is None else f"{memory / 2**20:,.0f}",
    ]


def point_cells(point: Point) -> list[str]:
    latencies = map(_milliseconds, (point.median_ms, point.p99_ms))
    return [str(point.batch), str(point.threads), rate(point.throughput), *latencies]


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


def _milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def conditions(result: Benchmark) -> str:
    from onnxfuse.harness.inputs import format_shapes  # Needs onnx, which `info` must not.

    shapes = format_shapes(result.input_shapes)
    parts = (result.gpu or "CPU", f"ONNX Runtime {result.onnxruntime}", result.precision, shapes)
    return printable(", ".join(parts))


def verdict(result: Benchmark) -> str | None:
    """None on the CPU, where no fused kernel runs."""
    if not (result.speedup and result.gpu):
        return None
    return f"The fused model runs at {result.speedup:.2f}x the speed of the original at its best."


def print_quick_timing(timing: Mapping[str, Any]) -> None:
    if "error" in timing:
        print(printable(f"Timing: not measured: {timing['error']}"))
        return
    before, after = timing["original_ms"], timing["optimized_ms"]
    print(f"Timing: {before:.3f} ms -> {after:.3f} ms ({before / after:.2f}x), with no options set")
    if before < _LEAST_GAIN * after:
        message = "the optimized model is no faster here; `onnxfuse bench` shows where time goes"
        print(f"warning: {message}", file=sys.stderr)


def print_benchmark(result: Benchmark) -> None:
    print(result.parity or "Parity: not checked")
    if not result.contenders:
        print("Nothing was timed.")
        return
    print(f"\n{conditions(result)}")
    rows = ([entry.name, *contender_cells(entry), entry.settings] for entry in result.contenders)
    _print_table(["Model", *CONTENDER_COLUMNS, "Settings"], rows, numeric=CONTENDER_COLUMNS)
    if result.sweep:
        print("\nrun() with NumPy arrays")
        points = ([point.model, *point_cells(point)] for point in result.sweep)
        _print_table(["Model", *POINT_COLUMNS], points, numeric=POINT_COLUMNS)
    if text := verdict(result):
        print(f"\n{text}")
    for note in result.notes:
        print(printable(note))


def print_tuning(result: TuneResult) -> None:
    changed = [choice for choice in result.choices if choice.kernel != choice.default_kernel]
    print(f"Timed {len(result.choices)} problems on {result.gpu}; {len(changed)} changed kernel.")
    numeric = ("Nodes", "Before us", "After us")
    rows = [
        [
            choice.problem,
            str(choice.nodes),
            "-" if choice.default_microseconds is None else f"{choice.default_microseconds:.1f}",
            f"{choice.microseconds:.1f}",
            choice.kernel,
        ]
        for choice in changed
    ]
    if rows:
        _print_table(["Problem", *numeric, "Kernel"], rows, numeric)
    for choice in result.choices:
        for kernel in choice.rejected:
            print(f"warning: {kernel} gave a wrong result for {choice.problem}", file=sys.stderr)


def print_environment(found: Environment) -> None:
    gpu, api = found.gpu, found.driver_api
    facts = {
        "onnxfuse": found.onnxfuse,
        "Python": found.python,
        "onnx": found.onnx,
        "ONNX Runtime": found.onnxruntime,
        "Providers": ", ".join(found.providers),
        "Library": found.library_path,
        "Kernels for": ", ".join(found.library.architectures if found.library else ()),
        "Driver": f"supports CUDA {api // 1000}.{api % 1000 // 10}" if api else None,
        "GPU": f"{gpu.name} (sm_{gpu.capability}, {gpu.multiprocessors} SMs)" if gpu else None,
    }
    for label, value in facts.items():
        print(printable(f"{label:<14}{value or 'none'}"))
    for fault in found.faults:
        print(f"\nProblem: {printable(fault.problem)}\nFix: {fault.fix}")
    print("\nOptimized models will run on the " + ("CPU, unfused." if found.obstacle else "GPU."))


def _print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str]
) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(
            heading, justify="right" if heading in numeric else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)
