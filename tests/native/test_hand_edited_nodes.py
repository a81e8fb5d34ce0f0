"""A node that breaks docs/ops.md gets an error that names the node and the cause."""

import re
from dataclasses import replace

import numpy as np
import pytest

from onnxfuse.ops import schema
from tests.native.harness import Case, build_model, onnx_type, open_session


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


LATER = schema.REVISION + 1
HALF = np.float16
X = ones(2, 5, 4, 6)
CONV = Case("FusedConv", [X, ones(8, 3, 3, 6)])
TRANSPOSE = replace(CONV, op="FusedConvTranspose")
GEMM = Case("FusedGemm", [X, ones(8, 6)])
POINTWISE = Case("Pointwise", [X])
POOL = Case("Pool", [X], {"mode": "max", "kernel_shape": [2, 2]})
GLOBAL = Case("GlobalPool", [X], {"mode": "max"})
CONCAT = Case("ChannelConcat", [X, X])
SPLIT = Case("ChannelSplit", [X], {"starts": [1], "ends": [4]})
RESIZE = Case("SpatialResize", [X], {"scales": [2.0, 2.0]})
MOBILE = Case("MobileConv", [X, ones(8, 3, 3, 1), None, ones(8, 6)], {"group": 8})
INSERT = Case("ChannelInsert", [X, ones(2, 5, 4, 8)], {"output_start": 2, "output_channels": 8})
GATHER = Case("ChannelGather", [X, np.array([5, 0, 2], np.int32)])
NORM = Case("LayerNorm", [X, ones(6), ones(6)])
STATISTICS = Case("NormStatistics", [X], {"group_channels": 2}, normed=X)
NORMING = replace(CONV, attributes={"norm_group_channels": 2}, expected=[X, X], normed=X)
LIKE = {23: ones()}
SHORTCUT = {12: ones(2, 3, 2, 5), 13: ones(8, 1, 1, 5)}
VALID = [CONV, TRANSPOSE, GEMM, MOBILE, POINTWISE, POOL, GLOBAL, CONCAT, INSERT, SPLIT, RESIZE]
VALID += [GATHER, NORM]


def edit(case, inputs=None, **attributes):
    """The case with some attributes, and some inputs by position, replaced."""
    merged = dict(enumerate(case.inputs)) | (inputs or {})
    edited = [merged.get(i) for i in range(max(merged) + 1)]
    return replace(case, inputs=edited, attributes=case.attributes | attributes)


def run(case):
    model, feeds = build_model([case])
    return open_session(model).run(None, feeds)


