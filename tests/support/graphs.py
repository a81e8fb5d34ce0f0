"""Small seeded models from ONNX text, and the parity assertion that the optimizer's tests share."""

from collections import Counter

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from onnxfuse.files.protos import all_graphs, all_nodes
from onnxfuse.pipeline import optimize
from onnxfuse.runtime.library import get_library_path
from tests.support.links import attributes as attributes
from tests.support.links import link_nodes
from tests.support.races import assert_no_races

# Unequal sizes, so that a wrong axis shows.
X = "float[2,4,5,7] x"
Y = "float[?,?,?,?] y"


def build(body, inputs=X, outputs=Y, opset=18, functions="", dtype=np.float32, **weights):
    """Parse a graph body. A weight is a tuple (the shape of seeded values), a number or a list.

    Floats get `dtype`, and ints become int64. An array is kept as it is.
    """
    local = ', "local": 1' if functions else ""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}{local}]>'
        f"g ({inputs}) => ({outputs}) {{ {body} }} {functions}"
    )
    random = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            fan_in = np.prod(value[1:]) if len(value) > 1 and value[0] > 1 else 1
            value = (random.normal(size=value) / np.sqrt(fan_in)).astype(dtype)
        elif not isinstance(value, np.ndarray):
            value = np.array(value)
            value = value.astype(dtype) if value.dtype.kind == "f" else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def batch_norm(channels):
    """Weights for `BatchNormalization(x, gamma, beta, mean, var)`."""
    vector = (channels,)
    variance = np.linspace(0.5, 2, channels).tolist()
    return {"gamma": vector, "beta": vector, "mean": vector, "var": variance}


def feeds(model, sizes=None, seed=0):
    """Seeded inputs. `sizes` gives the symbolic dimensions by name."""
    random = np.random.default_rng(seed)
    stored = {tensor.name for tensor in model.graph.initializer}
    values = {}
    for value in model.graph.input:
        if value.name not in stored:
            declared = value.type.tensor_type
            shape = [dim.dim_value or sizes[dim.dim_param] for dim in declared.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
            values[value.name] = np.asarray(random.normal(scale=2, size=shape)).astype(dtype)
    return values


def run(model, inputs, optimized=False, library=False):
    """Run a model or a path on the CPU provider, by default with its own graph rewrites off.

    With `library`, our ops run on its CPU kernels, not as their function bodies.
    """
    options = onnxruntime.SessionOptions()
    if library:
        options.register_custom_ops_library(get_library_path())
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # Without this, a CPU that lacks VNNI saturates the sums of ONNX Runtime's 8-bit kernels.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, inputs)


def rounding_each_result(model):
    """A copy in which the CPU provider rounds each float16 result, as a GPU does.

    It would otherwise run neighbouring ops in float32 and drop the Casts between them.
    """
    model = onnx.ModelProto.FromString(model.SerializeToString())
    (opset,) = (entry.version for entry in model.opset_import if not entry.domain)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "first_axis"))
    axes, attrs = (["first_axis"], {}) if opset >= 13 else ([], {"axes": [0]})
    for graph in reversed(list(all_graphs(model))):
        listed = []
        for node in graph.node:
            listed.append(node)
            for index, name in enumerate(() if node.domain else node.output):
                node.output[index] = f"{name}/made"
                steps = (("Unsqueeze", "/made", "/lifted"), ("Squeeze", "/lifted", ""))
                listed += [
                    onnx.helper.make_node(op, [name + before, *axes], [name + after], **attrs)
                    for op, before, after in steps
                ]
        listed = [onnx.NodeProto.FromString(node.SerializeToString()) for node in listed]
        graph.ClearField("node")
        graph.node.extend(listed)
    return model


def element_types(model):
    """The type of each tensor that a node makes, by name, in all graphs."""
    inferred = onnx.shape_inference.infer_shapes(model)
    values = (v for graph in all_graphs(inferred) for v in (*graph.value_info, *graph.output))
    return {value.name: value.type.tensor_type.elem_type for value in values}


def computed_type(model, node):
    """The type that a node computes in. A conv may store float32 whatever its weights are."""
    if node.op_type.startswith("FusedConv"):
        tensors = (tensor for graph in all_graphs(model) for tensor in graph.initializer)
        return next(tensor.data_type for tensor in tensors if tensor.name == node.input[1])
    return element_types(model)[node.output[0]]


def assert_close(actual, expected, tolerance):
    """Each element is within `tolerance` of its tensor's largest finite magnitude."""
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = got.astype(np.float64), want.astype(np.float64)
        peak = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * peak)


# Some tens of roundings at each type's precision.
TOLERANCE = {"keep": 1e-5, "fp32": 1e-5, "tf32": 1e-5, "fp16": 2**-7, "bf16": 2**-4}
# Whether ONNX Runtime's rewrites are on, and whether it has the library.
USUAL_MODES = ((False, False), (True, True))
ALL_MODES = (*USUAL_MODES, (True, False), (False, True))


def check(model, sizes=None, inputs=None, tolerance=None, modes=USUAL_MODES, **options):
    """Optimize, assert that the result is valid and equal to the original, and return it."""
    before = model.SerializeToString()
    result = optimize(model, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result.model, full_check=True)
    assert_no_races(result.model)
    inputs = feeds(model, sizes) if inputs is None else inputs
    tolerance = tolerance or TOLERANCE[result.report.precision]
    expected = run(model, inputs)
    for mode in modes:
        assert_close(run(result.model, inputs, *mode), expected, tolerance)
    return result


def layers(model):
    """Its nodes, with each chain's links in the chain's place."""
    return [link for node in all_nodes(model, functions=False) for link in link_nodes(node)]


def ops(result):
    return Counter(node.op_type for node in layers(result.model))


def nodes(result, op):
    return [node for node in layers(result.model) if node.op_type == op]


def initializer(model, name):
    (tensor,) = (t for t in model.graph.initializer if t.name == name)
    return onnx.numpy_helper.to_array(tensor)


def transposes_between_convs(model):
    """The names of the main graph's Transposes that have a conv both before and after them."""

    def reached(order, reads, writes):
        tensors, found = set(), set()
        for node in order:
            if node.op_type == "Shape":
                continue
            if "Conv" in node.op_type or tensors.intersection(reads(node)):
                tensors.update(filter(None, writes(node)))
                found.update(node.output[:1] if node.op_type == "Transpose" else ())
        return found

    after = reached(model.graph.node, lambda n: n.input, lambda n: n.output)
    before = reached(reversed(model.graph.node), lambda n: n.output, lambda n: n.input)
    return after & before
