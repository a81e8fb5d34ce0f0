"""A pixel shuffle is the store of the conv before it, and an unshuffle the next conv's window."""

import itertools

import pytest

import onnxfuse
from tests.support.around_graphs import (
    CHANNELS,
    FLOOR,
    SIZES,
    model,
    shuffled,
    spelled_shuffle,
    unshuffled,
    window,
)
from tests.support.graphs import ALL_MODES, attributes, batch_norm, check, feeds, nodes, ops

OPEN = pytest.mark.parametrize("is_open", [False, True])
MODES = pytest.mark.parametrize("mode", ["DCR", "CRD"])
WIDE = window(4 * CHANNELS, CHANNELS, 2)
NARROW = window(CHANNELS, 4 * CHANNELS, 2)


@OPEN
@pytest.mark.parametrize("channels_major", [False, True])
@pytest.mark.parametrize("factors", [(3,), (2, 2), (1, 3), (2, 1, 3)])
def test_a_spelled_shuffle_is_a_store(factors, channels_major, is_open):
    result = check(shuffled(factors, is_open, "y = Same(s, w)", channels_major), SIZES)
    assert ops(result) == {"FusedConv": 2}
    assert attributes(nodes(result, "FusedConv")[0])["shuffle"] == list(factors)


@MODES
@pytest.mark.parametrize(
    ("after", "pattern"),
    [
        ("y = PRelu(s, each)", "Conv+PRelu+Shuffle"),
        ("g = Sigmoid(s) y = Mul(s, g)", "Conv+Silu+Shuffle"),
        (
            "n = BatchNormalization(s, gamma, beta, mean, var) t = Tanh(n) y = Mul(t, each)",
            "Conv+BatchNorm+Tanh+Scale+Shuffle",
        ),
    ],
)
def test_what_follows_a_shuffle_joins_the_epilogue(after, pattern, mode):
    body = f'c = Same(x, wide) s = DepthToSpace<blocksize=2, mode="{mode}">(c) {after}'
    graph = model(body, is_open=True, wide=WIDE, each=(CHANNELS, 1, 1), **batch_norm(CHANNELS))
    result = check(graph, SIZES, modes=ALL_MODES)
    assert (result.report.fusions, ops(result)) == ({pattern: 1}, {"FusedConv": 1})


def test_a_residual_after_a_shuffle_is_a_pass_of_its_own():
    after = "r = Relu(s) other = Same(r, w) a = Add(other, r) y = Same(a, w)"
    assert "Conv+Relu+Shuffle" in check(shuffled((2, 2), after=after)).report.fusions


def test_torchscripts_spellings_at_open_sizes():
    body = """c = Same(x, wide) u = Unsqueeze(c, front) r = Reshape(u, split)
        t = Transpose<perm=[0,1,4,2,5,3]>(r) h = Reshape(t, rows) v = Reshape(h, columns)
        s = Squeeze(v, ones) d = Same(s, w)
        u2 = Unsqueeze(d, third) h2 = Reshape(u2, split_rows) v2 = Reshape(h2, split_columns)
        t2 = Transpose<perm=[0,1,3,5,2,4]>(v2) m = Reshape(t2, merged) p = Squeeze(m, front)
        y = Same(p, narrow)"""
    values = {"front": [2, 3], "split": [0, -1, 2, 2, 0, 0], "rows": [0, 0, -1, 1, 0, 0]}
    values |= {"columns": [0, 0, 0, 0, -1, 1], "ones": [3, 5], "third": [3]}
    values |= {"split_rows": [0, 0, -1, 2, 0], "split_columns": [0, 0, 0, 0, -1, 2]}
    graph = model(
        body, is_open=True, wide=WIDE, narrow=NARROW, merged=[0, -1, 1, 1, 0, 0], **values
    )
    assert ops(check(graph, SIZES)) == {"FusedConv": 3}


@pytest.mark.parametrize("perm", list(itertools.permutations(range(1, 6)))[::7])
def test_any_other_permutation_keeps_its_meaning(perm):
    body = f"""c = Same(x, wide) r = Reshape(c, split) t = Transpose<perm={[0, *perm]}>(r)
        s = Reshape(t, merged) y = Same(s, w)"""
    check(model(body, wide=WIDE, split=[2, 8, 2, 2, 4, 6], merged=[2, 8, 8, 12]))


@OPEN
@pytest.mark.parametrize("channels_major", [False, True])
@pytest.mark.parametrize("factors", [(2,), (2, 2), (2, 1, 2)])
def test_a_shuffle_with_no_conv_before_it_is_one_transpose(factors, channels_major, is_open):
    axes, channels = len(factors), 2 if len(factors) > 1 else 4
    text, constants = spelled_shuffle("p", "s", factors, channels, True, channels_major)
    pool = f"MaxPool<kernel_shape={[2] * axes}>"
    body = f"c = Same(x, w) p = {pool}(c) {text} y = Same(s, last)"
    result = check(model(body, axes, is_open, last=window(4, channels, axes), **constants), SIZES)
    # Along one axis, the shuffle is only a reshape.
    assert ["no convolution makes" in t.reason for t in result.report.transposes] == [True] * (
        axes > 1
    )


