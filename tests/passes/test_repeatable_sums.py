"""No sum of a region runs over the leading axes, where the CUDA provider would use atomics."""

import onnx
import pytest

from tests.support.graphs import build, check, initializer, ops, run
from tests.support.sums import SUMS, session_with_rewrites, summed_conv


@pytest.mark.parametrize("sizes", ["n,4,h,v", "{n},4,{side},{side}"])
@pytest.mark.parametrize("name", SUMS)
def test_sum_is_not_over_the_leading_axes_after_the_runtime_has_rewritten_it(name, sizes, tmp_path):
    model, inputs = summed_conv(name, sizes=sizes)
    fused = check(model, inputs=inputs).model
    session_with_rewrites(fused, "cpu", saved=tmp_path / "rewritten.onnx")
    rewritten = onnx.load(tmp_path / "rewritten.onnx")
    kinds = {node.op_type for node in rewritten.graph.node}
    sums = [node for node in rewritten.graph.node if node.op_type.startswith("Reduce")]
    assert len(sums) == ("GlobalPool" not in kinds)
    for node in sums:
        rewritten.graph.output.add(name=node.input[0])
        shape = run(rewritten, inputs, library=True)[-1].shape
        axes = initializer(rewritten, node.input[1]) % len(shape)
        is_summed = [axis in axes for axis, size in enumerate(shape) if size > 1]
        assert is_summed != sorted(is_summed, reverse=True)


@pytest.mark.parametrize(("op", "axes"), [("Sum", [2, 3]), ("Mean", [1]), ("Max", [0, 2, 3])])
def test_other_reductions_stay_channels_last(op, axes):
    body = f"c = Conv(x, w) r = Reduce{op}(c, axes) m = Mul(c, r) y = Conv(m, w)"
    counts = ops(check(build(body, w=(4, 4, 1, 1), axes=axes)))
    assert (counts["Transpose"], counts["Flatten"]) == (0, 0)
