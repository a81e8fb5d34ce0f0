"""Parity passes correct models, catches planted faults, and never passes what it cannot judge."""

import json

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.files.protos import copy_of
from onnxfuse.pipeline import convert_precision
from sample_models.generate import BUILDERS
from tests.support.faults import shift_one_bias, swap_filter_axes
from tests.support.graphs import build


def model(signature, body):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    return onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")


def unary(body):
    return model("(float[2, 3, 5] x) => (float[?, ?, ?] y)", body)


def verify(original, optimized, **options):
    return onnxfuse.verify(original, optimized, device="cpu", **options)


def overflowing():
    """`loud` makes values past float16's range, and `quiet` brings them back."""
    original = model(
        "(float[1, 8, 6, 7] x) => (float[1, 8, 6, 7] y)",
        """[first] a = Conv (x, w0)
           [loud] b = Conv (a, w1)
           [quiet] y = Conv (b, w2)""",
    )
    random = np.random.default_rng(0)
    for name, gain in (("w0", 30), ("w1", 3000), ("w2", 1e-3)):
        weight = random.normal(0, gain, (8, 8, 1, 1)).astype(np.float32)
        original.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return original


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize("name", BUILDERS)
def test_sample_model_has_parity(sample, fused_sample, name, precision):
    result = verify(sample(name), fused_sample(name, precision))
    assert result.passed, str(result)
    assert result.precision == ("fp32" if precision == "keep" else precision)
    assert result.kernels == {}
    assert "the GPU kernels were not run" in str(result)
    # The bound is sharp as well as fair: within a small factor of the error really made.
    if precision != "keep":
        assert all(o.allowed_error < 25 * o.error for o in result.outputs), str(result)


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("plant", [shift_one_bias, swap_filter_axes])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_planted_fault_is_caught(sample, fused_sample, name, plant, precision):
    broken, _ = plant(fused_sample(name, precision))
    assert verify(sample(name), broken).status == "failed"


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_a_dropped_activation_is_caught(sample, precision):
    edited = copy_of(sample("resnet"))
    [node for node in edited.graph.node if node.op_type == "Relu"][5].op_type = "Identity"
    fused = onnxfuse.optimize(edited, precision=precision).model
    assert verify(sample("resnet"), fused).status == "failed"


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_layers_names_the_broken_node(sample, fused_sample, precision):
    broken, node = shift_one_bias(fused_sample("mobilenet", precision), position=6)
    result = verify(sample("mobilenet"), broken, layers=True)
    assert result.layers.first_divergence.node == node
    assert f"First to differ: {node}" in str(result)


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize(("block_fusion", "tensors"), [(True, 11), (False, 32)])
def test_layers_finds_nothing_in_a_correct_model(sample, precision, block_fusion, tensors):
    """Neither a chain's inner results nor the parts of a Concat written in place are tensors."""
    fused = onnxfuse.optimize(sample("yolo"), precision=precision, block_fusion=block_fusion).model
    layers = verify(sample("yolo"), fused, layers=True).layers
    assert layers.compared >= tensors
    assert (layers.first_divergence, layers.first_overflow) == (None, None)


def test_layers_names_the_first_overflow_and_its_advice_works():
    original = overflowing()
    result = verify(original, onnxfuse.optimize(original, precision="fp16").model, layers=True)
    assert result.status == "failed"
    assert "NaN or infinite" in result.reason
    assert result.layers.first_overflow.original_node == "loud"
    assert "--keep-fp32 loud --keep-fp32 quiet" in str(result)
    kept = result.layers.overflowing_nodes
    repaired = onnxfuse.optimize(original, precision="fp16", keep_fp32=kept).model
    assert verify(original, repaired).passed


