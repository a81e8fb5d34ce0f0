"""Quantized models as the quantizers write them, with every layer that can be on bytes."""

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.ir.operator_form import in_pairs
from onnxfuse.ops.schema import QuantizedInput
from onnxfuse.pipeline import optimize
from tests.support import quantized_graphs as networks
from tests.support.graphs import build, feeds, run
from tests.support.quantized_graphs import FORMS, NETWORKS, SIZES, quantized

LEFT_OUT = {"Conv", "QLinearConv", "QuantizeLinear", "DequantizeLinear"}
EVERY_FORM = [(network, form) for network in NETWORKS for form in FORMS]


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def assert_passes(model, result):
    inputs = networks.samples(model, 1)
    parity = onnxfuse.verify(model, result.model, inputs=inputs, device="cpu")
    assert parity.passed, str(parity)
    return parity


@pytest.mark.parametrize("name", networks.EXACT_LAYERS)
@pytest.mark.parametrize("library", [False, True])
def test_integers_are_exact(name, library):
    model = networks.exact(name)
    result = optimize(model)
    assert result.report.quantized_convs == 2
    inputs = feeds(model)
    [wanted] = run(model, inputs)
    assert len(np.unique(wanted)) > 30
    np.testing.assert_array_equal(run(result.model, inputs, library=library)[0], wanted)


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("library", [False, True])
def test_a_shortcut_joins_the_conv_that_adds_it_and_is_still_rounded(library, blocks):
    model = networks.exact_shortcut()
    result = optimize(model, block_fusion=blocks)
    assert result.report.ops["QuantizedConv"] == 4 - blocks
    inputs = feeds(model)
    [wanted] = run(model, inputs)
    assert len(np.unique(wanted)) > 30
    np.testing.assert_array_equal(run(result.model, inputs, library=library)[0], wanted)


def summed_nodes(model):
    return [n for n in model.graph.node if any("shortcut_summed" in a.name for a in n.attribute)]


@pytest.mark.parametrize("library", [False, True])
def test_a_shortcut_with_no_pair_and_the_same_steps_is_part_of_the_sum(library):
    model = networks.exact_shortcut(summed=True)
    result = optimize(model)
    assert (result.report.quantized_convs, len(summed_nodes(result.model))) == (4, 1)
    inputs = feeds(model)
    np.testing.assert_array_equal(*(run(m, inputs, library=library) for m in (result.model, model)))
    assert not summed_nodes(optimize(model, block_fusion=False).model)


@pytest.mark.parametrize(
    ("side", "lowest", "is_summed"),
    [
        ("s = Conv (xd, w)", -128, True),
        ("p = Conv (xd, w) s = BatchNormalization (p, minus, b, b, one)", -127, True),
        ("p = Conv (xd, w) s = BatchNormalization (p, minus, b, b, one)", -128, False),
        ("finer = DequantizeLinear (wq, near) s = Conv (xd, finer)", -127, False),
        ("p = Conv (xd, w) s = Relu (p)", -127, False),
        ("s = Conv (xd, w) z = Neg (s)", -127, False),
    ],
)
def test_which_shortcuts_are_summed(side, lowest, is_summed):
    body = f"""
        xq = QuantizeLinear (x, step, zero) xd = DequantizeLinear (xq, step, zero)
        v = DequantizeLinear (vq, unit) w = DequantizeLinear (wq, unit)
        c = Conv <pads = [1, 1, 1, 1]> (xd, v) {side} y = Add (c, s)"""
    rng = np.random.default_rng(0)
    vq, wq = (rng.integers(-9, 9, (40, 40, size, size), np.int8) for size in (3, 1))
    wq[:, 0] = lowest
    model = build(
        body.replace("Normalization", "Normalization <epsilon = 0.0>"),
        "float[2,40,5,7] x",
        ", ".join(f"float[?,?,?,?] {name}" for name in "yz" if f"{name} =" in body),
        vq=vq,
        wq=wq,
        unit=2.0**-6,
        near=2.0**-6 * 0.999,
        step=2.0**-5,
        zero=np.array(90, np.uint8),
        b=(40,),
        one=np.ones(40, np.float32),
        minus=-np.ones(40, np.float32),
    )
    result, inputs = optimize(model), feeds(model)
    assert bool(summed_nodes(result.model)) == is_summed
    found, wanted = run(result.model, inputs, library=True)[0], run(model, inputs)[0]
    np.testing.assert_allclose(found, wanted, atol=2.0**-9 * np.abs(wanted).max())


