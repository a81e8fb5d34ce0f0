"""No right model fails, and none that is wrong by ten times its rounding passes.

ONNXFUSE_PLANTED_FAULTS sets the number of seeds for each task and precision.
"""

import os

import numpy as np
import pytest

import onnxfuse
from onnxfuse.harness.inputs import Sizes, generate_inputs, input_specs
from onnxfuse.parity import probes
from onnxfuse.parity.arithmetic import ARITHMETIC
from onnxfuse.parity.flow import Flow
from onnxfuse.parity.rounding import NoisyModel, as_on_the_gpu
from tests.support.graphs import run
from tests.support.task_graphs import TASKS, before_choices, with_fault

SEEDS = range(int(os.environ.get("ONNXFUSE_PLANTED_FAULTS", 1)))
TIMES_THE_ROUNDING = 10


def distances(model, other, feeds, other_feeds=None):
    pairs = zip(run(model, feeds), run(other, other_feeds or feeds), strict=True)
    return np.array([np.linalg.norm(a - b) for a, b in pairs])


def rounding_of(model, feeds, precision):
    """What the right model is off by. Float32's figure allows for sums in any order."""
    if precision in ("fp32", "tf32"):
        reference = probes.as_reference(model)
        noisy = NoisyModel(reference, Flow(reference), ARITHMETIC[precision])
        return distances(model, noisy.model, feeds, feeds | noisy.draw(0, None)())
    fused = onnxfuse.optimize(model, precision=precision).model
    return distances(model, as_on_the_gpu(fused, probes.tensor_types(fused)), feeds)


def plant(model, feeds, precision, seed):
    """A fault that moves the numbers before the first choice just past ten times their rounding."""
    smooth = before_choices(model)
    rounding = rounding_of(smooth, feeds, precision)

    def times(fault, strength):
        return (distances(smooth, with_fault(smooth, fault, strength), feeds) / rounding).max()

    for fault in range(100 * seed, 100 * seed + 100):
        if (strength := times(fault, 1.0)) > 2 * TIMES_THE_ROUNDING:
            strength = TIMES_THE_ROUNDING / strength / 1.1
            while times(fault, strength) <= TIMES_THE_ROUNDING:
                strength *= 1.1
            return with_fault(model, fault, strength)
    raise AssertionError("no fault was large enough")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize("task", TASKS)
def test_right_passes_and_wrong_fails(task, precision, seed, device):
    build, ending = TASKS[task]
    seed = 3 * seed + ["keep", "fp16", "bf16"].index(precision)
    model = build(seed, ending)
    sizes = Sizes(2, 12000, 12000) if task.startswith("speech") else Sizes(2, 32, 48)
    feeds = generate_inputs(input_specs(model), sizes, seed)

    def verify(source):
        fused = onnxfuse.optimize(source, precision=precision).model
        return onnxfuse.verify(model, fused, inputs=feeds, device=device)

    right = verify(model)
    assert right.passed, str(right)
    assert bool(right.kernels) == (device == "cuda")
    wrong = verify(plant(model, feeds, right.precision, seed))
    assert wrong.status == "failed", str(wrong)
