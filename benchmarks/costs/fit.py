"""The fitting half: finds the terms' values that best rank, and time, the measured kernels.

The loss is the time lost by the kernels that the estimates choose, plus the estimates' own error,
plus the terms' distance from their start values, all in logarithms. The formulas stay in the
library: each round takes their slopes from it, and minimizes the loss with those held fixed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse

from benchmarks.costs.layers import Layer, Workload
from benchmarks.costs.library import Estimator
from benchmarks.costs.times import Times
from onnxfuse.runtime import native

_ERROR_WEIGHT, _START_WEIGHT = 0.05, 3e-4
# This much of the weight is spread evenly over the layers, and the rest by their time in networks.
_EVEN_SHARE = 0.25
# Errors count by their square up to about this size, and by their size beyond it.
_TYPICAL_ERROR = 0.1
# Kernels are timed alone, and a small lead there is often lost inside a network. So the choice of
# the library that measured counts as faster by this much, or by this share if that is more.
_CREDIT_MICROSECONDS, _CREDIT_SHARE = 0.25, 0.01
# A launch also takes longer in a network, where its neighbours differ and its weights are cold.
_NETWORK_MICROSECONDS = 0.35
# A chain's kernel is long, and in a network it first has to fetch its code: less where it has a
# lean version. These are what `benchmarks.builds --alone --profile` shows beyond the times alone.
_CHAIN_MICROSECONDS, _LEAN_CHAIN_MICROSECONDS = 4, 1
# A mobile block's parts leave more room for the next kernel to start in.
_MOBILE_MICROSECONDS = 0.8
_MOBILE_KERNELS = ("mobile", "sm90_sample", "sm90_gate")
# Fusing must not slow a network down, so a loss to the parts counts this many times more.
_REGRET = 10
# So does a choice of the slim kernel without this lead, which is within its estimates' error.
_SLIM_LEAD = 1.05
# An 8-bit chain is bound by its instructions, so only its parts gain from what the layer before
# leaves in L2. That is this share of its time, up to this many microseconds.
_BYTE_CHAIN_SHARE, _BYTE_CHAIN_MICROSECONDS = 0.3, 14
# A round looks at each layer's best kernels only, this many by estimate and this many by time.
_BEST_ESTIMATES, _BEST_TIMES = 8, 4
# For each round: how far a term's logarithm may move, and how soft choosing is. A kernel whose
# estimate is higher by the second share is e times less likely.
_ROUNDS = ((0.5, 0.03), (0.3, 0.01), (0.15, 0.005), (0.05, 0.005))
_SLOPE_STEP = 0.01


@dataclass(frozen=True)
class Sample:
    """A layer's candidates in one family. The first is the one that the measuring library chose."""

    problem: str
    names: np.ndarray
    microseconds: np.ndarray


def samples(times: Times, estimator: Estimator, problems: Iterable[str]) -> list[Sample]:
    # The general kernel has no fitted estimate, and a block's parts were of the device's family.
    left_out = {"direct", *[native.APART] * (estimator.family != times.device["family"])}
    found = []
    for problem in problems:
        measured = times.microseconds.get(problem, {})
        names = np.array([n for n in measured if n in estimator.candidates and n not in left_out])
        names = names[np.isfinite(estimator(problem, names, estimator.terms.start))]
        if len(names):
            found.append(Sample(problem, names, np.array([measured[name] for name in names])))
    return found


def with_parts(
    data: Sequence[Sample], workloads: Iterable[Workload], estimator: Estimator
) -> list[Sample]:
    """Where running a block apart was not timed, its parts' times stand in for that.

    Its pools keep their start estimates, and those also say which way the block ran before.
    """
    known = {sample.problem: sample for sample in data}

    def estimate(problem: str, name: str) -> float:
        return estimator(problem, [name], estimator.terms.start)[0]

    def complete(layer: Layer) -> Sample | None:
        whole, parts = known.get(layer.problem), [complete(part) for part in layer.parts]
        if whole and parts and all(parts) and native.APART not in whole.names:
            apart = estimate(layer.problem, native.APART)
            errors = (
                part.microseconds[0] - estimate(part.problem, part.names[0]) for part in parts
            )
            at = int(apart >= estimate(layer.problem, whole.names[0]))
            known[layer.problem] = Sample(
                layer.problem,
                np.insert(whole.names, at, native.APART),
                np.insert(whole.microseconds, at, apart + sum(errors)),
            )
        return known.get(layer.problem)

    for workload in workloads:
        for layer in workload.counts:
            complete(layer)
    return list(known.values())


def weights(data: Sequence[Sample], workloads: Iterable[tuple[Workload, float]]) -> np.ndarray:
    """Each sample's part of the loss, given how much each workload counts."""
    position = {sample.problem: index for index, sample in enumerate(data)}
    best = np.array([sample.microseconds.min() for sample in data])
    shares = np.zeros(len(data))
    for workload, importance in workloads:
        uses = np.zeros(len(data))
        for layer, count in workload.counts.items():
            uses[[position[p] for p in layer.problems() if p in position]] += count
        # One that is only partly measured counts for less.
        known = np.count_nonzero(uses) / len(workload.problems())
        if known:
            shares += importance * known * uses * best / (uses @ best)
    return _EVEN_SHARE / len(data) + (1 - _EVEN_SHARE) * shares / shares.sum()