def test_the_library_refuses_a_grid_for_a_summed_shortcut():
    model = networks.exact_shortcut(summed=True)
    fused = optimize(model).model
    summed_nodes(fused)[0].attribute.append(onnx.helper.make_attribute("residual_grid", [1.0, 0.0]))
    with pytest.raises(Exception, match="with shortcut_summed there is no"):
        run(fused, feeds(model), library=True)


@pytest.mark.parametrize(
    ("position", "source", "message"),
    [
        (QuantizedInput.SHORTCUT_B, None, "shortcut_B"),
        (QuantizedInput.Z, QuantizedInput.X, "a shortcut takes the place of Z"),
        (QuantizedInput.SHORTCUT_W, QuantizedInput.W, "shortcut_W has shape"),
        (QuantizedInput.SHORTCUT, QuantizedInput.X, "shortcut_W has shape"),
    ],
)
def test_the_library_names_a_shortcuts_wrong_input(position, source, message):
    model = networks.exact_shortcut()
    fused = optimize(model).model
    [node] = [node for node in fused.graph.node if len(node.input) == len(QuantizedInput)]
    node.input[position] = "" if source is None else node.input[source]
    with pytest.raises(Exception, match=f"onnxfuse: QuantizedConv.*{message}"):
        run(fused, feeds(model), library=True)


@pytest.mark.parametrize(("network", "form"), EVERY_FORM)
def test_every_form_is_fused_whole(network, form):
    model = quantized(network, form)
    result = optimize(model)
    report = result.report
    assert not report.ops.keys() & LEFT_OUT
    assert report.quantized_convs + len(report.float_convs) == report.convs
    assert (len(report.float_convs) == 1) != (form == "unsigned_weights"), str(report)
    assert_passes(model, result)
    inputs = feeds(model, SIZES)
    bodies, kernels = (run(result.model, inputs, library=flag)[0] for flag in (False, True))
    assert relative_error(kernels, bodies) < 0.02


@pytest.mark.parametrize("form", ["default", "symmetric", "unsigned", "operators", "float_weights"])
@pytest.mark.parametrize("network", ["residual", "mobile"])
def test_tensors_stay_bytes_wherever_the_pairs_are(network, form):
    report = optimize(quantized(network, form)).report
    assert report.ops["Requantize"] == 0
    assert report.fusions["QuantizedConv+Add"] == (2 if network == "residual" else 1)


@pytest.mark.parametrize("form", ["default", "symmetric"])
def test_pools_resizes_and_concats_run_on_bytes(form):
    result = optimize(quantized("detector", form))
    types = {v.name: v.type.tensor_type.elem_type for v in result.model.graph.value_info}
    moves = [n for n in result.model.graph.node if n.op_type in ("Pool", "SpatialResize")]
    assert [types[node.output[0]] for node in moves] == [onnx.TensorProto.UINT8] * 2
    assert result.report.blocks["Concat written in place"] >= 2
    assert result.report.fusions["QuantizedConv+Silu+Add"] == 1


def test_bytes_that_are_never_negative_need_no_borders():
    model = optimize(quantized("residual", "symmetric")).model
    assert not [a for node in model.graph.node for a in node.attribute if a.name == "pad_value"]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize(("network", "form"), [("residual", "operators"), ("detector", "default")])
