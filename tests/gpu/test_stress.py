"""The library as a server uses it: many threads, many shapes, and things going wrong."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.runtime import cuda, native
from tests.gpu.serving import (
    assert_identical,
    image,
    open_session,
    run_on_our_kernels,
    seeded_model,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:running without a CUDA graph")]
needs_the_gpu_alone = pytest.mark.skipif(
    "PYTEST_XDIST_WORKER" in os.environ, reason="reads the whole GPU's memory; run it without xdist"
)

MIB = 1 << 20
SHAPES = [(1, 64, 64), (4, 96, 48), (2, 128, 160)]


def in_threads(count, work):
    barrier = threading.Barrier(count, timeout=60)

    def start(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, range(count)))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("name", ["resnet", "mobilenet"])
def test_eight_threads_on_one_session_match_one_thread(fused_sample, name, cuda_graph):
    model = fused_sample(name, "fp16")
    feeds = [{"image": image(*SHAPES[seed % 3], seed=seed)} for seed in range(9)]
    alone = open_session(model)
    expected = [run_on_our_kernels(alone, feed) for feed in feeds]
    session = open_session(model, cuda_graph=cuda_graph)

    def work(thread):
        for step in range(thread, thread + 60):
            assert_identical(session.run(None, feeds[step % 9]), expected[step % 9])

    in_threads(8, work)
    assert session.graph_count == 3 * cuda_graph
    assert (session.lane_count > 3) == cuda_graph


def test_several_sessions_at_once_match_one_at_a_time(fused_sample):
    cases = [("resnet", "fp16"), ("resnet", "tf32"), ("yolo", "fp16"), ("unet", "fp16")]
    models = [fused_sample(*case) for case in cases]
    feed = {"image": image(4, 96, 128)}
    expected = [run_on_our_kernels(open_session(model), feed) for model in models]
    sessions = {}

    def work(index):
        sessions[index] = open_session(models[index], cuda_graph=index % 2 == 0)
        for _ in range(50):
            assert_identical(sessions[index].run(None, feed), expected[index])

    in_threads(len(models), work)
    assert [sessions[index].graph_count for index in range(4)] == [1, 0, 1, 0]


@needs_the_gpu_alone
def test_memory_is_flat_over_ten_thousand_runs_of_two_hundred_shapes(fused_sample):
    session = open_session(fused_sample("resnet", "fp16"), cuda_graph=True, max_graphs=2)
    feeds = [{"image": image(1, h, w)} for h in range(32, 72, 2) for w in range(32, 72, 4)]
    assert len(feeds) == 200
    expected = [run_on_our_kernels(session, feed) for feed in feeds]

    def sweep(times):
        for _ in range(times):
            results = [session.run(None, feed) for feed in feeds]
        gc.collect()
        return results, resident_bytes(), cuda.used_memory_bytes()

    _, host_before, gpu_before = sweep(3)
    results, host_after, gpu_after = sweep(50)
    for result, wanted in zip(results, expected, strict=True):
        assert_identical(result, wanted)
    assert gpu_after - gpu_before <= 2 * MIB
    assert host_after - host_before <= 4 * MIB


def test_kernels_run_on_the_users_own_stream(fused_sample):
    torch = pytest.importorskip("torch")
    model, x = fused_sample("resnet", "fp16"), image(4)
    expected = run_on_our_kernels(open_session(model), {"image": x})
    stream = torch.cuda.Stream()
    settings = {"has_user_compute_stream": "1", "user_compute_stream": str(stream.cuda_stream)}
    session = open_session(model, settings)
    source = torch.from_numpy(x).cuda()
    bound, logits = torch.zeros_like(source), torch.zeros(4, 10, device="cuda")
    torch.cuda.synchronize()
    binding = session.io_binding()
    binding.bind_input("image", "cuda", 0, np.float32, list(x.shape), bound.data_ptr())
    binding.bind_output("logits", "cuda", 0, np.float32, [4, 10], logits.data_ptr())
    for _ in range(2):
        session.run_with_iobinding(binding)

    no_wait = ort.RunOptions()
    no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
    with torch.cuda.stream(stream), native.trace() as launches:
        # A kernel on any other stream would run during this delay, and read zeros.
        torch.cuda._sleep(200_000_000)
        bound.copy_(source)
        session.run_with_iobinding(binding, no_wait)
        result = logits.cpu().numpy()
    assert {launch.provider for launch in launches} == {"cuda"}
    assert_identical([result], expected)


def test_kernels_run_between_onnx_runtimes_with_memory_reuse():
    steps = "".join(
        f"""c{i} = Conv <pads = [1, 1, 1, 1]> (x{i}, w)
            r{i} = Add (c{i}, x{i})
            s{i} = Sin (r{i})
            x{i + 1} = LogSoftmax <axis = 3> (s{i})
        """
        for i in range(5)
    )
    original = seeded_model(
        f"g (float[n, 64, h, w_] x0) => (float[n, 64, h, w_] x5) {{ {steps} }}", w=(64, 64, 3, 3)
    )
    model = onnxfuse.optimize(original).model
    feed = {"x0": np.random.default_rng(0).standard_normal((4, 64, 40, 56), np.float32)}
    result = onnxfuse.verify(original, model, inputs=feed, device="cuda")
    assert result.passed, str(result)

    separate = ort.SessionOptions()
    separate.enable_mem_reuse = separate.enable_mem_pattern = False
    expected = run_on_our_kernels(open_session(model, sess_options=separate), feed)
    session = open_session(model)
    assert session.get_session_options().enable_mem_reuse
    for _ in range(30):
        assert_identical(session.run(None, feed), expected)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_session_works_after_its_memory_limit_is_hit(fused_sample, cuda_graph):
    limit = {"gpu_mem_limit": 128 * MIB}
    session = open_session(fused_sample("resnet", "tf32"), limit, cuda_graph=cuda_graph)
    expected = run_on_our_kernels(session, {"image": image()})
    # The input fits, and the first fused node's output does not.
    with pytest.raises(Exception, match=r"(?i)memory|allocat"):
        session.run(None, {"image": np.zeros((16, 3, 512, 512), np.float32)})
    assert_identical(session.run(None, {"image": image()}), expected)


def test_a_session_works_after_the_gpu_refuses_an_allocation():
    original = seeded_model(
        """g (float[1, 3, 1, 1] pixel, int64[4] size) => (float[?, 16, ?, ?] y) {
            x = Expand (pixel, size)
            c = Conv (x, w)
            y = Relu (c)
        }""",
        w=(16, 3, 1, 1),
    )
    session = open_session(onnxfuse.optimize(original).model)
    small = {"pixel": image(1, 1, 1), "size": np.array([2, 3, 8, 8])}
    expected = run_on_our_kernels(session, small)
    with pytest.raises(Exception, match=r"(?i)memory|allocat"):
        session.run(None, {**small, "size": np.array([1 << 14, 3, 1 << 12, 1 << 12])})
    assert_identical(run_on_our_kernels(session, small), expected)


@needs_the_gpu_alone
def test_destroyed_sessions_give_their_memory_back(fused_sample):
    model, feed = fused_sample("resnet", "fp16"), {"image": image(8, 128, 128)}
    expected = run_on_our_kernels(open_session(model), feed)
    used = []
    for _ in range(10):
        session = open_session(model, cuda_graph=True)
        for _ in range(2):
            assert_identical(session.run(None, feed), expected)
        del session
        gc.collect()
        used.append(cuda.used_memory_bytes())
    assert used[-1] - used[1] <= 4 * MIB, [size // MIB for size in used]


def test_the_process_exits_cleanly_with_sessions_alive(fused_sample, tmp_path):
    onnx.save(fused_sample("yolo", "fp16"), tmp_path / "model.onnx")
    script = """
import sys, numpy, onnxfuse
alive = []
for index in range(8):
    session = onnxfuse.InferenceSession(
        sys.argv[1], providers=["CUDAExecutionProvider"], cuda_graph=index % 2 == 0
    )
    for _ in range(2):
        session.run(None, {"image": numpy.ones((1, 3, 32, 32), numpy.float32)})
    if index < 2:
        alive.append(session)
print([session.graph_count for session in alive])
"""
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "[1, 0]\n"), done.stderr
    assert "CUDA failure" not in done.stderr
