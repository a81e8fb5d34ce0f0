"""Sums that channels-last would move to the leading axes."""

import onnxruntime as ort

from onnxfuse.runtime.library import get_library_path
from tests.native.harness import PROVIDERS
from tests.support.graphs import build, feeds

# The text after `c = Conv(x, w)`, its axes, the result's rank, and the batch.
SUMS = {
    "mean_over_batch_and_space": ("y = ReduceMean(c, axes)", [0, 2, 3], 4, 4),
    "sum_over_space_at_batch_1": ("y = ReduceSum<keepdims=0>(c, axes)", [2, 3], 2, 1),
    "squares_over_batch_and_rows": ("y = ReduceSumSquare<keepdims=0>(c, axes)", [0, 2], 2, 4),
    "mean_over_rows_at_batch_1": ("y = ReduceMean(c, axes)", [2], 4, 1),
    "log_of_a_sum": ("e = Exp(c) y = ReduceLogSum(e, axes)", [0, -1, -2], 4, 4),
    "past_the_region": (
        "a = Abs(c) b = Neg(a) s = ReduceSum(b, axes) y = Transpose<perm=[0,2,3,1]>(s)",
        [0, 2, 3],
        4,
        4,
    ),
    "mean_of_a_transposed_map": (
        "t = Transpose<perm=[0,2,3,1]>(c) y = ReduceMean<keepdims=0>(t, axes)",
        [1, 2],
        2,
        1,
    ),
}


def summed_conv(name, side=6, sizes="n,4,h,v"):
    """The model, with open sizes unless `sizes` has {n} and {side} in their place, and inputs."""
    text, axes, rank, batch = SUMS[name]
    declared = f"float[{sizes.format(n=batch, side=side)}] x"
    output = f"float[{','.join('?' * rank)}] y"
    model = build(f"c = Conv(x, w) {text}", declared, output, w=(8, 4, 1, 1), axes=axes)
    return model, feeds(model, {"n": batch, "h": side, "v": side})


def session_with_rewrites(model, device, library=True, saved=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if library:
        options.register_custom_ops_library(get_library_path())
    if saved:  # Later levels only add rewrites for one provider.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(saved)
    data = model.SerializeToString()
    return ort.InferenceSession(data, options, [PROVIDERS[device]], enable_fallback=False)
