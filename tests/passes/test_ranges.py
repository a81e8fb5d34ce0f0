"""Pointwise, Pool and ChannelInsert on ranges of channels, and updates in place."""

import os

import onnx
import pytest

from onnxfuse import optimize
from onnxfuse.ops.schema import Input
from onnxfuse.runtime import native
from tests.passes.test_blocks import SMALL, copies
from tests.support.block_graphs import SIZES
from tests.support.channel_graphs import Network, dual_path, random_updates
from tests.support.graphs import attributes, check, feeds, nodes, ops, run
from tests.support.races import assert_no_races

COUNT = int(os.environ.get("ONNXFUSE_RANDOM_GRAPHS", 100))
POOL = "AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"


def places(result, op):
    names = ("input_start", "input_channels", "residual_start", "output_start", "revision")
    return [tuple(map(attributes(node).get, names)) for node in nodes(result, op)]


@pytest.mark.parametrize("opset", [13, 22])
def test_a_pool_and_a_sum_read_and_write_ranges(opset):
    n = Network()
    a, b, c = n.split(n.conv("x", 32), 8, 8, 16)
    result = check(
        n.model(n.conv(n.concat(n.op(POOL, c), n.op("Add", b, a)), 8), opset=opset), SIZES
    )
    assert copies(result) == {}
    assert places(result, "Pool") == [(16, 16, None, 0, 2)]
    assert places(result, "Pointwise") == [(8, 8, 0, 16, 2)]


def test_a_slice_of_one_channel_is_not_a_range_of_z():
    n = Network()
    a, b = n.split(n.conv("x", 9), 8, 1)
    result = check(n.model(n.conv(n.op("Mul", a, b), 8, 3)), SIZES)
    assert places(result, "Pointwise")[0][2] is None


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_a_dual_path_stage_copies_only_its_new_channels(sliced, precision):
    model = dual_path(sliced)
    result = check(model, SIZES, precision=precision)
    assert copies(result) == {"ChannelInsert": 4}
    assert [place[3] for place in places(result, "Pointwise")] == [0, 0, 0]
    with native.trace() as launches:
        run(result.model, feeds(model, SIZES), optimized=True, library=True)
    assert [launch.op for launch in launches if "copy" in launch.kernel] == ["ChannelInsert"] * 4


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("late", ["sum", "joined"])
def test_a_sum_that_is_read_after_its_update_is_not_overwritten(sliced, late):
    assert sum(copies(check(dual_path(sliced, late), SIZES)).values()) > 4


def test_an_update_that_reads_other_channels_than_it_writes_gets_new_memory():
    n = Network()
    a, b, c = n.split(n.conv("x", 24), 8, 8, 8)
    joined = n.concat(n.op("Tanh", b), n.op("Tanh", a), c)
    assert copies(check(n.model(n.conv(joined, 8)), SIZES)) == {"ChannelInsert": 1}


def test_a_pool_does_not_overwrite_its_own_input():
    n = Network()
    a, b = n.split(n.conv("x", 16), 8, 8)
    result = check(n.model(n.conv(n.concat(n.op(POOL, a), b), 8)), SIZES)
    assert copies(result) == {"ChannelInsert": 1}


def test_a_reader_that_leads_to_the_writer_only_by_its_shape_is_not_overwritten():
    n = Network()
    a, b = n.split(n.conv("x", 16), 8, 8)
    late = n.conv(b, 8, 3)
    resized = n.op("Resize", n.conv("x", 8, 1, 2), '""', '""', n.op("Shape", late))
    joined = n.concat(a, n.conv(resized, 8, 3))
    assert copies(check(n.model(n.conv(joined, 8), n.conv(late, 4)), SIZES)) == {"ChannelInsert": 1}


def test_a_value_that_its_update_broadcasts_gets_memory_of_its_own():
    n = Network()
    olds = [n.conv(n.op("GlobalAveragePool", n.conv("x", 8)), 8) for _ in range(2)]
    means = n.conv(n.concat(*olds), 16)
    maps = n.split(n.op("Mul", n.conv("x", 16, 3), means), 8, 8)
    news = [n.op("Add", *pair) for pair in zip(maps, olds, strict=True)]
    result = check(n.model(n.conv(n.concat(*news), 8)), SIZES)
    assert copies(result) == {}
    assert result.report.blocks["Concat written in place"] == 2


def test_the_check_for_races_sees_a_late_reader():
    result = optimize(dual_path())
    assert_no_races(result.model)
    update = nodes(result, "Pointwise")[-1]
    late = onnx.helper.make_node("Abs", [update.input[Input.DESTINATION]], ["late"], "late")
    result.model.graph.node.append(late)
    with pytest.raises(AssertionError, match="'late'] may read"):
        assert_no_races(result.model)


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_updates_keep_their_result(seed):
    assert "Conv" not in ops(check(random_updates(seed), SMALL))
