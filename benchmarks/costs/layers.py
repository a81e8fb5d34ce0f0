"""The lists of layers: layers.txt, which draw.py writes, and recorded.txt, from record.py.

A line that starts with `#` names a workload: the architecture, then its size, batch and precision.
Each line under it is a count and a problem, and a block's parts follow it, indented.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

PATH = Path(__file__).with_name("layers.txt")
RECORDED = PATH.with_name("recorded.txt")
_INDENT = "  "


@dataclass(frozen=True)
class Layer:
    problem: str
    #: The convolutions that a block runs apart as.
    parts: tuple["Layer", ...] = ()

    def problems(self) -> Iterator[str]:
        yield self.problem
        for part in self.parts:
            yield from part.problems()


@dataclass(frozen=True)
class Workload:
    name: str
    counts: dict[Layer, int]

    @property
    def architecture(self) -> str:
        return self.name.split()[0]

    def problems(self) -> list[str]:
        return list(dict.fromkeys(text for layer in self.counts for text in layer.problems()))


def to_text(workloads: Iterable[Workload]) -> str:
    def parts(layer: Layer, depth: int) -> Iterator[str]:
        for part in layer.parts:
            yield _INDENT * depth + part.problem
            yield from parts(part, depth + 1)

    lines = []
    for workload in workloads:
        lines.append(f"# {workload.name}")
        for layer, count in workload.counts.items():
            lines += [f"{count} {layer.problem}", *parts(layer, 1)]
    return "\n".join(lines) + "\n"


def read(paths: Iterable[Path] = (PATH, RECORDED)) -> list[Workload]:
    pending = [line for path in paths for line in path.read_text().splitlines()][::-1]

    def layer(problem: str, depth: int) -> Layer:
        parts = []
        while pending and pending[-1].startswith(_INDENT * depth):
            parts.append(layer(pending.pop().strip(), depth + 1))
        return Layer(problem, tuple(parts))

    workloads: list[Workload] = []
    while pending:
        first, rest = pending.pop().split(" ", 1)
        if first == "#":
            workloads.append(Workload(rest, {}))
        else:
            workloads[-1].counts[layer(rest, 1)] = int(first)
    return workloads
