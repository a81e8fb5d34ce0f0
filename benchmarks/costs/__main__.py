"""Times the kernels on this GPU, fits their cost models, and writes the family's table.

TIMES is made or added to, and `--only fit` reads it without a GPU. Rebuild to use the table.
"""

import argparse
import math
import re
import sys
from pathlib import Path

import numpy as np

from benchmarks.costs import chains, fit, layers, library, mobile, quantized, report, times
from benchmarks.costs.draw import HELD_OUT, IMPORTANCE
from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import native

TABLES = Path(__file__).parents[2] / "custom_ops/plan/tables"


# The terms of blocks are fitted against the others as built, and have files of times of their own.
_BLOCK_TERMS = {"chains": r".*_chain\.", "mobile": r"(mobile|sm90_sample|sm90_gate)\."}


def workloads_of(int8: bool, blocks: str) -> list[layers.Workload]:
    if blocks:
        return mobile.workloads() if blocks == "mobile" else chains.workloads(int8)
    return quantized.workloads() if int8 else layers.read()


def blocks_of(term: str) -> str:
    """The kind of block whose fit sets the term, or nothing for that of single layers."""
    return next((kind for kind, names in _BLOCK_TERMS.items() if re.match(names, term)), "")


def fit_family(
    saved: times.Times, family: str, folder: Path, int8: bool = False, blocks: str = ""
) -> None:
    workloads = workloads_of(int8, blocks)
    held_out = {p for load in workloads if load.architecture in HELD_OUT for p in load.problems()}
    seen = [load for load in workloads if load.architecture not in HELD_OUT]
    fitted = {p for load in seen for p in load.problems()}
    estimator = library.Estimator(saved.device, family)
    # Each family also has the kernels of those before it.
    families = list(estimator.terms.fitted)
    data = fit.samples(saved, estimator, sorted(fitted))
    if not data or families.index(family) > families.index(saved.device["family"]):
        raise OnnxfuseError(f"the file holds no times of the {family} family's kernels")
    timed = {name for row in saved.microseconds.values() for name in row}
    if lacking := timed - estimator.candidates.keys():
        print(
            f"this build lacks {len(lacking)} timed kernels, such as {min(lacking)}",
            file=sys.stderr,
        )
    weights = fit.weights(data, ((load, IMPORTANCE.get(load.name, 1)) for load in seen))
    terms = estimator.terms
    built = (terms.fitted_int8 if int8 else terms.fitted)[family]
    kept = np.array([blocks_of(name) != blocks for name in terms.names])
    values = fit.fit(
        fit.with_parts(data, seen, estimator), weights, estimator, np.where(kept, built, np.nan)
    )
    table = folder / f"{family}{'_int8' * int8}.inc"
    card = report.card_of(TABLES / table.name) if blocks else saved.device["name"]
    table.write_text(report.table_text(estimator, values, card))
    groups = {"Fitted": data, "Held out": fit.samples(saved, estimator, sorted(held_out - fitted))}
    print(f"Wrote {table}\n\n{report.accuracy(groups, estimator, values)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("times", type=Path, metavar="TIMES", help="the file of times (.xz)")
    parser.add_argument("--only", choices=("measure", "fit"))
    parser.add_argument("--int8", action="store_true", help="the 8-bit layers, and their table")
    for kind, what in (("chains", "the dense chains"), ("mobile", "the mobile blocks")):
        parser.add_argument(
            f"--{kind}",
            dest="blocks",
            action="store_const",
            const=kind,
            default="",
            help=f"{what}, and their terms",
        )
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop measuring after this")
    parser.add_argument("--family", nargs="+", help="the tables to fit; by default the GPU's own")
    parser.add_argument("--tables", type=Path, default=TABLES, help="the folder to write them to")
    options = parser.parse_args()
    try:
        if unknown := set(options.family or ()) - library.terms().fitted.keys():
            parser.error(f"--family takes {', '.join(library.terms().fitted)}, not {min(unknown)}")
        if options.int8 and options.blocks == "mobile":
            parser.error("mobile blocks have no 8-bit kernel")
        if options.only != "fit":
            if reason := native.info().device_error:
                raise OnnxfuseError(f"measuring needs a GPU: {reason}")
            times.measure(
                workloads_of(options.int8, options.blocks),
                options.times,
                library.device_facts(),
                options.seconds,
                leaders=times.leading_kernels,
            )
        if options.only != "measure":
            saved = times.read(options.times)
            for family in options.family or [saved.device["family"]]:
                fit_family(saved, family, options.tables, options.int8, options.blocks)
    except (OnnxfuseError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
