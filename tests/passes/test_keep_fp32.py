"""Whatever node `keep_fp32` names, the tensors that it makes and reads are not narrowed."""

import glob

import numpy as np
import onnx
import pytest

from onnxfuse.errors import InputError
from onnxfuse.pipeline import optimize
from tests.support.graphs import (
    assert_close,
    batch_norm,
    build,
    computed_type,
    feeds,
    nodes,
    rounding_each_result,
    run,
)

# `up` takes a tensor past float16's range, and `down` brings it back. Both fit float16 themselves.
WEIGHTS = {
    "w": (8, 4, 1, 1),
    "v": (8, 8, 1, 1),
    "up": np.eye(8).reshape(8, 8, 1, 1) * 2000 + 1000,
    "down": np.eye(8).reshape(8, 8, 1, 1) / 4096,
    "flat": [0, 8, -1, 5],
    "halves": [4, 4],
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "zero": 0.0,
    **batch_norm(8),
}
IF = (
    "m = ReduceMax<keepdims=0>(x) f = Greater(m, zero) {name} s = If<"
    "then_branch = one () => (p) {{ i = Conv(a, up) p = Conv(i, down) }},"
    "else_branch = two () => (q) {{ q = Neg(a) }}>(f)"
)
FUNCTION = """<domain: "local", opset_import: ["": 18]>
    Loud (a, up, down) => (s) { i = Conv(a, up) j = Relu(i) s = Conv(j, down) }"""
# Each makes s from a, by way of large tensors, and comes with the names to keep.
CASES = {
    "convs": ("i = Conv(a, up) s = Conv(i, down)", "i s"),
    "chain": (
        "i = Conv(a, up) j = BatchNormalization(i, gamma, beta, mean, var) k = Relu(j)"
        " s = Conv(k, down)",
        "i j k s",
    ),
    "no-op": ("i = Conv(a, up) j = Identity(i) k = Dropout(j) s = Conv(k, down)", "i j k s"),
    "source of a no-op": ("i = Conv(a, up) j = Identity(i) s = Conv(j, down)", "j s"),
    "moves": (
        "i = Conv(a, up) j = Transpose<perm=[0,1,3,2]>(i) k = Reshape(j, flat) l = Pad(k, pads)"
        " s = Conv(l, down)",
        "i j k l s",
    ),
    "joins": (
        "i = Conv(a, up) j, k = Split<axis=1>(i, halves) l = Concat<axis=1>(k, j)"
        " n = MaxPool<kernel_shape=[2,2]>(l) s = Conv(n, down)",
        "i j l n s",
    ),
    "leaves the region": ("i = Conv(a, up) j = Abs(i) k = Sqrt(j) s = Softmax(k)", "i j k s"),
    "norm": ("i = Conv(a, up) s = InstanceNormalization(i, gamma, beta)", "i s"),
    "inside a branch": (IF.format(name=""), "i p"),
    "whole If": (IF.format(name=""), "s"),
    "named If": (IF.format(name="[choice]"), "choice"),
    "call's output": ("s = local.Loud(a, up, down)", "s"),
    "call's name": ('["loud[0]"] s = local.Loud(a, up, down)', "loud[0]"),
}


def loud(body, half):
    dtype, name = (np.float16, "float16") if half else (np.float32, "float")
    used = {k: v.astype(dtype) if hasattr(v, "astype") else v for k, v in WEIGHTS.items()}
    text = f"c = Conv(x, w) a = Relu(c) {body} y = Conv(s, v)"
    ends = (f"{name}[2,4,5,7] x", f"{name}[?,?,?,?] y")
    return build(text, *ends, functions=FUNCTION * ("local." in body), dtype=dtype, **used)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_kept_nodes_carry_values_that_float16_cannot(case, half):
    body, names = CASES[case]
    model, exact = loud(body, half), loud(body, half=False)
    x = (feeds(exact)["x"] * 16).astype(np.float16)
    inputs = {"x": x if half else x.astype(np.float32)}

    def converted(*kept):
        result = optimize(model, precision="fp16", keep_fp32=kept)
        onnx.checker.check_model(result.model, full_check=True)
        return result, run(rounding_each_result(result.model), inputs, library=True)[0]

    assert not np.isfinite(converted()[1]).all()
    result, actual = converted(*map(glob.escape, names.split()))
    assert_close([actual.astype(np.float32)], run(exact, {"x": x.astype(np.float32)}), 2**-6)
    last = nodes(result, "FusedConv")[-1 if "If" not in body else 0]
    assert computed_type(result.model, last) == onnx.TensorProto.FLOAT16


def test_a_kept_cast_of_a_float16_model_does_not_round():
    body = "c = Conv(x, w) e = Exp(c) h = Cast<to=10>(e) l = Log(h) y = Cast<to=1>(l)"
    model = build(body, w=np.ones((8, 4, 1, 1), np.float32))
    fused = optimize(model, precision="fp16", keep_fp32=["h", "l"]).model
    (y,) = run(rounding_each_result(fused), {"x": np.full((2, 4, 5, 7), 4, np.float32)})
    np.testing.assert_allclose(y, 16, rtol=1e-3)


def test_a_pattern_must_match_in_a_model_with_functions():
    with pytest.raises(InputError, match="'absent' matches no node"):
        optimize(loud(CASES["call's name"][0], False), precision="fp16", keep_fp32=["absent"])
