"""Judges one tensor against its reference: as a whole, and each channel or column by itself."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxfuse.harness.arrays import Array
from onnxfuse.harness.inputs import format_shape
from onnxfuse.parity.arithmetic import Arithmetic

# How many times the unfused model's own error the fused model may make. The largest of many
# errors varies more from run to run than their norm does.
NORM_MULTIPLE = 3.0
PEAK_MULTIPLE = 5.0
# A tolerance of this share of the answer would let a plainly wrong one through.
LOOSEST = 1 / 3
NOT_FINITE = "newly NaN or infinite"

# A longer axis is judged in runs of neighbouring indices.
_MOST_SLICES = 2048
# A weight that underflows is off by up to one subnormal step, and a sum has thousands of them.
_SUBNORMAL_STEPS = 64
_CHUNK_ELEMENTS = 1 << 20
_MANY_VALUES = 512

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

    @property
    def excess(self) -> float:
        """The whole tensor's error over what is allowed."""
        return (self.error or 0.0) / self.allowed_error if self.allowed_error else 0.0


@dataclass(frozen=True)
class Tolerance:
    """Elementwise bounds, as in `numpy.allclose`."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class Magnitude:
    """The root mean square and the peak of a whole tensor, then of each of its slices."""

    rms: Array
    peak: Array

    def evened(self) -> "Magnitude":
        """No slice below the whole. A quantized tensor's steps are as large in its faint slices."""
        return Magnitude(*(np.maximum(measure, measure[0]) for measure in (self.rms, self.peak)))


@dataclass(frozen=True)
class Difference:
    """What is known of a tensor before its tolerance is."""

    name: str
    shape: tuple[int, ...]
    is_float: bool
    size: Magnitude
    error: Magnitude


def screen(name: str, reference: Array, actual: Array) -> Comparison | None:
    """The verdict, if the shapes or the NaNs and infinities settle it at any tolerance."""
    if reference.shape != actual.shape:
        shapes = f"{format_shape(actual.shape)}, not {format_shape(reference.shape)}"
        return Comparison(name, "mismatch", f"its shape is {shapes}")
    if not reference.size:
        return Comparison(name, "blank", "it is empty")
    return _compare_special_values(name, reference, actual) if reference.dtype.kind == "f" else None


def examine(
    name: str, reference: Array, actual: Array, tolerance: Tolerance | None
) -> Comparison | Difference:
    """The verdict, or what `judge` needs if that depends on the noise."""
    if settled := screen(name, reference, actual):
        return settled
    is_float = reference.dtype.kind == "f"
    size = deviation(reference, np.broadcast_to(np.zeros((), reference.dtype), reference.shape))
    difference = Difference(name, reference.shape, is_float, size, deviation(reference, actual))
    if not is_float and (tolerance or not difference.error.peak[0]):
        return _judge_integers(difference, 0.0)
    return (
        _compare_elementwise(difference, reference, actual, tolerance) if tolerance else difference
    )


def deviation(reference: Array, other: Array) -> Magnitude:
    """Of the finite differences. An integer counts as 1 if it differs."""
    shape = reference.shape
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    squares, peaks = ({axis: np.zeros(shape[axis]) for axis in axes} for _ in range(2))
    total = peak = 0.0
    for index in _chunks(shape):
        block = _distance(reference[index], other[index])
        peak = max(peak, float(block.max()))
        for axis in axes:
            others = tuple(a for a in range(len(shape)) if a != axis)
            part = peaks[axis][index[axis]]
            np.maximum(part, block.max(others), out=part)
        block = np.square(block)
        total += float(block.sum())
        for axis in axes:
            squares[axis][index[axis]] += block.sum(
                tuple(a for a in range(len(shape)) if a != axis)
            )
    means, largest = [np.array([total / reference.size])], [np.array([peak])]
    for axis in axes:
        starts = _slice_starts(shape[axis])
        counts = np.diff(starts, append=shape[axis]) * (reference.size / shape[axis])
        means.append(np.add.reduceat(squares[axis], starts) / counts)
        largest.append(np.maximum.reduceat(peaks[axis], starts))
    return Magnitude(np.sqrt(np.concatenate(means)), np.concatenate(largest))


