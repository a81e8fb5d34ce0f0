"""Times the `mobile` and `slim` kernels beside their rivals, and fits their terms.

    python -m benchmarks.costs.mobile measure TIMES    # once for each family, with its own file
    python -m benchmarks.costs.mobile fit TIMES...

Every family shares the values, so the fit writes them into the source as the start values.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import optimize

from benchmarks.costs import layers, library, times
from benchmarks.costs.builder import HARD_SWISH, RELU, RELU6, SILU, Network, Tensor, layer_of
from benchmarks.costs.layers import Layer, Workload
from benchmarks.markdown import markdown
from onnxfuse.runtime import native

_KERNELS = Path(__file__).parents[2] / "custom_ops/kernels"
_SOURCES = {"mobile": _KERNELS / "depthwise/mobile/cost.cpp", "slim": _KERNELS / "slim/cost.cpp"}
# Inside a network a small lead is lost, since the rivals leave more room for the next kernel to
# start in. So a kernel counts as slower by some microseconds, and a share of its time past some.
_MARGINS = {"mobile": (0.3, 0.06, 4), "slim": (0, 0.3, 1.6)}
# The estimate of a kernel that is slower than its rival must be this much higher.
_CLEARANCE = 0.03
_START_WEIGHT, _WRONG_WIN_WEIGHT = 0.1, 10

# A stage is an expansion ratio, a width, a depth, a stride, a kernel and an activation.
_Stage = tuple[float, int, int, int, int, str]


def _stages(text: str, activation: str) -> list[_Stage]:
    rows = (stage.split(":") for stage in text.split())
    return [(float(r), int(w), int(d), int(s), int(k), activation) for r, w, d, s, k in rows]


# The stem's width, the stages, and the settings as SIZE:BATCH.
_ARCHITECTURES = {
    "mobilenet_v2": (
        32,
        _stages("1:16:1:1:3 6:24:2:2:3 6:32:3:2:3 6:64:4:2:3 6:96:3:1:3", RELU6)
        + _stages("6:160:3:2:3 6:320:1:1:3", RELU6),
        "224:1 224:32 224:8 224:128 320:3 256:20",
    ),
    "mobilenet_v3": (
        16,
        _stages("1:16:1:1:3 4:24:1:2:3 3:24:1:1:3 3:40:1:2:5", RELU)
        + _stages("6:80:1:2:3 2.5:80:1:1:3 2.3:80:2:1:3", HARD_SWISH),
        "224:1 224:32 224:8 224:128 352:2",
    ),
    "efficientnet_lite": (
        32,
        _stages("1:24:1:1:3 6:32:2:2:3 6:48:2:2:5 6:96:2:2:3 6:136:2:1:5 6:232:2:2:5", RELU6),
        "280:1 240:12 160:64",
    ),
    "mobilevit": (
        16,
        _stages("4:32:1:1:3 4:64:3:2:3 4:96:1:2:3 4:128:1:2:3 4:160:1:2:3", SILU),
        "256:16 256:1",
    ),
    "lcnet": (
        16,
        _stages("1:32:1:1:3 1:64:2:2:3 1:128:2:2:3 1:256:1:2:3 1:256:2:1:5", HARD_SWISH),
        "640:1 224:32 192:6",
    ),
    "mnasnet": (
        32,
        _stages("1:16:1:1:3 3:24:3:2:3 3:40:3:2:5 6:80:3:2:5 6:96:2:1:3 6:192:4:2:5", RELU),
        "224:1 224:32 288:6",
    ),
}


def _blocks(net: Network, stem: int, stages: list[_Stage]) -> Iterator[str]:
    x, real = Tensor(net.size, stem).scaled(1 / 2), stem
    for ratio, width, depth, first_stride, kernel, activation in stages:
        for stride in (first_stride, *[1] * (depth - 1)):
            wide = net.padded(round(real * ratio)) if ratio > 1 else x.channels
            fields, y = net.describe(
                Tensor(x.size, wide), wide, kernel, stride, activation, groups=wide
            )
            if ratio > 1:
                fields |= {"expand": x.channels, "expand_activation": activation}
            projection, x = net.describe(y, width, add=x if (stride, real) == (1, width) else None)
            real = width
            yield f"{layer_of(fields).problem} then {layer_of(projection).problem}"


def workloads() -> list[Workload]:
    found = []
    for name, (stem, stages, settings) in _ARCHITECTURES.items():
        for setting in settings.split():
            size, batch = map(int, setting.split(":"))
            counts = Counter(map(Layer, _blocks(Network((size, size), batch, "f16"), stem, stages)))
            found.append(Workload(f"{name} {size}x{size} batch {batch} f16", dict(counts)))
    return found


def thin_layers() -> Workload:
    """The layers that `slim` comes near to winning."""

    def is_near(problem: str) -> bool:
        ranked = native.candidates(problem)
        own = [entry.predicted or 0 for entry in ranked if entry.name.startswith("slim")]
        return bool(own) and own[0] < 1.5 * (ranked[0].predicted or 0)

    problems = {problem for workload in layers.read() for problem in workload.problems()}
    return Workload("thin", {Layer(problem): 1 for problem in sorted(problems) if is_near(problem)})


@dataclass(frozen=True)
class Sample:
    """One model's variants on one problem, and the rival that would run without them."""

    estimator: library.Estimator
    problem: str
    names: list[str]
    microseconds: np.ndarray
    rival_microseconds: float
    rival_estimate: float

    def estimates(self, factors: np.ndarray) -> np.ndarray:
        """With each term that much larger than in this build."""
        built = self.estimator.terms.fitted[self.estimator.family]
        return self.estimator(self.problem, self.names, built * factors)

    def errors(self, factors: np.ndarray) -> np.ndarray:
        """On the scale of the rival's estimate. Those that can sway the choice count most."""
        own, rival = self.microseconds, self.rival_microseconds
        fixed, share, short = _MARGINS[self.names[0].split("_")[0]]
        if self.estimator.family != "sm90":  # no kernel starts early
            fixed, share = 0, 0.06
        aim = (own + fixed + share * np.maximum(own - short, 0)) / rival
        weight = (min(own.min(), rival) / own) ** 3
        relative = np.log(self.estimates(factors) / self.rival_estimate)
        wrong_wins = np.minimum(relative - _CLEARANCE, 0) * (own > rival)
        return np.hstack([weight * (relative - np.log(aim)), _WRONG_WIN_WEIGHT * wrong_wins])

    def chosen_microseconds(self, factors: np.ndarray) -> float:
        estimates = self.estimates(factors)
        wins = estimates.min() < self.rival_estimate
        return self.microseconds[estimates.argmin()] if wins else self.rival_microseconds


