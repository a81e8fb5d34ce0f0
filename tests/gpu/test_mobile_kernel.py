"""The kernels for whole mobile blocks and for their gates, in every variant, against float64."""

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.gpu.test_chain_kernels import Trial
from tests.gpu.test_kernels import FLOAT32_ERROR, epsilon, wrong_elements
from tests.gpu.test_kernels import check as check_layer
from tests.support.conv_cases import INPUT_ACTIVATIONS
from tests.support.conv_shapes_depthwise import LONG_GATES
from tests.support.families import hold_to, skip_bf16_on_turing
from tests.support.mobile_cases import BLOCKS, LONG_BLOCKS, TYPED_BLOCKS, block

pytestmark = pytest.mark.gpu


def check(trial):
    """Returns the right result."""
    first, last = trial.layers
    with np.errstate(over="ignore"):
        meant = last.meant(first.stored(first.meant(first.operands["X"])))
    # Either wide tensor may have been rounded the other way.
    is_exact = {first.case.activation, last.case.activation} <= set(INPUT_ACTIVATIONS)
    error = FLOAT32_ERROR if is_exact else 4 * epsilon(last.case)
    names = [kernel.name for kernel in native.kernels(trial.chain.text)]
    assert any(name.startswith("mobile") for name in names), names
    faults, accepted = [], set()
    for name in names:
        y, again = (trial.run(name)[-1] for _ in range(2))
        if y.tobytes() != again.tobytes():
            faults.append(f"{name} does not repeat its result")
        if y.tobytes() in accepted:
            continue
        accepted.add(y.tobytes())
        if not np.isnan(y[..., last.case.filters :]).all():
            faults.append(f"{name} wrote outside its range")
        if len(wrong := wrong_elements(y[..., : last.case.filters], meant, error)):
            at = tuple(wrong[0].tolist())
            faults.append(f"{name}: {len(wrong)} wrong; at {at}, {y[at]} for {meant[at]}")
    assert not faults, "\n".join([trial.chain.text, *faults])
    return meant


@pytest.mark.parametrize("chain", TYPED_BLOCKS)
def test_blocks(chain):
    if (
        chain.links[0].layer.filters > 128
        and native.call("OnnxfuseDeviceFacts")["family"] != "sm90"
    ):
        pytest.skip("its weights need a cluster, or Hopper's shared memory")
    if chain.type == "bf16":
        skip_bf16_on_turing()
    check(Trial(chain))


@pytest.mark.parametrize("family", ["sm86", "sm75"])
@pytest.mark.parametrize("chain", [each for each in BLOCKS if each.links[0].layer.filters <= 128])
def test_within_an_earlier_gpus_limits(chain, family, monkeypatch):
    hold_to(family, monkeypatch)
    check(Trial(chain))


@pytest.mark.parametrize("chain", LONG_BLOCKS)
def test_blocks_that_take_several_tiles(chain):
    check(Trial(chain))


@pytest.mark.parametrize("narrow", [0, 16])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
def test_nan_and_infinity_reach_only_the_outputs_that_read_them(narrow, kernel, stride):
    """The filter's clamp makes an infinity finite, unless it met a zero or its opposite."""
    ahead = {"expand_activation": "Relu"} if narrow else {}
    trial = Trial(block(8, (15, 18), narrow, 40, kernel, stride, "Clip:-0.5:1.5", **ahead).then(24))
    first = trial.layers[0]
    for name in ("W", "expand.W")[: 1 + bool(narrow)]:
        first.operands[name][first.operands[name] == 0] = 0.125
    first.given["w"] = first.operands["W"].astype(np.float64)
    if narrow:
        first.given["expand_w"] = first.operands["expand.W"].astype(np.float64)
    for sample in range(8):
        first.operands["X"][sample, 0, 2 * sample - sample // 4, 17 - sample, sample] = np.inf
    first.operands["X"][7, 0, 1, 0, 9] = np.nan
    for buffer, values in zip(trial.inputs, first.operands.values(), strict=False):
        buffer.write(values)
    meant = check(trial)
    assert np.isfinite(meant[:7]).all()
    assert np.isnan(meant[7]).any()


@pytest.mark.parametrize("case", LONG_GATES, ids=str)
def test_gates_that_take_several_turns(case):
    if native.call("OnnxfuseDeviceFacts")["family"] != "sm90":
        pytest.skip("needs Hopper")
    assert any(kernel.name.startswith("sm90") for kernel in native.kernels(case.text))
    check_layer(case)
