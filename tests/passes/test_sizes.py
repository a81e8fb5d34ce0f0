"""Models on whose sizes ONNX and the kernels differ, and empty tensors, keep their results."""

import numpy as np
import onnx
import pytest

from onnxfuse.pipeline import optimize
from tests.support.graphs import assert_close, build, check, feeds, ops, run

W = (4, 4, 1, 1)
DISPUTED = {
    "scale": ("t = Resize(c, , k)", 18, [1.0, 1.0, 0.9, 0.7], [9, 7]),
    "same_and_output_padding": (
        't = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2], output_padding=[1,1]>(c, k)',
        18,
        (4, 4, 3, 3),
        [20, 20],
    ),
    "short_output_shape": (
        "t = ConvTranspose<output_shape=[11,9]>(c, k)",
        18,
        (4, 4, 3, 3),
        [11, 9],
    ),
    "dilated_same": (
        't = MaxPool<auto_pad="SAME_LOWER", kernel_shape=[3,2], dilations=[2,2]>(c)',
        18,
        0,
        [8, 9],
    ),
    "window_in_the_padding": (
        "t = MaxPool<kernel_shape=[2,2], strides=[3,2], pads=[0,0,1,1], ceil_mode=1>(c)",
        18,
        0,
        [4, 5],
    ),
}


@pytest.mark.parametrize("name", DISPUTED)
def test_disputed_size_is_neither_used_nor_declared(name):
    text, opset, k, sizes = DISPUTED[name]
    body = (
        f"c = Conv(x, w) {text} y = Conv(t, w) r = Reshape(y, rows) z = Transpose<perm=[0,2,1]>(r)"
    )
    outputs = "float[?,?,?,?] y, float[?,?,?] z"
    model = build(body, "float[n,4,h,v] x", outputs, opset, w=W, k=k, rows=[0, 4, -1])
    fused = optimize(model, shapes={"x": (2, 4, 10, 10)}).model
    inputs = feeds(model, {"n": 2, "h": 10, "v": 10})
    expected = run(model, inputs)
    assert list(expected[0].shape[2:]) == sizes
    for output, value in zip(fused.graph.output, expected, strict=True):
        dims = zip(output.type.tensor_type.shape.dim, value.shape, strict=True)
        assert all(dim.dim_value in (0, size) for dim, size in dims)
    for rewrites in (False, True):
        for library in (False, True):
            assert_close(run(fused, inputs, rewrites, library), expected, 1e-5)


def test_disputed_size_meets_no_new_reshape():
    """ONNX Runtime merges two in a row into one, with the sizes that it has inferred."""
    body = "r = Resize(x, , k) c = Conv(r, w) t = Reshape(c, rows) y = Conv(t, single)"
    values = {"w": (1, 4, 1, 1), "single": (1, 1, 1), "k": [1.0, 1.0, 0.7, 0.7], "rows": [1, 1, -1]}
    model = build(body, "float[1,4,10,10] x", "float[?,?,?] y", **values)
    fused, inputs = optimize(model).model, feeds(model)
    assert_close(run(fused, inputs, optimized=True), run(model, inputs), 1e-5)


def test_certain_sizes_stay_static():
    body = """c = Conv(x, w) r = Resize(c, , k) s = Slice(r, one, end, two)
        p = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(s)
        y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(p, u)"""
    numbers = {"k": [1.0, 1.0, 1.1, 1 / 3], "one": [1], "end": [2**63 - 1], "two": [2]}
    model = build(body, "float[n,4,h,v] x", w=W, u=(4, 4, 2, 2), **numbers)
    result = check(model, {"n": 1, "h": 10, "v": 21}, shapes={"x": (1, 4, 10, 21)})
    declared = result.model.graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in declared] == [1, 4, 10, 6]


@pytest.mark.parametrize("opset", [10, 11, 13])
@pytest.mark.parametrize(("end", "slices"), [(3, 1), (-1, 1), (2**63 - 1, 0)])
def test_slice_of_an_open_axis_goes_only_if_it_takes_everything(opset, end, slices):
    body = "c = Conv(x, w) s = Slice(c, start, end, axis) y = Conv(s, w)"
    model = build(body, "float[2,4,h,5] x", opset=opset, w=W, start=[0], end=[end], axis=[2])
    assert ops(check(model, {"h": 7}))["Slice"] == slices


def test_declared_sizes_of_a_sequence_are_not_believed():
    body = "t = SequenceAt(all, first) s = Slice(t, start, end, axis) y = Conv(s, w)"
    model = build(body, "seq(float[1,4,3,5]) all", w=W, first=0, start=[0], end=[3], axis=[2])
    assert ops(optimize(model))["Slice"] == 1