BAD_NODES = [
    *((edit(case, revision=LATER), f"its revision is {LATER}") for case in VALID),
    (edit(POOL, input_activation="Silu"), "input_activation must be Identity, Relu or Clip"),
    (edit(POOL, {2: ones(5)}), "input_scale has shape [5], but must be [6]"),
    (edit(RESIZE, activation="Relu"), "residual_start and activation need the input Z"),
    (edit(RESIZE, {3: X}), "Z has shape [2, 5, 4, 6], which does not broadcast"),
    (edit(RESIZE, {3: X}, layout="channels_first"), "input Z needs floats in the layout"),
    (
        edit(RESIZE, layout="channels_first", input_start=0, input_channels=2),
        "a channel range needs the layout channels_last",
    ),
    (edit(CONV, revision=None), "revision is missing"),
    (edit(CONV, revision=0), "its revision is 0"),
    (edit(CONV, revision=1.0), "revision must be of type int"),
    (edit(CONV, strides=[1, 0]), "strides holds 0"),
    (edit(CONV, strides=[1]), "strides has 1 values"),
    (edit(CONV, strides=[2.0, 2.0]), "strides must be of type ints"),
    (edit(CONV, strides=2), "strides must be of type ints"),
    (edit(CONV, dilations=[1, 2**62]), f"dilations holds {2**62}"),
    (edit(CONV, dilations=[1, 2**24]), "3 taps with dilation 16777216"),
    (edit(CONV, dilations=[1, 2]), "no output on spatial axis 1"),
    (edit(CONV, pads=[0, -1, 0, 0]), "pads holds -1"),
    (edit(CONV, pads=[1, 1]), "pads has 2 values"),
    (edit(CONV, pads=[1] * 4, auto_pad="SAME_UPPER"), "pads and auto_pad are both set"),
    (edit(CONV, auto_pad="VALID"), 'auto_pad is "VALID", but must be one of'),
    (edit(CONV, group=0), "group is 0"),
    (edit(CONV, group=2), "group is 2"),
    (edit(CONV, {1: ones(8, 3, 3, 2)}, group=3), "C and K multiples of group"),
    (edit(CONV, group=[1]), "group must be of type int"),
    (edit(CONV, activation="Swish"), 'activation is "Swish"'),
    (edit(CONV, activation=b"\x1b\xff"), r'activation is "\u001b\ufffd"'),
    (edit(CONV, activation=1), "activation must be of type string"),
    (edit(CONV, activation2="Clip"), "activation2_params has 0 floats, but Clip takes 2"),
    (edit(CONV, activation_params=[0.5]), "has 1 floats, but Identity takes 0"),
    (edit(CONV, activation="Elu", activation_params=[np.nan]), "activation_params holds NaN"),
    (edit(CONV, activation="Elu", activation_params=[1]), "has 0 floats, but Elu takes 1"),
    (edit(CONV, activation="PRelu"), "input slope must be given"),
    (edit(CONV, {7: ones(8)}), "input slope2 must be given when, and only when"),
    (edit(CONV, input_start=1), "does not hold 6 channels from 1 on"),
    (edit(CONV, input_start=-1), "input_start is -1"),
    (edit(CONV, input_start=0, input_layout="channels_first"), "needs a channels-last X"),
    (edit(CONV, residual_start=0), "residual_start needs the input Z"),
    (edit(CONV, {3: ones(2, 3, 2, 9)}, residual_start=2), "does not hold 8 channels from 2 on"),
    (edit(CONV, output_start=0), "must be given together"),
    (edit(CONV, output_start=1, output_channels=8), "does not fit in 8 channels from 1 on"),
    (edit(CONV, {11: ones(2, 3, 2, 8)}), "destination needs the attribute output_start"),
    (edit(CONV, {12: SHORTCUT[12]}), "(shortcut_W) is missing"),
    (edit(CONV, SHORTCUT | {13: ones(8, 1, 1, 4)}), "shortcut_W has shape"),
    (edit(CONV, SHORTCUT | {3: ones(2, 3, 2, 8)}), "a shortcut takes the place of Z"),
    (edit(CONV, SHORTCUT, shortcut_strides=[2, 1]), "does not broadcast"),
    (edit(CONV, SHORTCUT, pool_kernel_shape=[1, 1]), "takes no Z and no shortcut"),
    (edit(CONV, pool_kernel_shape=[2, 2], pool_strides=[1]), "pool_strides has 1 values"),
    (edit(CONV, pool_kernel_shape=[9, 1]), "too small for the pool"),
    (edit(GEMM, input_start=0), "this op takes neither"),
    (edit(MOBILE, {3: ones(8, 5)}), "must have 6 columns"),
    (edit(MOBILE, {6: ones(2)}), "squeeze_B needs squeeze_W"),
    (edit(MOBILE, {5: ones(2, 8), 7: ones(7, 2)}), "excite_W has 7 rows"),
    (edit(MOBILE, {5: ones(2, 8), 7: ones(8, 2)}), "the output gate must be given"),
    (edit(MOBILE, expand_activation="PRelu"), "expand_activation cannot be PRelu"),
    (edit(MOBILE, input_start=1), "does not hold 6 channels from 1 on"),
    (edit(MOBILE, {3: None}, input_start=0), "does not hold 8 channels from 0 on"),
    (edit(MOBILE, {1: ones(), 3: None}, input_start=0), "W has shape [], but its rank must be"),
    (edit(MOBILE, {3: ones()}, input_start=0), "expand_W has shape [], but its rank must be 2"),
    (edit(MOBILE, input_start=-8), "input_start is -8"),
    (edit(GATHER, {0: ones(6)}), "X has shape [6], but its rank must be 2 to 5"),
    (edit(GATHER, {1: ones(2, 3, dtype=np.int32)}), "indices has shape [2, 3], but its rank"),
    (edit(GATHER, {1: ones(dtype=np.int32)}), "indices has shape [], but its rank must be 1"),
    (edit(INSERT, {1: ones(2, 5, 3, 8)}), "destination has shape"),
    (edit(INSERT, output_start=None, output_channels=None), "output_start is missing"),
    (edit(CONV, input_activation="PRelu"), "input_activation cannot be PRelu"),
    (edit(CONV, residual="Sub"), 'residual is "Sub"'),
    (edit(CONV, input_layout="NCHW"), 'input_layout is "NCHW"'),
    (edit(CONV, input_layout="channels_first"), "W must be [K, kernel..., C / group]"),
    (edit(CONV, math="fp16"), 'math is "fp16"'),
    (edit(CONV, {0: ones(2, 6)}), "X has shape [2, 6], but its rank must be 3 to 5"),
    (edit(CONV, {0: ones(1, 1, 1, 5, 4, 6)}), "X has rank 6"),
    (edit(CONV, {0: ones(2, 0, 4, 6)}), "spatial axis 0 of X has size 0"),
    (edit(CONV, {1: ones(8, 3, 6)}), "W has shape [8, 3, 6], but its rank must be 4"),
    (edit(CONV, {1: ones(8, 0, 3, 6)}), "has 0 taps"),
    *(
        (edit(CONV, {index: ones(7)}), f"{name} has shape [7], but must be [")
        for name, index in {"B": 2, "scale": 4, "shift": 5, "slope": 6, "input_shift": 9}.items()
    ),
    (edit(CONV, {8: ones(8)}), "input_scale has shape [8], but must be [6]"),
    (edit(CONV, {2: ones(1)}), "B has shape [1], but must be [8]"),
    (edit(CONV, {2: ones()}), "B has shape [], but must be [8]"),
    (edit(CONV, {3: ones(2, 3, 2, 4)}), "does not broadcast with [2, 3, 2, 8]"),
    (edit(CONV, {3: ones(8)}), "Z has shape [8], but must have the rank of"),
    (edit(CONV, {10: ones(1, 1, 1, 6)}), "input_gate has shape [1, 1, 1, 6], but must be [2, 1"),
    (edit(TRANSPOSE, auto_pad="SAME_UPPER"), "auto_pad is set, but this op has none"),
    (edit(TRANSPOSE, output_padding=[0, 1]), "output_padding is 1 on spatial axis 1"),
    (edit(TRANSPOSE, output_padding=[0]), "output_padding has 1 values"),
    (edit(TRANSPOSE, pads=[4, 0, 4, 0]), "no output on spatial axis 0"),
    (edit(TRANSPOSE, strides=[2**24, 2**24]), "is too large"),
    (edit(GEMM, {1: ones(8, 5)}), "their last axes must be equal"),
    (edit(GEMM, {0: ones(6)}), "its rank must be 2 to 5"),
    (edit(POINTWISE, {1: ones(5)}), "W has shape [5], but must be [6]"),
    (edit(POINTWISE, {0: ones()}), "X has shape [], but its rank must be 2 to 5"),
    (edit(POINTWISE, {8: ones(6)}), "an input_scale or an input_shift, but this op takes neither"),
    (edit(POINTWISE, {9: ones(6)}), "an input_scale or an input_shift, but this op takes neither"),
    (edit(POINTWISE, {10: ones(1, 1, 1, 6)}), "input_gate has shape [1, 1, 1, 6], but must be [2"),
    (edit(POINTWISE, {10: ones(2, 1, 1, 6)}, input_start=0, input_channels=4), "[2, 1, 1, 4]"),
    (edit(POINTWISE, residual_start=0), "residual_start needs the input Z"),
    (edit(POINTWISE, {3: X}, residual_start=1), "does not hold 6 channels from 1 on"),
    (edit(POINTWISE, {11: X}), "destination needs the attribute output_start"),
    (edit(POINTWISE, {11: X}, output_start=0, output_channels=8), "destination has shape"),
    (
        edit(POINTWISE, {0: ones(2, 5, 4, 1), 3: X}, output_start=0, output_channels=8),
        "cannot have more channels than X",
    ),
    *(
        (edit(case, **attributes), cause)
        for case in (POINTWISE, POOL, INSERT)
        for attributes, cause in [
            ({"input_start": 0}, "input_start and input_channels must be given together"),
            ({"input_channels": 6}, "input_start and input_channels must be given together"),
            ({"input_start": 3, "input_channels": 4}, "does not hold 4 channels from 3 on"),
            ({"input_start": 0, "input_channels": -1}, "input_channels is -1"),
            ({"output_start": 3, "output_channels": 8}, "does not fit in 8 channels from 3 on"),
        ]
    ),
    (edit(POOL, {1: X}, output_start=0, output_channels=6), "destination has shape"),
    (edit(NORM, {0: ones(6)}), "X has shape [6], but its rank must be 2 to 5"),
    (edit(NORM, {1: ones(1)}), "scale has shape [1], but must be [6]"),
    (edit(NORM, {2: ones(1, 6)}), "bias has shape [1, 6], but must be [6]"),
    (edit(NORM, epsilon=-1.0), "epsilon is -1, but must be finite and not negative"),
    (edit(NORM, epsilon=np.nan), "but must be finite and not negative"),
    (edit(NORM, epsilon=1), "epsilon must be of type float"),
    (edit(POOL, mode=None), "mode is missing"),
    (edit(POOL, kernel_shape=None), "kernel_shape is missing"),
    (edit(POOL, kernel_shape=[2]), "kernel_shape has 1 values"),
    (edit(POOL, kernel_shape=[2, 7]), "too small for the window on spatial axis 1"),
    (edit(POOL, pads="1"), "pads must be of type ints"),
    (edit(POOL, ceil_mode=2), "ceil_mode is 2, but must be 0 or 1"),
    (edit(GLOBAL, mode="sum"), 'mode is "sum"'),
    (edit(GLOBAL, {0: ones(2, 0, 6)}), "leaves nothing to pool"),
    (edit(CONCAT, {1: ones(2, 4, 5, 6)}), "may differ only in the last axis"),
    (edit(CONCAT, {1: ones()}), "may differ only in the last axis"),
    (edit(SPLIT, ends=[7]), "takes channels 1 to 7"),
    (edit(SPLIT, ends=[0]), "takes channels 1 to 0"),
    (edit(SPLIT, starts=[-1]), "starts holds -1"),
    (edit(SPLIT, starts=[0, 1]), "it has 1 outputs, but 2 starts and 1 ends"),
    (edit(RESIZE, scales=None), "exactly one of scales (floats) and sizes"),
    (edit(RESIZE, {1: np.array([3, 3])}), "exactly one of scales (floats) and sizes"),
    (edit(RESIZE, {1: np.array([3])}, scales=None), "must be int64 of shape [2]"),
    (edit(RESIZE, {1: np.array([3, -3])}, scales=None), "would have size -3"),
    (edit(RESIZE, scales=[2, 2]), "exactly one of scales (floats) and sizes"),
    (edit(RESIZE, scales=[2.0]), "scales has 1 values"),
    (edit(RESIZE, scales=[2.0, np.inf]), "scales holds inf"),
    (edit(RESIZE, scales=[2.0, 1e9]), "would have size 4000000000"),
    (edit(RESIZE, mode="cubic"), 'mode is "cubic"'),
    (edit(STATISTICS, revision=LATER), f"its revision is {LATER}"),
    (edit(STATISTICS, group_channels=None), "group_channels is missing"),
    (edit(STATISTICS, group_channels=0), "group_channels is 0, but must be at least 1"),
    (edit(STATISTICS, group_channels=4), "does not divide the 6 channels"),
    (edit(STATISTICS, epsilon=-1.0), "epsilon is -1"),
    (edit(STATISTICS, {0: ones(2, 6)}), "its rank must be 3 to 5"),
    (edit(STATISTICS, {0: ones(2, 0, 6)}), "needs at least one pixel"),
    (edit(STATISTICS, {2: ones(3)}), "bias has shape [3], but must be [6]"),
    (edit(STATISTICS, {3: ones(3, 6)}), "sample_scale has shape [3, 6], but must have 1 row or 2"),
    (edit(STATISTICS, {4: ones(2, 5, 6)}), "sample_shift has shape [2, 5, 6]"),
    (edit(STATISTICS, input_start=4, input_channels=4), "does not hold 4 channels from 4 on"),
    (edit(NORMING, norm_group_channels=None), "norm_group_channels is missing"),
    (edit(NORMING, norm_group_channels=3), "does not divide the 8 channels"),
    (edit(NORMING, {19: ones(6)}), "norm_scale has shape [6], but must be [8]"),
    (edit(NORMING, output_layout="channels_first"), "a norm needs a channels-last output"),
    (edit(NORMING, pool_kernel_shape=[1, 1]), "a node with a pool takes no"),
    (edit(CONV, norm_epsilon=0.1), "norm_group_channels is missing"),
    (edit(CONV, {20: ones(8)}), "norm_bias needs the attribute norm_group_channels"),
    (edit(CONV, {14: ones(1, 2, 6)}), "input_norm has shape [1, 2, 6], but must be [2, 2, 6]"),
    (edit(CONV, {8: ones(6), 14: ones(2, 2, 6)}), "input_norm takes the place of input_scale"),
    (edit(POINTWISE, {14: ones(2, 6)}), "input_norm has shape [2, 6], but must be [2, 2, 6]"),
    (edit(CONV, pad_mode="wrap"), 'pad_mode is "wrap"'),
    (edit(CONV, pad_mode="edge", auto_pad="SAME_UPPER"), "pad_mode and auto_pad are both set"),
    (edit(CONV, pad_mode="reflect", pads=[0, 0, 0, 4]), "too small to reflect by 4 on spatial"),
    (edit(TRANSPOSE, pad_mode="reflect"), "takes only zeros and edge"),
    (edit(CONV, kept_filters=0), "kept_filters is 0"),
    (edit(CONV, kept_filters=9), "kept_filters is 9, but the result has shape [2, 3, 2, 8]"),
    (edit(CONV, shuffle=[2]), "shuffle has 1 values"),
    (edit(CONV, shuffle=[4, 4]), "does not divide the 8 channels that are stored"),
    (edit(CONV, shuffle=[2, 2], pool_kernel_shape=[1, 1]), "a node with a pool takes no"),
    (edit(CONV, output_layout="NCHW"), 'output_layout is "NCHW"'),
    (
        edit(CONV, output_layout="channels_first", output_start=0, output_channels=8),
        "output_start needs a channels-last output",
    ),
    (
        edit(CONV, LIKE | {1: ones(8, 3, 3, 6, dtype=HALF)}, output_start=0, output_channels=8),
        "output_start needs an output of the weights' type",
    ),
    (
        edit(NORMING, LIKE | {1: ones(8, 3, 3, 6, dtype=HALF)}),
        "a pool or a norm needs an output of the weights' type",
    ),
    (edit(CONV, {6: ones(8)}, activation="Snake"), "input frequency must be given"),
    (edit(CONV, {16: ones(8)}), "input frequency2 must be given when, and only when"),
    (edit(CONV, {18: ones(6)}, input_activation="Snake"), "input input_slope must be given"),
    (edit(GEMM, activation="Snake"), "neither activation can be Snake"),
    (edit(MOBILE, activation="Snake"), "activation cannot be Snake"),
    (edit(POINTWISE, residual_activation="Tanh"), "residual_activation needs the input Z"),
    (edit(POINTWISE, {3: X}, residual_activation="PRelu"), "residual_activation cannot be PRelu"),
    (edit(POINTWISE, SHORTCUT), "it has a shortcut, but this op takes none"),
    (edit(RESIZE, layout="NCHW"), 'layout is "NCHW"'),
]

