"""`precision="int8"` on a float model."""

import json
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.calibration import quantize, scheme
from onnxfuse.files import model_io
from onnxfuse.pipeline import convert_precision
from tests.support import chain_graphs
from tests.support.clocks import favour_bytes
from tests.support.graphs import build, feeds, run
from tests.support.quantized_graphs import NETWORKS, mixed, quantized, samples


@pytest.fixture(autouse=True)
def _every_layer_gains(monkeypatch):
    favour_bytes(monkeypatch)


def calibrated(model, data=None, **options):
    data = samples(model) if data is None else data
    return onnxfuse.optimize(model, precision="int8", calibration=data, **options)


def reasons(result):
    return [item.reason for item in result.report.float_convs]


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("network", "convs"), [("residual", 5), ("detector", 5)])
def test_the_model_runs_on_bytes_and_stays_close(network, convs, half):
    model = NETWORKS[network]()
    model = convert_precision(model, "fp16") if half else model
    result = calibrated(model)
    report = result.report
    assert (report.quantized_convs, report.ops["Requantize"]) == (convs, 0), str(report)
    assert reasons(result) == ["it is a stem, which is faster in fp16"]
    assert (report.top1_agreement is not None) == (network == "residual")
    found, wanted = ([run(m, s)[0] for s in samples(model)] for m in (result.model, model))
    error = np.linalg.norm(np.subtract(found, wanted)) / np.linalg.norm(wanted)
    assert error == pytest.approx(report.quantization_error, rel=0.3)
    assert 0 < error < 0.05
    parity = onnxfuse.verify(model, result.model, device="cpu")
    assert (parity.status, parity.precision) == ("passed", "int8")


def projection_unit(norms=None, width=48, kernel=1):
    """`norms` holds the scales of a BatchNorm after each of the two convs that are added."""
    body = f"""
        s = Conv (x, stem) t = MaxPool <kernel_shape = [2, 2]> (s)
        a = Conv <strides = [2, 2]> (t, narrow) c = Conv <pads = {[kernel // 2] * 4}> (a, w, b)
        side = Conv <strides = [2, 2]> (t, project, b)"""
    weights = {"stem": (24, 3, 3, 3), "narrow": (width, 24, 1, 1), "head": (16, 40, 1, 1)}
    weights |= {"w": (40, width, kernel, kernel), "project": (40, 24, 1, 1), "b": (40,)}
    if norms is None:
        body += " sum = Add (side, c)"
    else:
        body += """ n = BatchNormalization (c, first, b, b, variance)
            m = BatchNormalization <epsilon = 0.1> (side, second, b, b, variance)
            sum = Add (m, n)"""
        first, second = np.asarray(norms, np.float32)
        weights |= {"first": first, "second": second, "variance": np.abs(first) + 0.5}
    return build(body + " u = Relu (sum) y = Conv (u, head)", "float[2,3,11,9] x", **weights)


_SCALES = np.random.default_rng(0).standard_normal((2, 40))


@pytest.mark.parametrize(
    ("model", "is_summed"),
    [
        (projection_unit(), True),
        (convert_precision(projection_unit(), "fp16"), True),
        (projection_unit(_SCALES), True),
        (projection_unit(_SCALES * np.logspace(-20, 0, 40)), True),
        (projection_unit(_SCALES * [[1e-4], [1]]), True),
        (projection_unit(_SCALES * [[1], [1e-4]]), True),
        (projection_unit(width=32), False),
        (projection_unit(kernel=7), False),  # Its many weights would be too coarse.
    ],
    ids=["plain", "fp16", "norms", "dead filters", "weak branch", "weak shortcut", "thin", "long"],
)
def test_a_projection_shortcut_shares_the_sum_where_the_error_stays_close(model, is_summed):
    result, apart = calibrated(model), calibrated(model, block_fusion=False)
    names = {entry.name for node in result.model.graph.node for entry in node.attribute}
    assert any(name.endswith("shortcut_summed") for name in names) == is_summed
    assert result.report.quantized_convs == 4
    assert result.report.ops["Requantize"] == apart.report.ops["Requantize"]
    assert 0 < result.report.quantization_error < 1.1 * apart.report.quantization_error
    assert onnxfuse.verify(model, result.model, device="cpu").status == "passed"


