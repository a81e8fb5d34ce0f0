"""The `gpu` marker, and the sample models as fixtures."""

import functools
import logging

import pytest

import onnxfuse
from onnxfuse.runtime import environment
from sample_models.generate import BUILDERS
from tests.support.families import skip_bf16_on_turing


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests, not skip them, without a GPU"
    )


def pytest_configure():
    # A failing test then shows why a graph was not recorded.
    logging.getLogger("onnxfuse").setLevel(logging.INFO)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    obstacle = environment.inspect().obstacle
    if obstacle is None:
        if "bf16" in item.name:
            skip_bf16_on_turing()
        return
    if item.config.getoption("--require-gpu"):
        pytest.fail(f"--require-gpu, but {obstacle.problem}", pytrace=False)
    pytest.skip(f"needs a GPU: {obstacle.problem}")


@pytest.fixture(scope="session")
def sample():
    """`sample(name)` is a sample model, shared between tests: copy it before editing it."""
    return functools.cache(lambda name: BUILDERS[name]())


@pytest.fixture(scope="session")
def fused_sample(sample):
    """`fused_sample(name, precision)` is an optimized sample model, shared like `sample`'s."""
    return functools.cache(
        lambda name, precision="keep": onnxfuse.optimize(sample(name), precision=precision).model
    )
