"""Every 8-bit kernel against exact integers, and the stems that read or write bytes."""

import math

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.gpu.device_memory import Buffer
from tests.gpu.test_kernels import GUARD_BYTES, wrong_elements
from tests.support import byte_cases, conv_cases
from tests.support.byte_cases import CASES, STEMS, STEP
from tests.support.families import hold_to

pytestmark = pytest.mark.gpu

FAMILIES = ("", "sm86", "sm75")


def results(text, operands, shape, dtype, aligned=True, only=None):
    """Each candidate's name and output."""
    buffers = {
        name: Buffer.holding(values, 0 if aligned else values.itemsize)
        for name, values in operands.items()
        if values is not None
    }
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffers["Y"] = y = Buffer(size + GUARD_BYTES, 0 if aligned else np.dtype(dtype).itemsize)
    for name in (c.name for c in native.candidates(text) if only is None or c.name in only):
        y.poison()
        native.launch(text, name, {name: buffer.address for name, buffer in buffers.items()})
        assert (y.read(np.uint8, GUARD_BYTES, at=size) == 0xFF).all(), f"{name} wrote past the end"
        yield name, y.read(dtype, shape)


def byte_results(case, operands, only=None):
    layer, operands = case.layer, dict(operands)
    for name, gap in (("X", layer.input_gap), ("Z", layer.residual_gap)):
        if operands[name] is not None:
            operands[name] = np.pad(operands[name], [*[(0, 0)] * 4, (0, gap)], constant_values=201)
    shape = (*layer.output_shape[:4], layer.filters + layer.output_gap)
    dtype = np.float16 if case.halves else np.uint8
    for name, y in results(case.text, operands, shape, dtype, layer.aligned, only):
        assert set(y[..., layer.filters :].tobytes()) <= {0xFF}, f"{name} wrote outside the range"
        yield name, y[..., : layer.filters]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("index", range(len(CASES)))
def test_sums_and_rounding_are_exact(index, family, monkeypatch):
    hold_to(family, monkeypatch)
    case = CASES[index]
    operands, bias = byte_cases.make_operands(case)
    meant = byte_cases.values(case, operands, bias)
    ran, faults, accepted = [], [], None
    for name, actual in byte_results(case, operands):
        ran.append(name)
        if actual.tobytes() == accepted:
            continue
        if len(wrong := byte_cases.wrong_elements(case, actual, meant)):
            at = tuple(wrong[0].tolist())
            faults.append(f"{name}: {len(wrong)} wrong; at {at}, {actual[at]} for {meant[at]}")
        else:
            accepted = actual.tobytes()
    assert not faults, "\n".join([case.text, *faults])
    is_tuned = case.layer.aligned and case.layer.channels % 16 == 0
    ran = [name for name in ran if name != native.APART] or ran
    assert ("_i8_" in ran[0]) == is_tuned, ran
    if case.layer.groups >= 5:
        assert any("depthwise_i8" in name for name in ran), ran


@pytest.mark.parametrize("index", [0, 3, 5, 10, 31, 37])
def test_measure_checks_and_times_every_kernel(index):
    results = native.measure(CASES[index].text)
    assert results
    assert [r for r in results if not (r.correct and 0 < r.microseconds < 1e6)] == []


def stem_results(case, source, writes_bytes, only=None):
    """Also returns the float64 answer."""
    case = case.but(
        input_affine=True,
        input_activation="Clip:-0.5:1.5",
        channels_first=source == "f32",
        float_input=source == "f32",
    )
    given = conv_cases.make_operands(case)
    text = case.text + f" output_type=u8 output_grid={STEP}:51" * writes_bytes
    if source == "u8":
        given["x"] = np.random.default_rng(0).integers(0, 256, given["x"].shape).astype(float)
        given["input_scale"] /= 128
        text += " input_type=u8"
    x = given["x"].astype({"u8": np.uint8, "f16": np.float16, "f32": np.float32}[source])
    operands = {
        "X": np.moveaxis(x, -1, 1) if case.channels_first else x,
        "W": given["w"].astype(np.float16),
        "B": given["bias"].astype(np.float32),
        **{name: given[name].astype(np.float32) for name in ("input_scale", "input_shift")},
    }
    dtype = np.uint8 if writes_bytes else np.float16
    found = list(results(text, operands, case.stored_shape, dtype, only=only))
    return found, conv_cases.reference(case, given)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("writes_bytes", [False, True])
@pytest.mark.parametrize("source", ["u8", "f16", "f32"])
@pytest.mark.parametrize("index", range(len(STEMS)))
def test_a_stem_converts_at_both_ends(index, source, writes_bytes, family, monkeypatch):
    hold_to(family, monkeypatch)
    found, meant = stem_results(STEMS[index], source, writes_bytes)
    for name, actual in found:
        if writes_bytes:
            steps = np.rint(meant.astype(np.float16).astype(np.float64) / STEP)
            np.testing.assert_array_equal(actual, np.clip(steps + 51, 0, 255), name)
        else:
            assert not len(wrong_elements(actual, meant)), name
    assert any("converting" in name for name, _ in found) or index in (1, 4, 5)