# ONNX Runtime refuses these itself, from the signatures that the library declares.
BAD_SIGNATURES = {
    "an input from a later revision": edit(CONV, {40: ones(8)}),
    "a prologue on a Gemm": edit(GEMM, {8: ones(6)}),
    "narrow X, wide W": edit(CONV, {0: X.astype(HALF)}),
    "wide X in a narrow Gemm": edit(GEMM, {1: ones(8, 6, dtype=HALF)}),
    "narrow bias": edit(CONV, {2: ones(8, dtype=HALF)}),
    "narrow Z": edit(CONV, {3: ones(2, 3, 2, 8, dtype=HALF)}),
    "narrow gate": edit(CONV, {10: ones(2, 1, 1, 6, dtype=HALF)}),
    "narrow scale of a norm": edit(NORM, {1: ones(6, dtype=HALF)}),
    "no scale": replace(NORM, inputs=[X]),
    "narrow norm": edit(CONV, {14: ones(2, 2, 6, dtype=HALF)}),
    "narrow output of wide weights": edit(CONV, {23: ones(dtype=HALF)}),
    "float64": edit(POOL, {0: X.astype(np.float64)}),
    "mixed parts": edit(CONCAT, {1: X.astype(HALF)}),
    "int64 indices": edit(GATHER, {1: np.array([1, 0])}),
    "no indices": replace(GATHER, inputs=[X]),
    "int32 sizes": edit(RESIZE, {1: np.array([3, 3], np.int32)}, scales=None),
}


