"""Images as bytes, and float16 outputs."""

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse import Uint8Input
from onnxfuse.harness.inputs import input_specs
from tests.support.graphs import TOLERANCE, assert_close, build, run

MEAN, STD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3), np.uint8)
NORMED = ((PIXELS - np.array(MEAN)) / STD).astype(np.float32)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", ["resnet", "yolo"])
def test_the_stem_takes_the_mean_and_deviation(sample, name, precision):
    result = onnxfuse.optimize(sample(name), precision=precision, uint8_input=Uint8Input(MEAN, STD))
    onnx.checker.check_model(result.model, full_check=True)
    [spec] = input_specs(result.model)
    assert (spec.name, spec.dtype, spec.dims[3]) == ("image", np.uint8, 3)
    *casts, stem = result.model.graph.node[: 1 if precision == "fp16" else 2]
    assert stem.op_type == "FusedConv"
    for cast in casts:
        assert cast.op_type == "Cast"
        assert (cast.attribute[0].i == onnx.TensorProto.FLOAT) == (precision == "fp32")
    expected = run(sample(name), {"image": NORMED.transpose(0, 3, 1, 2).copy()})
    assert_close(run(result.model, {"image": PIXELS}), expected, TOLERANCE[precision])


def test_a_channels_last_model_keeps_its_layout_and_a_subgraph_its_capture():
    body = """t = Transpose <perm = [0, 3, 1, 2]> (x) c = Conv (t, w)
        m = ReduceMax <keepdims = 0> (c) q = Cast <to = 9> (m)
        y = If (q) <then_branch = a () => (float[2,32,48,3] r) { r = Mul (x, m) },
                    else_branch = b () => (float[2,32,48,3] s) { s = Neg (x) }>"""
    model = build(body, "float[2,32,48,3] x", w=(8, 3, 1, 1))
    result = onnxfuse.optimize(model, uint8_input=Uint8Input(MEAN, STD))
    assert_close(run(result.model, {"x": PIXELS}), run(model, {"x": NORMED}), TOLERANCE["fp32"])


def test_float16_outputs_are_stored_by_the_last_convs(sample):
    result = onnxfuse.optimize(sample("yolo"), precision="fp16", fp16_outputs=True)
    assert result.report.standard_ops == {}
    feeds = {"image": NORMED.transpose(0, 3, 1, 2).copy()}
    outputs = run(result.model, feeds)
    assert [y.dtype for y in outputs] == [np.float16] * 2
    widened = [y.astype(np.float32) for y in outputs]
    assert_close(widened, run(sample("yolo"), feeds), TOLERANCE["fp16"])


def test_verify_and_bench_give_the_original_the_same_interface(sample):
    options = {"uint8_input": Uint8Input(std=255), "fp16_outputs": True, "precision": "fp16"}
    model = onnxfuse.optimize(sample("unet"), **options, shapes={"image": (1, 16, 32, 3)}).model
    result = onnxfuse.bench(sample("unet"), model, device="cpu", seconds=0.01)
    assert (result.parity.status, len(result.contenders)) == ("passed", 2)
    assert onnxfuse.optimize(model, **options).model == model
    [record] = (entry for entry in model.metadata_props if entry.key == "onnxfuse.interface")
    record.value = record.value.replace("255.0", "200.0")
    assert onnxfuse.verify(sample("unet"), model, device="cpu").status == "failed"


@pytest.mark.parametrize(
    ("inputs", "image", "message"),
    [
        ("float[1,3,8,8] x", Uint8Input((0.485, 0.456, 0.406), 0.229), "multiply both by 255"),
        ("float[1,3,8,8] x", Uint8Input((1, 2)), "has 3 channels, but mean has 2"),
        ("float[1,3,8,8] x", Uint8Input(std=0), "std must be positive"),
        ("float[1,3,8,8] x", Uint8Input("red"), "mean must be one finite number"),
        ("float[1,3,8,8] x", Uint8Input(name="z"), "'z' is no image input; .* are 'x'"),
        ("float[1,3,8,8] x", True, "must be an onnxfuse.Uint8Input"),
        ("float[1,3,8,8] x, float[1,3,8,8] z", Uint8Input(), "name the input"),
        ("float[1,3,8] x", Uint8Input(), "no float input of four axes"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(inputs, image, message):
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(build("y = Relu(x)", inputs), uint8_input=image)


def test_an_optimized_model_cannot_get_another_interface(fused_sample):
    with pytest.raises(onnxfuse.InputError, match="optimize the original"):
        onnxfuse.optimize(fused_sample("unet"), fp16_outputs=True)


def test_a_shape_in_the_originals_order_is_named(sample):
    with pytest.raises(onnxfuse.InputError, match="channels-last, so give 1x16x32x3"):
        onnxfuse.optimize(
            sample("unet"), uint8_input=Uint8Input(), shapes={"image": (1, 3, 16, 32)}
        )