def test_another_precision_dequantizes_the_model_whole(network, form, precision):
    model = quantized(network, form)
    result = optimize(model, precision=precision)
    assert not result.report.ops.keys() & {*LEFT_OUT, "QuantizedConv", "Requantize"}
    assert f"now runs in {precision}" in str(result.report)
    assert_passes(model, result)


@pytest.mark.parametrize("network", NETWORKS)
def test_the_operator_form_means_its_pairs(network):
    model = quantized(network, "operators")
    spelled, inputs = in_pairs(model), feeds(model, SIZES)
    assert not [
        node for node in spelled.graph.node if node.op_type.startswith(("QLinear", "QGemm"))
    ]
    # Some CPUs' integer kernels saturate their sums, so this is no closer than a few steps.
    assert relative_error(run(spelled, inputs)[0], run(model, inputs)[0]) < 0.1


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("network", NETWORKS)
def test_inputs_far_outside_the_calibrated_range_saturate_as_before(network, precision):
    model = quantized(network, "default")
    inputs = {"x": feeds(model, SIZES)["x"] * 8 + 3}
    optimized = optimize(model, precision=precision).model
    assert relative_error(run(optimized, inputs)[0], run(model, inputs)[0]) < 0.05
    assert relative_error(run(NETWORKS[network](), inputs)[0], run(model, inputs)[0]) > 0.5


@pytest.mark.parametrize("network", NETWORKS)
def test_without_blocks_and_with_frozen_shapes(network):
    model = quantized(network, "default")
    assert_passes(model, optimize(model, block_fusion=False, shapes={"x": (2, 3, 32, 40)}))


def test_a_kept_layer_runs_in_float32():
    model = quantized("residual", "default")
    result = optimize(model, keep_fp32="d")
    assert [item.reason for item in result.report.float_convs][1:] == [
        "it matches a keep-fp32 pattern"
    ]
    assert_passes(model, result)


_PAIR = "{0}q = QuantizeLinear ({0}, s, o) {0}d = DequantizeLinear ({0}q, s, o)\n"
_CONSTANTS = {
    "s": 0.03,
    "o": np.array(-3, np.int8),
    "q": np.random.default_rng(0).integers(-127, 128, (16, 16, 3, 3), np.int8),
    "t": 0.001,
}


def layer(rest, outputs="float[?,?,?,?] y", opset=18, **weights):
    body = _PAIR.format("x") + "w = DequantizeLinear (q, t)\n" + rest
    return build(body, "float[2,16,6,7] x", outputs, opset, **_CONSTANTS | weights)


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("y = ConvTranspose (xd, w)", "it is transposed"),
        ("y = Conv <pads = [2, 0, 0, 0]> (xd, w)", "its padding exceeds half its window"),
        ("e = Erf (xd) y = Conv (e, w)", "its input is not quantized"),
    ],
)
def test_a_layer_without_a_kernel_runs_on_floats_and_says_why(rest, reason):
    model = layer(rest)
    result = optimize(model)
    assert [item.reason for item in result.report.float_convs] == [reason]
    assert_passes(model, result)


def test_a_conv_that_is_not_quantized_keeps_its_type_unless_int8_is_asked_for():
    model = layer("c = Conv (xd, w) y = Conv (c, v)", v=(4, 16, 1, 1))
    for precision, dtype in (("keep", onnx.TensorProto.FLOAT), ("int8", onnx.TensorProto.FLOAT16)):
        result = optimize(model, precision=precision)
        [conv] = (node for node in result.model.graph.node if node.op_type == "FusedConv")
        types = {tensor.name: tensor.data_type for tensor in result.model.graph.initializer}
        assert types[conv.input[1]] == dtype
        assert_passes(model, result)


def test_a_tensor_may_be_an_output_and_have_readers_on_two_grids():
    rest = "c = Conv <pads = [1, 1, 1, 1]> (xd, w)\n" + _PAIR.format("c")
    rest += """k = QuantizeLinear (c, fine, o) f = DequantizeLinear (k, fine, o)
        a = Conv (cd, w) b = Conv (f, w) y = Sub (a, b)"""
    model = layer(rest, "float[?,?,?,?] y, float[?,?,?,?] cd", fine=0.004)
    result = optimize(model)
    assert result.report.quantized_convs == 3
    assert_passes(model, result)