@pytest.mark.parametrize(
    "tail", ["y = ReduceSum(c, axes)", "d = DepthToSpace<blocksize=2>(c) y = Conv(d, spread)"]
)
def test_sizes_declared_before_the_input_was_opened(tail):
    values = {"w": W, "spread": (4, 1, 1, 1), "axes": [0, 2, 3]}
    model = onnx.shape_inference.infer_shapes(build(f"n = Neg(x) c = Conv(n, w) {tail}", **values))
    opened = build("", "float[n,4,h,v] x").graph
    model.graph.input[0].CopyFrom(opened.input[0])
    model.graph.output[0].CopyFrom(opened.output[0])
    inputs = feeds(model, {"n": 3, "h": 4, "v": 6})
    assert_close(run(optimize(model).model, inputs, optimized=True), run(model, inputs), 1e-5)


AREA = "s = Shape<start=2>(c) a = ReduceProd(s)"
LAST = "y = Transpose<perm=[0,2,1]>(r)"


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, single)",
        f"c = Conv(x, w) {AREA} t = Concat<axis=0>(kept, a) r = Reshape(c, t) {LAST}",
        f"""c = Conv(x, w) {AREA} m = Div(a, three) t = Concat<axis=0>(kept, three, m)
        r = Reshape(c, t) y = Transpose<perm=[0,2,3,1]>(r)""",
        f"c = Conv(x, w) m = ReduceMax(c, two) r = Squeeze(m, two) {LAST}",
        "c = Conv(x, w) m = ReduceMax<keepdims=0>(c, two) u = Unsqueeze(m, two) y = Conv(u, w)",
        "c = Conv(x, w) p = GlobalAveragePool(c) f = Flatten(p) y = Gemm(f, dense)",
        "c = Conv(x, w) d = DepthToSpace<blocksize=2>(c) y = Conv(d, spread)",
        "c = Conv(x, w) y = ReduceSum(c, space)",
        "c = Conv(x, w) t = Transpose<perm=[2,0,3,1]>(c) y = ReduceMean(t, middle)",
        """t = Transpose<perm=[2,0,3,1]>(x) r = Neg(t)
        u = Transpose<perm=[1,3,0,2]>(r) y = Conv(u, w)""",
    ],
)
def test_empty_batch(body, precision):
    weights = {"w": W, "single": (1, 4, 1, 1), "spread": (4, 1, 1, 1), "dense": (4, 3)}
    numbers = {"kept": [0, 4], "three": [3], "middle": [1, 2], "two": [2], "space": [2, 3]}
    for declared in ("float[n,4,h,v] x", "float[n,4,3,v] x"):
        model = build(body, declared, "", **weights, **numbers)
        model.graph.output.add(name="y")
        fused = optimize(model, precision=precision).model
        for batch in (2, 0):
            inputs = feeds(model, {"n": batch, "h": 3, "v": 5})
            for rewrites, library in ((False, False), (False, True), (True, True)):
                got = run(fused, inputs, rewrites, library)
                assert_close(got, run(model, inputs), 1e-5 if precision == "keep" else 2**-7)


@pytest.mark.parametrize(
    "tail",
    ["y = ReduceMean(s, space)", "y = ReduceMax(s, space)", "r = Resize(s, , k) y = Transpose(r)"],
)
def test_axis_sliced_to_nothing(tail):
    numbers = {"start": [4], "end": [9], "axis": [2], "space": [2, 3], "k": [1.0, 1.0, 2.0, 2.0]}
    body = f"c = Conv(x, w) s = Slice(c, start, end, axis) {tail}"
    model = build(body, "float[2,4,h,5] x", w=W, **numbers)
    fused = optimize(model).model
    inputs = feeds(model, {"h": 3})
    for library in (False, True):
        np.testing.assert_array_equal(run(fused, inputs, library=library), run(model, inputs))


def test_shrinking_cubic_resize_stays_channels_first():
    body = 'c = Conv(x, w) r = Resize<mode="cubic">(c, , k) y = Transpose<perm=[0,2,3,1]>(r)'
    check(build(body, w=W, k=[1.0, 1.0, 0.5, 0.5]))


@pytest.mark.parametrize("fed", ["", ", int64[4] amounts", ", int64[2] axes"])
@pytest.mark.parametrize("tail", ["y = Conv(p, w)", "y = Neg(p)"])
def test_pad_is_written_without_axes(fed, tail):
    values = {"amounts": np.array([1, 0, 2, 3]), "axes": np.array([-1, 2])}
    given = {name: values.pop(name) for name in list(values) if name in fed}
    body = f"c = Conv(x, w) p = Pad(c, amounts, one, axes) {tail}"
    model = build(body, f"float[2,4,5,7] x{fed}", w=W, one=1.0, **values)
    result = check(model, inputs=feeds(model) | given)
    (pad,) = (node for node in result.model.graph.node if node.op_type == "Pad")
    assert len(pad.input) == 3
