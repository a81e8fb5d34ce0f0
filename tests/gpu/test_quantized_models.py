"""Quantized and calibrated models on the CUDA kernels."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse import pipeline
from onnxfuse.harness.runner import Runner
from onnxfuse.runtime import native
from tests.gpu.serving import CUDA
from tests.support import quantized_graphs as networks
from tests.support.clocks import favour_bytes
from tests.support.families import hold_to
from tests.support.graphs import feeds, run
from tests.support.quantized_graphs import NETWORKS, SIZES, quantized

pytestmark = pytest.mark.gpu


def on_the_gpu(model, inputs):
    runner = Runner(model, "cuda")
    with native.trace() as launches:
        results = runner.run(inputs)
    assert {launch.provider for launch in launches} == {"cuda"}
    kernels = [launch.kernel for launch in launches if "type=i8" in (launch.problem or "")]
    assert kernels
    assert all("_i8_" in kernel for kernel in kernels), kernels
    return list(results.values())


@pytest.mark.parametrize("name", [*networks.EXACT_LAYERS, "rounded", "summed"])
def test_integers_are_exact(name):
    is_layer = name in networks.EXACT_LAYERS
    model = networks.exact(name) if is_layer else networks.exact_shortcut(name == "summed")
    inputs = feeds(model)
    [found] = on_the_gpu(pipeline.optimize(model).model, inputs)
    np.testing.assert_array_equal(found, run(model, inputs)[0])


@pytest.mark.parametrize("family", ["", "sm86", "sm75"])
@pytest.mark.parametrize("form", ["default", "symmetric", "inputs_only"])
@pytest.mark.parametrize("network", NETWORKS)
def test_the_kernels_agree_with_the_cpus(network, form, family, monkeypatch):
    hold_to(family, monkeypatch)
    model = quantized(network, form)
    optimized, inputs = pipeline.optimize(model).model, feeds(model, SIZES)
    [found], [wanted] = on_the_gpu(optimized, inputs), run(optimized, inputs, library=True)
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.parametrize("network", ["residual", "detector"])
def test_a_calibrated_model_passes_replays_and_tunes(network, monkeypatch):
    favour_bytes(monkeypatch)
    model = NETWORKS[network]()
    optimized = onnxfuse.optimize(
        model, precision="int8", calibration=networks.samples(model)
    ).model
    parity = onnxfuse.verify(model, optimized, device="cuda")
    assert parity.passed, str(parity)
    assert any("_i8_" in kernel for kernel in parity.kernels)
    inputs = feeds(model, SIZES)
    session = onnxfuse.InferenceSession(optimized, providers=[CUDA], cuda_graph=True)
    plain, replayed = (session.run(None, inputs)[0] for _ in range(2))
    assert session.graph_count == 1
    np.testing.assert_array_equal(plain, replayed)
    [tuned] = on_the_gpu(onnxfuse.tune(optimized, inputs=inputs).model, inputs)
    assert np.linalg.norm(tuned - plain) < 0.02 * np.linalg.norm(plain)
