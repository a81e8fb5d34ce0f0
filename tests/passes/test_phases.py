"""A pass in the wrong place, or one that leaves a bad node, fails loudly."""

from dataclasses import replace

import pytest

from onnxfuse import pipeline
from tests.support.graphs import build

MODEL = build("c = Conv(x, w) y = Relu(c)", w=(8, 4, 1, 1))
PHASES = {phase.name: phase for phase in pipeline.PHASES}


def optimize_with(monkeypatch, *phases):
    listed = [PHASES[phase] if isinstance(phase, str) else phase for phase in phases]
    monkeypatch.setattr(pipeline, "PHASES", listed)
    return pipeline.optimize(MODEL, precision="fp16")


@pytest.mark.parametrize(
    ("early", "step"),
    [
        ("blocks", "fuse_blocks"),
        ("channels", "lower_pads"),
        (replace(PHASES["channels"], passes=(pipeline.pad_channels,)), "pad_channels"),
    ],
)
def test_a_pass_that_needs_the_final_types_refuses_to_run_early(monkeypatch, early, step):
    with pytest.raises(AssertionError, match=f"before {step}, FusedConv .* has not been converted"):
        optimize_with(monkeypatch, "layout", "fuse", early, "precision")


def test_lowering_after_fusion_is_noticed(monkeypatch):
    with pytest.raises(AssertionError, match=r"after the lower phase, .* already has an epilogue"):
        optimize_with(monkeypatch, "layout", "fuse", "lower")


@pytest.mark.parametrize("name", ["layout", "precision"])
def test_a_phase_that_does_nothing_is_noticed(monkeypatch, name):
    with pytest.raises(AssertionError, match=f"after the {name} phase"):
        optimize_with(monkeypatch, *(PHASES | {name: replace(PHASES[name], passes=())}).values())


def test_an_attribute_outside_the_specification_is_noticed(monkeypatch):
    def wrap(graph):
        (conv,) = (node for node in graph.nodes if node.op == "FusedConv")
        conv.attrs["wraps"] = 1

    with pytest.raises(AssertionError, match="has wraps, which its op does not"):
        optimize_with(monkeypatch, "layout", replace(PHASES["fuse"], passes=(wrap,)))
