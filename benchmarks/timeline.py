"""Each kernel's share of a replayed model, from the GPU's own timestamps."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


@dataclass(frozen=True)
class Step:
    kernel: str
    #: From the end of the kernel ahead to the end of this one. Launches overlap, so a kernel's own
    #: duration would count its wait.
    microseconds: float


def timeline(run: Callable[[], object], replays: int = 9) -> list[Step]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(replays):
            run()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    count = len(events) // replays

    def share(index: int) -> float:
        span = events[index].time_range
        return span.end - (events[index - 1].time_range.end if index % count else span.start)

    return [
        Step(events[i].name, statistics.median(map(share, range(i, count * replays, count))))
        for i in range(count)
    ]


# By a part of the kernel's symbol. The first match counts.
_KINDS = {
    "::image::": "stem",
    "stem::conv": "stem",
    "_chain::": "chain",
    "mobile::": "chain",
    "_sample::": "chain",
    "expand_conv": "expansion with depthwise",
    "depthwise": "depthwise and grouped",
    "excite": "gate",
    "::conv<": "dense",
    "::dot<": "dense",
}


def shares(steps: list[Step]) -> dict[str, float]:
    """Microseconds by kind of kernel, and the number of launches."""
    totals = dict.fromkeys([*_KINDS.values(), "other"], 0.0)
    for step in steps:
        kind = next((kind for part, kind in _KINDS.items() if part in step.kernel), "other")
        totals[kind] += step.microseconds
    return {"launches": len(steps), **{kind: round(time, 1) for kind, time in totals.items()}}
