"""Sums up the comparisons of all samples in one verdict, with advice that can be acted on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from onnxfuse.parity.compare import Comparison
from onnxfuse.parity.flow import Flow
from onnxfuse.parity.noise import RANDOM
from onnxfuse.parity.result import Status
from onnxfuse.parity.trial import Case

SUPPLY_INPUTS = "Supply real inputs with --inputs FILE.npz (numpy.savez, one array per input name)"

# One sample that shows a tensor to be right settles it, unless another shows it to be wrong.
_PRECEDENCE = ("blank", "unjudged", "match", "mismatch")


@dataclass
class Tally:
    """The comparison that counts for each tensor."""

    flow: Flow
    outputs: dict[str, Comparison] = field(default_factory=dict)
    choices: dict[str, Comparison] = field(default_factory=dict)
    quantized: dict[str, Comparison] = field(default_factory=dict)

    def add(self, judged: Iterable[tuple[Case, Comparison]]) -> None:
        for case, comparison in judged:
            table = self.choices if case.inner else self.outputs
            table[case.name] = max(table.get(case.name, comparison), comparison, key=_weight)

    def add_followed(self, judged: Sequence[tuple[Case, Comparison]], names: set[str]) -> None:
        """Of a trial that followed these quantized tensors. What lies behind one of them is shown
        to be right only if that one is."""
        self.quantized = {case.name: found for case, found in judged if case.name in names}
        is_firm = all(found.verdict != "unjudged" for found in self.quantized.values())
        rest = (pair for pair in judged if not (pair[0].inner and pair[0].name in names))
        self.add(pair for pair in rest if is_firm or pair[1].verdict == "mismatch")

    @property
    def has_failed(self) -> bool:
        return any(comparison.verdict == "mismatch" for _, comparison in self._labelled())

    @property
    def blank(self) -> list[str]:
        """The outputs that show nothing, and the inner tensors that are empty."""
        empty = (c for c in self.choices.values() if c.error is None)
        return [c.name for c in (*empty, *self.outputs.values()) if c.verdict == "blank"]

    def conclude(self, guessed: Sequence[str], is_supplied: bool) -> tuple[Status, str]:
        """`guessed` names the inputs for which noise means nothing."""
        labelled = self._labelled()
        for label, comparison in labelled:
            if comparison.verdict == "mismatch":
                return "failed", f"{label}: {comparison.reason}"
        doubts = [(label, c) for label, c in labelled if c.verdict == "unjudged"]
        # A blank shows nothing of the layers before it, unless a choice lies between.
        unseen = (self.flow.inexact - self.flow.behind.keys()) & self.outputs.keys()
        for names in (*({n} for n in sorted(unseen)), self.flow.second_stage, None):
            group = [(label, c) for label, c in labelled if names is None or c.name in names]
            if all(comparison.verdict == "blank" for _, comparison in group):
                doubts += group[-1:]
        if doubts:
            label, comparison = doubts[0]
            sentences = (f"{label}: {comparison.reason}", _advice(comparison, is_supplied))
            return "not verified", ". ".join(filter(None, sentences))
        if guessed:
            reason = (
                f"input {guessed[0]!r} holds ids, lengths or flags, which could only be guessed"
            )
            return "not verified", f"{reason}. {SUPPLY_INPUTS}"
        return "passed", ""

    def _labelled(self) -> list[tuple[str, Comparison]]:
        """Causes come before their effects."""
        wrong = (c for c in self.quantized.values() if c.verdict == "mismatch")
        return [
            *((f"quantized tensor {comparison.name!r}", comparison) for comparison in wrong),
            *(
                (f"tensor {name!r}, which goes into a choice", c)
                for name, c in self.choices.items()
            ),
            *((f"output {name!r}", comparison) for name, comparison in self.outputs.items()),
        ]


def _weight(comparison: Comparison) -> tuple[int, float]:
    return _PRECEDENCE.index(comparison.verdict), comparison.excess


def _advice(comparison: Comparison, is_supplied: bool) -> str:
    if comparison.reason.startswith("rtol="):
        return "Give tighter tolerances, or none"
    if "choice" in comparison.reason:
        return "Make the numbers that it chooses by an output of the original"
    if not is_supplied:
        return SUPPLY_INPUTS
    if comparison.reason == RANDOM:
        return "If an input scales the noise, set it to zero"
    if comparison.reason.startswith("rounding"):
        return "Try other samples, or more significant bits"
    return "Add a sample that the model responds to"
