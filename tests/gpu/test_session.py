"""`InferenceSession` on the GPU: graph replay and DLPack give exactly what a plain run gives."""

import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.runtime import native
from tests.gpu.serving import (
    CUDA,
    assert_identical,
    image,
    open_session,
    run_on_our_kernels,
    seeded_model,
)

# A capture that fails only warns, and the warning says why.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:running without a CUDA graph")]


@pytest.fixture(scope="module")
def model(fused_sample):
    return fused_sample("yolo", "fp16")


@pytest.fixture(scope="module")
def expected(model):
    plain = open_session(model)
    return lambda x: run_on_our_kernels(plain, {"image": x})


def test_default_session_matches_plain_onnx_runtime_with_the_library(model, expected):
    session = onnxfuse.InferenceSession(model.SerializeToString())
    assert session.get_providers()[0] == CUDA
    for each in (session, plain_session(model, {})):
        assert_identical(run_on_our_kernels(each, {"image": image()}), expected(image()))


def test_options_can_be_shared_between_sessions(model, expected):
    options = ort.SessionOptions()
    for _ in range(2):
        session = open_session(model, sess_options=options)
        assert_identical(run_on_our_kernels(session, {"image": image()}), expected(image()))


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "yolo", "unet"])
def test_replay_reads_new_inputs_and_keeps_old_results(fused_sample, name):
    model = fused_sample(name, "fp16")
    plain, session = open_session(model), open_session(model, cuda_graph=True)
    feeds = [{"image": image(2, seed=seed)} for seed in range(4)]
    results = [session.run(None, feeds[0])]
    assert session.graph_count == 1
    assert name == "unet" or "_weights" not in vars(session._graphs._record._sessions)
    with native.trace() as launches:
        results += [session.run(None, feed) for feed in feeds[1:]]
    assert launches == [], "these runs were not replays"
    for feed, result in zip(feeds, results, strict=True):
        assert_identical(result, run_on_our_kernels(plain, feed))


def test_graphs_are_bounded_and_survive_other_shapes(model, expected):
    session = open_session(model, cuda_graph=True, max_graphs=2)
    for seed in range(3):
        for shape in [(1, 32, 48), (3, 64, 32), (8, 96, 96), (2, 16, 16)]:
            x = image(*shape, seed=seed)
            assert_identical(session.run(None, {"image": x}), expected(x))
    assert session.graph_count == 2


def test_replay_takes_strided_arrays_and_named_outputs(model, expected):
    session = open_session(model, cuda_graph=True)
    session.run(None, {"image": image()})
    x = image(seed=1).transpose(0, 1, 3, 2)
    assert_identical(session.run(["coarse"], {"image": x}), expected(x.copy())[1:])
    with pytest.raises(Exception, match="nonsense"):
        session.run(["nonsense"], {"image": x})
    with pytest.raises(Exception, match="data type"):
        session.run(None, {"image": x.astype(np.float64)})
    assert session.graph_count == 1


def test_one_graph_serves_every_thread(model, expected):
    session = open_session(model, cuda_graph=True)
    with ThreadPoolExecutor(1) as short_lived:
        short_lived.submit(session.run, None, {"image": image()}).result()
    with native.trace() as launches:
        result = session.run(None, {"image": image(seed=1)})
    assert (launches, session.graph_count) == ([], 1)
    assert_identical(result, expected(image(seed=1)))


def test_replay_of_onnx_runtime_ops_that_stage_data_on_the_host():
    original = seeded_model(
        """g (float[n, 3, h, w] image) => (float[n, 16, ?, w] y) {
            a = Conv <pads = [1, 1, 1, 1]> (image, w1)
            b = Conv <strides = [2, 1]> (image, w2)
            joined = Concat <axis = 2> (a, b, a)
            y = Softmax <axis = 1> (joined)
        }""",
        w1=(16, 3, 3, 3),
        w2=(16, 3, 1, 1),
    )
    model = onnxfuse.optimize(original).model
    plain, session = open_session(model), open_session(model, cuda_graph=True)
    for seed in range(3):
        for height in (8, 20):
            feed = {"image": image(2, height, 12, seed)}
            assert_identical(session.run(None, feed), run_on_our_kernels(plain, feed))
    assert session.graph_count == 2