def drift(reference: Array, other: Array) -> float:
    """The root mean square of the part of the difference that one scale and one shift explain.

    It is of the values that have not saturated, and 0 if they are too few for errors to cancel.
    """
    sums, low, high = np.zeros(5), reference.min(), reference.max()
    for index in _chunks(reference.shape):
        inside = (low < reference[index]) & (reference[index] < high)
        x = np.asarray(reference[index][inside], np.float64)
        error = other[index][inside] - x
        sums += x.size, x.sum(), np.square(x).sum(), error.sum(), (error * x).sum()
    if sums[0] < _MANY_VALUES:
        return 0.0
    _, mean, square, shift, product = sums / sums[0]
    variance = square - mean**2
    scaled = (product - shift * mean) ** 2 / variance if variance > 1e-9 * square else 0.0
    return math.sqrt(shift**2 + scaled)


def judge(difference: Difference, draws: Sequence[Magnitude], arithmetic: Arithmetic) -> Comparison:
    """`draws` are how far rounding alone moved the tensor. More of them never tighten a bound."""
    name, size, error = difference.name, difference.size, difference.error
    if not draws:
        return Comparison(name, "unjudged", "rounding alone changes its shape")
    rms, peak = np.array([d.rms for d in draws]), np.array([d.peak for d in draws])
    if not difference.is_float:
        return _judge_integers(difference, NORM_MULTIPLE * float(rms[:, 0].max()) ** 2)
    allowed_rms = _allowed(rms, size.rms, NORM_MULTIPLE, arithmetic)
    allowed_peak = _allowed(peak, size.peak, PEAK_MULTIPLE, arithmetic)
    relative, allowed = (_ratio(value[0], size.rms[0]) for value in (error.rms, allowed_rms))

    verdict: Verdict = "mismatch"
    if error.rms[0] > allowed_rms[0]:
        reason = f"its relative error is {relative:.2g}, over {allowed:.2g}"
    elif error.peak[0] > allowed_peak[0]:
        reason = f"one value is off by {error.peak[0]:.2g}, over {allowed_peak[0]:.2g}"
    elif part := _worst_slice(error.rms, allowed_rms):
        found, bound = error.rms[part] / size.rms[part], allowed_rms[part] / size.rms[part]
        where = _describe_slice(difference.shape, part)
        reason = f"the relative error of {where} is {found:.2g}, over {bound:.2g}"
    elif part := _worst_slice(error.peak, allowed_peak):
        where = _describe_slice(difference.shape, part)
        reason = f"one value of {where} is off by {error.peak[part]:.2g}, over "
        reason += f"{allowed_peak[part]:.2g}"
    elif not size.peak[0]:
        verdict, reason = "blank", "it is all zeros"
    elif allowed >= LOOSEST:
        verdict, reason = "unjudged", f"rounding alone allows an error of {allowed:.0%} of it"
    else:
        verdict, reason = "match", ""
    peaks = float(error.peak[0]), float(allowed_peak[0])
    return Comparison(name, verdict, reason, relative, allowed, *peaks)


def _allowed(draws: Array, size: Array, multiple: float, arithmetic: Arithmetic) -> Array:
    """The bound on one measure, for the whole tensor and for each slice."""
    most, least = draws.max(axis=0), draws.min(axis=0)
    whole = multiple * most[0] + arithmetic.roundoff * size[0]
    # A clamp can hide a slice's noise from every draw, so it gets the whole tensor's at its scale.
    noise = np.maximum(most, size * (most[0] / size[0] if size[0] else 0.0))
    # Where the draws disagree, the slice has few independent errors, and they say less about it.
    allowed = multiple * (noise + most - least) + arithmetic.roundoff * size
    allowed += _SUBNORMAL_STEPS * arithmetic.smallest_step
    # A slice of zeros has no scale of its own.
    allowed[size == 0] = math.inf
    allowed[0] = whole
    return np.asarray(allowed)


