"""The benchmarks' networks, built from a seed, and the cases made of them."""

import io
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from benchmarks.torch_networks import build
from onnxfuse.pipeline import convert_precision

SUITE = (
    "resnet18",
    "resnet50",
    "resnext50_32x4d",
    "cspdarknet53",
    "densenet121",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "efficientnet_b0",
)
_SAMPLE_SHAPES = {"r3d_18": (3, 16, 112, 112), "unet": (3, 256, 256), "inception_v3": (3, 299, 299)}


@dataclass(frozen=True)
class Case:
    """A network by name, or an ONNX file with one input, at one shape and precision."""

    model: str
    shape: tuple[int, ...]
    precision: str = "fp16"

    @staticmethod
    def parse(text: str) -> "Case":
        """Reads `NAME:BATCH[:tf32]` or `FILE.onnx:1x3x640x640[:tf32]`."""
        model, size, *precision = text.split(":")
        shape = tuple(map(int, size.split("x")))
        if len(shape) == 1:
            shape += _SAMPLE_SHAPES.get(model, (3, 224, 224))
        return Case(model, shape, *precision)

    @property
    def is_file(self) -> bool:
        return self.model.endswith(".onnx")

    @property
    def name(self) -> str:
        return Path(self.model).stem if self.is_file else self.model


def parse_cases(texts: list[str]) -> list[Case]:
    """`suite` stands for the eight networks at batch 1 and 32."""
    suite = [f"{name}:{batch}" for batch in (1, 32) for name in SUITE]
    return [
        Case.parse(text) for given in texts for text in (suite if given == "suite" else [given])
    ]


def torch_network(case: Case) -> torch.nn.Module:
    network, _ = build(case.model)
    return network.half() if case.precision == "fp16" else network


def unfused_model(case: Case) -> onnx.ModelProto:
    """What a user of plain ONNX Runtime would run: at the case's precision, its shape frozen."""
    model = onnx.load(case.model) if case.is_file else _export(case)
    for dimension, size in zip(
        model.graph.input[0].type.tensor_type.shape.dim, case.shape, strict=True
    ):
        dimension.dim_value = size
    return convert_precision(model, case.precision) if case.is_file else model


def _export(case: Case) -> onnx.ModelProto:
    network, file = torch_network(case), io.BytesIO()
    example = torch.zeros(1, *case.shape[1:], dtype=next(network.parameters()).dtype)
    torch.onnx.export(
        network.cuda(),
        (example.cuda(),),
        file,
        dynamo=False,
        opset_version=20,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}},
    )
    return onnx.load_from_string(file.getvalue())
