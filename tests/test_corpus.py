"""Real models, opt-in: ONNXFUSE_CORPUS names a folder, which is searched at any depth.

A `model.onnx` with `test_data_set_*` folders beside it is a conformance case, and must give the
outputs stored there. Any other model must pass parity on the CPU. tests/support/export_corpus.py
writes the torch models.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.files.protos import all_nodes
from tests.support.graphs import ops, run, transposes_between_convs

FOLDER = Path(os.environ["ONNXFUSE_CORPUS"]) if os.environ.get("ONNXFUSE_CORPUS") else None
PATHS = sorted(FOLDER.rglob("*.onnx")) if FOLDER else []
CASES = [path for path in PATHS if any(path.parent.glob("test_data_set_*"))]
MODELS = [path for path in PATHS if path not in CASES]

# The image size of the models that leave it open, and a part of each one's file name.
SIZES = {"yolov8n": (320, 320), "_det_": (160, 192), "_rec_": (48, 320), "_cls_": (48, 192)}
NO_INNER_TRANSPOSE = (
    *("resnet", "resnext", "densenet", "mobilenet", "efficientnet", "cspdarknet"),
    *("convnext", "r3d", "yolov8n", "_det_"),
)

pytestmark = pytest.mark.skipif(FOLDER is None, reason="ONNXFUSE_CORPUS names no folder")


def label(path):
    return str(path.relative_to(FOLDER))


def example_shapes(path):
    name = onnx.load(path, load_external_data=False).graph.input[0].name
    return next(({name: (1, 3, *size)} for part, size in SIZES.items() if part in path.name), {})


def example_inputs(path):
    """Silero's sample rate picks a branch, so it cannot be random."""
    if "silero" not in path.name:
        return [None]
    random = np.random.default_rng(0)
    return [
        {
            "input": random.normal(scale=0.3, size=(2, samples)).astype(np.float32),
            "state": random.normal(scale=0.3, size=(2, 2, 128)).astype(np.float32),
            "sr": np.array(rate, np.int64),
        }
        for rate, samples in ((16000, 576), (8000, 288))
    ]


def assert_every_conv_is_fused(path, result):
    original = onnx.load(path, load_external_data=False)
    fed = {v.name for v in original.graph.input} - {t.name for t in original.graph.initializer}
    for op in ("Conv", "ConvTranspose"):
        convs = [node for node in all_nodes(original) if node.op_type == op]
        left = sum(not fed.isdisjoint(node.input[1:]) for node in convs)
        assert (ops(result)[op], ops(result)[f"Fused{op}"]) == (left, len(convs) - left)


def test_the_folder_holds_models():
    assert PATHS


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("path", MODELS, ids=label)
def test_model(path, precision):
    shapes = example_shapes(path)
    for frozen in [{}, shapes] if shapes else [{}]:
        result = onnxfuse.optimize(path, precision=precision, shapes=frozen, block_fusion=False)
        onnx.checker.check_model(result.model, full_check=True)
        assert_every_conv_is_fused(path, result)
        assert not (frozen and ops(result)["Shape"])
        if any(part in path.name for part in NO_INNER_TRANSPOSE):
            assert not transposes_between_convs(result.model)
        result = onnxfuse.optimize(path, precision=precision, shapes=frozen)
        onnx.checker.check_model(result.model, full_check=True)
        if path.name.startswith("resnet50.") and precision == "keep" and ".half" not in path.name:
            assert ops(result)["FusedConv"] == 53
            assert not ops(result).keys() & {"Conv", "Relu", "Add", "Pointwise", "Transpose"}
        if path.name.startswith("light_") and precision == "fp16":
            continue  # Every weight is 0.02, so the activations outgrow float16.
        for inputs in example_inputs(path):
            parity = onnxfuse.verify(path, result.model, shapes=shapes, inputs=inputs, device="cpu")
            assert parity.passed, parity


@pytest.mark.parametrize("stored", [False, True], ids=["as given", "weights stored"])
@pytest.mark.parametrize("path", CASES, ids=label)
def test_conformance_case(path, stored):
    """Some cases feed their weights, so each is also run with them stored, which fuses it."""
    for data in path.parent.glob("test_data_set_*"):
        model = onnx.load(path)
        weights = {tensor.name for tensor in model.graph.initializer}
        names = [value.name for value in model.graph.input if value.name not in weights]
        inputs = dict(zip(names, tensors(data, "input"), strict=True))
        for name in names[1:] if stored else ():
            model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
        result = onnxfuse.optimize(model)
        assert result.report.fusions.total() == (len(inputs) == 1), result.report
        for library in (False, True):
            outputs = run(result.model, inputs, library=library)
            for actual, expected in zip(outputs, tensors(data, "output"), strict=True):
                # The tolerances of ONNX's own test runner.
                np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7, strict=True)


def tensors(folder, kind):
    paths = sorted(folder.glob(f"{kind}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]
