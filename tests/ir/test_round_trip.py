"""What the optimizer does not rewrite survives, and the same input gives the same bytes."""

import hashlib
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxfuse.errors import InputError
from onnxfuse.ops import schema
from onnxfuse.pipeline import optimize
from tests.support.graphs import X, Y, build, check, nodes

W = (6, 4, 3, 3)
CHAIN = "c = Conv(x, w) y = Relu(c)"


def annotate(message, text):
    message.doc_string = text
    message.metadata_props.add(key="key", value=text)


def test_metadata_survives():
    model = build("c = Conv(x, w) r = Relu(c) l = LRN<size=3>(r) y = Mul(l, k)", w=W, k=2.0)
    model.producer_name, model.producer_version = "maker", "1.2"
    model.domain, model.model_version = "org.example", 7
    model.opset_import.add(domain="Paddle", version=1)
    graph = model.graph
    graph.value_info.append(helper.make_tensor_value_info("l", 1, ["n", 6, 3, 5]))
    graph.input[0].type.denotation = "IMAGE"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="l")
    graph.node[2].attribute[0].doc_string = "window"
    parts = (model, graph, graph.input[0], graph.output[0], graph.node[2], graph.value_info[0])
    for index, message in enumerate((*parts, graph.initializer[1])):
        annotate(message, f"note {index}")
    result = check(model).model
    for field in ("producer_name", "producer_version", "domain", "model_version"):
        assert getattr(result, field) == getattr(model, field)
    for after, before in ((result, model), (result.graph, graph)):
        assert (after.doc_string, after.metadata_props) == (
            before.doc_string,
            before.metadata_props,
        )
    for field in ("name", "input", "output", "quantization_annotation"):
        assert getattr(result.graph, field) == getattr(graph, field)
    assert result.opset_import[:-1] == model.opset_import[:]
    assert graph.node[2] in result.graph.node
    assert graph.value_info[0] in result.graph.value_info
    assert graph.initializer[1] in result.graph.initializer


def test_doc_string_outside_utf8_survives():
    model = build(CHAIN, w=W)
    model.doc_string = "caf?" * 50
    model.ParseFromString(model.SerializeToString().replace(b"caf?", b"caf\xe9"))
    assert b"caf\xe9" * 50 in optimize(model).model.SerializeToString()


def test_odd_attributes_and_tensors_survive():
    model = build(CHAIN, w=W)
    model.opset_import.add(domain="other", version=3)
    values = helper.make_tensor("sparse", 1, [1], np.float32(2).tobytes(), raw=True)
    sparse = helper.make_sparse_tensor(values, helper.make_tensor("at", 7, [1], [2]), [4])
    types = onnx.TensorProto
    tensors = [
        onnx.TensorProto(name=f"t{kind}", data_type=kind, dims=[2], raw_data=data)
        for kind, data in ((types.FLOAT8E4M3FNUZ, b"\x80\1"), (types.INT4, b"\x21"))
    ]
    tensors += [
        helper.make_tensor(name, types.STRING, [1], [b"\xff"]) for name in ("text", "unread")
    ]
    node = helper.make_node(
        "Conv",
        ["y", "", "sparse", *(tensor.name for tensor in tensors[:-1])],
        ["", "extra"],
        "theirs",
        domain="other",
        raw=b"\xff\xfe",
        several=tensors,
        scattered=sparse,
        kind=helper.make_tensor_type_proto(1, [2]),
    )
    node.attribute.add(name="empty", type=onnx.AttributeProto.INTS)
    model.graph.node.append(node)
    model.graph.initializer.extend(tensors)
    model.graph.sparse_initializer.append(sparse)
    result = optimize(model).model.graph
    assert node in result.node
    assert all(tensor in result.initializer for tensor in tensors)
    assert result.sparse_initializer == model.graph.sparse_initializer


def test_sequence_and_optional_values_survive():
    body = "e = OptionalGetElement(o) c = Conv(e, w) r = Relu(c) y = SequenceConstruct(r, c)"
    model = build(body, "optional(float[2,4,5,7]) o, float[3] unused", "seq(float[2,6,3,5]) y", w=W)
    result = optimize(model, precision="fp16")
    onnx.checker.check_model(result.model, full_check=True)
    assert result.report.fusions == {"Conv": 1}
    assert result.model.graph.input == model.graph.input
    assert result.model.graph.output == model.graph.output