@pytest.mark.parametrize(
    ("before", "mode", "reason"),
    [
        ("c = Conv<group=2>(x, grouped)", "DCR", None),
        ("c = Conv<group=2>(x, grouped)", "CRD", "fix its filters"),
        ("d = Same(x, w) c = Add(d, x)", "DCR", None),
        ("d = Same(x, w) c = Add(d, x)", "CRD", "fix its filters"),
        ("c = ConvTranspose(x, w)", "CRD", None),
    ],
)
def test_filters_move_only_where_nothing_fixes_them(before, mode, reason):
    body = f'{before} s = DepthToSpace<blocksize=2, mode="{mode}">(c) y = Conv(s, last)'
    result = check(model(body, grouped=(8, 4, 1, 1), last=(4, 2, 1, 1)))
    reasons = [left.reason for left in result.report.transposes if "shuffle" in left.reason]
    assert [reason in text for text in reasons] == [True] * bool(reason)


def test_a_last_shuffle_meets_an_outer_tensor_in_the_models_layout():
    after = f"base = Resize<{FLOOR}>(x, , k) y = Add(s, base)"
    result = check(shuffled((2, 2), after=after, k=[1.0, 1.0, 2.0, 2.0]))
    assert result.report.transposes == []


def test_the_layers_of_a_shuffled_conv_can_be_compared():
    graph = shuffled((2, 2), after="r = PRelu(s, each) y = Same(r, w)", each=(CHANNELS, 1, 1))
    fused = onnxfuse.optimize(graph, precision="fp16").model
    result = onnxfuse.verify(graph, fused, inputs=feeds(graph), device="cpu", layers=True)
    assert (result.passed, result.layers.first_divergence) == (True, None)
    assert result.layers.compared == 2


@OPEN
@pytest.mark.parametrize("channels_major", [False, True])
@pytest.mark.parametrize("factors", [(2,), (2, 3), (2, 1, 2)])
def test_a_spelled_unshuffle_widens_the_window(factors, channels_major, is_open):
    result = check(unshuffled(factors, is_open, channels_major=channels_major), SIZES)
    assert result.report.fusions == {"Conv": 1, "Unshuffle+Conv": 1}
    assert ops(result) == {"FusedConv": 2}


@pytest.mark.parametrize("attrs", ["strides=[2,1], pads=[1,0,2,1]", 'auto_pad="SAME_LOWER"'])
def test_space_to_depth_widens_the_window(attrs):
    body = f"s = SpaceToDepth<blocksize=2>(x) y = Conv<{attrs}>(s, narrow)"
    assert ops(check(model(body, is_open=True, narrow=NARROW), SIZES)) == {"FusedConv": 1}


@OPEN
@pytest.mark.parametrize("channels_major", [False, True])
@pytest.mark.parametrize(
    "after",
    ["r = Relu(s) y = Same(r, narrow)", "y = Conv<dilations=[2,2], pads=[2,2,2,2]>(s, narrow)"],
)
def test_any_other_unshuffle_is_one_transpose(after, channels_major, is_open):
    (left,) = check(unshuffled((2, 2), is_open, after, channels_major), SIZES).report.transposes
    assert "it does the unshuffle" in left.reason


@OPEN
@pytest.mark.parametrize(("last", "folds"), [("11", True), ("00", False)])
def test_focus_is_an_unshuffle_if_it_has_every_phase(last, folds, is_open):
    phases, body = ["00", "10", "01", last], ""
    for index, (row, column) in enumerate(phases):
        body += f"r{index} = Slice(x, at{row}, end, rows, step) "
        body += f"p{index} = Slice(r{index}, at{column}, end, columns, step) "
    body += "s = Concat<axis=1>(p0, p1, p2, p3) y = Same(s, narrow)"
    values = {"at0": [0], "at1": [1], "end": [2**63 - 1], "step": [2], "rows": [2], "columns": [3]}
    result = check(model(body, is_open=is_open, narrow=NARROW, **values), SIZES)
    assert (ops(result) == {"FusedConv": 1}) == folds


@pytest.mark.parametrize("pins_batch", [True, False])
def test_dynamos_unshuffle_needs_its_batch_to_stay(pins_batch):
    """With a batch of -1, an odd size would otherwise make more samples."""
    last = "rest = Shape<start=1>(m) all = Concat<axis=0>(batch, rest) s = Reshape(m, all)"
    body = f"""batch = Shape<end=1>(x) sizes = Shape<start=2>(x) half = Div(sizes, two)
        h = Gather(half, at0) v = Gather(half, at1)
        split = Concat<axis=0>(any, eight, h, two, v, two)
        r = Reshape(x, split) t = Transpose<perm=[0,1,3,5,2,4]>(r)
        merged = Concat<axis=0>(any, packed, h, v) m = Reshape(t, merged)
        {last if pins_batch else "s = Identity(m)"} y = Same(s, narrow)"""
    values = {"two": [2], "any": [-1], "eight": [8], "packed": [32], "at0": [0], "at1": [1]}
    graph = model(body, is_open=True, narrow=NARROW, **values)
    result = check(graph, SIZES | {"a": 4 if pins_batch else 3})
    assert (ops(result) == {"FusedConv": 1}) == pins_batch
