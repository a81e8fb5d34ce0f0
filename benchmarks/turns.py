"""Times several contenders in turns, so that a drift in clocks or load falls on all alike."""

import random
import statistics
from collections.abc import Callable, Mapping

from onnxfuse.measure.timing import sample_ms


def medians_ms(
    runs: Mapping[str, Callable[[], object]], rounds: int = 8, seconds: float = 0.015
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in runs}
    shuffled = random.Random(0)
    for _ in range(rounds):
        # A card's clock depends on what it ran just before, so each round has another order.
        for name in shuffled.sample(list(runs), len(runs)):
            samples[name] += sample_ms(runs[name], seconds)
    return {name: round(statistics.median(values), 4) for name, values in samples.items()}
