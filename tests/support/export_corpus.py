"""Export the torch models of the corpus test, through both of torch's exporters.

    python -m tests.support.export_corpus FOLDER [MODEL ...] [--half]

Needs torch, torchvision, timm and onnxscript. Files that already exist are kept.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.networks import SUITE
from benchmarks.torch_networks import build

OTHERS = ("convnext_tiny", "deeplabv3_resnet50", "shufflenet_v2_x1_0", "r3d_18")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=[*SUITE, *OTHERS])
    parser.add_argument("--half", action="store_true", help="export in float16")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        model, example = build(name)
        if arguments.half:
            model, example = model.half(), example.half()
        for exporter in ("legacy", "dynamo"):
            path = arguments.folder / f"{name}.{exporter}{'.half' * arguments.half}.onnx"
            if not path.exists():
                torch.onnx.export(
                    model, (example,), path, dynamo=exporter == "dynamo", input_names=["x"]
                )
            print(path, flush=True)


if __name__ == "__main__":
    main()
