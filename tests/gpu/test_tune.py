"""Tuning records pick the kernel that runs, and only where their stamp matches."""

import math
from dataclasses import replace

import pytest

import onnxfuse
from onnxfuse.files.protos import copy_of
from onnxfuse.measure import tuning
from onnxfuse.ops import schema
from onnxfuse.runtime import native
from tests.gpu.serving import image, open_session, seeded_model

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def original():
    return seeded_model(
        """g (float[n, 3, h, w] image) => (float[n, 64, h, w] y) {
            a = Conv <pads = [1, 1, 1, 1]> (image, stem)
            b = Conv <pads = [1, 1, 1, 1]> (a, body)
            c = Relu (b)
            d = Conv <pads = [1, 1, 1, 1]> (c, body)
            e = Relu (d)
            f = Conv <pads = [1, 1, 1, 1]> (e, body)
            y = Relu (f)
        }""",
        stem=(64, 3, 3, 3),
        body=(64, 64, 3, 3),
    )


@pytest.fixture(scope="module")
def fused(original):
    return onnxfuse.optimize(original, precision="fp16").model


def conv_launches(model, x):
    session = open_session(model)
    with native.trace() as launches:
        session.run(None, {"image": x})
    assert {launch.provider for launch in launches} == {"cuda"}
    return [launch for launch in launches if launch.problem]


def test_the_tuned_model_runs_the_winners_and_keeps_parity(original, fused):
    x, before, steps = image(2, 24, 40), fused.SerializeToString(), []
    result = onnxfuse.tune(fused, inputs={"image": x}, progress=lambda *step: steps.append(step))
    assert fused.SerializeToString() == before
    # The last conv stores the model's own layout and type, which makes it another problem.
    assert [choice.nodes for choice in result.choices] == [1, 2, 1]
    assert [choice.rejected for choice in result.choices] == [(), (), ()]
    assert [step[1:] for step in steps] == [(0, 3), (1, 3), (2, 3)]
    assert [node.name for node in result.model.graph.node] == [n.name for n in fused.graph.node]
    ran = {launch.problem: launch.kernel for launch in conv_launches(result.model, x)}
    assert ran == {choice.problem: choice.kernel for choice in result.choices}
    parity = onnxfuse.verify(original, result.model, inputs={"image": x}, device="cuda")
    assert parity.passed, str(parity)


@pytest.mark.parametrize("wrong_field", [None, 0, 1, 2, 3])
def test_a_record_is_used_only_if_its_whole_stamp_matches(fused, wrong_field):
    x, library = image(2, 24, 40), native.info()
    default = conv_launches(fused, x)[-1]
    other = next(k.name for k in native.kernels(default.problem) if k.name != default.kernel)
    stamp = ["1", library.device.name, library.version, default.problem]
    if wrong_field is not None:
        stamp[wrong_field] += "9"
    model = copy_of(fused)
    last_conv = [node for node in model.graph.node if node.op_type == schema.FUSED_CONV][-1]
    tuning.record(last_conv, "|".join(stamp), other)
    assert conv_launches(model, x)[-1].kernel == (other if wrong_field is None else default.kernel)


@pytest.mark.parametrize("apart_microseconds", [0.1, 1e6], ids=["apart", "whole"])
def test_a_block_runs_the_way_that_was_timed_faster(monkeypatch, apart_microseconds):
    original = seeded_model(
        """g (float[n, 3, h, w] image) => (float[n, 96, h, w] y) {
            a = Conv <pads = [1, 1, 1, 1]> (image, stem)
            b = Relu (a)
            c = Conv (b, expand)
            d = Relu (c)
            e = Conv <pads = [1, 1, 1, 1], group = 96> (d, depthwise)
            y = Relu (e)
        }""",
        stem=(16, 3, 3, 3),
        expand=(96, 16, 1, 1),
        depthwise=(96, 1, 3, 3),
    )
    fused, x = onnxfuse.optimize(original, precision="fp16").model, image(2, 24, 40)
    last = conv_launches(fused, x)[-1]
    block, measure = (*last.blocks, last.problem)[0], native.measure
    if not native.kernels(block):
        pytest.skip("no kernel of this GPU's family runs an expansion whole")
    (apart,) = (entry for entry in measure(block) if entry.name == native.APART)
    assert apart.correct
    assert 0 < apart.microseconds < math.inf

    def biased(problem):
        return [
            replace(entry, microseconds=apart_microseconds) if entry.name == native.APART else entry
            for entry in measure(problem)
        ]

    monkeypatch.setattr(native, "measure", biased)
    result = onnxfuse.tune(fused, inputs={"image": x})
    chosen = {choice.problem: choice.kernel for choice in result.choices}
    launches = conv_launches(result.model, x)
    is_apart = apart_microseconds < 1
    assert (chosen[block] == native.APART) == is_apart
    assert [launch.blocks for launch in launches[1:]] == ([(block,)] * 2 if is_apart else [()])
    assert all(launch.kernel == chosen[launch.problem] for launch in launches)
    parity = onnxfuse.verify(original, result.model, inputs={"image": x}, device="cuda")
    assert parity.passed, str(parity)