def samples(saved: times.Times, model: str) -> Iterator[Sample]:
    estimator = library.Estimator(saved.device, saved.device["family"])
    values = estimator.terms.fitted[estimator.family]
    for problem, row in saved.microseconds.items():
        names = [name for name in row if name in estimator.candidates]
        estimates = dict(zip(names, estimator(problem, names, values), strict=True))
        names = [name for name in names if np.isfinite(estimates[name])]
        if own := [name for name in names if name.startswith(model)]:
            rival = min(set(names) - set(own), key=estimates.__getitem__)
            own = sorted(own, key=row.__getitem__)[:12]
            measured = np.array([row[name] for name in own])
            yield Sample(estimator, problem, own, measured, row[rival], estimates[rival])


def fit(model: str, files: list[times.Times]) -> list[list[str]]:
    """Rewrites the model's start values, and returns how well they choose in each file."""
    groups = [list(samples(saved, model)) for saved in files]
    data, terms = [sample for group in groups for sample in group], library.terms()
    own = [index for index, name in enumerate(terms.names) if name.startswith(f"{model}.")]

    def moved(steps: np.ndarray) -> np.ndarray:
        factors = np.ones((*steps.shape[:-1], len(terms.names)))
        factors[..., own] = np.exp(steps)
        return factors

    def errors(steps: np.ndarray) -> np.ndarray:
        factors = moved(steps)
        return np.hstack([*(sample.errors(factors) for sample in data), _START_WEIGHT * steps])

    def slopes(steps: np.ndarray) -> np.ndarray:
        return (errors(steps + 0.01 * np.eye(len(own))) - errors(steps)).T / 0.01

    found = optimize.least_squares(
        errors, np.zeros(len(own)), slopes, loss="soft_l1", f_scale=0.05, max_nfev=25
    )
    factors, source = moved(found.x), _SOURCES[model].read_text()
    for index in own:
        call = f'model("{terms.names[index].partition(".")[2]}", '
        value = float(f"{terms.start[index] * factors[index]:.3g}")
        source = re.sub(re.escape(call) + "[^)]+", f"{call}{value:g}", source)
    _SOURCES[model].write_text(source)

    def report(family: str, group: list[Sample]) -> list[str]:
        ratios = np.array([s.chosen_microseconds(factors) / s.rival_microseconds for s in group])
        best = [min(1, s.microseconds.min() / s.rival_microseconds) for s in group]
        means = (f"{np.exp(np.log(each).mean()):.3f}" for each in (ratios, best))
        return [
            model,
            family,
            str(len(group)),
            *means,
            str(sum(ratios > 1.03)),
            f"{max(ratios):.2f}",
        ]

    return [report(saved.device["family"], g) for saved, g in zip(files, groups, strict=True) if g]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("times", type=Path, nargs="+", metavar="TIMES")
    options = parser.parse_args()
    if options.action == "measure":
        times.measure([*workloads(), thin_layers()], options.times[0], library.device_facts())
        return
    files = [times.read(path) for path in options.times]
    header = ["Kernel", "Family", "Layers", "Chosen", "Best", "Over 1.03", "Worst"]
    print("Times over the rival's:\n")
    print(markdown(header, [row for model in _SOURCES for row in fit(model, files)]))


if __name__ == "__main__":
    main()