def test_only_the_shortcut_that_would_lose_accuracy_keeps_its_pair():
    body = """
        s = Conv (x, stem) c = Conv <pads = [3, 3, 3, 3]> (s, long) side = Conv (s, w)
        t = Add (c, side) d = Conv (t, w) other = Conv (t, v) y = Add (d, other)"""
    weights = {"stem": (48, 3, 1, 1), "long": (48, 48, 7, 7), **dict.fromkeys("wv", (48, 48, 1, 1))}
    model = build(body, "float[2,3,11,9] x", **weights)
    result = calibrated(model)
    [record] = (e.value for e in result.model.metadata_props if e.key == scheme.KEY)
    assert [sorted(convs) for convs in json.loads(record)["sums"]] == [["d", "other"]]
    assert result.report.blocks["convolution with its projection shortcut"] == 2
    assert onnxfuse.verify(model, result.model, device="cpu").status == "passed"


@pytest.mark.parametrize("seed", range(6))
def test_random_projections_keep_their_meaning(seed, monkeypatch):
    monkeypatch.setattr(quantize, "_MOST_ERROR_GROWTH", np.inf)
    model = chain_graphs.random_projections(seed)
    data = [feeds(model, chain_graphs.SIZES)]
    result = calibrated(model, data)
    [record] = (e.value for e in result.model.metadata_props if e.key == scheme.KEY)
    names = [entry.name for node in result.model.graph.node for entry in node.attribute]
    assert sum(n.endswith("shortcut_summed") for n in names) == len(json.loads(record)["sums"])
    assert onnxfuse.verify(model, result.model, device="cpu").status == "passed"
    [found], [wanted] = run(result.model, data[0], library=True), run(model, data[0])
    assert np.linalg.norm(found - wanted) < 2 * result.report.quantization_error * np.linalg.norm(
        wanted
    )


def test_a_norm_with_a_scale_of_zero_leaves_the_shortcut_its_pair():
    model = projection_unit(_SCALES * [np.ones(40), np.arange(40) > 0])
    result = calibrated(model)
    assert all("sums" not in entry.value for entry in result.model.metadata_props)
    assert onnxfuse.verify(model, result.model, device="cpu").status == "passed"


def test_a_model_whose_weights_need_a_file_of_their_own(monkeypatch):
    model = NETWORKS["residual"]()
    wanted = calibrated(model).report.quantization_error
    monkeypatch.setattr(model_io, "EXTERNAL_DATA_BYTES", 1000)
    assert calibrated(model).report.quantization_error == pytest.approx(wanted, rel=0.1)


def test_a_gates_dense_layers_get_no_pairs():
    body = """
        s = Conv (x, stem) m = GlobalAveragePool (s)
        a = Conv (m, widen) r = Relu (a) b = Conv (r, narrow) g = Sigmoid (b) y = Mul (s, g)"""
    weights = {"stem": (16, 3, 1, 1), "widen": (2048, 16, 1, 1), "narrow": (16, 2048, 1, 1)}
    model = build(body, "float[2,3,8,8] x", **weights)
    result = calibrated(model)
    assert result.model == onnxfuse.optimize(model, precision="fp16").model
    assert reasons(result)[1:] == ["its input is a single pixel"] * 2


def test_a_csp_stage_fills_its_concat_over_the_half_that_it_has_read():
    body = """
        s = Conv (x, stem) both = Conv (s, widen) kept, used = Split <axis = 1> (both)
        a = Conv (used, w) b = Conv (a, w) joined = Concat <axis = 1> (kept, b)
        y = Conv (joined, narrow)"""
    weights = {"stem": (16, 3, 1, 1), "widen": (32, 16, 1, 1), "narrow": (16, 32, 1, 1)}
    model = build(body, "float[2,3,8,8] x", opset=17, w=(16, 16, 1, 1), **weights)
    result = calibrated(model)
    assert (result.report.quantized_convs, result.report.ops["ChannelInsert"]) == (4, 0)
    [feed] = samples(model, 1)
    np.testing.assert_array_equal(
        *(run(m.model, feed, library=True) for m in (result, calibrated(model, block_fusion=False)))
    )


def test_a_layer_that_loses_too_much_stays_in_fp16():
    """One channel is a thousand times the others, and the next layer does not read it."""
    body = "a = Conv (x, stem) b = Conv (a, w) c = Mul (b, gain) d = Conv (c, v) y = Conv (d, w)"
    gain, v = np.ones((16, 1, 1), np.float32), np.eye(16, dtype=np.float32)[..., None, None]
    gain[0], v[:, 0] = 1000, 0
    model = build(body, "float[2,3,8,8] x", stem=(16, 3, 1, 1), w=(16, 16, 1, 1), gain=gain, v=v)
    result = calibrated(model)
    [spared] = (item for item in result.report.float_convs if "alone" in item.reason)
    assert (spared.node, result.report.quantized_convs) == ("d", 2)
    assert result.report.quantization_error < 0.05