def test_a_model_that_is_already_float16_is_judged_against_float32(sample):
    original = convert_precision(sample("unet"), "fp16")
    fused = onnxfuse.optimize(original).model
    result = verify(original, fused)
    assert (result.status, result.precision) == ("passed", "fp16")
    assert verify(original, swap_filter_axes(fused)[0]).status == "failed"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Transpose <perm = [0, 2, 1]> (x)", "its shape is 2x5x3, not 2x3x5"),
        ("r = Sqrt (x) y = Mul (r, r)", "newly NaN or infinite"),
        ("k = Constant <value = float {1.0001}> () y = Mul (x, k)", "relative error"),
        ("k = Constant <value = int64[1] {7}> () y = Reshape (x, k)", "does not run"),
    ],
)
def test_failures_say_what_is_wrong(body, reason):
    result = verify(unary("y = Identity (x)"), unary(body))
    assert (result.status, result.passed) == ("failed", False)
    assert reason in result.reason


def test_one_wrong_value_among_many_is_caught():
    signature = "(float16[400, 500] x, float16[400, 500] z) => (float16[400, 500] y)"
    inputs = {"x": np.ones((400, 500), np.float16), "z": np.zeros((400, 500), np.float16)}
    inputs["z"][7, 9] = 0.05
    original, broken = model(signature, "y = Abs (x)"), model(signature, "y = Add (x, z)")
    assert "one value is off" in verify(original, broken, inputs=inputs).reason


def test_a_changed_interface_fails():
    renamed = model("(float[2, 3, 5] x) => (float[2, 3, 5] z)", "z = Identity (x)")
    result = verify(unary("y = Identity (x)"), renamed)
    assert result.status == "failed"
    assert "outputs are y (float), but the optimized model's are z (float)" in result.reason


def test_given_tolerances_replace_the_derived_ones():
    original = unary("y = Identity (x)")
    scaled = unary("k = Constant <value = float {1.01}> () y = Mul (x, k)")
    assert verify(original, scaled, rtol=0.02).passed
    assert verify(original, scaled, atol=0.1).passed
    assert verify(original, scaled, rtol=0.005, atol=1e-6).status == "failed"
    for bad in (-1.0, float("nan"), float("inf")):
        with pytest.raises(onnxfuse.InputError, match="rtol must be"):
            verify(original, scaled, rtol=bad)


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (unary("r = RandomNormalLike (x) y = Add (x, r)"), "it is random"),
        (unary("y = Sub (x, x)"), "all zeros"),
        (unary("z = Sub (x, x) y = Div (z, z)"), "only NaN"),
        (
            model("(float[6] x, int64[2] size) => (float[?, ?] y)", "y = Reshape (x, size)"),
            "does not run on random inputs",
        ),
        (
            model("(float[9, 4] x, int64[3] ids) => (float[3, 4] y)", "y = Gather (x, ids)"),
            "'ids' holds ids, lengths or flags",
        ),
        (model("(float[] x) => (float[] y)", "y = Abs (x)"), "no declared rank"),
    ],
)
def test_what_cannot_be_judged_is_not_verified(original, reason):
    result = verify(original, original)
    assert (result.status, result.passed) == ("not verified", False)
    assert reason in result.reason
    assert "--inputs FILE.npz" in result.reason
    assert "passed" not in str(result)


def test_supplied_inputs_verify_a_model_that_takes_ids():
    original = model("(float[9, 4] x, int64[3] ids) => (float[3, 4] y)", "y = Gather (x, ids)")
    inputs = {"x": np.arange(36, dtype=np.float32).reshape(9, 4), "ids": np.array([8, 0, 3])}
    assert verify(original, original, inputs=inputs).passed
    with pytest.raises(onnxfuse.InputError, match="cannot run on these inputs"):
        verify(original, original, inputs={**inputs, "ids": np.array([80, 0, 3])})


def test_a_fault_beside_a_random_output_still_fails():
    signature = "(float[4, 5] x) => (float[4, 5] noise, float[4, 5] y)"
    original = model(signature, "noise = RandomUniformLike (x) y = Abs (x)")
    broken = model(signature, "noise = RandomUniformLike (x) y = Neg (x)")
    assert verify(original, broken).status == "failed"
    broken = model(signature, "r = RandomUniformLike (x) n = Neg (r) noise = Log (n) y = Abs (x)")
    assert "newly NaN" in verify(original, broken).reason