def test_a_batch_norm_and_a_dead_filters_bias_fold_in():
    steps = np.array([1e-30, *[0.001] * 15], np.float32)
    rest = "v = DequantizeLinear <axis = 0> (q, steps) c = Conv (xd, v, b)"
    rest += " n = BatchNormalization (c, g, b, b, var) y = Relu (n)"
    model = layer(rest, steps=steps, b=[1.5, *[0.1] * 15], g=(16,), var=[0.7] * 16)
    result = optimize(model)
    assert result.report.fusions == {"QuantizedConv+BatchNorm+Relu": 1}
    inputs = feeds(model)
    np.testing.assert_allclose(run(result.model, inputs)[0], run(model, inputs)[0], 1e-3, 1e-4)


@pytest.mark.parametrize("relu", ["Relu", "Identity"])
def test_a_prologue_does_the_work_of_a_concats_clamp(relu):
    """The channels have scales of both signs and of 0, and one is always below the second clamp."""
    body = """c = Conv (x, first) j = Concat <axis = 1> (c, c)
        jq = QuantizeLinear (j, fine, o) jd = DequantizeLinear (jq, fine, o)
        n = BatchNormalization (jd, gain, shift, shift, var)"""
    body += f" r = {relu} (n) {_PAIR.format('r')} w = DequantizeLinear (q, t) y = Conv (rd, w)"
    gain = np.array([0, 0.01, *np.linspace(-9, 9, 14)], np.float32)
    constants = _CONSTANTS | {"q": _CONSTANTS["q"][..., :1, :1], "gain": gain, "var": [1.0] * 16}
    constants |= {"first": (8, 16, 1, 1), "fine": 0.004, "shift": [0.3, -5.0, *[0.1] * 14]}
    model = build(body, "float[2,16,6,7] x", opset=18, **constants)
    result, inputs = optimize(model, precision="fp32"), feeds(model)
    assert result.report.fusions["BatchNorm+Clip+Conv"] == 1
    assert not result.report.ops["Pointwise"]
    assert relative_error(run(result.model, inputs)[0], run(model, inputs)[0]) < 0.01


@pytest.mark.parametrize("precision", ["keep", "fp32"])
@pytest.mark.parametrize(
    ("clamp", "zero", "sign"),
    [("Relu", 0, 1), ("Identity", -128, 1), ("Identity", 127, -1)],
    ids=["relu", "lowest byte", "highest byte"],
)
def test_a_clamp_at_zero_stays_for_values_within_a_step_of_it(clamp, zero, sign, precision):
    """The first pair keeps them within 0.13 of zero, and the second has steps of 0.25."""
    rest = f"""c = Conv (xd, w) k = QuantizeLinear (c, t, o) f = DequantizeLinear (k, t, o)
        m = MaxPool <kernel_shape = [1, 2]> (f) r = {clamp} (m)
        l = QuantizeLinear (r, coarse, zero) y = DequantizeLinear (l, coarse, zero)"""
    model = layer(rest, coarse=0.25, zero=np.array(zero, np.int8))
    [found] = run(optimize(model, precision=precision).model, feeds(model))
    assert (sign * found).min() == 0


def test_a_pair_on_values_that_follow_from_sizes_may_go():
    """A detector's anchors are such values. The first pair rounds them coarsely."""
    rest = """c = Conv (xd, w) size = Shape <start = 3> (c) f = Cast <to = 1> (size)
        k = QuantizeLinear (f, coarse, o) a = DequantizeLinear (k, coarse, o) y = Add (c, a)"""
    model = layer(rest, coarse=0.9)
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "w"
    inputs = feeds(model, {"w": 7})
    parity = onnxfuse.verify(model, optimize(model).model, inputs=inputs, device="cpu")
    assert parity.status != "failed", str(parity)


