"""The models that earlier releases saved, and the check that they still give their outputs."""

from pathlib import Path

import numpy as np
import onnx

from onnxfuse.ops import schema
from onnxfuse.runtime import native
from tests.support.graphs import TOLERANCE, assert_close

MODELS = sorted(Path(__file__).parent.glob("*/*.onnx"))


def label(path):
    return f"{path.parent.name}-{path.stem}"


def fused_nodes(path):
    return [node for node in onnx.load(path).graph.node if node.domain == schema.DOMAIN]


def assert_gives_saved_outputs(session, path):
    """Returns what the library launched."""
    with np.load(path.with_name("inputs.npz")) as x, np.load(path.with_name("outputs.npz")) as y:
        feeds, expected = dict(x), dict(y)
    with native.trace() as launches:
        actual = session.run(list(expected), feeds)
    assert_close(actual, list(expected.values()), TOLERANCE[path.stem])
    return launches
