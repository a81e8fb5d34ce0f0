"""Draws the README's chart from saved results. Needs matplotlib.

python -m benchmarks.chart benchmarks/results/{suite,wide}.json docs/speed.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.tables import geometric_mean, in_suite, in_wide_suite, ort_best

_BARS = {"onnxfuse": ("onnxfuse", "#1f6fb5"), "torch_compile": ("torch.compile", "#b0b7bf")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in options.results]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onnxfuse", "font.size": 10})
    cases = [case | {"gpu": run["gpu"].split()[1]} for run in runs for case in run["cases"]]
    groups = {f"Classifiers, batch {batch}": in_suite(cases, batch) for batch in (1, 32)}
    groups["Wide suite"] = in_wide_suite(cases)
    figure, panels = plt.subplots(1, 3, figsize=(12, 4.8), layout="constrained")
    for panel, (title, rows) in zip(panels, groups.items(), strict=True):
        places = np.arange(len(rows) + 1)
        timed = [key for key in _BARS if key in rows[0]]
        for index, key in enumerate(timed):
            (label, colour), offset = _BARS[key], 0.4 * index - 0.2 * (len(timed) - 1)
            ratios = [ort_best(row) / row[key] for row in rows]
            bars = panel.barh(
                places + offset, [*ratios, geometric_mean(ratios)], 0.4, color=colour, label=label
            )
            panel.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        panel.axvline(1, color="#333333", linewidth=0.8, linestyle="--")
        panel.set_yticks(places, [*(row["model"] for row in rows), "geometric mean"])
        panel.set_title(f"{title}, {rows[0]['gpu']}")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
        panel.invert_yaxis()
    figure.legend(
        *panels[-1].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    figure.supxlabel("Speedup over ONNX Runtime's best settings, fp16", size=10)
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
