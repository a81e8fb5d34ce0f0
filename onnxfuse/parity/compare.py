"""Judges one tensor against its reference."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxfuse.harness.inputs import Array, format_shape

# How many times the unfused model's own error the fused model may make. The largest of many
# errors varies more from run to run than their norm does.
NORM_MULTIPLE = 3.0
PEAK_MULTIPLE = 5.0

# "blank" is a match that shows nothing, and "unjudged" a tensor that no comparison could settle.
Verdict = Literal["match", "mismatch", "blank", "unjudged"]


@dataclass(frozen=True)
class Comparison:
    """`error` is the L2 norm of the difference over that of the reference, and `peak_error` the
    largest absolute difference. For integers, `error` is the share of elements that differ."""

    name: str
    verdict: Verdict
    reason: str = ""
    error: float | None = None
    allowed_error: float | None = None
    peak_error: float | None = None
    allowed_peak_error: float | None = None


@dataclass(frozen=True)
class Tolerance:
    """Elementwise bounds, as in `numpy.allclose`."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class Noise:
    """How far rounding alone moves a tensor, in the units of `Comparison`."""

    error: float = 0.0
    peak_error: float = 0.0
    changes_shape: bool = False

    def worst(self, other: "Noise") -> "Noise":
        return Noise(
            max(self.error, other.error),
            max(self.peak_error, other.peak_error),
            self.changes_shape or other.changes_shape,
        )


def measure_noise(reference: Array, rounded: Array) -> Noise:
    if reference.shape != rounded.shape:
        return Noise(changes_shape=True)
    if not _is_float(reference):
        return Noise(_share_different(reference, rounded))
    finite = np.isfinite(reference) & np.isfinite(rounded)
    return Noise(*_errors(reference[finite], rounded[finite]))


def compare(
    name: str, reference: Array, actual: Array, bound: Noise | Tolerance, roundoff: float
) -> Comparison:
    """`roundoff` is the precision's relative rounding step, which any result may be off by."""
    if reference.shape != actual.shape:
        if isinstance(bound, Noise) and bound.changes_shape:
            return Comparison(name, "unjudged", "rounding alone changes its shape")
        shapes = f"{format_shape(actual.shape)}, not {format_shape(reference.shape)}"
        return Comparison(name, "mismatch", f"its shape is {shapes}")
    if not reference.size:
        return Comparison(name, "blank", "it is empty")
    if not _is_float(reference):
        return _compare_exact(name, reference, actual, bound)

    finite = np.isfinite(reference)
    if new := np.count_nonzero(finite & ~np.isfinite(actual)):
        return Comparison(name, "mismatch", f"{new:,} of its values are newly NaN or infinite")
    if not finite.any():
        return Comparison(name, "unjudged", "the original gives only NaN or infinity")
    if not np.array_equal(reference[~finite], actual[~finite], equal_nan=True):
        return Comparison(name, "mismatch", "the original's NaN or infinite values are not kept")
    if isinstance(bound, Tolerance):
        return _compare_elementwise(name, reference[finite], actual[finite], bound)
    return _compare_with_noise(name, reference[finite], actual[finite], bound, roundoff)


def _compare_with_noise(
    name: str, reference: Array, actual: Array, noise: Noise, roundoff: float
) -> Comparison:
    error, peak = _errors(reference, actual)
    largest = float(np.abs(reference).max())
    allowed = NORM_MULTIPLE * noise.error + roundoff
    allowed_peak = PEAK_MULTIPLE * noise.peak_error + roundoff * largest
    verdict: Verdict = "match"
    reason = ""
    if error > allowed:
        verdict, reason = "mismatch", f"its relative error is {error:.2g}, over {allowed:.2g}"
    elif peak > allowed_peak:
        verdict, reason = "mismatch", f"one value is off by {peak:.2g}, over {allowed_peak:.2g}"
    elif largest == 0:
        verdict, reason = "blank", "it is all zeros"
    elif allowed >= 1:
        verdict, reason = "unjudged", "rounding alone changes it so much that zeros would pass"
    return Comparison(name, verdict, reason, error, allowed, peak, allowed_peak)


def _compare_elementwise(
    name: str, reference: Array, actual: Array, bound: Tolerance
) -> Comparison:
    error, peak = _errors(reference, actual)
    close = np.isclose(
        actual.astype(np.float64), reference.astype(np.float64), bound.rtol, bound.atol
    )
    if outside := close.size - np.count_nonzero(close):
        reason = f"{outside:,} values are outside rtol={bound.rtol:g}, atol={bound.atol:g}"
        return Comparison(name, "mismatch", reason, error, None, peak)
    if not reference.any():
        return Comparison(name, "blank", "it is all zeros", error, None, peak)
    return Comparison(name, "match", "", error, None, peak)


def _compare_exact(
    name: str, reference: Array, actual: Array, bound: Noise | Tolerance
) -> Comparison:
    """Indices and masks may flip where two scores nearly tie, as they do from rounding alone."""
    share = _share_different(reference, actual)
    allowed = NORM_MULTIPLE * bound.error if isinstance(bound, Noise) else 0.0
    if share > allowed:
        return Comparison(name, "mismatch", f"{share:.2%} of its values differ", share, allowed)
    if share > 0 and allowed >= 1:
        return Comparison(name, "unjudged", "rounding alone changes it", share, allowed)
    return Comparison(name, "match", "", share, allowed)


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def _share_different(reference: Array, actual: Array) -> float:
    return np.count_nonzero(reference != actual) / max(reference.size, 1)


def _errors(reference: Array, actual: Array) -> tuple[float, float]:
    """The relative L2 error and the largest absolute one."""
    exact = reference.astype(np.float64)
    difference = np.abs(actual - exact)
    distance, norm = float(np.linalg.norm(difference)), float(np.linalg.norm(exact))
    relative = distance / norm if norm else math.inf if distance else 0.0
    return relative, float(difference.max(initial=0.0))
