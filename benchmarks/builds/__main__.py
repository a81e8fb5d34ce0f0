"""Times several builds of onnxfuse in turns, in one run on one GPU.

    python -m benchmarks.builds old=old.so,tree=old new=new.so [--cases CASE ...]

A build is NAME=LIBRARY[,tree=FOLDER][,family=FAMILY]. FOLDER holds its Python package, and FAMILY
is its ONNXFUSE_FAMILY. Ratios are to the first build of the same family; name one twice to see the
noise. Cases are those of benchmarks.suite. Needs torch, torchvision and timm.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.builds import Build, optimizing, worker
from benchmarks.markdown import markdown
from benchmarks.networks import SUITE, Case, parse_cases

_ROUNDS, _SECONDS_A_TURN = 5, 0.012


def finished(futures: Mapping[Any, Future]) -> dict[Any, Any]:
    """The results of those that succeed. The others are reported."""
    for key, future in futures.items():
        if error := future.exception():
            print(f"{key}: {error!r}", file=sys.stderr)
    return {key: future.result() for key, future in futures.items() if not future.exception()}


def optimized(builds: list[Build], cases: list[Case], folder: Path) -> dict[tuple[str, Case], Path]:
    """Each source tree's model of each case. The batches of a network share its export."""
    originals = {
        c: c if c.is_file or c.is_wide else replace(c, shape=(1, *c.shape[1:])) for c in cases
    }
    sources = {case: folder / f"{i}.onnx" for i, case in enumerate(originals.values())}
    here = Build("here", builds[0].library)
    trees = {build.tree: build for build in (*builds, here)}
    pairs = dict.fromkeys((build.tree, case) for build in builds for case in cases)
    targets = {pair: folder / f"{i}.fused.onnx" for i, pair in enumerate(pairs)}
    with ExitStack() as stack:
        cores = len(os.sched_getaffinity(0))
        pools = {tree: stack.enter_context(b.processes(cores)) for tree, b in trees.items()}
        exports = {c: pools[here.tree].submit(worker.export, c, p) for c, p in sources.items()}
        jobs = {}
        for case in cases:
            finished({case: exports[originals[case]]})
            for tree in {build.tree for build in builds}:
                precision = "fp16" if case.is_converted else "keep"
                job = sources[originals[case]], case.shape, precision, targets[tree, case]
                jobs[tree, case] = pools[tree].submit(optimizing.optimize, *job)
        return {pair: targets[pair] for pair in finished(jobs)}


def table(builds: list[Build], rows: list[tables.Row]) -> str:
    """Milliseconds for the first build of each family, and ratios to it for the others."""
    first = {build.family: build.name for build in reversed(builds)}

    def line(label: str, batch: int, group: list[tables.Row]) -> list[str]:
        def mean(name: str) -> float:
            return tables.geometric_mean(row["ms"].get(name, float("nan")) for row in group)

        return [label, str(batch)] + [
            f"{mean(b.name):.4f}"
            if first[b.family] == b.name
            else f"{mean(b.name) / mean(first[b.family]):.3f}x"
            for b in builds
        ]

    lines = [line(tables.label(row), row["shape"][0], [row]) for row in rows]
    for batch in sorted({row["shape"][0] for row in rows}):
        if len(suite := tables.in_suite(rows, batch)) == len(SUITE):
            lines.append(line("**Suite, geometric mean**", batch, suite))
    return markdown(["Model", "Batch", *(build.name for build in builds)], lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("builds", nargs="+", type=Build.parse)
    parser.add_argument("--cases", nargs="+", default=["suite"])
    parser.add_argument("--output", type=Path, help="save the times and kernels as JSON")
    parser.add_argument("--profile", action="store_true", help="also save each kernel's time")
    parser.add_argument(
        "--alone", action="store_true", help="also save the last build's candidates, timed alone"
    )
    options = parser.parse_args()
    builds, cases = options.builds, parse_cases(options.cases)
    rows = {
        case: {**asdict(case), "model": case.name, "ms": {}, "launches": {}, "timeline": {}}
        for case in cases
    }

    def save() -> None:
        if options.output:
            options.output.write_text(json.dumps(list(rows.values())) + "\n")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        process = {build.name: stack.enter_context(build.processes(1)) for build in builds}
        for pool in process.values():
            pool.submit(worker.start)
        models = optimized(builds, cases, Path(folder))
        loads = {
            (case, b.name): process[b.name].submit(worker.load, case, models[b.tree, case])
            for case in cases
            for b in builds
            if (b.tree, case) in models
        }
        loaded = finished(loads)
        for (case, name), launches in loaded.items():
            rows[case]["launches"][name] = launches
        for case, row in rows.items():
            samples: dict[str, list[float]] = {name: [] for name in row["launches"]}
            for name in list(samples) * _ROUNDS:
                turn = process[name].submit(worker.sample_ms, case, _SECONDS_A_TURN)
                samples[name] += turn.result()
            row["ms"] = {name: statistics.median(values) for name, values in samples.items()}
        save()
        print(table(builds, list(rows.values())), flush=True)
        last = builds[-1].name
        alone = cache(lambda problem: process[last].submit(worker.alone, problem).result())
        for row in rows.values() if options.alone else ():
            launches = row["launches"].get(last, ())
            problems = {text for _, problem, _, block in launches for text in (problem, block)}
            row["alone"] = {problem: alone(problem) for problem in problems if problem}
            save()
        for case, name in loaded if options.profile else ():
            rows[case]["timeline"] |= finished({name: process[name].submit(worker.profile, case)})
            if name == last:
                save()
    sys.exit(len(loaded) < len(cases) * len(builds))


if __name__ == "__main__":
    main()
