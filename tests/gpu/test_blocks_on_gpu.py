"""Models with block fusions on the CUDA provider: whole on Hopper, and otherwise apart."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse.runtime import native
from tests import channel_graphs
from tests.block_graphs import MODELS, SIZES, random_joins
from tests.graphs import assert_close, feeds, run

pytestmark = pytest.mark.gpu

# What the problem of one launch must hold.
MARKS = {
    "stem": "pool_h=",
    "shortcut": "shortcut=",
    "mobile": "squeeze=",
    "dense_block": "input_gap=",
    "cross_stage": "residual_gap=",
    "yolo_stage": "output_gap=",
    "two_joins": "output_gap=",
}


def run_on_gpu(model, inputs):
    session = onnxfuse.InferenceSession(
        model.SerializeToString(), providers=["CUDAExecutionProvider"]
    )
    with native.trace() as launches:
        outputs = session.run(None, inputs)
    assert {launch.provider for launch in launches} == {"cuda"}
    return outputs, launches, session


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32", "fp32"])
@pytest.mark.parametrize("family", ["", "sm80"])
@pytest.mark.parametrize("name", MODELS)
def test_a_block_has_parity(name, family, precision, monkeypatch):
    monkeypatch.setenv("ONNXFUSE_FAMILY", family)
    model = MODELS[name]()
    fused = onnxfuse.optimize(model, precision=precision).model
    result = onnxfuse.verify(model, fused, inputs=feeds(model, SIZES), device="cuda", layers=True)
    assert result.passed and result.kernels, result
    assert result.layers.first_divergence is None


@pytest.mark.parametrize("name", MODELS)
def test_a_block_runs_whole_and_repeats_bit_for_bit(name):
    if native.info().device.capability != 90:
        pytest.skip("only Hopper's kernels run blocks whole")
    model = MODELS[name]()
    inputs = feeds(model, {"N": 8, "H": 160, "W": 192})
    first, launches, session = run_on_gpu(onnxfuse.optimize(model, precision="fp16").model, inputs)
    assert any(MARKS[name] in (launch.problem or "") for launch in launches), launches
    assert not [
        launch for launch in launches if launch.op == "FusedConv" and "copy" in launch.kernel
    ]
    for _ in range(5):
        np.testing.assert_array_equal(session.run(None, inputs)[0], first[0])


@pytest.mark.parametrize("name", MODELS)
def test_an_empty_batch_gives_an_empty_result(name):
    model = MODELS[name]()
    fused = onnxfuse.optimize(model, precision="fp16").model
    (y,), _, _ = run_on_gpu(fused, feeds(model, {**SIZES, "N": 0}))
    assert y.shape == (0, *run(model, feeds(model, SIZES))[0].shape[1:])


@pytest.mark.parametrize("seed", range(30))
def test_random_joins_and_splits_keep_their_result(seed):
    model = random_joins(seed)
    inputs = feeds(model, SIZES)
    outputs, _, _ = run_on_gpu(onnxfuse.optimize(model, precision="fp32").model, inputs)
    assert_close(outputs, run(model, inputs), 1e-5)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("name", channel_graphs.MODELS)
def test_padded_parts_have_parity(name, precision):
    model = channel_graphs.MODELS[name]()
    fused = onnxfuse.optimize(model, precision=precision).model
    for layers in (False, True):  # Keeping every layer turns the writes in place into copies.
        inputs = feeds(model, SIZES)
        result = onnxfuse.verify(model, fused, inputs=inputs, device="cuda", layers=layers)
        assert result.passed and result.kernels, result
    assert result.layers.first_divergence is None


@pytest.mark.parametrize("seed", range(30))
def test_random_odd_networks_keep_their_result(seed):
    model = channel_graphs.random_network(seed)
    inputs = feeds(model, SIZES)
    outputs, _, _ = run_on_gpu(onnxfuse.optimize(model, precision="fp32").model, inputs)
    assert_close(outputs, run(model, inputs), 1e-5)
