"""Runs both models on some samples, and lines up every tensor that matters.

The optimized model runs freely. The original is then given the very numbers that the optimized
model chose by, so both choose alike. Those numbers are judged as outputs are. Quantized tensors
can be followed in the same way.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import onnx

from onnxfuse.harness.arrays import Array, Feeds, Results
from onnxfuse.harness.programs import AS_WRITTEN, Setting
from onnxfuse.harness.runner import LoadError, RunError
from onnxfuse.parity.compare import Comparison, Difference, Tolerance, drift, examine, screen
from onnxfuse.parity.counterparts import Counterpart
from onnxfuse.parity.pair import Pair, Pins, fetch
from onnxfuse.runtime import environment, native

REWRITTEN = "with ONNX Runtime's default rewrites"


class OriginalError(RunError):
    """The original does not run on a sample."""


class OptimizedError(RunError):
    """The optimized model does not run, or hands on what the original cannot run with."""


@dataclass(frozen=True)
class Case:
    """One tensor of one run of one sample, under the original's name."""

    sample: int
    name: str
    found: Comparison | Difference
    #: Set for a tensor that is not an output.
    inner: Counterpart | None = None
    #: Whether the run was a second one, with default options.
    is_rewritten: bool = False
    #: Of a followed tensor: the part of its error that a wrong grid would explain.
    drift: float = 0.0


@dataclass(frozen=True)
class Forced:
    """Values for a choice to read in both models, in the layout of each."""

    counterpart: Counterpart
    values: Array
    stored_values: Array


