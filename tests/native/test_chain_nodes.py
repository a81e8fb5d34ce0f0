"""Hand-made ConvChain nodes: a bad one gets an error that names the link and the cause."""

import re

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.native.harness import Case, build_model, by_name, open_session


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


INPUTS = {"X": ones(2, 5, 4, 8), "conv1_W": ones(8, 3, 3, 8), "W": ones(8, 1, 1, 8)}
ATTRIBUTES = {"conv1_op": "FusedConv", "conv1_pads": [1] * 4, "op": "FusedConv", "revision": 7}


def run(inputs=None, outputs=1, aliases=None, **attributes):
    """`aliases` gives inputs that are the same tensor as another."""
    aliases = aliases or {}
    given = INPUTS | (inputs or {})
    given |= {name: given[other] for name, other in aliases.items()}
    case = Case(
        "ConvChain", by_name("ConvChain", **given), ATTRIBUTES | attributes, [ones()] * outputs
    )
    model, feeds = build_model([case])
    (node,) = model.graph.node
    for name, other in aliases.items():
        source, place = (len(by_name("ConvChain", **{key: ones()})) - 1 for key in (other, name))
        node.input[place] = node.input[source]
    if aliases:  # Only a tensor between nodes gives its memory to an output.
        node.input[:] = ["made" if name == "x0_0" else name for name in node.input]
        node.output[0] = "result"
        model.graph.node.add(op_type="Abs", input=["x0_0"], output=["made"])
        model.graph.node.add(op_type="Concat", input=["result"], output=["y0_0"]).attribute.add(
            name="axis", type=2
        )
    return open_session(model).run(None, feeds)


def test_each_named_output_is_stored():
    with native.trace() as launches:
        y, first = run(outputs=2)
    assert (first[:, 1:-1, 1:-1] == 72).all() and (y == 8 * first).all()
    assert [" stored=1 then " in launch.blocks[0] for launch in launches] == [True, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"op": None}, "attribute op is missing"),
        ({"conv1_op": "Pool"}, 'attribute conv1_op is "Pool", but must be one of'),
        ({"outputs": 3}, "it has more outputs than links"),
        ({"conv1_strides": [1, 0]}, "in link 1, attribute conv1_strides holds 0"),
        ({"activation": "Wavy"}, 'in link 2, attribute activation is "Wavy"'),
        ({"conv1_pad_value": 3}, "attribute conv1_pad_value is set, but has no use here"),
        ({"conv2_strides": [1, 1]}, "attribute conv2_strides is set, but has no use here"),
        ({"conv1_pad_mode": "edge"}, "attribute conv1_pad_mode is set, but this op has none"),
        ({"conv1_input_activation": "Relu"}, "conv1_input_activation is set, but this op has none"),
        ({"op": "FusedGemm", "strides": [1, 1]}, "attribute strides is set, but this op has none"),
        ({"inputs": {"expand_W": ones(8, 8)}}, "input expand_W is set, but has no use here"),
        ({"inputs": {"conv2_W": ones(8, 8)}}, "input conv2_W is set, but has no use here"),
        ({"inputs": {"W": None}}, "in link 2, input 1 (W) is missing"),
        ({"inputs": {"W": ones(8, 1, 1, 16)}}, "in link 2, X has shape [2, 5, 4, 8], W"),
        ({"conv1_op": "QuantizedConv"}, "in link 1, X is f16, but must be u8"),
        (
            {"conv1_output_start": 8, "conv1_output_channels": 16, "input_start": 0},
            "input does not have the shape that the step before it makes",
        ),
        (
            {"aliases": {"destination": "X"}, "output_start": 0, "output_channels": 8},
            "link 2 overwrites channels that link 1 uses",
        ),
    ],
)
def test_a_bad_node_is_refused(changes, message):
    with pytest.raises(Exception, match=f'ConvChain node "n0": .*{re.escape(message)}'):
        run(**changes)
