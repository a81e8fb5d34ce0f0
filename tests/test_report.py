"""The report's bottom line, and its grouped reasons."""

import pytest

import onnxfuse
from onnxfuse.report import Leftover, Report
from tests.support.graphs import build


@pytest.mark.parametrize("sizes", ["2,4,8,8", "n,4,h,w"])
def test_it_opens_with_what_is_fused_and_what_is_left(sizes):
    body = """a = Conv <pads = [1, 1, 1, 1]> (x, k) b = Conv <strides = [2, 2]> (a, v)
        c = Cast <to = 11> (b) s = Sqrt(c) y = Cast <to = 1> (s)"""
    model = build(body, f"float[{sizes}] x, float[16,8,1,1] v", k=(8, 4, 3, 3))
    report = onnxfuse.optimize(model).report
    assert report.fused_arithmetic == pytest.approx(8 * 4 * 9 / (8 * 4 * 9 + 16 * 8 / 4))
    assert str(report).splitlines()[:3] == [
        "Convolutions fused: 1 of 2, with 90% of their arithmetic",
        "Transposes: 0 -> 0, Casts: 2 -> 2",
        "Left to ONNX Runtime: 2 Cast, 1 Conv, 1 Sqrt",
    ]
    facts = report.to_dict()
    assert [facts[key] for key in ("convs", "fused_convs", "casts_before")] == [2, 1, 2]


@pytest.mark.parametrize(("share", "shown"), [(0.9999, 99), (0.0001, 1), (1, 100), (0, 0)])
def test_only_all_and_nothing_are_shown_as_such(share, shown):
    assert f"with {shown}% of" in str(Report(convs=2, fused_arithmetic=share))


def test_like_reasons_are_counted_unless_it_is_verbose():
    ends = [Leftover(f"t{i}", f"Slice 's{i}' ends the model's region") for i in range(50)]
    odd = [Leftover(f"u{i}", f"reason {i}") for i in range(9)]
    report = Report(transposes=ends + odd)
    lines = str(report).splitlines()
    start = lines.index("Transposes left: 59")
    assert lines[start + 1] == "     50  t0 and 49 more: Slice 's0' ends the model's region"
    assert lines[start + 7 :] == ["      4  of 4 other kinds; --verbose lists them"]
    verbose = report.to_text(verbose=True).splitlines()
    assert verbose[-59:] == [f"  {item.node}: {item.reason}" for item in ends + odd]
    assert len(report.to_dict()["transposes"]) == 59


@pytest.mark.parametrize("precision", ["keep", "tf32", "fp16"])
def test_fp16_is_suggested_only_if_float32_was_not_chosen(sample, precision):
    text = str(onnxfuse.optimize(sample("unet"), precision=precision).report)
    assert ("--precision fp16 is usually faster" in text) == (precision == "keep")