def test_outputs_that_alias_inputs_weights_and_each_other():
    outputs = f"{Y}, float[?,?,?,?] again, {X}, float[6,4,3,3] w"
    model = build(f"{CHAIN} again = Identity(y)", X, outputs, w=W)
    assert check(model, precision="fp16").model.graph.output == model.graph.output


def test_stale_value_info_is_not_trusted():
    model = build(
        "c = Conv(x, w) a = Add(c, z) y = Relu(a)", "float[n,4,5,7] x, float[m,6,3,5] z", w=W
    )
    model.graph.value_info.append(helper.make_tensor_value_info("x", 1, [1, 4, 5, 7]))
    assert optimize(model).model.graph.input == model.graph.input


def test_repeated_node_names_are_made_unique():
    model = build("c = Conv(x, w) e = Erf(c) y = Erf(e)", w=W)
    for node in model.graph.node:
        node.name = "same"
    names = [node.name for node in optimize(model).model.graph.node]
    assert len(set(names)) == len(names)


def test_convs_that_shared_a_weight_still_do():
    result = check(
        build("a = Conv(x, w) b = Conv(a, w) y = Conv(b, w)", "float[2,8,5,7] x", w=(8, 8, 1, 1)),
        precision="fp16",
    )
    [weight] = {node.input[1] for node in result.model.graph.node}
    assert [t.name for t in result.model.graph.initializer if len(t.dims) == 4] == [weight]


def test_model_with_nothing_to_fuse_is_unchanged():
    model = build("i = Identity(x) y = Relu(i)")
    result = optimize(model)
    assert result.model == model
    assert result.model is not model


def test_old_runtimes_meet_a_body_that_cannot_run():
    functions = check(build(CHAIN, w=W)).model.functions
    assert [bool(function.overload) for function in functions] == [True, False]
    assert functions[-1].node[0].op_type == "NeedsOnnxRuntime_1_27"


@pytest.mark.parametrize("precision", schema.PRECISIONS)
def test_optimizing_again_changes_nothing(precision):
    once = optimize(build(CHAIN, w=W), precision=precision).model
    assert optimize(once, precision=precision).model == once == optimize(once).model


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"shapes": {"x": (2, 4, 5, 7)}}])
def test_optimizing_again_with_other_options_is_refused(options):
    once = optimize(build(CHAIN, "float[n,4,5,7] x", w=W)).model
    with pytest.raises(InputError, match="optimize the original model"):
        optimize(once, **options)


DIGEST = """
import hashlib, sys, onnxfuse
model = onnxfuse.optimize(sys.argv[1], precision="fp16").model
print(hashlib.sha256(model.SerializeToString()).hexdigest())
"""


def test_another_process_gives_the_same_bytes(sample, fused_sample, tmp_path):
    onnx.save(sample("yolo"), tmp_path / "yolo.onnx")
    command = [sys.executable, "-c", DIGEST, tmp_path / "yolo.onnx"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    expected = hashlib.sha256(fused_sample("yolo", "fp16").SerializeToString()).hexdigest()
    assert printed.strip() == expected


def test_origins_name_the_original_tensors():
    result = optimize(build("c = Conv(x, w) r = Relu(c) y = Conv(r, v)", w=W, v=(2, 6, 1, 1)))
    first = nodes(result, "FusedConv")[0].output[0]
    assert schema.tensor_origins(result.model)[first] == schema.TensorOrigin("r", True, 6)


def test_report_gives_the_same_facts_as_text_and_json():
    # With two readers, the first conv cannot take the Transpose as its store.
    body = """c = Conv(x, w) r = Relu(c) h = Conv(r, v)
        g = GlobalMaxPool(r) m = ReduceMax(g) y = Mul(h, m)"""
    model = build(body, f"{X}, float[2,6,1,1] v", w=W)
    model.graph.node[2].name = "head\x1b[2J"
    report = optimize(model).report
    facts = json.loads(json.dumps(report.to_dict()))
    assert facts["fusions"] == {"Conv+Relu": 1}
    assert facts["unfused_convs"] == [
        {"node": "head\x1b[2J", "reason": "its weights are not constant"}
    ]
    assert len(facts["transposes"]) == facts["ops"]["Transpose"] == 1
    text = report.to_text()
    assert "    1  Conv+Relu" in text
    assert "  head\\x1b[2J: its weights are not constant" in text
    assert f"{facts['transposes'][0]['node']}: Conv " in text
