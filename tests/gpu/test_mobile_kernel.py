"""The kernels for whole mobile blocks and for their gates, in every variant, against float64."""

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.gpu.test_chain_kernels import Trial
from tests.gpu.test_kernels import FLOAT32_ERROR, epsilon, wrong_elements
from tests.gpu.test_kernels import check as check_layer
from tests.support.conv_cases import INPUT_ACTIVATIONS, reference_gate, rounded
from tests.support.conv_shapes_depthwise import LONG_GATES
from tests.support.families import hold_to, skip_bf16_on_turing, skip_without_hopper
from tests.support.mobile_cases import BLOCKS, LONG_BLOCKS, SAMPLES, TYPED_BLOCKS, block

pytestmark = pytest.mark.gpu


def check(trial, kernel="mobile"):
    """Returns the right result."""
    first, last = trial.layers
    with np.errstate(over="ignore"):
        wide = first.meant(first.operands["X"])
        if first.case.squeeze:
            gate = reference_gate(first.case, first.given, wide)
            last.given["input_gate"] = np.ones_like(last.given["input_gate"])
            wide = rounded(first.case, wide) * rounded(first.case, gate)[:, None, None, None]
        meant = last.meant(first.stored(wide))
    # Either wide tensor may have been rounded the other way.
    is_exact = {first.case.activation, last.case.activation} <= set(INPUT_ACTIVATIONS)
    is_exact &= not first.case.squeeze
    error = FLOAT32_ERROR if is_exact else 4 * epsilon(last.case)
    names = [kernel.name for kernel in native.kernels(trial.chain.text)]
    assert any(name.startswith(kernel) for name in names), names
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


@pytest.mark.parametrize("chain", SAMPLES)
def test_whole_samples(chain):
    skip_without_hopper()
    check(Trial(chain), "sm90_sample")


@pytest.mark.parametrize(
    ("name", "size", "narrow", "wide"),
    [
        *(("mobile", (15, 18), narrow, 40) for narrow in (0, 16)),
        *(("sm90_sample", size, 16, 88) for size in [(15, 16), (15, 8)]),
    ],
)
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
def test_nan_and_infinity_reach_only_the_outputs_that_read_them(
    name, size, narrow, wide, kernel, stride
):
    """The filter's clamp makes an infinity finite, unless it met a zero or its opposite."""
    if name.startswith("sm90"):
        skip_without_hopper()
    ahead = {"expand_activation": "Relu"} if narrow else {}
    trial = Trial(block(8, size, narrow, wide, kernel, stride, "Clip:-0.5:1.5", **ahead).then(24))
    first = trial.layers[0]
    for weights in ("W", "expand.W")[: 1 + bool(narrow)]:
        first.operands[weights][first.operands[weights] == 0] = 0.125
    first.given["w"] = first.operands["W"].astype(np.float64)
    if narrow:
        first.given["expand_w"] = first.operands["expand.W"].astype(np.float64)
    for sample in range(8):
        first.operands["X"][sample, 0, 2 * sample - sample // 4, -1 - sample, sample] = np.inf
    first.operands["X"][7, 0, 1, 0, 9] = np.nan
    for buffer, values in zip(trial.inputs, first.operands.values(), strict=False):
        buffer.write(values)
    meant = check(trial, name)
    assert np.isfinite(meant[:7]).all()
    assert np.isnan(meant[7]).any()


@pytest.mark.parametrize("case", LONG_GATES, ids=str)
def test_gates_that_take_several_turns(case):
    skip_without_hopper()
    assert any(kernel.name.startswith("sm90") for kernel in native.kernels(case.text))
    check_layer(case)
