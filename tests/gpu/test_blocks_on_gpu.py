"""Models with block fusions on the CUDA provider: whole on Hopper, and otherwise apart."""

from collections import Counter

import numpy as np
import pytest

import onnxfuse
from onnxfuse.runtime import native
from tests.support import attention_graphs, channel_graphs
from tests.support.block_graphs import MODELS, SIZES, random_joins
from tests.support.families import hold_to, skip_bf16_on_turing
from tests.support.graphs import TOLERANCE, assert_close, feeds, run

pytestmark = pytest.mark.gpu

OTHER_MODELS = channel_graphs.MODELS | attention_graphs.MODELS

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

# The kernel of each Pointwise, Pool, LayerNorm and ChannelInsert launch. A copy of a destination
# would add to them.
UNWEIGHTED_OPS = ("Pointwise", "Pool", "LayerNorm", "ChannelInsert")
UNWEIGHTED_KERNELS = {
    "scales_block": {"pointwise": 1, "channel_copy": 1},
    "growing_residuals": {"pointwise": 2},
    "dual_path": {"pointwise": 3, "channel_copy": 4},
    "split_attention": {},
    "sliced_attention": {"pointwise": 1, "pointwise_gated": 2},
    "gated_residual": {"pointwise_gated": 1},
    "normalized_block": {"layer_norm_3": 1},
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
@pytest.mark.parametrize("family", ["", "sm75", "sm80", "sm86"])
@pytest.mark.parametrize("name", MODELS)
def test_a_block_has_parity(name, family, precision, monkeypatch):
    hold_to(family, monkeypatch)
    if precision == "bf16":
        skip_bf16_on_turing()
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
    assert not [launch for launch in launches if "Conv" in launch.op and "copy" in launch.kernel]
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
@pytest.mark.parametrize("name", OTHER_MODELS)
def test_padded_parts_gates_and_norms_have_parity(name, precision):
    model = OTHER_MODELS[name]()
    fused = onnxfuse.optimize(model, precision=precision).model
    for layers in (False, True):  # Keeping every layer turns the writes in place into copies.
        inputs = feeds(model, SIZES)
        result = onnxfuse.verify(model, fused, inputs=inputs, device="cuda", layers=layers)
        assert result.passed and result.kernels, result
    assert result.layers.first_divergence is None


@pytest.mark.parametrize("name", UNWEIGHTED_KERNELS)
def test_gates_norms_and_updates_reach_their_kernels_and_repeat_bit_for_bit(name):
    model = OTHER_MODELS[name]()
    fused = onnxfuse.optimize(model, precision="fp16").model
    # Large enough for several pixels in each thread, where the model leaves its size open.
    inputs = feeds(model, {"N": 8, "H": 160, "W": 192})
    (first,), launches, session = run_on_gpu(fused, inputs)
    kernels = Counter(launch.kernel for launch in launches if launch.op in UNWEIGHTED_OPS)
    assert kernels == UNWEIGHTED_KERNELS[name]
    assert_close([first], run(model, inputs), TOLERANCE["fp16"])
    for _ in range(5):
        np.testing.assert_array_equal(session.run(None, inputs)[0], first)
    (empty,) = session.run(None, {"x": inputs["x"][:0]})
    assert empty.shape == (0, *first.shape[1:])


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("make", [channel_graphs.random_network, channel_graphs.random_updates])
def test_random_networks_keep_their_result(make, seed):
    model = make(seed)
    inputs = feeds(model, SIZES)
    outputs, _, _ = run_on_gpu(onnxfuse.optimize(model, precision="fp32").model, inputs)
    assert_close(outputs, run(model, inputs), 1e-5)
