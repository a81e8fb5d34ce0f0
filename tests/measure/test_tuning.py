"""Choosing and recording kernels. tests/gpu/test_tune.py covers measuring them."""

import math

import onnx
import pytest

import onnxfuse
from onnxfuse.files.protos import copy_of
from onnxfuse.measure import tuning
from onnxfuse.ops import schema
from onnxfuse.runtime import native
from onnxfuse.runtime.native import APART, Measurement


@pytest.mark.parametrize(
    ("measured", "winner", "rejected"),
    [
        ([(10, True), (8, True), (9, True)], "k1", ()),
        ([(10, True), (9.9, True)], "k0", ()),
        ([(100, True), (99, True)], "k0", ()),
        ([(3, True), (2.5, True)], "k0", ()),
        ([(10, True), (1, False), (9, True)], "k2", ("k1",)),
        ([(math.inf, False), (30, True)], "k1", ("k0",)),
    ],
)
def test_the_fastest_correct_kernel_wins_unless_its_lead_is_noise(measured, winner, rejected):
    measurements = [Measurement(f"k{i}", *entry, None) for i, entry in enumerate(measured)]
    choice = tuning.choose("problem", 1, measurements)
    assert (choice.kernel, choice.rejected) == (winner, rejected)


def test_a_problem_with_no_correct_kernel_is_an_error():
    with pytest.raises(onnxfuse.OnnxfuseError, match="no kernel gave a correct result for p"):
        tuning.choose("p", 1, [Measurement("k", 1, False, None)])


def test_a_record_replaces_only_its_own_stamp_and_leaves_a_valid_model(sample, fused_sample):
    model = copy_of(fused_sample("unet"))
    node = next(node for node in model.graph.node if node.op_type == schema.FUSED_CONV)
    for stamp, kernel in [("1|A|v|p", "a"), ("1|B|v|p", "b"), ("1|A|v|p2", "c"), ("1|A|v|p", "d")]:
        tuning.record(node, stamp, kernel)
    records = onnx.helper.get_node_attr_value(node, "tuning")
    assert sorted(records) == [b"1|A|v|p2|c", b"1|A|v|p|d", b"1|B|v|p|b"]
    onnx.checker.check_model(model, full_check=True)
    assert onnxfuse.verify(sample("unet"), model, device="cpu").passed


PARTS = {"block": ("expansion", "gated"), "gated": ("depthwise", "dense")}


def records_of(node):
    strings = next((entry.strings for entry in node.attribute), ())
    return dict(text.decode().split("|")[-2:] for text in strings)


@pytest.mark.parametrize("apart_by_default", [(), ("block",), ("block", "gated")])
@pytest.mark.parametrize(
    ("faster_apart", "expected"),
    [
        ((), ["block"]),
        (("gated",), ["block"]),
        (("block",), ["block", "expansion", "gated"]),
        (("block", "gated"), ["block", "expansion", "gated", "depthwise", "dense"]),
    ],
)
def test_a_block_runs_the_faster_way_and_only_parts_that_will_run_are_tuned(
    monkeypatch, apart_by_default, faster_apart, expected
):
    nodes, measured = [onnx.NodeProto(), onnx.NodeProto()], []

    def measure(problem):
        measured.append(problem)
        times = {"kernel": 10, APART: 5 if problem in faster_apart else 20}
        names = ["kernel", APART] if problem in PARTS else ["kernel"]
        names.sort(reverse=problem not in apart_by_default)
        return [Measurement(name, times[name], True, None) for name in names]

    def run(node, *path):
        default = APART if path[-1] in apart_by_default else "kernel"
        if records_of(node).get(path[-1], default) != APART:
            return [path]
        return [launch for part in PARTS[path[-1]] for launch in run(node, *path, part)]

    def trace():
        return [(index, path) for index, node in enumerate(nodes) for path in run(node, "block")]

    monkeypatch.setattr(native, "measure", measure)
    choices = tuning.record_winners(nodes, "1|GPU|v", trace, lambda *_: None)
    winners = {problem: APART if problem in faster_apart else "kernel" for problem in expected}
    assert measured == expected
    assert {choice.problem: (choice.kernel, choice.nodes) for choice in choices} == {
        problem: (kernel, 2) for problem, kernel in winners.items()
    }
    assert [records_of(node) for node in nodes] == [winners, winners]


def test_an_unfused_model_cannot_be_tuned(sample):
    with pytest.raises(onnxfuse.InputError, match="run `onnxfuse optimize` first"):
        onnxfuse.tune(sample("unet"))
