"""Polynomials in a tensor and its statistics, so that every spelling of a norm comes out alike.

With m and v for the mean and the variance of x over each group, and r = 1 / sqrt(v + epsilon),
both mean((x - m)^2) and mean(x^2) - m^2 reduce to v. Both (x - m) * r * a + b and
x * (r * a) + (b - m * r * a) reduce to the same three terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxfuse.ir.graph import Array

# A float32 constant such as 1 / n is this far off, so terms cancel only this well.
_ROUNDING = 2.0**-22
_MAX_TERMS = 8


class _Powers(NamedTuple):
    x: int = 0
    m: int = 0
    v: int = 0
    r: int = 0

    def times(self, other: _Powers) -> _Powers:
        return _Powers(*(a + b for a, b in zip(self, other, strict=True)))


_ONE, _V = _Powers(), _Powers(v=1)
_SCALED, _SCALED_MEAN = _Powers(x=1, r=1), _Powers(m=1, r=1)


@dataclass(frozen=True, eq=False)
class Polynomial:
    """Each operation returns None where its result is not such a polynomial."""

    #: Each coefficient is one float64 number, or one for each channel.
    terms: Mapping[_Powers, Array]
    #: That of r, once a root has been taken.
    epsilon: float | None = None

    @staticmethod
    def constant(values: Array | float) -> Polynomial:
        return Polynomial({_ONE: np.asarray(values, np.float64).ravel()})

    @staticmethod
    def normalized(epsilon: float) -> Polynomial:
        return Polynomial({_SCALED: np.ones(1), _SCALED_MEAN: -np.ones(1)}, epsilon)

    def plus(self, other: Polynomial) -> Polynomial | None:
        return _collect([*self.terms.items(), *other.terms.items()], self, other)

    def times(self, other: Polynomial) -> Polynomial | None:
        pairs = ((p.times(q), a * b) for p, a in self.terms.items() for q, b in other.terms.items())
        return _collect(pairs, self, other)

    def scaled(self, factor: float) -> Polynomial:
        return Polynomial({p: a * factor for p, a in self.terms.items()}, self.epsilon)

    def inverse(self) -> Polynomial | None:
        if len(self.terms) != 1:
            return None
        ((powers, factor),) = self.terms.items()
        if powers.x or powers.m or powers.v:
            return None
        return Polynomial({_Powers(r=-powers.r): 1 / factor}, self.epsilon)

    def root(self) -> Polynomial | None:
        """sqrt(c * v + e) is sqrt(c) / r with an epsilon of e / c, as for an unbiased variance."""
        factor, addend = self.terms.get(_V), self.terms.get(_ONE, np.zeros(1))
        if factor is None or self.terms.keys() - {_V, _ONE} or factor.size + addend.size > 2:
            return None
        if not (0 < factor.item() < math.inf and 0 <= addend.item() < math.inf):
            return None
        return Polynomial({_Powers(r=-1): np.sqrt(factor)}, addend.item() / factor.item())

    def mean(self) -> Polynomial | None:
        means = [[_ONE], [_Powers(m=1)], [_V, _Powers(m=2)]]
        if any(p.x >= len(means) or a.size > 1 for p, a in self.terms.items()):
            return None
        terms = self.terms.items()
        return _collect(((p._replace(x=0).times(q), a) for p, a in terms for q in means[p.x]), self)

    @property
    def is_variance(self) -> bool:
        """Whether it is a positive multiple of v."""
        return self.terms.keys() == {_V} and bool((self.terms[_V] > 0).all())

    @property
    def is_shifted_deviation(self) -> bool:
        """Whether it is a constant plus a multiple of the root."""
        return self.terms.keys() == {_Powers(r=-1), _ONE}

    def as_norm(self) -> tuple[Array, Array] | None:
        """The a and b of (x - m) * r * a + b, if that is what it is."""
        if self.terms.keys() - {_ONE} != {_SCALED, _SCALED_MEAN}:
            return None
        scale, bias = self.terms[_SCALED], self.terms.get(_ONE, np.zeros(1))
        return (scale, bias) if _cancel(scale, self.terms[_SCALED_MEAN]) else None


X = Polynomial({_Powers(x=1): np.ones(1)})


def _cancel(a: Array, b: Array) -> bool:
    return bool((np.abs(a + b) <= _ROUNDING * np.abs(a)).all())


def _collect(pairs: Iterable[tuple[_Powers, Array]], *sources: Polynomial) -> Polynomial | None:
    epsilons = {source.epsilon for source in sources} - {None}
    terms: dict[_Powers, Array] = {}
    for powers, factor in pairs:
        earlier = terms.pop(powers, None)
        if earlier is None:
            terms[powers] = factor
        elif not _cancel(earlier, factor):
            terms[powers] = earlier + factor
    if len(epsilons) > 1 or len(terms) > _MAX_TERMS:
        return None
    return Polynomial(terms, next(iter(epsilons), None))
