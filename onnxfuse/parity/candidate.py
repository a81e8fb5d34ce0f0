"""Runs the model under test."""

from collections.abc import Sequence

import onnx

from onnxfuse.harness.inputs import Array, Feeds
from onnxfuse.harness.runner import Runner
from onnxfuse.parity import probes
from onnxfuse.parity.reference import flatten
from onnxfuse.runtime import native


def run_candidate(
    model: onnx.ModelProto,
    feeds: Feeds,
    device: str,
    precision: str,
    inner_tensors: Sequence[str] = (),
) -> tuple[dict[str, Array], list[native.Launch]]:
    """Returns the graph's outputs and `inner_tensors` by name, and what the library launched."""
    names = [value.name for value in model.graph.output]
    # ONNX Runtime cannot hand bfloat16 to NumPy.
    cast = {
        value.name
        for value in model.graph.output
        if value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
    }
    if precision == "bf16":
        cast.update(inner_tensors)
    model = probes.with_outputs(model, (name for name in inner_tensors if name not in cast))
    model = probes.with_outputs(model, sorted(cast), as_float=True)
    fetched = {
        name + probes.FLOAT_SUFFIX if name in cast else name: name
        for name in (*names, *inner_tensors)
    }
    runner = Runner(model, device, tf32=precision != "fp32")
    launches: list[native.Launch] = []
    if device == "cuda":
        with native.trace() as launches:
            results = runner.run(feeds, list(fetched))
    else:
        results = runner.run(feeds, list(fetched))
    return flatten({fetched[name]: value for name, value in results.items()}), launches
