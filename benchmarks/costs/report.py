"""How good the choices are, and the table that holds a fit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.costs.fit import Sample
from benchmarks.costs.library import Estimator
from benchmarks.markdown import markdown

_HEADER = ["Layers", "Count", "Chosen by", "Over the best", "Within 10%", "Median error"]


def accuracy(groups: Mapping[str, Sequence[Sample]], estimator: Estimator, fit: np.ndarray) -> str:
    """For each group: the chosen kernel's time over the best one's, in geometric mean, and more."""
    lines = []
    for label, data in groups.items():
        for chooser, values in (("The measuring library", None), ("The fit", fit)):
            ratios, errors = [], []
            for sample in data:
                chosen = 0
                if values is not None:
                    estimates = estimator(sample.problem, sample.names, values)
                    chosen = estimates.argmin()
                    errors.append(abs(estimates[chosen] / sample.microseconds[chosen] - 1))
                ratios.append(sample.microseconds[chosen] / sample.microseconds.min())
            if ratios:
                figures = [
                    f"{np.expm1(np.log(ratios).mean()):.1%}",
                    f"{np.mean(np.array(ratios) <= 1.1):.0%}",
                    f"{np.median(errors):.0%}" if errors else "",
                ]
                lines.append([label, str(len(data)), chooser, *figures])
    return markdown(_HEADER, lines)


def card_of(table: Path) -> str:
    """The GPU whose layers a table was fitted to."""
    return table.read_text().splitlines()[0].partition("on: ")[2]


def table_text(estimator: Estimator, values: np.ndarray, device_name: str) -> str:
    """The entries of custom_ops/plan/tables/FAMILY.inc: the terms that the fit moved."""
    terms = estimator.terms
    entries = sorted(zip(terms.names, values, terms.start, strict=True))
    lines = [f"// Written by `python -m benchmarks.costs`, from times on: {device_name}"]
    lines += [f'{{"{name}", {value:g}}},' for name, value, start in entries if value != start]
    return "\n".join(lines) + "\n"
