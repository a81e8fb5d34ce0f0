"""The list of layers, and the measuring of them with a stand-in for the GPU."""

import os

import pytest

from benchmarks.costs import draw, layers, times
from onnxfuse.errors import OnnxfuseError

DEVICE = {"name": "A card", "family": "sm90"}


def workload(name, *problems):
    return layers.Workload(name, {layers.Layer(problem): 1 for problem in problems})


def timer(problem):
    if problem == "fails":
        raise OnnxfuseError("an illegal access")
    if problem == "crashes":
        os._exit(1)
    return {"kernel": float(len(problem))}


def test_the_committed_list_is_the_one_that_is_drawn():
    assert layers.read([layers.PATH]) == list(draw.workloads())


def test_each_architecture_is_measured_before_any_is_measured_further():
    workloads = [workload(f"first {n}", f"first{n}") for n in range(3)] + [
        workload("second 0", "x")
    ]
    assert times.in_measuring_order(workloads)[-1] == "first2"


def test_a_failed_layer_is_left_out_and_the_others_are_kept(tmp_path, capfd):
    path = tmp_path / "times.xz"
    times.measure([workload("net", "a", "fails", "bb", "crashes")], path, DEVICE, timer=timer)
    assert times.read(path) == times.Times(DEVICE, {"a": {"kernel": 1}, "bb": {"kernel": 2}})
    assert "left out fails: an illegal access" in capfd.readouterr().err


def test_a_stopped_run_goes_on_where_it_was_but_only_on_the_same_card(tmp_path):
    path, workloads = tmp_path / "times.xz", [workload("net", "a")]
    times.measure(workloads, path, DEVICE, seconds=0, timer=timer)
    assert times.read(path).microseconds == {}
    times.measure(workloads, path, DEVICE, timer=timer)
    times.measure(workloads, path, DEVICE, timer=None)
    assert list(times.read(path).microseconds) == ["a"]
    with pytest.raises(OnnxfuseError, match="holds times of A card as sm90, not of Another"):
        times.measure(workloads, path, DEVICE | {"name": "Another"})


def test_a_layer_is_timed_again_if_a_new_kernel_leads(tmp_path):
    path, workloads = tmp_path / "times.xz", [workload("net", "a", "bb")]
    times.measure(workloads, path, DEVICE, timer=timer)
    leaders = {"a": {"kernel"}, "bb": {"kernel", "b"}}
    times.measure(workloads, path, DEVICE, timer=dict.fromkeys, leaders=leaders.get)
    assert times.read(path).microseconds == {"a": {"kernel": 1}, "bb": {"b": None}}