@dataclass(frozen=True)
class _Round:
    """The loss around one list of values. Each array has a row for each candidate of each layer."""

    layer: np.ndarray
    log_estimate: np.ndarray
    slopes: sparse.csr_array
    log_time: np.ndarray
    lost: np.ndarray

    def loss(
        self, step: np.ndarray, weight: np.ndarray, softness: float
    ) -> tuple[float, np.ndarray]:
        """The loss after `step`, and its gradient."""
        layers = len(weight)
        estimate = self.log_estimate + self.slopes @ step
        starts = np.searchsorted(self.layer, np.arange(layers))
        odds = np.exp((np.minimum.reduceat(estimate, starts)[self.layer] - estimate) / softness)
        chance = odds / np.bincount(self.layer, odds)[self.layer]
        lost = np.bincount(self.layer, chance * self.lost)
        by_estimate = weight[self.layer] * chance * (lost[self.layer] - self.lost) / softness

        error = estimate - self.log_time
        size = np.hypot(error, _TYPICAL_ERROR)
        even = _ERROR_WEIGHT / layers / np.bincount(self.layer)[self.layer]
        by_estimate += even * error / size
        return weight @ lost + even @ size, self.slopes.T @ by_estimate


def added_in_network(candidate: str, alone: float) -> float:
    """The microseconds that a candidate takes in a network beyond its time alone."""
    if "_chain_" in candidate:
        is_lean = candidate.startswith(("sm90_f16", "sm90_i8"))
        from_l2 = min(_BYTE_CHAIN_SHARE * alone, _BYTE_CHAIN_MICROSECONDS) * ("_i8_" in candidate)
        return from_l2 + (_LEAN_CHAIN_MICROSECONDS if is_lean else _CHAIN_MICROSECONDS)
    if candidate.startswith(_MOBILE_KERNELS):
        return _MOBILE_MICROSECONDS
    # Running apart takes two launches or more.
    return _NETWORK_MICROSECONDS * (1 + (candidate == native.APART))


def _regrets(names: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How far each mobile kernel is behind its parts, and each slim one short of a clear lead."""
    is_slim = np.char.startswith(names, "slim")
    is_mobile = [name.startswith(_MOBILE_KERNELS) for name in names]
    apart, rival = (times[own].min(initial=np.inf) for own in (names == native.APART, ~is_slim))
    allowed = np.select([is_mobile, is_slim], [apart, rival / _SLIM_LEAD], np.inf)
    return np.log(np.maximum(times / allowed, 1))


def _round(data: Sequence[Sample], estimator: Estimator, values: np.ndarray) -> _Round:
    _, model = np.unique([n.split(".")[0] for n in estimator.terms.names], return_inverse=True)
    members = [np.flatnonzero(model == index) for index in range(model.max() + 1)]
    nudge = np.exp(_SLOPE_STEP)
    by_model = values * np.where(model == np.arange(len(members))[:, None], nudge, 1)
    by_term = [(values * nudge ** np.eye(len(values)))[own] for own in members]
    rows = []
    for layer, sample in enumerate(data):
        estimates = estimator(sample.problem, sample.names, values)
        in_network = sample.microseconds + list(
            map(added_in_network, sample.names, sample.microseconds)
        )
        credited = in_network.copy()
        credited[0] -= max(_CREDIT_MICROSECONDS, _CREDIT_SHARE * credited[0])
        best = estimates.argsort(kind="stable")[:_BEST_ESTIMATES]
        near = np.union1d(best, [0, *credited.argsort(kind="stable")[:_BEST_TIMES]])
        names, estimates = sample.names[near], estimates[near]
        regret = _regrets(sample.names, in_network)[near]
        slopes = np.zeros((len(values), len(near)))
        # Most models play no part in most estimates.
        for index, used in enumerate(estimator(sample.problem, names, by_model) != estimates):
            if used.any():
                nudged = estimator(sample.problem, names[used], by_term[index])
                slopes[np.ix_(members[index], used)] = np.log(nudged / estimates[used])
        rows.append(
            (
                np.full(len(near), layer),
                np.log(estimates),
                slopes.T / _SLOPE_STEP,
                np.log(in_network[near]),
                np.log(credited[near] / credited.min()) + _REGRET * regret,
            )
        )
    layers, estimates, slopes, *rest = map(np.concatenate, zip(*rows, strict=True))
    return _Round(layers, estimates, sparse.csr_array(slopes), *rest)


def fit(
    data: Sequence[Sample],
    weight: np.ndarray,
    estimator: Estimator,
    fixed: np.ndarray | float = np.nan,
) -> np.ndarray:
    """The terms' values, to three digits. A term that no sample depends on keeps its start.

    `fixed` has the values that stay as they are, and NaN for the others.
    """
    free = np.isnan(fixed)
    start = np.where(free, estimator.terms.start, fixed)
    moved = np.zeros(len(start))

    def loss(step: np.ndarray, around: _Round, softness: float) -> tuple[float, np.ndarray]:
        value, gradient = around.loss(step, weight, softness)
        distance = moved + step
        return value + _START_WEIGHT * distance @ distance, gradient + 2 * _START_WEIGHT * distance

    for reach, softness in _ROUNDS:
        moved += optimize.minimize(
            loss,
            np.zeros(len(start)),
            (_round(data, estimator, start * np.exp(moved)), softness),
            "L-BFGS-B",
            jac=True,
            bounds=optimize.Bounds(-reach * free, reach * free),
            options={"maxiter": 100, "gtol": 1e-7},
        ).x
    return np.where(moved == 0, start, [float(f"{value:.3g}") for value in start * np.exp(moved)])
