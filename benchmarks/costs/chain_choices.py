"""Shows which launches chains change in a classifier, for a measured card. It needs no GPU.

    python -m benchmarks.costs.chain_choices benchmarks/costs/h200_sm86_chains.xz resnet50:128 ...

Where a model launches the same kernels on the same problems with chains and without, a difference
between its two times does not come from the planner. Needs torch, torchvision and timm.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import onnxfuse
from benchmarks.contenders import without_chains
from benchmarks.costs import times
from benchmarks.costs.library import Estimator
from benchmarks.networks import Case, parse_cases, unfused_model
from onnxfuse.harness.runner import Runner
from onnxfuse.runtime import native


def launches(model: onnx.ModelProto, case: Case, estimator: Estimator) -> Iterator[tuple[str, str]]:
    """Each kernel with its problem. The CPU takes every block apart, and so shows all the parts."""
    fused = onnxfuse.optimize(model, precision="fp16").model
    with native.trace() as traced:
        Runner(fused, "cpu", library=True).run({"x": np.zeros((1, *case.shape[1:]), np.float32)})
    names, values = list(estimator.candidates), estimator.terms.fitted[estimator.family]
    last = None
    for launch in traced:
        if not launch.problem and not launch.blocks:
            yield launch.op, ""
        for text in filter(None, (*launch.blocks, launch.problem)):
            problem = re.sub(r"\bchannels=", f"batch={case.shape[0]} channels=", text)
            kernel = names[np.nanargmin(estimator(problem, names, values))]
            if kernel != native.APART:
                if last != (launch.node, problem):
                    yield kernel, problem
                last = launch.node, problem
                break


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("times", type=Path, help="any file of times from the card")
    parser.add_argument("cases", nargs="+")
    options = parser.parse_args()
    device = times.read(options.times).device
    estimator = Estimator(device, device["family"])
    for case in parse_cases(options.cases):
        model = unfused_model(replace(case, shape=(1, *case.shape[1:]), source="script"), "cpu")
        chained = list(launches(model, case, estimator))
        with without_chains():
            unchained = list(launches(model, case, estimator))
        verdict = "the same" if chained == unchained else f"against {len(unchained)} without chains"
        print(f"{case.name}:{case.shape[0]} has {len(chained)} launches, {verdict}")
        for sign, own, other in (("+", chained, unchained), ("-", unchained, chained)):
            for (kernel, problem), count in (Counter(own) - Counter(other)).items():
                print(f"  {sign}{count} {kernel}: {problem}")


if __name__ == "__main__":
    main()
