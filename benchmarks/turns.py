"""Times several contenders in turns, so that a drift in clocks or load falls on all alike."""

import statistics
from collections.abc import Callable, Mapping

from onnxfuse.measure.timing import sample_ms


def medians_ms(
    runs: Mapping[str, Callable[[], object]], rounds: int = 3, seconds: float = 0.04
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name] += sample_ms(run, seconds)
    return {name: round(statistics.median(values), 4) for name, values in samples.items()}
