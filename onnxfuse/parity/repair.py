"""Fuse, check, and keep wide what overflows float16."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxfuse.parity.result import Verification
from onnxfuse.pipeline import OptimizeResult
from onnxfuse.report import printable

# One round finds every large tensor, but the next check may fail on other generated inputs.
_MOST_REPAIRS = 3


def optimize_and_check(
    fuse: Callable[..., OptimizeResult],
    keep_fp32: Sequence[str],
    verify: Callable[..., Verification] | None,
    say: Callable[[str], None] = lambda _: None,
    verbose: bool = False,
) -> tuple[OptimizeResult, Verification | None]:
    """`fuse` takes `keep_fp32`, and `verify` its result. Each report is said before its check."""
    kept = list(keep_fp32)
    causes: list[str] = []
    while True:
        result = fuse(keep_fp32=kept)
        if causes:
            added = ", ".join(kept[len(keep_fp32) :])
            result.report.notes.append(
                f"float16 overflowed at {causes[0]}, so these nodes were kept in float32: {added}"
            )
        say(result.report.to_text(verbose))
        if verify is None:
            return result, None
        parity = verify(result.model)
        if parity.overflow is None:
            return result, parity
        new = tuple(pattern for pattern in parity.overflow.nodes if pattern not in kept)
        may_repair = result.report.precision == "fp16" and len(causes) < _MOST_REPAIRS
        if not (new and may_repair and parity.status == "failed"):
            return result, replace(parity, overflow=replace(parity.overflow, nodes=new))
        first = parity.overflow.first
        causes.append(first.original_node)
        kept += new
        say(printable(f"Float16 overflows at {first.original_node}: {first.reason}."))
        say(f"Optimizing again, with {len(new)} more nodes in float32.\n")
        del result
