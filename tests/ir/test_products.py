"""Sizes that are followed through products, and into the tensors that a model builds from them."""

import math

import numpy as np
import pytest

from onnxfuse.ir.graph import Context
from onnxfuse.ir.importer import declare_inputs, import_model
from onnxfuse.ir.products import Product
from onnxfuse.passes.prepare.normalize import normalize
from tests.support.graphs import build, run

SIZES = """
    c = Conv <strides = [2, 2]> (x, w) shape = Shape (c)
    n = Gather (shape, zero) h = Gather (shape, two) area = Mul (h, h)
"""
EXPAND = """
    wanted = Concat <axis = 0> (n, minus, area) open = Equal (wanted, all_minus)
    sizes = Where (open, ones, wanted) y = Expand (row, sizes)
"""


def test_a_product_has_one_symbol():
    assert Product.of(["s2", 4, "3*s1"]).dim == Product.of(["s1*s2", 12]).dim == "12*s1*s2"
    assert Product.of(["12*s1*s2"]).over(Product.of([3, "s2"])).dim == "4*s1"
    assert Product.of(["12*s1"]).over(Product(8)) is None
    assert Product.of(["s1"]).over(Product.of(["s1", "s1"])) is None


@pytest.mark.parametrize(
    ("body", "is_known"),
    [
        ("y = Flatten <axis = 2> (c)", True),
        ("m = Mul (n, two) t = Concat <axis = 0> (m, minus) y = Reshape (c, t)", True),
        ("m = Mul (n, six) d = Div (m, two) y = ConstantOfShape (d)", True),
        ("d = Div (h, two) y = ConstantOfShape (d)", False),
        ("t = Concat <axis = 0> (n, two, h) y = Tile (row, t)", True),
        (EXPAND, True),
        ("a = Squeeze (area) r = Range (start, a, step) y = Cast <to = 1> (r)", True),
        ("a = Squeeze (area) r = Range (step, a, step) y = Cast <to = 1> (r)", False),
        ("y = Slice (c, minus, end, two)", True),
        ("y = Slice (c, minus, end, zero)", False),
    ],
)
def test_an_inferred_size_is_the_real_one(body, is_known):
    numbers = {"zero": [0], "two": [2], "six": [6], "minus": [-1], "end": [2**63 - 1]}
    numbers |= {"all_minus": [-1] * 3, "ones": [1] * 3, "start": 0, "step": 1}
    model = build(
        SIZES + body, "float[n,4,h,w] x", "float[] y", w=(6, 4, 1, 1), row=(1, 5, 1), **numbers
    )
    _, graph = import_model(model, Context({}))
    declare_inputs(graph, {})
    normalize(graph)
    (conv,) = (node for node in graph.nodes if node.op == "Conv")
    values = dict(zip(conv.outputs[0].shape, (3, 6, 7, 5), strict=True))
    (y,) = run(model, {"x": np.ones((3, 4, 13, 9), np.float32)})
    sizes = [Product.of([dim]) for dim in graph.outputs[0].shape]
    assert all(set(size.symbols) <= values.keys() for size in sizes) == is_known
    if is_known:
        assert (
            tuple(size.number * math.prod(map(values.get, size.symbols)) for size in sizes)
            == y.shape
        )
