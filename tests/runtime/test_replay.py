"""The graph cache's bookkeeping, with host memory standing in for the GPU's.

tests/gpu/test_session.py covers the real capture.
"""

import ctypes
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxfuse.runtime import cuda, lane, native, pinned, recording, replay

MODEL = onnx.parser.parse_model(
    """<ir_version: 8, opset_import: ["": 17]>
    g (float[n, m] x) => (float[n, m] negated, float[m, n] flipped) {
        negated = Neg (x)
        flipped = Transpose (x)
    }"""
).SerializeToString()


def open_session():
    return ort.InferenceSession(MODEL, providers=["CPUExecutionProvider"])


def record(target):
    recording.record_on_own_session(target, open_session(), None)


def launch(graph):
    graph()


def feed(rows, start=0):
    return {"x": np.arange(start, start + 3 * rows, dtype=np.float32).reshape(rows, 3)}


@pytest.fixture
def live_graphs(monkeypatch):
    graphs, handles, memory = {}, itertools.count(1), {}

    def capture(_stream, enqueue):
        graphs[handle := next(handles)] = enqueue
        return handle

    def allocate(size):
        block = ctypes.create_string_buffer(size)
        memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def submit(_device, _stream, graph, transfers, inputs, _count):
        for each in transfers[:inputs]:
            ctypes.memmove(each.device, each.caller, each.bytes)
        if graph.value:
            launch(graphs[graph.value])
        for each in transfers[inputs:]:
            ctypes.memmove(each.caller, each.device, each.bytes)

    for name, stand_in in {
        "allocate": allocate,
        "free": memory.pop,
        "allocate_pinned": allocate,
        "free_pinned": memory.pop,
        "free_memory_share": lambda: 1.0,
        "set_device": lambda device: None,
        "create_stream": lambda: next(handles),
        "capture": capture,
        "destroy_graph": graphs.pop,
    }.items():
        monkeypatch.setattr(cuda, name, stand_in)
    monkeypatch.setattr(native, "entry_point", lambda name: submit)
    monkeypatch.setattr(lane, "DEVICE", "cpu")
    monkeypatch.setattr(lane, "_idle_streams", {})
    monkeypatch.setattr(recording, "_require_device_tensors", lambda session: None)
    yield graphs
    gc.collect()
    assert memory == {}


def test_the_first_shapes_get_graphs_and_give_them_back(live_graphs):
    cache = replay.GraphCache(record, 0, limit=2)
    for rows in (1, 1, 0, 2, 3):
        cache.learn(feed(rows))
    served = [cache.replay(["negated"], feed(rows), False) is not None for rows in range(4)]
    assert served == [False, True, True, False]
    assert cache.replay(["unknown"], feed(1), False) is None
    assert cache.replay(["negated"], {"x": np.zeros((1, 3))}, False) is None
    assert len(live_graphs) == 2
    del cache
    assert live_graphs == {}


@pytest.mark.parametrize("on_gpu", [False, True])
def test_threads_get_their_own_results_which_stay_as_returned(live_graphs, on_gpu):
    cache = replay.GraphCache(record, 0, limit=1)

    def run(start):
        cache.learn(feed(2))
        strided = {"x": np.asfortranarray(feed(2, start)["x"])}
        return cache.replay(["flipped", "negated"], strided, on_gpu)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, range(200)))
    assert len(live_graphs) == 1
    for start, result in enumerate(results):
        flipped, negated = (y.numpy() if on_gpu else y for y in result)
        np.testing.assert_array_equal(flipped, feed(2, start)["x"].T, strict=True)
        np.testing.assert_array_equal(negated, -feed(2, start)["x"], strict=True)


def crowd(cache, monkeypatch, callers, meeting):
    """Calls from several threads, of which `meeting` must be inside a replay at once."""
    inside, most, met = set(), [], threading.Event()

    def meet(graph):
        assert graph not in inside, "two calls share a lane"
        inside.add(graph)
        most.append(len(inside))
        if len(inside) == meeting:
            met.set()
        met.wait(0.01)
        graph()
        inside.remove(graph)

    def work(thread):
        for step in range(500):
            inputs = feed(2, 1000 * thread + step)
            [negated] = cache.replay(["negated"], inputs, False)
            np.testing.assert_array_equal(negated, -inputs["x"])
            if step > 20 and met.is_set():
                return

    monkeypatch.setitem(globals(), "launch", meet)
    cache.learn(feed(2))
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(work, range(callers)))
    return max(most)


@pytest.mark.parametrize(("callers", "lanes"), [(1, 1), (2, 2), (8, 3)])
def test_calls_overlap_up_to_the_bound(live_graphs, monkeypatch, callers, lanes):
    cache = replay.GraphCache(record, 0, limit=1, max_lanes=3)
    assert crowd(cache, monkeypatch, callers, lanes) == lanes
    assert (len(cache), cache.lane_count, len(live_graphs)) == (1, lanes, lanes)


@pytest.mark.parametrize("cause", ["memory", "failure"])
def test_calls_take_turns_if_no_further_lane_can_be_had(live_graphs, monkeypatch, cause):
    tries = [record] * (1 if cause == "failure" else 9)
    monkeypatch.setattr(cuda, "free_memory_share", lambda: 0.1 if cause == "memory" else 1)
    cache = replay.GraphCache(lambda target: tries.pop()(target), 0, limit=1, max_lanes=3)
    assert crowd(cache, monkeypatch, 4, 1) == cache.lane_count == 1


def test_pinned_memory_lives_as_long_as_its_views(live_graphs, monkeypatch):
    free, freed = cuda.free_pinned, []
    monkeypatch.setattr(cuda, "free_pinned", lambda address: freed.append(free(address)))
    view = pinned.allocate((4, 3), np.float32)[:2]
    gc.collect()
    assert freed == []
    del view
    assert len(freed) == 1


@pytest.mark.parametrize(("error", "tries"), [(RuntimeError, 3), (replay.NotCapturableError, 1)])
def test_failed_captures_end_in_one_warning(live_graphs, error, tries):
    attempts = []

    def refuse(target):
        attempts.append(target.stream)
        raise error("the reason")

    cache = replay.GraphCache(refuse, 0, limit=2)
    with pytest.warns(RuntimeWarning, match="without a CUDA graph: the reason") as caught:
        for _ in range(6):
            cache.learn(feed(1))
    assert (len(attempts), len(caught), len(cache)) == (tries, 1, 0)


def test_a_tensor_read_on_the_host_prevents_capture():
    with pytest.raises(replay.NotCapturableError, match="'x' is not a tensor on the GPU"):
        recording._require_device_tensors(open_session())
