"""Any one op after a conv keeps its result: with ONNX Runtime's rewrites, and on an empty batch."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from onnxfuse.passes.layout.norms import GATHERED_NORM
from onnxfuse.passes.layout.rules import RULES
from onnxfuse.pipeline import optimize
from tests.support.graphs import assert_close, build, run
from tests.support.op_cases import Draw, draw_case, opsets_of, try_run

TRIALS = 8
OPS = {
    *("Add", "AveragePool", "ConvTranspose", "Gather", "LpPool", "Mul", "PRelu", "TopK"),
    *(op for op, rule in RULES.items() if rule is not RULES["Add"]),
} - {"SpaceToDepth", "DepthToSpace", GATHERED_NORM}
# Concat does not compare an empty operand with the others, and leaves its result unwritten.
WRONG_WHEN_EMPTY = ("Concat",)
if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32):
    # There the original itself fails: a reduction overlooks a negative axis, and TopK crashes.
    WRONG_WHEN_EMPTY += ("Reduce", "TopK")


def after_a_conv(draw, case, opset):
    """The case reads a conv of x. Its first output may go on to a Transpose, which wants layout."""
    shape = draw.x.shape
    sizes = [draw.choice([f"n{i}", size]) if i != 1 else size for i, size in enumerate(shape)]
    copy = np.eye(shape[1], dtype=np.float32).reshape(shape[1], -1, *[1] * (len(shape) - 2))
    model = build("x0 = Conv(x, w)", f"float[{','.join(map(str, sizes))}] x", "", opset, w=copy)
    graph, inputs = model.graph, {"x": draw.x}
    graph.node.extend(case.nodes)
    for name, value in list(case.inputs.items())[1:]:
        if draw.random() < 0.85:
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        else:
            dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
            graph.input.append(helper.make_tensor_value_info(name, dtype, value.shape))
            inputs[name] = value
    outputs = list(case.nodes[-1].output)
    results = try_run(case.model(opset), case.inputs)
    if results and (rank := results[0].ndim) > 2 and draw.random() < 0.7:
        perm = [0, *range(2, rank), 1]
        graph.node.append(helper.make_node("Transpose", outputs[:1], ["last"], perm=perm))
        outputs[0] = "last"
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model, inputs


@pytest.mark.parametrize("op", sorted(OPS))
def test_op_after_a_conv(op):
    draw, compared = Draw(op), 0
    for _ in range(TRIALS * (4 if op in ("Pad", "Reshape", "Resize", "Slice") else 1)):
        draw.x = draw.floats(*draw.sizes(4 if op in ("Resize", "Upsample") else draw.randint(3, 4)))
        opset = draw.choice([*opsets_of(op), opsets_of(op)[-1]])
        case = draw_case(draw, op, opset)
        model, inputs = after_a_conv(draw, case, opset)
        if not try_run(model, inputs):
            continue
        fused = optimize(model).model
        for batch in (draw.x, draw.x[:0])[: 1 if op.startswith(WRONG_WHEN_EMPTY) else 2]:
            feeds = inputs | {"x": batch}
            expected = try_run(model, feeds)
            for rewrites in (False, True) if expected else ():
                as_run = try_run(model, feeds, optimized=rewrites)
                if not as_run or [y.shape for y in as_run] != [y.shape for y in expected]:
                    continue  # Those rewrites break the original too.
                for library in (False, True):
                    try:
                        assert_close(run(fused, feeds, rewrites, library), expected, 1e-5)
                    except Exception as error:
                        error.add_note(f"{onnx.printer.to_text(model)}\n{case}, {batch.shape}")
                        error.add_note(f"{rewrites=}, {library=}")
                        raise
                    compared += 1
    assert compared
