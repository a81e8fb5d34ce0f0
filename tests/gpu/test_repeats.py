"""A run that only repeats its launches gives what a run that works them out gives."""

import numpy as np
import onnxruntime as ort
import pytest

import onnxfuse
from tests.compatibility.saved import MODELS, label
from tests.gpu.serving import (
    CUDA,
    assert_identical,
    image,
    open_session,
    run_on_our_kernels,
    seeded_model,
)

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore:running without a CUDA graph")
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("path", [path for path in MODELS if path.stem == "fp16"], ids=label)
def test_every_op_repeats_with_new_values(path, cuda_graph):
    session = onnxfuse.InferenceSession(path, providers=[CUDA], cuda_graph=cuda_graph)
    with np.load(path.with_name("inputs.npz")) as saved:
        inputs = dict(saved)
    feeds = [
        {n: x * x.dtype.type(scale) if x.dtype.kind == "f" else x for n, x in inputs.items()}
        for scale in (1, 0.5, -1, 0.25, 0.75)
    ]
    results = [session.run(None, feed) for feed in feeds]
    # A traced run is never a repeat.
    session = onnxfuse.InferenceSession(path, providers=[CUDA])
    for feed, result in zip(feeds, results, strict=True):
        assert_identical(result, run_on_our_kernels(session, feed))


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "yolo", "unet"])
def test_another_shape_of_as_many_bytes_is_no_repeat(fused_sample, name):
    session = open_session(fused_sample(name, "fp16"))
    shapes = [(1, 32, 64), (1, 64, 32), (2, 32, 32)] * 4
    feeds = [{"image": image(*shape, seed=seed)} for seed, shape in enumerate(shapes)]
    results = [session.run(None, feed) for feed in feeds]
    for feed, result in zip(feeds, results, strict=True):
        assert_identical(result, run_on_our_kernels(session, feed))


def test_each_bound_input_and_output_is_the_one_that_is_used(fused_sample):
    session = open_session(fused_sample("resnet", "fp16"))
    inputs = [ort.OrtValue.ortvalue_from_numpy(image(seed=seed), "cuda") for seed in range(2)]
    outputs = [ort.OrtValue.ortvalue_from_shape_and_type([1, 10], np.float32, "cuda") for _ in "ab"]
    expected = [run_on_our_kernels(session, {"image": image(seed=seed)}) for seed in range(2)]
    binding = session.io_binding()
    for source, target in [(0, 0), (0, 0), (0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]:
        binding.bind_ortvalue_input("image", inputs[source])
        binding.bind_ortvalue_output("logits", outputs[target])
        session.run_with_iobinding(binding)
        assert_identical([outputs[target].numpy()], expected[source])


def test_sizes_that_the_host_reads_may_change():
    original = seeded_model(
        """g (float[1, 3, 8, 8] image, int64[2] size) => (float[1, 8, ?, ?] y) {
            c = Conv (image, w)
            lead = Constant <value_ints = [1, 8]> ()
            sizes = Concat <axis = 0> (lead, size)
            r = Resize <mode = "linear"> (c, "", "", sizes)
            y = Conv (r, v)
        }""",
        w=(8, 3, 1, 1),
        v=(8, 8, 1, 1),
    )
    result = onnxfuse.optimize(original)
    assert result.report.ops["SpatialResize"] == 1
    session = open_session(result.model)
    for size in [(12, 20), (12, 20), (12, 20), (20, 12)]:
        feed = {"image": image(1, 8, 8), "size": np.array(size)}
        assert_identical(session.run(None, feed), run_on_our_kernels(session, feed))
