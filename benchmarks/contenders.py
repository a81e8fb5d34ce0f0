"""Each way to run a case, as a function that returns when the GPU has finished."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import torch

import onnxfuse
from benchmarks.networks import Case, torch_network
from onnxfuse.passes.target import chain_kernels

Run = Callable[[], object]

ORT_SETTINGS: dict[str, dict[str, int]] = {
    "ort_default": {},
    "ort_nchw": {"enable_cuda_graph": 1},
    "ort_nhwc": {"enable_cuda_graph": 1, "prefer_nhwc": 1},
    "ort_nhwc_fused": {"enable_cuda_graph": 1, "prefer_nhwc": 1, "fuse_conv_bias": 1},
}


def input_of(model: onnx.ModelProto, case: Case) -> dict[str, Any]:
    declared = model.graph.input[0]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
    return {declared.name: np.random.default_rng(0).standard_normal(case.shape).astype(dtype)}


def without_chains() -> AbstractContextManager[Any]:
    """In here, the optimizer forms every block but the chains."""
    return mock.patch.object(chain_kernels, "takes", return_value=False)


def bound_session(
    model: onnx.ModelProto, feeds: dict[str, Any], settings: dict[str, int], library: bool = True
) -> Run:
    """ONNX Runtime with the input and the outputs bound on the GPU."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if model.functions and library:
        options.register_custom_ops_library(onnxfuse.get_library_path())
    providers = [("CUDAExecutionProvider", settings)]
    session = ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("ONNX Runtime could not start its CUDA provider")
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    run_options = ort.RunOptions()
    run_options.add_run_config_entry("gpu_graph_id", "1")

    def run() -> object:
        session.run_with_iobinding(binding, run_options)
        return values  # the binding does not keep them alive

    run()
    return run


def replayed(model: onnx.ModelProto, feeds: dict[str, Any]) -> Run:
    return bound_session(model, feeds, {"enable_cuda_graph": 1})


def compiled(case: Case, quiet_gpu: AbstractContextManager[Any]) -> Run:
    """torch.compile with freezing and channels-last, replayed as a CUDA graph."""
    from torch._inductor import config

    config.freezing = True
    config.compile_threads = 1
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_grad_enabled(False)
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = layouts.get(len(case.shape), torch.contiguous_format)
    network = torch_network(case).cuda().to(memory_format=layout)
    x = torch.randn(case.shape, dtype=next(network.parameters()).dtype, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        network(x[:1].expand(2, *x.shape[1:]))  # loads the libraries, which needs no quiet
    with quiet_gpu:  # cuDNN times its algorithms here, and remembers the winners
        network(x.contiguous(memory_format=layout))
        torch.cuda.synchronize()
    torch.cuda.empty_cache()
    function = torch.compile(lambda x: network(x.contiguous(memory_format=layout)))
    for _ in range(3):
        function(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function(x)

    def run() -> object:
        graph.replay()
        torch.cuda.synchronize()
        return function, x, output

    return run
