"""Measures the tables of docs/performance.md in one run, and saves a file for each part.

python -m benchmarks.page [PART ...] [--folder benchmarks/results]
"""

import argparse
import sys
from pathlib import Path

from benchmarks import int8, suite
from benchmarks.networks import OTHER_CLASSIFIERS, SUITE
from benchmarks.running.plans import CORES, carry_out


def _cases(names: tuple[str, ...], *batches: int) -> str:
    return " ".join(f"{name}:{batch}" for name in names for batch in batches)


# The rest of the wide suite has no chain.
_CHAINED = ("deeplabv3_resnet50", "segformer", "mobilevit_s")
# Each part's benchmark, with its command line. The slowest to build is first.
PARTS = {
    "wide": (suite.plan, "wide --families sm86 --chains"),
    "record": (int8.plan, "resnet50:1024 --only int8 qdq"),
    "suite": (
        suite.plan,
        "suite --no-torch --families sm86 sm80 sm75 --hosts --chains --profile "
        f"--brief {_cases(SUITE, 8, 128)}",
    ),
    "batches": (suite.plan, f"--families sm86 --chains --brief {_cases(_CHAINED, 1, 8, 32, 128)}"),
    "classifiers": (suite.plan, f"{_cases(OTHER_CLASSIFIERS, 1, 32)} --chains"),
    "int8": (
        int8.plan,
        f"resnet50:512 {_cases(SUITE, 32)} --families sm86 --only fp16 int8 qdq qdq_int8",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--processes", type=int, default=CORES)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part called {min(unknown)}; the parts are {', '.join(PARTS)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    plans = []
    for name in options.parts or PARTS:
        plan, line = PARTS[name]
        plans.append(plan([*line.split(), "--output", str(options.folder / f"{name}.json")]))
    sys.exit(not carry_out(plans, options.processes))


if __name__ == "__main__":
    main()
