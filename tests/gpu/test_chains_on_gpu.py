"""Models with chains on the CUDA provider: with each kernel that runs one whole, and apart."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse.measure import tuning
from onnxfuse.runtime import native
from tests.gpu.serving import assert_identical, open_session
from tests.gpu.test_blocks_on_gpu import run_on_gpu
from tests.support import chain_graphs
from tests.support.chain_graphs import MODELS
from tests.support.clocks import favour_bytes
from tests.support.families import hold_to, skip_bf16_on_turing
from tests.support.graphs import TOLERANCE, assert_close, feeds, run
from tests.support.links import unchained

pytestmark = pytest.mark.gpu

SIZES = {"N": 3, "H": 30, "W": 37}


def outermost(launches):
    """The problem of each chain, by its node."""
    chained = (launch for launch in launches if launch.op == "ConvChain" and launch.problem)
    return {launch.node: (*launch.blocks, launch.problem)[0] for launch in chained}


def with_records(model, kernels):
    """A copy that runs each problem with the kernel that is given for it."""
    model, library = type(model).FromString(model.SerializeToString()), native.info()
    for node in (node for node in model.graph.node if node.op_type == "ConvChain"):
        for problem, kernel in kernels.items():
            tuning.record(node, f"1|{library.device.name}|{library.version}|{problem}", kernel)
    return model


def assert_runs_whole_and_apart(model, inputs, precision):
    fused, expected = onnxfuse.optimize(model, precision=precision).model, run(model, inputs)
    outputs, launches, _ = run_on_gpu(fused, inputs)
    assert_close(outputs, expected, TOLERANCE[precision])
    problems = set(outermost(launches).values())
    whole = {text: found[0].name for text in problems if (found := native.kernels(text))}
    outputs, launches, session = run_on_gpu(with_records(fused, whole), inputs)
    assert {(each.problem, each.kernel) for each in launches} >= whole.items()
    assert_close(outputs, expected, TOLERANCE[precision])
    for _ in range(3):
        for again, first in zip(session.run(None, inputs), outputs, strict=True):
            np.testing.assert_array_equal(again, first)

    apart = with_records(fused, dict.fromkeys(problems, native.APART))
    assert_close(run_on_gpu(apart, inputs)[0], expected, TOLERANCE[precision])
    return problems


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("family", ["", "sm86", "sm75"])
@pytest.mark.parametrize("name", MODELS)
def test_a_chain_keeps_its_result(name, family, precision, monkeypatch):
    hold_to(family, monkeypatch)
    if precision == "bf16":
        skip_bf16_on_turing()
    model = MODELS[name]()
    assert assert_runs_whole_and_apart(model, feeds(model, SIZES), precision)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_lane_replays_a_chain(name, whole):
    model = MODELS[name]()
    fused, inputs = onnxfuse.optimize(model, precision="fp16").model, feeds(model, SIZES)
    kernels = {
        text: found[0].name if whole and (found := native.kernels(text)) else native.APART
        for text in outermost(run_on_gpu(fused, inputs)[1]).values()
    }
    fused = with_records(fused, kernels)
    session = open_session(fused, cuda_graph=True)
    session.run(None, {name: 2 * values for name, values in inputs.items()})
    with native.trace() as launches:
        replayed = session.run(None, inputs)
    assert (launches, session.graph_count) == ([], 1)
    assert_identical(replayed, run_on_gpu(fused, inputs)[0])


def test_a_chain_of_bytes_is_exact(monkeypatch):
    favour_bytes(monkeypatch)
    model = chain_graphs.exact_bottlenecks()
    assert assert_runs_whole_and_apart(model, feeds(model), "keep")


@pytest.mark.parametrize("seed", range(20))
def test_a_random_network_keeps_its_result(seed):
    model = chain_graphs.random_network(seed)
    assert_runs_whole_and_apart(model, feeds(model, SIZES), "fp16")


@pytest.mark.parametrize("name", MODELS)
def test_apart_launches_what_the_links_would(name):
    model = MODELS[name]()
    fused, inputs = onnxfuse.optimize(model, precision="fp16").model, feeds(model, SIZES)
    for _ in range(2):  # What is left of a chain of three is a chain too.
        problems = (launch.problem or "" for launch in run_on_gpu(fused, inputs)[1])
        fused = with_records(fused, {text: native.APART for text in problems if " then " in text})
    runs = [run_on_gpu(each, inputs) for each in (fused, unchained(fused))]
    chained, plain = (sorted((x.kernel, x.problem or "") for x in each[1]) for each in runs)
    assert chained == plain
    np.testing.assert_array_equal(runs[0][0][0], runs[1][0][0])


@pytest.mark.parametrize("name", ["bottlenecks", "cross_stage"])
def test_a_chain_has_parity_and_can_be_tuned(name):
    model = MODELS[name]()
    inputs = feeds(model, SIZES)
    tuned = onnxfuse.tune(onnxfuse.optimize(model, precision="fp16").model, inputs=inputs)
    assert any(" then " in choice.problem for choice in tuned.choices)
    assert not (wrong := [choice for choice in tuned.choices if choice.rejected]), str(wrong)
    result = onnxfuse.verify(model, tuned.model, inputs=inputs, device="cuda", layers=True)
    assert result.passed and result.kernels and result.layers.first_divergence is None, result
