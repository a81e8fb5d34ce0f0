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
