"""Makes a threshold that nothing passed let something through, so that what follows it runs."""

from collections.abc import Iterable

import numpy as np

from onnxfuse.harness.arrays import Array
from onnxfuse.parity.trial import Forced, Trial

# So many values are spread across the threshold, over this share of it to either side.
_MOVED = 32
_SPREAD = 0.05
_SMALLEST_SCALE = 0.01


def stir(trial: Trial, blank: Iterable[str]) -> list[Forced]:
    """Further values to force on the first sample, for the first idle thresholds before a blank."""
    pair, flow, expected = trial.pair, trial.pair.flow, trial.expected[0]
    sources = (expected.sources.get(name, "") for name in blank)
    wanted = frozenset[int]().union(*(flow.behind.get(name, ()) for name in sources))
    done = {forced.counterpart.tensor for forced in trial.forced}
    stirred: dict[str, Array] = {}
    idle: set[int] = set()
    for index, twin in enumerate(pair.twins):
        node = twin.choice.node
        tensor = twin.choice.thresholded
        if tensor in done or tensor not in trial.pins[0] or twin.position is None:
            continue
        is_suppression = node.op_type == "NonMaxSuppression"
        values, threshold = trial.pins[0][tensor], expected[flow.thresholds[index]]
        if not (index in wanted or is_suppression) or not values.size or threshold.size != 1:
            continue
        level = float(threshold.item())
        is_idle = values.max() <= level or (values.min() >= level and not is_suppression)
        # A later choice's inputs change shape once an earlier one lets more through.
        if is_idle and idle.isdisjoint(flow.behind[node.output[0]]):
            idle.add(index)
            stirred.setdefault(tensor, _across(values, level))
    forced = []
    for counterpart in (c for twin in pair.twins for c in twin.inputs if c.tensor in stirred):
        values = stirred[counterpart.tensor]
        order = counterpart.order(trial.stored(0, counterpart), expected[counterpart.tensor])
        forced.append(Forced(counterpart, values, values.transpose(np.argsort(order))))
    return forced


def _across(values: Array, level: float) -> Array:
    """The values, with those nearest to `level` moved to both sides of it."""
    result = np.array(values, order="C")
    nearest = np.argsort(np.abs(result.ravel() - level), kind="stable")[:_MOVED]
    reach = _SPREAD * max(abs(level), _SMALLEST_SCALE) * (1 if values.max() <= level else -1)
    result.ravel()[nearest] = level + np.linspace(reach, -reach, len(nearest))
    return result
