"""Runs hand-made nodes through the native library, on either provider."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import onnxfuse
from onnxfuse.ops.schema import SPECS, WEIGHTED_OPS, Input
from onnxfuse.runtime import native
from tests.support.norms import is_same_norm

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}

# Each tensor lies between two margins of this byte, which is NaN in every floating-point type.
POISON, MARGIN = 0xFF, 256


@dataclass
class Case:
    """One node. An absent input is None, and so is an attribute that is to be left out."""

    op: str
    inputs: list[np.ndarray | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    # Before rounding to the output's type.
    expected: list[np.ndarray] = field(default_factory=list)
    # The result needs no rounding that float32 arithmetic could tip either way.
    exact: bool = False
    # The inputs that are initializers.
    constant: tuple[int, ...] = ()
    gpu_kernel: str | None = None
    # None for any number.
    launches: int | None = 1
    # The tensor that the last output is a norm of.
    normed: np.ndarray | None = None

    @property
    def dtype(self):
        return self.inputs[1 if self.op.startswith("Fused") else 0].dtype

    @property
    def output_types(self):
        like = (
            self.inputs[Input.OUTPUT_LIKE : Input.OUTPUT_LIKE + 1]
            if self.op in WEIGHTED_OPS
            else []
        )
        types = [like[0].dtype if like and like[0] is not None else self.dtype] * max(
            len(self.expected), 1
        )
        return types if self.normed is None else [*types[:-1], np.dtype(np.float32)]

    def __repr__(self):
        shapes = [None if value is None else value.shape for value in self.inputs]
        return f"{self.op}({shapes}, {self.attributes})"


def by_name(op, **inputs):
    """A node's list of inputs."""
    positions = {SPECS[op].inputs.index(name): x for name, x in inputs.items() if x is not None}
    return [positions.get(index) for index in range(max(positions) + 1)]


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def build_model(cases):
    """One model with a node for each case, and its feeds. Node `i` is named `n{i}`."""
    nodes, outputs, constants, feeds = [], [], {}, {}
    for index, case in enumerate(cases):
        names = ["" if x is None else f"x{index}_{i}" for i, x in enumerate(case.inputs)]
        for i, name in enumerate(names):
            if name:
                (constants if i in case.constant else feeds)[name] = case.inputs[i]
        results = [f"y{index}_{i}" for i in range(max(len(case.expected), 1))]
        attributes = {"revision": 1, **case.attributes}
        nodes.append(
            helper.make_node(
                case.op, names, results, f"n{index}", domain="ai.onnxfuse", **attributes
            )
        )
        for name, dtype in zip(results, case.output_types, strict=True):
            outputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), None))
    graph = helper.make_graph(
        nodes,
        "cases",
        [helper.make_tensor_value_info(n, onnx_type(x.dtype), None) for n, x in feeds.items()],
        outputs,
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("ai.onnxfuse", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def open_session(model: onnx.ModelProto | bytes, device="cpu", library=True):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(onnxfuse.get_library_path())
    data = model if isinstance(model, bytes) else model.SerializeToString()
    # cuDNN's search may pick an FFT for a body's convolution, which is not exact.
    settings = {"cudnn_conv_algo_search": "DEFAULT"} if device == "cuda" else {}
    providers = [(PROVIDERS[device], settings)]
    return ort.InferenceSession(data, options, providers, enable_fallback=False)


class GuardedTensor:
    """A tensor in the provider's memory, between margins that show a stray read or write."""

    def __init__(self, values, device, offset):
        self.dtype, self.shape, self.device = values.dtype, values.shape, device
        self.start = MARGIN + offset * values.itemsize
        self.end = self.start + values.nbytes
        self.host = np.full(self.end + MARGIN, POISON, np.uint8)
        self.host[self.start : self.end] = np.frombuffer(values.tobytes(), np.uint8)
        self.memory = ort.OrtValue.ortvalue_from_numpy(self.host, device, 0)

    def bind(self, method, name):
        address = self.memory.data_ptr() + self.start
        method(name, self.device, 0, onnx_type(self.dtype), self.shape, address)

    def read(self):
        data = self.memory.numpy()
        assert (data[: self.start] == POISON).all() and (data[self.end :] == POISON).all()
        return np.frombuffer(data[self.start : self.end].tobytes(), self.dtype).reshape(self.shape)


def run_cases(cases, device, offset=0, session=None):
    """Each case's outputs and launches. Tensors start `offset` elements past an aligned address.

    A `session` takes the place of the cases' own model, and must have its inputs and outputs.
    """
    model, feeds = build_model(cases)
    session = session or open_session(model, device)
    binding = session.io_binding()
    inputs = {
        name: GuardedTensor(x, "cpu" if x.dtype == np.int64 else device, offset)
        for name, x in feeds.items()
    }
    for name, tensor in inputs.items():
        tensor.bind(binding.bind_input, name)
    outputs = [
        [
            GuardedTensor(np.full(y.shape, np.nan, dtype), device, offset)
            for y, dtype in zip(case.expected, case.output_types, strict=False)
        ]
        for case in cases
    ]
    for index, tensors in enumerate(outputs):
        for i, tensor in enumerate(tensors):
            tensor.bind(binding.bind_output, f"y{index}_{i}")
    binding.synchronize_inputs()
    with native.trace() as launches:
        session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return [
        ([tensor.read() for tensor in tensors], [x for x in launches if x.node == f"n{index}"])
        for index, tensors in enumerate(outputs)
    ]


def assert_matches(case, actual, expected):
    """Allows one rounding to the output's type, on top of 16 float32 roundings of values near 1."""
    actual = actual.astype(np.float64)
    if case.normed is not None and expected is case.expected[-1]:
        assert actual.size == 0 or is_same_norm(actual, expected, case.normed), case
        return
    if case.exact:
        rounded = expected.astype(case.dtype).astype(np.float64)
        np.testing.assert_array_equal(actual, rounded, err_msg=repr(case), strict=True)
        return
    arithmetic = 16 * np.finfo(np.float32).eps / 2
    relative = float(ml_dtypes.finfo(case.dtype).eps) / 2 + arithmetic
    expected = expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, relative, arithmetic, err_msg=repr(case))


def check_cases(cases, device, offset=0, session=None):
    """Checks every case's values, and returns its launches."""
    results = run_cases(cases, device, offset, session)
    assert results
    failures = []
    for case, (outputs, launches) in zip(cases, results, strict=True):
        ran = [(launch.op, launch.provider) for launch in launches]
        assert ran == [(case.op, device)] * (case.launches or max(len(ran), 1)), (case, launches)
        try:
            for actual, expected in zip(outputs, case.expected, strict=True):
                assert_matches(case, actual, expected)
        except AssertionError as error:
            failures.append(f"{[launch.kernel for launch in launches]}{error}")
    assert not failures, "\n\n".join([f"{len(failures)} of {len(cases)} failed", *failures[:8]])
    return [launches for _, launches in results]