@pytest.mark.parametrize("case", VALID, ids=lambda case: case.op)
def test_the_node_runs_before_it_is_edited(case):
    assert (run(case)[0] >= 1).all()


@pytest.mark.parametrize(("case", "cause"), BAD_NODES, ids=[cause for _, cause in BAD_NODES])
def test_the_error_names_the_node_and_the_cause(case, cause):
    with pytest.raises(Exception, match=f'onnxfuse: {case.op} node "n0": .*{re.escape(cause)}'):
        run(case)


@pytest.mark.parametrize("name", BAD_SIGNATURES)
def test_wrong_types_and_unknown_inputs_are_refused(name):
    with pytest.raises(Exception, match=r"\bn0\b"):
        run(BAD_SIGNATURES[name])


@pytest.mark.parametrize("case", VALID, ids=lambda case: case.op)
def test_an_output_declared_narrower_than_the_kernel_writes_is_refused(case):
    model, feeds = build_model([case])
    model.graph.output[0].type.tensor_type.elem_type = onnx_type(HALF)
    with pytest.raises(Exception, match=r"\bn0\b"):
        open_session(model).run(None, feeds)


def test_a_session_works_after_a_refused_run():
    model, feeds = build_model([CONV])
    session = open_session(model)
    with pytest.raises(Exception, match="no output on spatial axis 0"):
        session.run(None, feeds | {"x0_0": ones(2, 2, 4, 6)})
    np.testing.assert_array_equal(session.run(None, feeds)[0], 54 * ones(2, 3, 2, 8), strict=True)