def test_a_model_that_cannot_be_captured_warns_and_still_runs():
    original = seeded_model(
        """g (float[1, 3, 8, 8] image) => (int64[4, ?] y) {
            a = Conv (image, w)
            b = Relu (a)
            y = NonZero (b)
        }""",
        w=(8, 3, 1, 1),
    )
    model = onnxfuse.optimize(original).model
    plain, session = open_session(model), open_session(model, cuda_graph=True)
    feeds = [{"image": image(1, 8, 8, seed)} for seed in range(4)]
    with pytest.warns(RuntimeWarning, match="running without a CUDA graph"):
        results = [session.run(None, feed) for feed in feeds]
    assert session.graph_count == 0
    for feed, result in zip(feeds, results, strict=True):
        assert_identical(result, run_on_our_kernels(plain, feed))


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_torch_tensors_stay_on_the_gpu(model, expected, cuda_graph):
    torch = pytest.importorskip("torch")
    session = open_session(model, cuda_graph=cuda_graph)
    sources = [torch.from_numpy(image(seed=seed)).cuda() for seed in range(3)]
    torch.cuda.synchronize()
    results = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for source in sources:
            x = torch.zeros_like(source)
            # The input is still unwritten when `run` is called.
            torch.cuda._sleep(20_000_000)
            x.copy_(source)
            results.append([torch.from_dlpack(y) for y in session.run(None, {"image": x})])
    assert session.graph_count == int(cuda_graph)
    with pytest.raises(onnxfuse.InputError, match="contiguous"):
        session.run(None, {"image": sources[0].transpose(2, 3)})
    del session
    gc.collect()
    for seed, result in enumerate(results):
        assert all(y.is_cuda for y in result)
        assert_identical([y.cpu().numpy() for y in result], expected(image(seed=seed)))


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_cupy_arrays_stay_on_the_gpu(model, expected, cuda_graph):
    cupy = pytest.importorskip("cupy")
    session = open_session(model, cuda_graph=cuda_graph)
    results = [session.run(None, {"image": cupy.asarray(image(seed=seed))}) for seed in range(3)]
    assert session.graph_count == int(cuda_graph)
    for seed, result in enumerate(results):
        assert [y.device_name() for y in result] == ["cuda", "cuda"]
        assert_identical([cupy.from_dlpack(y).get() for y in result], expected(image(seed=seed)))


# Keeps a stream busy for some tens of milliseconds.
SPIN = """extern "C" __global__ void spin() {
    const long long start = clock64();
    while (clock64() - start < 100000000) {}
}"""


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_managed_memory_is_read_after_its_stream_has_written_it(model, expected, cuda_graph):
    cupy = pytest.importorskip("cupy")
    session, spin = open_session(model, cuda_graph=cuda_graph), cupy.RawKernel(SPIN, "spin")
    stream = cupy.cuda.Stream(non_blocking=True)
    # The first round compiles kernels and records the graph, either of which may wait by itself.
    for seed in range(3):
        values = image(1, 32, 32, seed)
        source = cupy.asarray(values)
        x = cupy.ndarray(values.shape, values.dtype, cupy.cuda.malloc_managed(values.nbytes))
        x.fill(0)
        cupy.cuda.Device().synchronize()
        assert x.__dlpack_device__()[0] == 13, "CuPy does not report this as managed memory"
        with stream:
            spin((1,), (1,), ())
            cupy.positive(source, out=x)
            result = session.run(None, {"image": x})
        assert_identical(result, expected(values))
    assert session.graph_count == int(cuda_graph)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_pinned_memory_is_read_after_the_copy_into_it(model, expected, cuda_graph):
    torch = pytest.importorskip("torch")
    session, stream = open_session(model, cuda_graph=cuda_graph), torch.cuda.Stream()
    for seed in range(3):
        source = torch.from_numpy(image(seed=seed)).cuda()
        x = torch.zeros(source.shape).pin_memory()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            x.copy_(source, non_blocking=True)
            result = session.run(None, {"image": x})
        assert_identical(result, expected(image(seed=seed)))
    assert session.graph_count == int(cuda_graph)


