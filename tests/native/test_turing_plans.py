"""What the planner offers Turing, which needs no GPU."""

import re

import pytest

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import native
from tests.support.conv_cases import Case
from tests.support.conv_shapes import AWKWARD, BLOCKS
from tests.support.problems import chains_and_bytes


@pytest.fixture(autouse=True)
def turing(monkeypatch):
    monkeypatch.setenv("ONNXFUSE_FAMILY", "sm75")


def names(case):
    return [kernel.name for kernel in native.kernels(case.text)]


def test_every_portable_float16_and_int8_kernel_is_offered_in_some_form():
    def form(name):  # the most teams or warps and the widest slabs need not fit
        return name.rpartition("x")[0] if "expand" in name else re.split("_split|_warps", name)[0]

    offered = {form(name) for case in [*AWKWARD, *BLOCKS] for name in names(case.but(type="f16"))}
    texts = chains_and_bytes(with_bf16=False)
    offered |= {form(k.name) for text in texts for k in native.kernels(text)}
    table = {form(each.name) for each in native.declarations() if "async_copy" not in each.needs}
    portable = {n for n in table if ("_f16" in n or "_i8" in n) and "sm90" not in n}
    assert portable - offered == set()


def test_allowing_tf32_changes_nothing():
    for case in AWKWARD:
        assert names(case.but(type="tf32")) == names(case.but(type="f32")), case.text


def test_bf16_is_refused_with_the_remedy():
    with pytest.raises(OnnxfuseError, match=r"bfloat16 needs .* 8\.0 .*--precision fp16"):
        names(Case(1, (8, 8), 16, 16, type="bf16"))
