"""The bodies that a saved model carries: quick ones in float16, or none."""

from collections import Counter

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.files.protos import copy_of
from onnxfuse.ops.exact_bodies import KEY, restore_bodies
from onnxfuse.pipeline import convert_precision
from tests.support.faults import shift_one_bias
from tests.support.graphs import TOLERANCE, assert_close, build, feeds, run

CPU = ["CPUExecutionProvider"]
FEED = {"image": np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)}


def conv_types(model):
    inlined = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model))
    types = {value.name: value.type.tensor_type.elem_type for value in inlined.graph.value_info}
    return {types[node.output[0]] for node in inlined.graph.node if node.op_type == "Conv"}


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "yolo", "unet"])
def test_a_float16_models_bodies_convolve_in_float16_and_its_exact_ones_do_not(fused_sample, name):
    model = copy_of(fused_sample(name, "fp16"))
    assert conv_types(model) == {onnx.TensorProto.FLOAT16}
    restore_bodies(model)
    assert conv_types(model) == {onnx.TensorProto.FLOAT}


def test_the_runtime_makes_no_more_passes_of_the_bodies_than_of_the_unfused_model(
    sample, fused_sample, tmp_path
):
    def passes(model):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "rewritten.onnx")
        ort.InferenceSession(model.SerializeToString(), options, CPU)
        ops = Counter(node.op_type for node in onnx.load(tmp_path / "rewritten.onnx").graph.node)
        return [ops[op] for op in ("Conv", "Add", "Relu", "Transpose")]

    unfused = passes(convert_precision(sample("resnet"), "fp16"))
    # The one Transpose is of the pooled features.
    assert passes(fused_sample("resnet", "fp16")) == [*unfused[:3], 1]


@pytest.mark.parametrize("opset", [7, 9, 17])
@pytest.mark.parametrize("gain", [0.0, 1e-7, -0.7, 30.0])
def test_a_float16_bodys_scale_and_shift_cancel_a_large_mean(gain, opset):
    body = """
        c = Conv (x, w) p = MaxPool <kernel_shape = [1, 2]> (c)
        n = BatchNormalization (p, gamma, beta, mean, var) r = Relu (n) y = Conv (r, w)"""
    vectors = {"gamma": gain, "beta": 1.3, "mean": 1000.3, "var": 9.0}
    model = build(
        body,
        "float[1,8,4,4] x",
        opset=opset,
        w=np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1),
        **{name: np.full(8, value, np.float32) for name, value in vectors.items()},
    )
    fused = onnxfuse.optimize(model, precision="fp16").model
    assert conv_types(fused) == {onnx.TensorProto.FLOAT16}
    feed = {"x": np.random.default_rng(0).integers(995, 1005, (1, 8, 4, 4)).astype(np.float32)}
    [found] = ort.InferenceSession(fused.SerializeToString(), providers=CPU).run(None, feed)
    np.testing.assert_allclose(found, run(model, feed)[0], rtol=2**-9, atol=2**-9)


@pytest.mark.parametrize("size", ["8,8", "h,w"])
def test_ranges_leave_neither_a_pad_nor_a_transpose(size, tmp_path):
    body = """
        s = Conv (x, stem) a = Conv (s, first) one = Concat <axis = 1> (s, a)
        b = Conv (one, second) two = Concat <axis = 1> (s, a, b) y = Conv (two, last)"""
    shapes = {"stem": (48, 3), "first": (8, 48), "second": (8, 56), "last": (8, 64)}
    weights = {name: (*shape, 1, 1) for name, shape in shapes.items()}
    model = build(body, f"float[2,3,{size}] x", opset=17, **weights)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "rewritten.onnx")
    fused = onnxfuse.optimize(model, precision="fp16").model
    session = ort.InferenceSession(fused.SerializeToString(), options, CPU)
    ops = Counter(node.op_type for node in onnx.load(tmp_path / "rewritten.onnx").graph.node)
    assert (ops["Pad"], ops["Transpose"]) == (0, 0)
    feed = feeds(model, {"h": 5, "w": 7})
    assert_close(session.run(None, feed), run(model, feed), TOLERANCE["fp16"])


def test_without_bodies_it_loads_only_with_the_library(sample, fused_sample):
    model = onnxfuse.optimize(sample("resnet"), precision="fp16", function_bodies=False).model
    assert not model.functions
    with pytest.raises(Exception, match=r"ai\.onnxfuse:FusedConv.* is not a registered"):
        ort.InferenceSession(model.SerializeToString(), providers=CPU)
    options = ort.SessionOptions()
    options.register_custom_ops_library(onnxfuse.get_library_path())
    bare, whole = (
        ort.InferenceSession(each.SerializeToString(), options, CPU).run(None, FEED)
        for each in (model, fused_sample("resnet", "fp16"))
    )
    np.testing.assert_array_equal(bare, whole)


def test_verify_needs_no_bodies_and_names_damaged_metadata(sample):
    model = onnxfuse.optimize(sample("unet"), function_bodies=False).model
    assert onnxfuse.verify(sample("unet"), model, device="cpu").passed
    assert (
        onnxfuse.verify(sample("unet"), shift_one_bias(model)[0], device="cpu").status == "failed"
    )
    next(entry for entry in model.metadata_props if entry.key == KEY).value = "AAAA"
    with pytest.raises(onnxfuse.InputError, match=f"{KEY} is damaged"):
        onnxfuse.verify(sample("unet"), model, device="cpu")