class Trial:
    def __init__(
        self,
        pair: Pair,
        samples: Sequence[Feeds],
        tolerance: Tolerance | None,
        progress: Callable[[str], None],
        *,
        forced: Sequence[Forced] = (),
        layers: Sequence[Counterpart] = (),
        followed: Sequence[Counterpart] = (),
    ) -> None:
        self.pair, self.samples, self.tolerance, self.progress = pair, samples, tolerance, progress
        self.forced, self.layers, self.followed = forced, layers, followed
        self.cases: list[Case] = []
        self.notes: list[str] = []
        self.launches: list[native.Launch] = []
        self.pins = [{f.counterpart.tensor: f.values for f in forced} for _ in samples]

        self._read = [counterpart for twin in pair.twins for counterpart in twin.inputs]
        frontier = filter(None, map(pair.counterparts.find, pair.flow.frontier))
        self._inner = list({c.tensor: c for c in (*frontier, *followed, *self._read)}.values())
        # The GPU may take another of several equal values.
        self._ranks = {c: twin for twin in pair.twins for c in twin.ranks if pair.device == "cuda"}
        self._watched = [*self._inner, *self._read, *self._ranks, *layers]
        #: The original's tensors that are fetched beside its outputs.
        self.watched = [c.tensor for c in self._watched] + list(pair.flow.thresholds.values())

        progress("running the original")
        try:
            self.expected = self.run_reference()
        except LoadError:
            raise
        except RunError as error:
            raise OriginalError(str(error)) from None
        progress("running the optimized model")
        pins = [{f.counterpart.stored: f.stored_values for f in forced}] * len(samples)
        self.actual = self._run_optimized(self._watched, pins, emulated=pair.device == "cpu")
        if (self._read or followed) and not self._follow():
            return
        for sample, results in enumerate(self.actual):
            self._add_outputs(sample, results, pair.outputs)
            inner = (c for c in (*self._inner, *self._ranks) if c.tensor not in pair.outputs)
            self.cases += [self._inner_case(sample, c) for c in (*inner, *layers)]
        if not (layers or forced or followed) and (self._watched or pair.device == "cpu"):
            progress("running it with default options")
            self._serve()

    def run_reference(self, setting: Setting = AS_WRITTEN) -> list[Results]:
        sandbox, feeds = self.pair.sandbox, self.pair.reference_feeds(self.samples, self.pins)
        return sandbox.run(sandbox.prepare(self.reference(), setting), feeds)

    def reference(self) -> onnx.ModelProto:
        return self.pair.probed_reference(self.watched, self.pins[0], self.followed)

    def stored(self, sample: int, counterpart: Counterpart) -> Array:
        """A watched tensor as the optimized model computed it."""
        array = fetch(self.actual[sample], counterpart.stored)
        assert array is not None
        return array

    def restored(self, sample: int, counterpart: Counterpart) -> Array:
        like = self.expected[sample][counterpart.tensor]
        return counterpart.restored(self.stored(sample, counterpart), like)

    def _run_optimized(
        self, watched: Iterable[Counterpart], pins: Sequence[Pins], *, emulated: bool
    ) -> list[Results]:
        stored = [counterpart.stored for counterpart in watched]
        try:
            results = self.pair.run_optimized(self.samples, stored, pins, emulated=emulated)
        except RunError as error:
            if emulated and isinstance(error, LoadError):
                # The fault may be the probe's, and then the model itself will load.
                self._run_optimized((), [{}] * len(pins), emulated=False)
                raise
            how = "" if emulated else f" {REWRITTEN}"
            raise OptimizedError(f"the optimized model does not run{how}: {error}") from None
        self.launches = results[0].launches
        return results

    def _follow(self) -> bool:
        """Runs the original again on the optimized model's numbers, unless they are unfit."""
        first = [c for c in self._inner if c.tensor not in self.pair.flow.behind]
        for sample, pins in enumerate(self.pins):
            for inner in first:
                expected = self.expected[sample][inner.tensor]
                found = screen(inner.tensor, expected, self.restored(sample, inner))
                if found and found.verdict == "mismatch":
                    self.cases.append(Case(sample, inner.tensor, found, inner))
            for counterpart in (*self._read, *self._ranks):
                pins.setdefault(counterpart.tensor, self.restored(sample, counterpart))
            for counterpart in self.followed:
                copies = self.pair.quantized.copies[counterpart.tensor]
                pins |= dict.fromkeys(copies, self.restored(sample, counterpart))
        if self.cases:
            return False
        try:
            self.expected = self.run_reference()
        except LoadError:
            raise
        except RunError as error:
            problem = "the original cannot follow the optimized model's choices"
            raise OptimizedError(f"{problem}: {error}") from None
        return True

    def _inner_case(self, sample: int, inner: Counterpart) -> Case:
        actual = self.restored(sample, inner)
        found = self._examine(sample, inner.tensor, actual)
        case = Case(sample, inner.tensor, found, inner)
        if inner in self.followed and isinstance(found, Difference):
            return replace(case, drift=drift(self.expected[sample][inner.tensor], actual))
        return case

    def _add_outputs(
        self, sample: int, results: Results, outputs: Sequence[str], is_rewritten: bool = False
    ) -> None:
        for name, output in self.expected[sample].sources.items():
            if output in outputs:
                found = self._examine(sample, name, fetch(results, name))
                self.cases.append(Case(sample, name, found, None, is_rewritten))

    def _examine(self, sample: int, name: str, actual: Array | None) -> Comparison | Difference:
        if actual is None:
            return Comparison(name, "mismatch", "the optimized model does not return it")
        expected, pins = self.expected[sample][name], self.pins[sample]
        for counterpart, twin in self._ranks.items():
            is_ranked = counterpart.tensor == name and twin.inputs[0].tensor in pins
            if is_ranked and twin.is_tie(pins[twin.inputs[0].tensor], expected, actual):
                actual = expected
        return examine(name, expected, actual, self.tolerance)

    def _serve(self) -> None:
        """Runs the model untouched and as users do, since ONNX Runtime's rewrites can break it."""
        pair, on_cpu = self.pair, self.pair.device == "cpu"
        try:
            untouched = self._run_optimized((), [{}] * len(self.samples), emulated=False)
            if on_cpu and environment.inspect().library_path:
                self._load_with_library()
        except OptimizedError:
            if not on_cpu or self._can_serve_original():
                raise
            self.notes.append(f"neither model runs on the CPU {REWRITTEN}")
            return
        runs = [(untouched, [name for name in pair.outputs if name not in pair.flow.behind])]
        if on_cpu and self._read and all(twin.position is not None for twin in pair.twins):
            # This run rounds differently again, so it too must be told how to choose.
            pins = [
                {c.stored: self.stored(n, c) for c in self._read} for n in range(len(self.pins))
            ]
            behind = [name for name in pair.outputs if name in pair.flow.behind]
            runs.append((self._run_optimized((), pins, emulated=False), behind))
        for results, outputs in runs:
            for sample, result in enumerate(results):
                self._add_outputs(sample, result, outputs, is_rewritten=True)

    def _load_with_library(self) -> None:
        """The rewrites then see the fused nodes whole, as they do on the GPU."""
        sandbox, setting = self.pair.sandbox, replace(self.pair.served, library=True)
        try:
            sandbox.run(sandbox.prepare(self.pair.optimized, setting), [])
        except RunError as error:
            problem = f"the optimized model does not load {REWRITTEN} and the library"
            raise OptimizedError(f"{problem}: {error}") from None

    def _can_serve_original(self) -> bool:
        sandbox = self.pair.sandbox
        try:
            sandbox.run(sandbox.prepare(self.pair.original, self.pair.served), self.samples[:1])
        except RunError:
            return False
        return True
