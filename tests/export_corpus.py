"""Export the torch models of the corpus test, through both of torch's exporters.

    python tests/export_corpus.py FOLDER [MODEL ...] [--half]

Needs torch, torchvision, timm and onnxscript. Files that already exist are kept.
"""

import argparse
from pathlib import Path

import timm
import torch
import torchvision

SUITE = (
    "resnet18",
    "resnet50",
    "resnext50_32x4d",
    "densenet121",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "efficientnet_b0",
    "cspdarknet53",
)
OTHERS = ("convnext_tiny", "deeplabv3_resnet50", "shufflenet_v2_x1_0", "r3d_18")


def build(name):
    """Return the model and an example input. A name with a dot is a pretrained timm model."""
    torch.manual_seed(0)
    example = torch.randn(2, 3, 8, 56, 56) if name == "r3d_18" else torch.randn(2, 3, 224, 224)
    if "." in name:
        return timm.create_model(name, pretrained=True).eval(), example
    if name == "deeplabv3_resnet50":
        model = torchvision.models.get_model(name, weights_backbone=None)
    elif name in torchvision.models.list_models():
        model = torchvision.models.get_model(name)
    else:
        model = timm.create_model(name)
    randomise(model, example)
    return model.eval(), example


@torch.no_grad()
def randomise(model, example):
    """Replace the default statistics and biases, which are 0 or 1 and so hide folding faults."""
    norms = [m for m in model.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif name.endswith("layer_scale"):
            parameter.uniform_(0.1, 0.5)
    model.eval()
    for norm in norms:
        norm.weight.uniform_(0.5, 1.0)
        norm.momentum = 1.0
        norm.train()
    # One training step sets the statistics, so that activations keep their size with depth.
    model(example)
    for norm in norms:
        norm.running_mean.add_(0.1 * norm.running_var.sqrt() * torch.randn_like(norm.running_mean))
        norm.running_var.mul_(torch.empty_like(norm.running_var).uniform_(0.8, 1.25)).add_(0.01)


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