def test_keep_fp32_holds():
    model = NETWORKS["residual"]()
    result = calibrated(model, keep_fp32="d")
    assert "it matches a keep-fp32 pattern" in reasons(result)
    weights = {
        t.data_type for t in result.model.graph.initializer if list(t.dims) == [64, 3, 3, 64]
    }
    assert weights == {onnx.TensorProto.FLOAT}
    assert onnxfuse.verify(model, result.model, device="cpu").passed


def test_every_form_of_the_data_gives_one_model(tmp_path):
    model = NETWORKS["residual"]()
    stack = np.concatenate([sample["x"] for sample in samples(model)])
    (folder := tmp_path / "folder").mkdir()
    for index, image in enumerate(stack):
        np.save(folder / f"{index}.npy", image)
    np.savez(tmp_path / "all.npz", x=stack)
    np.save(tmp_path / "all.npy", stack.astype(np.float64))
    forms = (folder, tmp_path / "all.npz", str(tmp_path / "all.npy"), iter(samples(model)))
    wanted = calibrated(model).model
    assert all(calibrated(model, form).model == wanted for form in forms)


def test_samples_are_let_go_and_progress_is_told(monkeypatch):
    monkeypatch.setattr(quantize, "_JUDGED", 2)
    model, alive, most, told = NETWORKS["residual"](), weakref.WeakValueDictionary(), [], []

    def stream():
        for index in range(20):
            alive[index] = x = np.random.default_rng(index).random((1, 3, 32, 32), np.float32)
            most.append(len(alive))
            yield {"x": x}

    calibrated(model, stream(), progress=lambda text, *_: told.append(text))
    assert max(most) <= 3
    assert "calibrating on sample 20" in told


def test_with_an_image_of_bytes():
    model, image = NETWORKS["residual"](), onnxfuse.Uint8Input(120, 60)
    data = np.random.default_rng(0).integers(0, 256, (4, 32, 40, 3), np.uint8)
    result = calibrated(model, data, uint8_input=image, fp16_outputs=True)
    assert result.report.quantized_convs == 5
    assert result.report.standard_ops.keys() <= {"Flatten", "Reshape"}
    assert onnxfuse.verify(model, result.model, device="cpu", inputs=data).passed


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "holds no sample"),
        ("missing.npz", "missing.npz"),
        ({"image": np.zeros((1, 3, 32, 32), np.float32)}, "'x'"),
        (np.zeros((1, 4, 32, 32), np.float32), "1x4x32x32"),
        (np.zeros((0, 3, 32, 32), np.float32), "no sample"),
        (np.full((1, 3, 32, 32), np.nan, np.float32), "NaN"),
        (np.zeros((1, 3, 32, 32), np.uint8), "uint8"),
    ],
)
def test_bad_data_is_a_clear_error(data, message):
    with pytest.raises(onnxfuse.InputError, match=message):
        calibrated(NETWORKS["residual"](), data)


def test_options_that_do_not_go_together():
    model = NETWORKS["residual"]()
    with pytest.raises(onnxfuse.InputError, match="needs samples"):
        onnxfuse.optimize(model, precision="int8")
    with pytest.raises(onnxfuse.InputError, match="for precision int8"):
        onnxfuse.optimize(model, precision="fp16", calibration=samples(model))
    with pytest.raises(onnxfuse.InputError, match="already quantized"):
        calibrated(quantized("residual", "default"))
    with pytest.raises(onnxfuse.InputError, match="already optimized"):
        calibrated(calibrated(model).model)
    with pytest.raises(onnxfuse.InputError, match="another original"):
        onnxfuse.verify(NETWORKS["detector"](), calibrated(model).model, device="cpu")


def test_the_command(tmp_path):
    model = mixed(heavy=2, mobile=0)
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "images.npy", samples(model)[0]["x"][..., :16, :16])
    command = "optimize model.onnx --precision int8 --calibrate images.npy --device cpu --json"
    command += " --inputs images.npy"
    output = subprocess.check_output(
        [sys.executable, "-m", "onnxfuse", *command.split()], cwd=tmp_path
    )
    report = json.loads(output)
    assert (report["quantized_convs"], report["parity"]["status"]) == (2, "passed")
    assert 0 < report["quantization_error"] < 0.05


@pytest.mark.parametrize("is_quantized", [False, True])
def test_bench_takes_an_int8_model_beside_its_original(is_quantized):
    model = quantized("detector", "default") if is_quantized else NETWORKS["detector"]()
    fused = (onnxfuse.optimize if is_quantized else calibrated)(model).model
    assert any(node.op_type == "Transpose" for node in fused.graph.node)
    result = onnxfuse.bench(model, fused, device="cpu", seconds=0.01)
    assert (result.precision, result.parity.status) == ("int8", "passed")
    assert len(result.contenders) == 2
    assert any("timed in fp16" in note for note in result.notes) != is_quantized