def plain_session(model, provider_options):
    options = ort.SessionOptions()
    options.register_custom_ops_library(onnxfuse.get_library_path())
    return ort.InferenceSession(model.SerializeToString(), options, [(CUDA, provider_options)])


def traced(session, feed):
    """The one result, and the problem and kernel of each convolution."""
    with native.trace() as launches:
        [result] = session.run(None, feed)
    assert {launch.provider for launch in launches} == {"cuda"}, launches
    return result, sorted((launch.problem, launch.kernel) for launch in launches if launch.problem)


OPENERS = {
    "ours": open_session,
    "graph": lambda model, options: open_session(model, options, cuda_graph=True),
    "plain": plain_session,
}


@pytest.mark.parametrize("opener", OPENERS)
def test_use_tf32_0_gives_float32_products(opener):
    original = seeded_model(
        """g (float[4, 3, 64, 64] image) => (float[4, 64, 32, 32] y) {
            stem = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, w1)
            a = Relu (stem)
            dense = Conv <pads = [1, 1, 1, 1]> (a, w2)
            b = Relu (dense)
            wide = Conv (b, w3)
            c = Relu (wide)
            d = Conv <pads = [1, 1, 1, 1], group = 128> (c, w4)
            y = Conv (d, w5)
        }""",
        w1=(32, 3, 3, 3),
        w2=(32, 32, 3, 3),
        w3=(128, 32, 1, 1),
        w4=(128, 1, 3, 3),
        w5=(64, 128, 1, 1),
    )
    model, feed = onnxfuse.optimize(original).model, {"image": image(4)}
    on_cpu = ort.InferenceSession(original.SerializeToString(), providers=["CPUExecutionProvider"])
    [reference] = on_cpu.run(None, feed)

    def error(result):
        return np.linalg.norm(result - reference) / np.linalg.norm(reference)

    # Both are open at once: the setting belongs to a session, not to the process.
    exact, default = OPENERS[opener](model, {"use_tf32": 0}), OPENERS[opener](model, {})
    result, launches = traced(exact, feed)
    assert launches
    assert [kernel for _, kernel in launches if not kernel or "tf32" in kernel] == []
    assert [problem for problem, _ in launches if "tf32=0" not in problem.split()] == []
    # TF32 rounds each operand by up to 2**-11, and float32 by 2**-24.
    assert error(result) < 2**-16
    rounded, launches = traced(default, feed)
    assert any("tf32" in kernel for _, kernel in launches)
    assert 2**-16 < error(rounded) < 2**-7

    with native.trace() as again:
        assert_identical(exact.run(None, feed), [result])
    assert (again == []) == (opener == "graph"), "only the session with a graph replays"


def test_bench_times_the_gpu_and_writes_its_page(tmp_path):
    # One conv, since cuDNN takes seconds to compile each for `fuse_conv_bias`.
    original = seeded_model(
        """g (float[4, 16, 32, 48] x) => (float[4, 32, 32, 48] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, w)
            y = Relu (a)
        }""",
        w=(32, 16, 3, 3),
    )
    paths = [tmp_path / "original.onnx", tmp_path / "fused.onnx"]
    onnx.save(original, paths[0])
    onnxfuse.optimize(original, precision="fp16").save(paths[1])
    options = ["--device", "cuda", "--seconds", ".02", "--json", "--report", tmp_path / "page.html"]
    command = [sys.executable, "-m", "onnxfuse", "bench", *paths, *options, "--threads", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert result["parity"]["kernels"]
    assert [entry["cuda_graph"] for entry in result["contenders"]] == [False, True] * 2, result
    assert all(entry["with_copies_ms"] > 0 for entry in result["contenders"])
    assert [(p["model"], p["threads"]) for p in result["sweep"]] == [("original", 2), ("fused", 2)]
    assert len(result["layers"]) == sum(result["parity"]["kernels"].values())
    page = (tmp_path / "page.html").read_text()
    for layer in result["layers"]:
        assert layer["microseconds"] > 0
        assert layer["floor_microseconds"] > 0
        assert layer["kernel"] in page