def test_opset_10_is_raised():
    model = layer("y = Conv (xd, w)", opset=10)
    result = optimize(model)
    assert result.report.quantized_convs == 1
    assert_passes(model, result)


@pytest.mark.parametrize("opset", [17, 19])
def test_a_float16_model_with_pairs(opset):
    """Before opset 19 the pairs are float32, between Casts."""
    pair = "{0}w = Cast <to = 1> ({0}) {0}q = QuantizeLinear ({0}w, s, o)"
    pair += " {0}f = DequantizeLinear ({0}q, s, o) {0}d = Cast <to = 10> ({0}f)\n"
    pair = _PAIR if opset == 19 else pair
    weights = "w = DequantizeLinear (q, t)" + (opset < 19) * " h = Cast <to = 10> (w)"
    conv = f"Conv <pads = [1, 1, 1, 1]> ({{}}, {'w' if opset == 19 else 'h'})"
    body = f"{pair.format('x')} {weights} c = {conv.format('xd')} r = Relu (c)"
    body += f" {pair.format('r')} y = {conv.format('rd')}"
    dtype = np.float16 if opset == 19 else np.float32
    model = build(body, "float16[2,16,6,7] x", "float16[?,?,?,?] y", opset, "", dtype, **_CONSTANTS)
    result = optimize(model)
    assert (result.report.quantized_convs, result.report.ops["Requantize"]) == (2, 1)
    assert result.report.ops["Cast"] == 0
    assert_passes(model, result)


@pytest.mark.parametrize("attribute", ["output_grid", "residual_grid"])
def test_parity_catches_a_wrong_grid(attribute):
    model = quantized("detector", "default")
    result = optimize(model, function_bodies=True)
    constants = [
        a.t
        for function in result.model.functions
        if function.name == "QuantizedConv"
        for node, following in zip(function.node, function.node[1:], strict=False)
        for a in node.attribute
        if node.op_type == "Constant"
        and following.op_type == ("Div" if attribute == "output_grid" else "Mul")
    ]
    del result.model.metadata_props[:]
    constants[0].CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(constants[0]) * 2)
    )
    inputs = networks.samples(model, 1)
    assert onnxfuse.verify(model, result.model, inputs=inputs, device="cpu").status == "failed"


def with_conv(body, inputs="float[2,20,5,4] x", **more):
    """`body` makes `f`, and the result is a quantized conv of that."""
    body += " w = DequantizeLinear(q, s) y = Conv(f, w)"
    weights = np.random.default_rng(0).integers(-3, 4, (16, 20, 1, 1), np.int8)
    return build(body, inputs, q=weights, s=0.0625, o=np.array(128, np.uint8), **more)


def test_bytes_may_be_dequantized_for_an_output_and_again_for_a_conv():
    model = with_conv("""b = QuantizeLinear(x, s, o) seen = DequantizeLinear(b, s, o)
        m = Transpose<perm=[0,1,3,2]>(b) f = DequantizeLinear(m, s, o)""")
    model.graph.output.insert(0, onnx.helper.make_tensor_value_info("seen", 1, [2, 20, 5, 4]))
    result = optimize(model)
    assert result.report.quantized_convs == 1
    assert_passes(model, result)


def test_only_the_weights_may_tell_the_number_of_channels():
    model = with_conv(
        """c = Conv(x, first) r = Resize(c, , , size) b = QuantizeLinear(r, s, o)
        f = DequantizeLinear(b, s, o)""",
        "float[2,20,5,4] x, int64[4] size",
        first=np.eye(20, dtype=np.float32)[..., None, None],
    )
    inputs = {"x": np.linspace(-4, 4, 800, dtype=np.float32).reshape(2, 20, 5, 4)}
    inputs["size"] = np.array([2, 20, 10, 8])
    result = optimize(model)
    assert result.report.quantized_convs == 1
    for library in (False, True):
        [found] = run(result.model, inputs, library=library)
        assert relative_error(found, run(model, inputs)[0]) < 1e-3
