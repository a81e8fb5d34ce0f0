"""Times several contenders in turns, so that a drift in clocks or load falls on all alike."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnxfuse.measure.timing import sample_ms

_LONGEST_SECONDS = 4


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
    """Slow contenders stop early, after an even number of rounds."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    end = time.monotonic() + _LONGEST_SECONDS
    for turn, name in enumerate(order(list(runs), rounds), 1):
        samples[name] += sample_ms(runs[name], seconds)
        if turn % (2 * len(runs)) == 0 and time.monotonic() > end:
            break
    return {name: round(statistics.median(values), 4) for name, values in samples.items()}
