"""Measures the kernels on the layers of layers.txt: `python -m benchmarks.costs TIMES.xz`."""

import argparse
import math
import sys
from pathlib import Path

from benchmarks.costs import layers, times
from onnxfuse.errors import OnnxfuseError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("times", type=Path, help="the file of times, made or added to")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop measuring after this")
    options = parser.parse_args()
    try:
        times.measure(layers.read(), options.times, times.describe_device(), options.seconds)
    except OnnxfuseError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