def test_integer_and_sequence_outputs_are_compared():
    signature = "(float[8, 5] x) => (int64[8, 1] best, seq(float[1, 5]) rows)"
    original = model(signature, "best = ArgMax <axis = 1> (x) rows = SplitToSequence (x)")
    assert verify(original, original).passed
    for body, name in [
        ("best = ArgMin <axis = 1> (x) rows = SplitToSequence (x)", "best"),
        ("best = ArgMax <axis = 1> (x) n = Neg (x) rows = SplitToSequence (n)", "rows[0]"),
    ]:
        assert f"output {name!r}" in verify(original, model(signature, body)).reason


def test_bfloat16_inputs_and_outputs_are_compared():
    signature = "(bfloat16[4, 5] x) => (bfloat16[4, 5] y)"
    body = "a = Cast <to = 1> (x) b = {} (a) y = Cast <to = 16> (b)"
    original = model(signature, body.format("Tanh"))
    assert verify(original, original).passed
    assert verify(original, model(signature, body.format("Erf"))).status == "failed"


def test_the_result_is_repeatable_strict_json():
    pair = unary("y = Sub (x, x)"), unary("y = Abs (x)")
    first, second = (json.dumps(verify(*pair).to_dict(), allow_nan=False) for _ in range(2))
    assert first == second
    assert json.loads(first)["status"] == "failed"
    assert verify(*pair, seed=1).outputs != verify(*pair).outputs


def test_a_saturated_sigmoid_is_not_failed_for_being_more_exact_than_the_reference():
    far_negative = "k = Constant <value = float {22}> () t = Tanh (x) s = Sub (t, k)"
    exact = unary(f"{far_negative} y = Exp (s)")
    assert verify(unary(f"{far_negative} y = Sigmoid (s)"), exact).status == "not verified"


def test_a_model_that_ignores_noise_is_shown_a_second_texture():
    bright_images_only = model(
        "(float[2, 3, 64, 96] x) => (float[1, 1, 1, 1] y)",
        "k = Constant <value = float {0.5}> () m = ReduceMean (x) s = Sub (m, k) y = Relu (s)",
    )
    assert verify(bright_images_only, bright_images_only).passed


def test_given_tolerances_do_not_pass_an_output_of_zeros():
    zeros = unary("y = Sub (x, x)")
    assert verify(zeros, zeros, atol=1e-3).status == "not verified"


def test_a_tolerance_near_the_size_of_the_answer_does_not_pass():
    same = unary("y = Tanh (x)")
    assert verify(same, same, atol=0.01).passed
    result = verify(same, same, atol=0.5)
    assert result.status == "not verified"
    assert "Give tighter tolerances" in result.reason
    # Float32 rounds the sum by about as much as the term that is left.
    cancelled = unary("k = Constant <value = float {2e5}> () s = Add (x, k) y = Sub (s, k)")
    assert "rounding alone allows" in verify(cancelled, cancelled).reason


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_small_slice_is_judged_at_its_own_scale(axis):
    def scaled(last):
        scales = np.expand_dims([1e4, 1e4, 1e4, last], tuple({0, 1, 2} - {axis}))
        result = model("(float16[4, 4, 4] x) => (float16[4, 4, 4] y)", "y = Mul (x, k)")
        result.graph.initializer.append(onnx.numpy_helper.from_array(np.float16(scales), "k"))
        return result

    where = ", ".join("3" if index == axis else ":" for index in range(3))
    assert f"[{where}]" in verify(scaled(1.0), scaled(1.05)).reason


def test_an_overflow_that_the_cpu_provider_would_hide_fails():
    original = overflowing()
    original.graph.node[2].CopyFrom(onnx.helper.make_node("Softsign", ["b"], ["y"]))
    result = verify(original, onnxfuse.optimize(original, precision="fp16").model)
    assert result.status == "failed"
    assert (result.overflow.first.original_node, result.overflow.nodes) == ("loud", ("loud", "y"))


