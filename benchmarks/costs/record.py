"""Writes recorded.txt: the layers of the wide suite and its like, as the optimizer leaves them.

python -m benchmarks.builds new=libonnxfuse.so --cases wide others --output builds.json
python -m benchmarks.costs.record builds.json
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.costs import layers


def workload(row: dict[str, Any]) -> layers.Workload:
    """Each node counts once, as the whole block that the planner was first asked about."""
    launches = next(iter(row["launches"].values()))
    asked = {node: block or problem for _, problem, node, block in launches if block or problem}
    batch, *size = row["shape"]
    name = f"{row['model']} {'x'.join(map(str, size))} batch {batch} f16"
    return layers.Workload(name, dict(Counter(map(layers.Layer, asked.values()))))


if __name__ == "__main__":
    layers.RECORDED.write_text(
        layers.to_text(map(workload, json.loads(Path(sys.argv[1]).read_text())))
    )
