"""For every op that gets a shape, at every opset, the inferred sizes are the ones that run."""

import pytest

from onnxfuse.ir.graph import Constant, Context
from onnxfuse.ir.importer import import_model
from onnxfuse.ir.shapes import infer
from onnxfuse.ir.size_rules import AGREED, RULES
from tests.support.op_cases import MAKERS, Draw, draw_case, opsets_of, try_run

TRIALS = 3
# Their sizes depend on many attributes or values at once.
INTRICATE = {*RULES, "Conv", "Pad", "ReduceSum", "Reshape", "Split", "SplitToSequence", "Unsqueeze"}


def inferred_outputs(case, opset, draw):
    """Infer with some sizes and values hidden. Return the outputs, and each symbol's size."""
    _, graph = import_model(case.model(opset), Context({}))
    symbols = {}
    for variable in graph.inputs:
        value = case.inputs[variable.name]
        if value.ndim < 2 and draw.random() < 0.85:
            graph.redirect(variable, Constant(variable.name, value))
            continue
        hidden = draw.choice([0, 0, 0.4, 1])
        names = [f"n{size}{draw.choice('ab')}" for size in value.shape]
        symbols |= zip(names, value.shape, strict=True)
        variable.shape = tuple(n if draw.random() < hidden else symbols[n] for n in names)
    for node in graph.nodes:
        infer(graph, node)
    return graph.outputs, symbols


def is_faithful(claims, actual, symbols):
    """Numbers are right, and a symbol stands for one size wherever it appears."""
    return claims is None or (
        len(claims) == len(actual)
        and all(
            size == (claim if isinstance(claim, int) else symbols.setdefault(claim, size))
            for claim, size in zip(claims, actual, strict=True)
        )
    )


@pytest.mark.parametrize("op", sorted({*AGREED, *RULES}))
def test_inferred_sizes_are_the_ones_that_run(op):
    assert op in MAKERS, "an op is trusted only with cases in tests/support/op_cases.py"
    draw, wrong, claimed = Draw(op), [], 0
    for opset in opsets_of(op):
        ran, has_kernel = 0, True
        for _ in range(TRIALS * (12 if op in INTRICATE else 1)):
            case = draw_case(draw, op, opset)
            values = try_run(case.model(opset), case.inputs)
            has_kernel &= values != []
            if not values:
                continue
            ran += 1
            for _ in range(2):
                outputs, symbols = inferred_outputs(case, opset, draw)
                for output, value in zip(outputs, values, strict=True):
                    claimed += output.shape is not None
                    if not is_faithful(output.shape, value.shape, symbols):
                        wrong.append((opset, case, output.shape, value.shape))
                    elif not is_faithful(output.sizes, value.ravel().tolist(), symbols):
                        wrong.append((opset, case, output.sizes, value))
        assert ran or not has_kernel, f"no case runs at opset {opset}"
    assert not wrong, "\n".join(map(str, wrong[:4]))
    assert claimed or op == "GroupNormalization"  # onnx 1.21 infers nothing for it.