def test_an_overflow_in_a_branch_is_found():
    original = overflowing()
    branch = onnx.helper.make_graph(original.graph.node, "then", [], original.graph.output)
    other = onnx.parser.parse_graph("other () => (float[1, 8, 6, 7] z) { z = Abs (x) }")
    del original.graph.node[:]
    node = onnx.helper.make_node("If", ["flag"], ["out"], then_branch=branch, else_branch=other)
    original.graph.node.append(node)
    original.graph.input.append(onnx.helper.make_tensor_value_info("flag", 9, []))
    original.graph.output[0].name = "out"
    inputs = {"x": np.random.default_rng(0).normal(size=(1, 8, 6, 7)), "flag": True}
    result = verify(original, onnxfuse.optimize(original, precision="fp16").model, inputs=inputs)
    assert result.overflow.nodes == ("loud", "quiet")
    repaired = onnxfuse.optimize(original, precision="fp16", keep_fp32=result.overflow.nodes)
    assert verify(original, repaired.model, inputs=inputs).passed


def test_every_sample_is_checked():
    original, broken = unary("y = Abs (x)"), unary("y = Relu (x)")
    samples = np.ones((20, 2, 3, 5), np.float32)
    samples[3] = 0
    assert verify(original, broken, inputs=samples).passed
    samples[18, 0, 1, 2] = -1
    result = verify(original, broken, inputs=samples)
    assert (result.status, result.samples, result.failed_sample) == ("failed", 20, 18)


@pytest.mark.parametrize(
    "body", ["r = RandomNormalLike (x) y = Add (x, r)", "y = Sub (x, x)", "y = Log (x)"]
)
def test_advice_never_asks_for_the_inputs_that_were_given(body):
    result = verify(unary(body), unary(body), inputs=-np.ones((2, 3, 5)))
    assert result.status == "not verified"
    assert "--inputs" not in str(result)


def test_progress_is_reported(sample, fused_sample):
    steps = []
    verify(sample("unet"), fused_sample("unet"), progress=lambda *step: steps.append(step))
    assert [done for _, done, _ in steps] == list(range(len(steps)))
    assert all(done < total for _, done, total in steps)
    assert "running it with default options" in [description for description, _, _ in steps]


def test_a_costly_model_gets_smaller_inputs():
    upscaler = model(
        "(float[n, 64, h, w] x) => (float[?, ?, ?, ?] y)",
        "s = Constant <value = float[4] {1, 1, 8, 8}> () r = Resize (x, , s) y = Conv (r, w)",
    )
    weight = np.random.default_rng(0).normal(size=(64, 64, 3, 3)).astype(np.float32)
    upscaler.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    result = verify(upscaler, upscaler, atol=1e-2)
    assert (result.status, result.input_shapes) == ("passed", {"x": (2, 64, 16, 32)})


def test_an_original_that_does_not_load_is_not_verified():
    unknown = unary("y = Abs (x)")
    unknown.graph.node[0].op_type = "Unheard"
    for inputs in (None, np.ones((2, 3, 5))):
        result = verify(unknown, unknown, inputs=inputs)
        assert result.status == "not verified"
        assert "cannot load the original" in result.reason
    assert verify(unary("y = Abs (x)"), unknown).status == "failed"


def test_a_silent_head_beside_a_right_one_is_not_verified():
    body = "y = Conv (x, w) c = Conv (x, v) s = Sub (c, far) z = Relu (s)"
    outputs = "float[?,?,?,?] y, float[?,?,?,?] z"
    original = build(body, outputs=outputs, w=(6, 4, 1, 1), v=(2, 4, 1, 1), far=99.0)
    result = verify(original, onnxfuse.optimize(original).model)
    assert (result.status, "output 'z': it is all zeros" in result.reason) == ("not verified", True)


def test_a_fixed_cost_does_not_shrink_the_inputs():
    body = """c = Conv (x, w) m = ReduceMean <keepdims = 0> (c, all) q = Mul (m, queries)
              wide = Expand (q, rows) y = MatMul (wide, dense)"""
    weights = {"w": (6, 3, 1, 1), "queries": (1, 1024), "dense": (1024, 1024)}
    constants = {"all": [0, 1, 2, 3], "rows": [3000, 1024]}
    decoder = build(body, "float[n,3,h,w] x", "float[?,?] y", **weights, **constants)
    assert verify(decoder, decoder, rtol=1e-3).input_shapes == {"x": (2, 3, 64, 96)}
