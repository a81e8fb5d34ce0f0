"""The cheapest way to put things on one of two sides, as a minimum cut."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

#: These two are always on their own side.
BYTES, FLOATS = object(), object()


class Cut:
    def __init__(self) -> None:
        self._left: defaultdict[Hashable, defaultdict[Hashable, float]]
        self._left = defaultdict(lambda: defaultdict(float))
        self._total = 0.0

    def charge(
        self, cost: float, on_bytes: Iterable[Hashable], on_floats: Iterable[Hashable]
    ) -> None:
        """The cost is paid once if any of the first is on bytes and any of the second on floats."""
        start, end = object(), object()
        self._left[start][end] = cost
        for item in on_bytes:
            self._left[item][start] = math.inf
        for item in on_floats:
            self._left[end][item] = math.inf

    def solve(self) -> tuple[float, set[Hashable]]:
        """The lowest total, and the fewest things that must be on bytes for it."""
        while FLOATS in (previous := self._reached()):
            path = [FLOATS]
            while path[-1] is not BYTES:
                path.append(previous[path[-1]])
            edges = list(zip(path[1:], path, strict=False))
            flow = min(self._left[a][b] for a, b in edges)
            self._total += flow
            for a, b in edges:
                self._left[a][b] -= flow
                self._left[b][a] += flow
        return self._total, set(previous)

    def _reached(self) -> dict[Hashable, Hashable]:
        previous: dict[Hashable, Hashable] = {BYTES: BYTES}
        queue: list[Hashable] = [BYTES]
        for item in queue:  # The list grows as it is read.
            for other, left in self._left[item].items():
                if left > 0 and other not in previous:
                    previous[other] = item
                    queue.append(other)
        return previous
