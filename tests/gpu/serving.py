"""What the session and stress tests share."""

import numpy as np
import onnx

import onnxfuse
from onnxfuse.runtime import native

CUDA = "CUDAExecutionProvider"


def image(batch=1, height=64, width=64, seed=0):
    return np.random.default_rng(seed).standard_normal((batch, 3, height, width), np.float32)


def open_session(model, provider_options=None, **settings):
    providers = [(CUDA, provider_options or {})]
    return onnxfuse.InferenceSession(model.SerializeToString(), providers=providers, **settings)


def run_on_our_kernels(session, feeds):
    """Runs the model, and proves that the library's CUDA kernels did the work."""
    with native.trace() as launches:
        results = session.run(None, feeds)
    assert {launch.provider for launch in launches} == {"cuda"}, launches
    assert all(launch.kernel for launch in launches)
    return results


def assert_identical(actual, expected):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_array_equal(found, wanted, strict=True)


def seeded_model(text, **weight_shapes):
    """A model from ONNX text, with seeded weights of the given shapes."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
    random = np.random.default_rng(0)
    for name, shape in weight_shapes.items():
        values = random.normal(0, 1 / np.sqrt(np.prod(shape[1:])), shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model
