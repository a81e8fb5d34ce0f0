"""How the bytes of a quantized tensor stand for numbers."""

import math
from dataclasses import dataclass, replace

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)
HIGHEST_BYTE = 255


def clamped(values: Bounds, bounds: Bounds) -> Bounds:
    """What a clamp leaves of a range, which is also the one clamp that does the work of both."""
    low, high = (min(max(value, bounds[0]), bounds[1]) for value in values)
    return low, high


@dataclass(frozen=True)
class Grid:
    """A byte stands for `(byte - zero) * scale`, and the tensor stays within `bounds`."""

    scale: float
    zero: int
    bounds: Bounds

    @property
    def attribute(self) -> list[float]:
        return [self.scale, float(self.zero)]

    @property
    def saturation(self) -> Bounds:
        return -self.zero * self.scale, (HIGHEST_BYTE - self.zero) * self.scale

    def has_steps_of(self, other: "Grid") -> bool:
        return self.attribute == other.attribute

    def holds(self, values: Bounds) -> bool:
        """Up to a step, by which a zero point's own rounding shifts a calibrated range.

        A bound of 0 is exact, since what follows may depend on the sign.
        """
        low, high = self.bounds
        below, above = (self.scale if bound else 0 for bound in self.bounds)
        return values[0] >= low - below and values[1] <= high + above

    def within(self, bounds: Bounds) -> "Grid":
        return replace(self, bounds=clamped(bounds, self.bounds))
