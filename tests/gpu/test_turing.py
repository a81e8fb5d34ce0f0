"""Turing's own code, which the driver compiles for a later GPU."""

import numpy as np
import onnxruntime
import pytest

import onnxfuse
from tests.gpu.test_kernels import check
from tests.support.conv_cases import Case, make_operands
from tests.support.conv_shapes import AWKWARD, BLOCKS, STEM
from tests.support.families import hold_to

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def turing(monkeypatch):
    hold_to("sm75", monkeypatch)


@pytest.mark.parametrize("element_type", ["f16", "f32"])
@pytest.mark.parametrize("index", range(len(AWKWARD) + len(BLOCKS)))
def test_awkward_shapes_and_blocks(index, element_type):
    check([*AWKWARD, *BLOCKS][index].but(type=element_type))


@pytest.mark.parametrize(
    "case",
    [
        Case(4, (56, 56), 96, 72, 3, pad=1),
        Case(8, (56, 56), 160, 136, activation="LeakyRelu:0.5", residual="Add"),
        Case(8, (56, 57), 96, 96, 3, pad=1, groups=96),
        Case(16, (57, 56), 96, 96, 3, 2, 1, groups=96),
    ],
    ids=["halo", "late_residual", "depthwise", "depthwise_stride_2"],
)
def test_a_full_gpu_where_copies_replace_the_stage_in_use(case):
    check(case)


@pytest.mark.parametrize("activation", ["Relu", "Clip:-0.5:1.5"])
@pytest.mark.parametrize(
    "case",
    [
        Case(1, (9, 10), 24, 24, 3, pad=1),
        Case(1, (9, 10), 24, 24, input_activation="Relu"),
        Case(1, (9, 10), 24, 24, 3, pad=1, groups=24, input_activation="Relu"),
        Case(1, (19, 20), 3, 24, **STEM, pool_pad=1),
    ],
    ids=["dense", "prologue", "depthwise_after_relu", "stem_with_pool"],
)
def test_clamps_and_pools_keep_nan_without_an_instruction_for_it(case, activation):
    case = case.but(activation=activation)
    operands = make_operands(case)
    operands["x"][0, 0, 1, 1, 0], operands["x"][0, 0, 7, 8, 1] = np.nan, -np.inf
    check(case, operands)


def test_float32_runs_on_the_fma_units_where_tf32_is_allowed(sample, fused_sample):
    result = onnxfuse.verify(sample("resnet"), fused_sample("resnet", "tf32"), device="cuda")
    assert result.passed and any(name.startswith("sm80_f32") for name in result.kernels), result
    assert not [name for name in result.kernels if "tf32" in name or "direct" in name]


def test_bfloat16_is_refused_at_load_with_the_remedy(fused_sample):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxfuse.get_library_path())
    model = fused_sample("resnet", "bf16").SerializeToString()
    with pytest.raises(Exception, match=r"bfloat16 needs .* 8\.0 .*--precision fp16"):
        onnxruntime.InferenceSession(model, options, providers=["CUDAExecutionProvider"])
