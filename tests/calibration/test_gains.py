"""Which layers run on bytes. The times are the planner's, or a GPU's."""

import itertools
import random

import numpy as np
import pytest

import onnxfuse
from onnxfuse.calibration import clock
from onnxfuse.calibration.cut import BYTES, FLOATS, Cut
from onnxfuse.calibration.gains import NO_GAIN
from onnxfuse.runtime import native
from tests.support.graphs import build, feeds, run
from tests.support.quantized_graphs import mixed, through_quantizer

SMALL = {"n": 1, "h": 8, "w": 8}
SERVED = {"x": (32, 3, 56, 56)}


def idle(result):
    return [item.node[:2] for item in result.report.float_convs if item.reason == NO_GAIN]


@pytest.fixture
def estimated(monkeypatch):
    """As on a machine without a GPU. With one, the estimates are for it."""
    if native.info().device is not None and "H100" not in native.info().device.name:
        pytest.skip("these choices are an H100's")
    monkeypatch.setattr(clock, "has_gpu", lambda: False)


@pytest.mark.usefixtures("estimated")
@pytest.mark.parametrize(("heavy", "mobile"), [(2, 0), (2, 2), (0, 2)])
def test_a_quantized_model_runs_on_bytes_where_that_gains(heavy, mobile):
    model = through_quantizer(mixed(heavy, mobile), "default", SMALL)
    result = onnxfuse.optimize(model, shapes=SERVED)
    report = result.report
    assert (report.quantized_convs, len(idle(result))) == (heavy, 3 * mobile), str(report)
    assert not report.ops.keys() & {"Conv", "QuantizeLinear", "DequantizeLinear", "Requantize"}
    assert "estimated for NVIDIA H100" in str(report)
    assert ("--precision int8 keeps" in str(report)) == bool(mobile)
    forced = onnxfuse.optimize(model, precision="int8", shapes=SERVED)
    assert forced.report.quantized_convs == heavy + 3 * mobile


@pytest.mark.parametrize(("converting", "on_bytes"), [(1, 1), (1000, 2)])
def test_a_stem_with_readers_of_both_types_pays_for_a_conversion(converting, on_bytes, monkeypatch):
    def on_floats(_, layer):
        return 50 if layer.conv.attrs["strides"][0] == 1 else 1e6

    monkeypatch.setattr(clock.Clock, "on_floats", on_floats)
    monkeypatch.setattr(clock.Clock, "on_bytes", lambda *_, **__: 100)
    monkeypatch.setattr(clock.Clock, "moving", lambda *_: converting)
    body = "t = Conv (x, stem) r = Relu (t) y = Conv (r, w) z = Conv <strides = [2, 2]> (r, w)"
    outputs = "float[?,?,?,?] y, float[?,?,?,?] z"
    model = build(body, "float[1,3,8,8] x", outputs, stem=(32, 3, 3, 3), w=(32, 32, 3, 3))
    report = onnxfuse.optimize(model, precision="int8", calibration=feeds(model)["x"]).report
    assert report.quantized_convs == on_bytes, str(report)


@pytest.mark.usefixtures("estimated")
def test_the_layers_on_floats_still_saturate_and_are_followed():
    model = through_quantizer(mixed(1, 1), "default", SMALL)
    result = onnxfuse.optimize(model)
    assert idle(result)
    inputs = {"x": feeds(model, SMALL)["x"] * 4}
    parity = onnxfuse.verify(model, result.model, inputs=inputs, device="cpu")
    assert parity.passed, str(parity)
    assert len(parity.quantized) >= 2


@pytest.mark.usefixtures("estimated")
def test_calibration_estimates_without_a_gpu_and_may_quantize_nothing():
    data = np.random.default_rng(0).standard_normal((1, 3, 56, 56), np.float32)
    result = onnxfuse.optimize(mixed(2, 1), precision="int8", calibration=data)
    assert (result.report.quantized_convs, idle(result)) == (2, ["e2", "d2", "t3"])
    assert "estimated for NVIDIA H100" in str(result.report)
    assert "at x 256x3x56x56" in str(result.report)
    result = onnxfuse.optimize(model := mixed(0, 2), precision="int8", calibration=data)
    assert result.model == onnxfuse.optimize(model, precision="fp16").model
    assert "the model is in fp16" in str(result.report)


@pytest.mark.parametrize("faster", ["i8", "f16"])
def test_calibration_goes_by_what_a_gpu_measures(faster, monkeypatch):
    def measure(problem):
        time = 1e3 if "batch=" not in problem or problem.startswith(f"type={faster}") else 1e5
        return [native.Measurement("kernel", time, True, None)]

    monkeypatch.setattr(clock, "has_gpu", lambda: True)
    monkeypatch.setattr(native, "measure", measure)
    model = mixed(0, 1)
    result = onnxfuse.optimize(model, precision="int8", calibration=[feeds(model, SMALL)])
    assert result.report.quantized_convs == (3 if faster == "i8" else 0)
    assert "was timed on" in str(result.report)


@pytest.mark.gpu
def test_calibration_times_its_layers_on_the_gpu():
    model = mixed(2, 1)
    data = [feeds(model, SMALL)]
    result = onnxfuse.optimize(model, precision="int8", calibration=data, shapes=SERVED)
    assert f"timed on {native.info().device.name}, at x 32x3x56x56" in str(result.report)
    assert result.report.quantized_convs + len(idle(result)) == 5


@pytest.mark.usefixtures("estimated")
@pytest.mark.parametrize("size", [1e6, 1e-7])
def test_values_that_float16_cannot_hold_stay_on_bytes(size):
    body = "a = Conv (x, stem) wide = Conv (a, up) y = Conv (wide, down)"
    rng = np.random.default_rng(0)
    up, down = rng.standard_normal((2, 16, 16, 1, 1), np.float32)

    def on_bytes(size):
        weights = {"stem": (16, 16, 1, 1), "up": up * size, "down": down / size}
        model = through_quantizer(build(body, "float[1,16,6,7] x", **weights), "default")
        result = onnxfuse.optimize(model)
        [found], [wanted] = (run(each, feeds(model)) for each in (result.model, model))
        assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)
        return result.report.quantized_convs

    assert on_bytes(1.0) == 0
    assert on_bytes(size) >= 2


def test_without_the_library_every_layer_is_on_bytes(monkeypatch, tmp_path):
    model = through_quantizer(mixed(0, 1), "default", SMALL)
    monkeypatch.setenv("ONNXFUSE_LIBRARY", str(tmp_path / "missing.so"))
    report = onnxfuse.optimize(model).report
    assert report.quantized_convs == 3
    assert "no layer's gain from int8 could be judged" in str(report)


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest_of_all(seed):
    rng, items, cut = random.Random(seed), range(6), Cut()
    charges = [(rng.random(), [item], [FLOATS]) for item in items]
    charges += [(rng.random(), [BYTES], [item]) for item in items]
    charges += [(rng.random() / 4, rng.sample(items, 2), rng.sample(items, 2)) for _ in range(4)]
    for charge in charges:
        cut.charge(*charge)

    def total(chosen):
        return sum(c for c, first, second in charges if chosen & {*first} and {*second} - chosen)

    subsets = (subset for size in range(7) for subset in itertools.combinations(items, size))
    lowest, chosen = cut.solve()
    assert lowest == pytest.approx(total(chosen))
    assert lowest == pytest.approx(min(total({BYTES, *subset}) for subset in subsets))
