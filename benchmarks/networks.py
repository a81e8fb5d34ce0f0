"""The benchmarks' networks, built from a seed, and the cases made of them."""

import functools
import io
import math
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import torch

from benchmarks.torch_networks import build
from benchmarks.wide_networks import SHAPES, WIDE_OTHERS, WIDE_SUITE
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
OTHER_CLASSIFIERS = (
    "inception_v3",
    "mnasnet1_0",
    "regnet_y_1_6gf",
    "shufflenet_v2_x1_0",
    "legacy_xception",
    "hrnet_w18_small_v2",
    "mobilenetv4_conv_small",
    "repvgg_a0",
)
_SAMPLE_SHAPES = {
    "r3d_18": (3, 16, 112, 112),
    "unet": (3, 256, 256),
    "inception_v3": (3, 299, 299),
    **{name: shape[1:] for name, shape in SHAPES.items()},
}
#: The other ways in which a model may reach onnxfuse, and how tables name them.
SOURCES = {
    "script": "float32 export",
    "dynamo": "float32 dynamo export",
    "diffusion": "ORT's diffusion optimizer",
}


@dataclass(frozen=True)
class Case:
    """A network by name, or an ONNX file with one input, at one shape and precision."""

    model: str
    shape: tuple[int, ...]
    precision: str = "fp16"
    source: str = ""

    @staticmethod
    def parse(text: str) -> "Case":
        """Reads `NAME:BATCH` or `FILE.onnx:1x3x640x640`, perhaps with `:tf32` or `:SOURCE`."""
        model, size, *rest = text.split(":")
        shape = tuple(map(int, size.split("x")))
        if len(shape) == 1:
            shape += _SAMPLE_SHAPES.get(model, (3, 224, 224))
        if rest and rest[0] in SOURCES:
            return Case(model, shape, source=rest[0])
        return Case(model, shape, *rest)

    @property
    def is_wide(self) -> bool:
        return self.model in SHAPES

    @property
    def is_converted(self) -> bool:
        """Whether it is exported in float32, for `--precision fp16` to convert."""
        return self.source in ("script", "dynamo")

    @property
    def scale(self) -> float:
        """A rough measure of its activations: the elements of a classifier's input as costly."""
        if self.is_wide:
            return 6e6 * math.prod(self.shape) / math.prod(SHAPES[self.model])
        return math.prod(self.shape)

    @property
    def is_file(self) -> bool:
        return self.model.endswith(".onnx")

    @property
    def name(self) -> str:
        return Path(self.model).stem if self.is_file else self.model


def parse_cases(texts: list[str]) -> list[Case]:
    """`suite` is the eight classifiers at batch 1 and 32, `wide` the wide suite, and `others` more
    networks of its kinds. An ending, as in `wide:dynamo`, applies to each."""
    groups = {
        "suite": [f"{name}:{batch}" for batch in (1, 32) for name in SUITE],
        "wide": [f"{name}:{SHAPES[name][0]}" for name in WIDE_SUITE],
        "others": [f"{name}:{SHAPES[name][0]}" for name in WIDE_OTHERS],
    }
    split = (text.partition(":") for text in texts)
    return [
        Case.parse(member + colon + rest)
        for name, colon, rest in split
        for member in groups.get(name, [name])
    ]


def torch_network(case: Case) -> torch.nn.Module:
    network, _ = build(case.model)
    is_half = case.precision == "fp16" and not case.source
    return network.half() if is_half else network


def unfused_model(case: Case, device: str = "cuda") -> onnx.ModelProto:
    """What a user of plain ONNX Runtime would run: at the case's precision, its shape frozen."""
    model = onnx.load(case.model) if case.is_file else _export(case, device)
    if case.source == "diffusion":
        model = _through_diffusion_optimizer(model)
    for dimension, size in zip(
        model.graph.input[0].type.tensor_type.shape.dim, case.shape, strict=True
    ):
        dimension.dim_value = size
    return convert_precision(model, case.precision) if case.is_file else model


def _export(case: Case, device: str) -> onnx.ModelProto:
    """A classifier has an open batch, and a network of the wide suite a fixed shape."""
    shape = case.shape if case.is_wide else (1, *case.shape[1:])
    return onnx.load_from_string(_exported(replace(case, shape=shape), device))


@functools.lru_cache(maxsize=1)
def _exported(case: Case, device: str) -> bytes:
    network, file = torch_network(case).to(device), io.BytesIO()
    example = torch.zeros(case.shape, dtype=next(network.parameters()).dtype, device=device)
    options = {
        "opset_version": 18 if case.is_wide else 20,
        "input_names": ["x"],
        "output_names": ["y"],
    }
    with torch.no_grad():
        if case.source == "dynamo":
            program = torch.onnx.export(network, (example,), verbose=False, **options)
            return program.model_proto.SerializeToString()
        axes = None if case.is_wide else {"x": {0: "batch"}, "y": {0: "batch"}}
        torch.onnx.export(network, (example,), file, dynamo=False, dynamic_axes=axes, **options)
    torch.cuda.empty_cache()
    return file.getvalue()


def _through_diffusion_optimizer(model: onnx.ModelProto) -> onnx.ModelProto:
    """As ONNX Runtime's own script for Stable Diffusion treats a VAE."""
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    # Its float16 converter leaves a Resize's scales float32 only if they are an initializer.
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        node.attribute[0].t.name = node.output[0]
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.node.remove(node)
    optimized = optimize_by_fusion(model, "vae")
    optimized.convert_float_to_float16(keep_io_types=False)
    optimized.topological_sort()
    return optimized.model
