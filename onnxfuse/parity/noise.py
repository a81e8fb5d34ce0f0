"""Gives each case of a trial its verdict, by measuring how far rounding alone moves it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from onnxfuse.harness.arrays import Results
from onnxfuse.harness.runner import RunError, runtime_errors
from onnxfuse.parity.arithmetic import ARITHMETIC
from onnxfuse.parity.compare import (
    NORM_MULTIPLE,
    NOT_FINITE,
    Comparison,
    Difference,
    Magnitude,
    deviation,
    drift,
    judge,
)
from onnxfuse.parity.rounding import NoisyModel
from onnxfuse.parity.trial import REWRITTEN, Case, Trial

RANDOM = "it is random, and differs from run to run"

# The errors of one draw can be small by luck, above all in a few values. So draws go on while
# something is out of bounds, unless it is further out than luck explains after that many.
_MOST_DRAWS = 16
_HOPELESS = {2: 100.0, 4: 10.0, 8: 3.0}
# Enough labels that the share of them which rounding flips is a fair bound.
_MANY_LABELS = 4096
_RANDOM_REPEATS = 3
# Rounding can move a flat tensor by half a step, and a wrong zero point moves it by a whole one.
_DRIFT_STEPS = 0.75


class NoiseError(RunError):
    """The original does not run with rounding in it."""


def judge_trial(trial: Trial) -> list[tuple[Case, Comparison]]:
    return _Jury(trial).verdicts()


class _Jury:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._pair = trial, trial.pair
        self._arithmetic = ARITHMETIC[trial.pair.precision]
        self._draws: defaultdict[tuple[int, str], list[Magnitude]] = defaultdict(list)
        self._drifts: defaultdict[tuple[int, str], float] = defaultdict(float)
        self._random = self._random_tensors() if trial.pair.flow.is_random else set()

    def verdicts(self) -> list[tuple[Case, Comparison]]:
        cases = self._trial.cases
        open_cases = [c for c in cases if isinstance(c.found, Difference)]
        try:
            self._draw([case for case in open_cases if case.name not in self._random])
        except RunError as error:
            raise NoiseError(str(error)) from None
        judged = [(case, self._verdict(case)) for case in cases if not case.is_rewritten]
        rewritten = [case for case in cases if case.is_rewritten]
        if self._mismatches(rewritten) and not any(c.verdict == "mismatch" for _, c in judged):
            self._allow_for_rewrites(rewritten)
            for case, found in self._mismatches(rewritten):
                judged.append((case, replace(found, reason=f"{REWRITTEN}, {found.reason}")))
        return judged

    def _random_tensors(self) -> set[str]:
        """A new session starts its generators afresh, so the repeats share one."""
        trial, pair = self._trial, self._pair
        program = pair.sandbox.prepare(trial.reference())
        feeds = pair.reference_feeds(trial.samples, trial.pins)
        return {
            name
            for _ in range(_RANDOM_REPEATS)
            for first, again in zip(trial.expected, pair.sandbox.run(program, feeds), strict=True)
            for name, array in first.items()
            if not np.array_equal(array, again.get(name, ()), equal_nan=array.dtype.kind == "f")
        }

    def _draw(self, cases: Sequence[Case]) -> None:
        if not cases:
            return
        trial, pair, sandbox = self._trial, self._pair, self._pair.sandbox
        steps = pair.unsettled_steps(trial.followed)
        with runtime_errors():
            noisy = NoisyModel(
                trial.reference(), pair.flow, self._arithmetic, pair.kept_quantizers, steps
            )
        program, feeds = (
            sandbox.prepare(noisy.model),
            pair.reference_feeds(trial.samples, trial.pins),
        )
        for number in range(_MOST_DRAWS):
            trial.progress(f"measuring the rounding, draw {number + 1}")
            samples = sorted({case.sample for case in cases})
            shared = noisy.draw(number, sandbox.folder)
            results = sandbox.run(program, [feeds[sample] for sample in samples], shared)
            self._record(cases, dict(zip(samples, results, strict=True)))
            found = self._mismatches(cases)
            cases = [case for case, _ in found]
            excess = max((comparison.excess for _, comparison in found), default=0.0)
            # Each layer's verdict counts by itself, while one output's failure settles the check.
            if not cases or (excess > _HOPELESS.get(number + 1, excess) and not trial.layers):
                return

    def _record(self, cases: Iterable[Case], results: dict[int, Results]) -> None:
        for sample, name in dict.fromkeys((case.sample, case.name) for case in cases):
            expected, moved = self._trial.expected[sample][name], results[sample].get(name)
            if moved is not None and moved.shape == expected.shape and expected.size:
                noise = deviation(expected, moved)
                if self._trial.followed and name in self._pair.quantized.copies:
                    noise = noise.evened()
                    bounds = float(noise.rms[0]), NORM_MULTIPLE * drift(expected, moved)
                    self._drifts[sample, name] = max(self._drifts[sample, name], *bounds)
                self._draws[sample, name].append(noise)

    def _allow_for_rewrites(self, cases: Sequence[Case]) -> None:
        """The rewrites may change the original's own arithmetic, as they do a quantized model's."""
        if self._pair.device == "cpu":
            try:
                results = self._trial.run_reference(self._pair.served)
            except RunError:
                return
            self._record(cases, dict(enumerate(results)))

    def _mismatches(self, cases: Iterable[Case]) -> list[tuple[Case, Comparison]]:
        judged = ((case, self._verdict(case)) for case in cases)
        return [(case, found) for case, found in judged if found.verdict == "mismatch"]

    def _unless_drifted(self, case: Case, found: Comparison) -> Comparison:
        """Rounding scatters a quantized tensor's values. A wrong grid moves them all one way."""
        step = self._pair.quantized.steps.get(case.name, math.inf)
        allowed = max(_DRIFT_STEPS * step, self._drifts[case.sample, case.name])
        if not case.drift > allowed or found.verdict == "mismatch":
            return found
        reason = f"its scale or zero point is off by {case.drift / step:.2g} steps"
        return replace(found, verdict="mismatch", reason=f"{reason}, over {allowed / step:.2g}")

    def _verdict(self, case: Case) -> Comparison:
        found = case.found
        if isinstance(found, Comparison) and found.reason.endswith(NOT_FINITE):
            return found
        if case.name in self._random:
            return Comparison(case.name, "unjudged", RANDOM)
        if isinstance(found, Difference):
            found = judge(found, self._draws[case.sample, case.name], self._arithmetic)
            found = self._unless_drifted(case, found)
        expected = self._trial.expected[case.sample]
        behind = self._pair.flow.behind.get(expected.sources[case.name], frozenset())
        if behind.isdisjoint(self._pair.unsettled):
            return found
        # Either model may have chosen otherwise by rounding, or alike by luck.
        array = expected[case.name]
        is_label = array.dtype.kind != "f"
        if (is_label and array.size >= _MANY_LABELS) or (found.verdict == "match" and not is_label):
            return found
        node = self._pair.twins[min(behind & self._pair.unsettled)].choice.node
        reason = f"it depends on a choice in {node.op_type} whose inputs could not be compared"
        return Comparison(case.name, "unjudged", reason)