def _worst_slice(error: Array, allowed: Array) -> int:
    """0, which is the whole tensor, if every slice is within its bound."""
    return int(np.argmax(np.where(error > allowed, error / np.maximum(allowed, 1e-300), 0)))


def _slice_starts(length: int) -> Array:
    return np.arange(0, length, -(-length // _MOST_SLICES))


def _describe_slice(shape: tuple[int, ...], part: int) -> str:
    slices = [
        (axis, start, min(start + -(-length // _MOST_SLICES), length))
        for axis, length in enumerate(shape)
        for start in (_slice_starts(length) if length > 1 else ())
    ]
    axis, start, end = slices[part - 1]
    span = f"{start}" if end == start + 1 else f"{start}:{end}"
    return "[" + ", ".join(span if a == axis else ":" for a in range(len(shape))) + "]"


def _chunks(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Cuts the longest axis, so that float64 copies of a large tensor stay small."""
    longest = int(np.argmax(shape)) if shape else 0
    length = shape[longest] if shape else 1
    step = max(1, _CHUNK_ELEMENTS * length // math.prod(shape))
    for start in range(0, length, step):
        cut = slice(start, start + step)
        yield tuple(cut if axis == longest else slice(None) for axis in range(len(shape)))


def _distance(reference: Array, other: Array) -> Array:
    if np.asarray(reference).dtype.kind != "f":
        return np.asarray(reference != other, np.float64)
    with np.errstate(invalid="ignore"):
        distance = np.abs(np.asarray(other, np.float64) - reference)
    return np.where(np.isfinite(distance), distance, 0.0)


def _ratio(error: float, size: float) -> float:
    return float(error / size) if size else math.inf if error else 0.0


def _compare_special_values(name: str, reference: Array, actual: Array) -> Comparison | None:
    finite = np.isfinite(reference)
    if new := np.count_nonzero(finite & ~np.isfinite(actual)):
        return Comparison(name, "mismatch", f"{new:,} of its values are {NOT_FINITE}")
    if not finite.any():
        return Comparison(name, "unjudged", "the original gives only NaN or infinity")
    if not np.array_equal(reference[~finite], actual[~finite], equal_nan=True):
        return Comparison(name, "mismatch", "the original's NaN or infinite values are not kept")
    return None


def _compare_elementwise(
    difference: Difference, reference: Array, actual: Array, bound: Tolerance
) -> Comparison:
    outside = 0
    for index in _chunks(reference.shape):
        wanted = np.asarray(reference[index], np.float64)
        close = np.isclose(actual[index], wanted, bound.rtol, bound.atol, equal_nan=True)
        outside += int(np.count_nonzero(~close))
    largest, given = difference.size.peak[0], f"rtol={bound.rtol:g}, atol={bound.atol:g}"
    verdict: Verdict = "match"
    reason = ""
    if outside:
        verdict, reason = "mismatch", f"{outside:,} values are outside {given}"
    elif not largest:
        verdict, reason = "blank", "it is all zeros"
    elif bound.rtol + bound.atol / largest >= LOOSEST:
        verdict, reason = "unjudged", f"{given} is near its largest value, {largest:.2g}"
    relative = _ratio(difference.error.rms[0], difference.size.rms[0])
    return Comparison(
        difference.name, verdict, reason, relative, None, float(difference.error.peak[0])
    )


def _judge_integers(difference: Difference, allowed: float) -> Comparison:
    """Behind a choice they are exact. A quantizer's may flip as often as rounding flips them."""
    name, share = difference.name, float(difference.error.rms[0]) ** 2
    if share > allowed:
        return Comparison(name, "mismatch", f"{share:.2%} of its values differ", share, allowed)
    if allowed >= LOOSEST:
        return Comparison(name, "unjudged", "rounding alone changes it", share, allowed)
    if not difference.size.peak[0]:
        return Comparison(name, "blank", "it is all zeros", share, allowed)
    return Comparison(name, "match", "", share, allowed)
