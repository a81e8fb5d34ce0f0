"""Times several contenders in turns, so that a drift in clocks or load falls on all alike."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnxfuse.measure.timing import sample_ms


def order(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Each name once in a round, and after each of the others about equally often.

    A card's clock depends on what it ran just before, and a few shuffles do not even that out.
    """
    followed: Counter[tuple[str | None, str]] = Counter()
    last = None
    for number in range(rounds):
        start = number % len(names)
        left = [*names[start:], *names[:start]]
        while left:
            costs = [(name == last, followed[last, name]) for name in left]
            name = left.pop(costs.index(min(costs)))
            followed[last, name] += 1
            last = name
            yield name


def medians_ms(
    runs: Mapping[str, Callable[[], object]], rounds: int = 8, seconds: float = 0.015
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for name in order(list(runs), rounds):
        samples[name] += sample_ms(runs[name], seconds)
    return {name: round(statistics.median(values), 4) for name, values in samples.items()}
