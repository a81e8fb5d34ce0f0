"""Saved models are a promise. If one fails here, fix the code: never save it again."""

import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.ops import schema
from tests.compatibility.saved import MODELS, assert_gives_saved_outputs, fused_nodes, label
from tests.support.graphs import attributes


def test_the_saved_models_hold_every_op_input_and_activation():
    """A new one needs a new set of models, from tests/compatibility/write.py."""
    nodes = [node for path in MODELS for node in fused_nodes(path)]
    assert {node.op_type for node in nodes} == set(schema.OPS)
    convs = [node for node in nodes if node.op_type == schema.FUSED_CONV]
    assert {i for node in convs for i, name in enumerate(node.input) if name} == set(schema.Input)
    activations = {attributes(node).get("activation", "Identity") for node in convs}
    assert activations == set(schema.ACTIVATIONS)


@pytest.mark.parametrize("with_library", [False, True])
@pytest.mark.parametrize("path", MODELS, ids=label)
def test_a_saved_model_gives_its_outputs(path, with_library):
    options = ort.SessionOptions()
    if with_library:
        options.register_custom_ops_library(onnxfuse.get_library_path())
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    launches = assert_gives_saved_outputs(session, path)
    expected = {node.name for node in fused_nodes(path)} if with_library else set()
    assert {launch.node for launch in launches} == expected
