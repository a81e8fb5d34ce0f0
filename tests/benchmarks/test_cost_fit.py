"""The cost models' terms and rates, and the fit of them. None of this needs a GPU."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.costs import chains, fit, layers, library, mobile, quantized, report, times
from benchmarks.costs.__main__ import TABLES, fit_family
from benchmarks.costs.draw import HELD_OUT
from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import native

MEASURED = layers.PATH.with_name("h200.xz")
INT8 = {"sm80": MEASURED.with_name("h100_sm86_int8.xz"), "sm90": MEASURED.with_name("h200_int8.xz")}
HALF = "type=f16 input_type=f16 constant=1"
STREAMING = f"{HALF} batch=64 channels=64 filters=64 h=256:256:1:1:1:0 w=256:256:1:1:1:0"
DEEP = f"{HALF} batch=32 channels=512 filters=512 h=20:20:3:1:1:1 w=20:20:3:1:1:1"
RTX_4090 = {
    "name": "NVIDIA GeForce RTX 4090",
    "capability": 89,
    "multiprocessors": 128,
    "shared_bytes_per_block": 99 << 10,
    "l2_bytes": 72 << 20,
    "clocks_per_microsecond": 2520,
    "memory_bytes_per_microsecond": 1.008e6,
}


@pytest.fixture(scope="module")
def measured():
    return times.read(MEASURED)


@pytest.fixture(params=["sm80", "sm90"])
def family(request):
    if request.param == "sm90" and "sm_90" not in native.info().architectures:
        pytest.skip("this build leaves out Hopper's kernels")
    return request.param


@pytest.fixture
def source(family):
    """The committed times that the family's table names."""
    card = report.card_of(TABLES / f"{family}.inc")
    paths = sorted(MEASURED.parent.glob("*.xz"))
    saved = (times.read(path) for path in paths if not re.search("int8|chains|mobile", path.name))
    return next(file for file in saved if file.device["name"] == card)


def best_estimate(device, problem):
    estimator = library.Estimator(device, "sm80")
    return np.nanmin(estimator(problem, estimator.candidates, estimator.terms.fitted["sm80"]))


def lost(data, estimator, values):
    """The chosen kernels' time over the best ones', in geometric mean."""
    chosen = [s.microseconds[estimator(s.problem, s.names, values).argmin()] for s in data]
    return np.exp(np.mean(np.log(chosen) - np.log([s.microseconds.min() for s in data])))


def test_terms_have_distinct_names_and_positive_values():
    terms = library.terms()
    assert len(set(terms.names)) == len(terms.names) > 0
    assert np.min([terms.start, *terms.fitted.values()]) > 0


def test_the_library_holds_each_table_as_the_command_writes_it(source, family):
    estimator = library.Estimator(source.device, family)
    text = report.table_text(estimator, estimator.terms.fitted[family], source.device["name"])
    assert (TABLES / f"{family}.inc").read_text() == text


def test_the_fit_sees_the_estimates_that_the_planner_ranks_by():
    device = library.device_facts()
    estimator = library.Estimator(device, device["family"])
    values = estimator.terms.fitted[device["family"]]
    for problem in next(w for w in layers.read() if w.architecture == "efficientnet_b0").problems():
        estimates = estimator(problem, estimator.candidates, values)
        seen = {n: e for n, e in zip(estimator.candidates, estimates, strict=True) if e > 0}
        ranked = {candidate.name: candidate.predicted for candidate in native.candidates(problem)}
        assert seen == pytest.approx(ranked, rel=1e-4)


def test_no_estimate_beats_the_cards_own_bandwidth_or_tensor_rate():
    beyond_l2 = 2 * 64 * 256 * 256 * 64 * 2 - RTX_4090["l2_bytes"]
    assert best_estimate(RTX_4090, STREAMING) > beyond_l2 / 1.008e6
    flops = 2 * 32 * 20 * 20 * 512 * 512 * 9
    assert best_estimate(RTX_4090, DEEP) > flops / 165e6


@pytest.mark.parametrize(
    ("problem", "better"),
    [
        (STREAMING, {"memory_bytes_per_microsecond": 3e6}),
        (STREAMING, {"l2_bytes": 1 << 30}),
        (DEEP, {"multiprocessors": 256}),
        (DEEP, {"clocks_per_microsecond": 5000}),
        (DEEP, {"name": "NVIDIA L40S"}),
    ],
)
def test_estimates_follow_each_of_the_devices_rates(problem, better):
    assert best_estimate(RTX_4090 | better, problem) < 0.95 * best_estimate(RTX_4090, problem)


@pytest.mark.parametrize(
    ("device", "family", "message"),
    [(RTX_4090, "sm70", "'sm70' is no family"), (RTX_4090 | {"l2_bytes": 0}, "sm80", "positive")],
)
def test_an_impossible_request_is_refused(device, family, message):
    estimator = library.Estimator(device, family)
    with pytest.raises(OnnxfuseError, match=message):
        estimator(DEEP, ["direct"], estimator.terms.start)


def test_the_fit_learns_a_card_whose_terms_are_far_from_the_start(measured):
    estimator = library.Estimator(RTX_4090, "sm80")
    start = estimator.terms.start
    truth = start * np.exp(np.random.default_rng(0).normal(0, 1, len(start)))
    data = [
        fit.Sample(s.problem, s.names, estimator(s.problem, s.names, truth))
        for s in fit.samples(measured, estimator, sorted(measured.microseconds)[::10])
    ]
    seen = data[::2]
    values = fit.fit(seen, np.full(len(seen), 1 / len(seen)), estimator)
    before, after = (lost(data[1::2], estimator, terms) - 1 for terms in (start, values))
    assert after < before / 2
    hoppers = np.char.startswith(estimator.terms.names, "sm90")
    assert np.array_equal(values[hoppers], start[hoppers])


def test_the_command_writes_a_table_of_the_family_alone_and_reports_both_groups(
    measured, tmp_path, capsys
):
    rows = dict(list(measured.microseconds.items())[:100])
    saved = times.Times(measured.device | {"family": "sm80"}, rows)
    fit_family(saved, "sm80", tmp_path)
    table = (tmp_path / "sm80.inc").read_text()
    assert '{"sm80_gemm.' in table
    assert "sm90" not in table
    assert re.search(r"Fitted \| \d+ \| The fit.*Held out", capsys.readouterr().out, re.DOTALL)
    with pytest.raises(OnnxfuseError, match="no times of the sm90 family"):
        fit_family(saved, "sm90", tmp_path)


def test_a_block_that_was_not_timed_apart_is_charged_its_parts_times(measured):
    estimator = library.Estimator(measured.device, "sm80")
    block = next(layer for w in layers.read() for layer in w.counts if "shortcut=" in layer.problem)
    data = [fit.Sample(block.problem, np.array(["direct"]), np.array([100.0]))]
    for part, time in zip(block.parts, (3.0, 4.0), strict=True):
        estimates = estimator(part.problem, estimator.candidates, estimator.terms.start)
        best = list(estimator.candidates)[np.nanargmin(estimates)]
        data.append(fit.Sample(part.problem, np.array([best]), np.array([time])))
    whole, *_ = fit.with_parts(data, [layers.Workload("net", {block: 1})], estimator)
    assert whole.names.tolist() == [native.APART, "direct"]
    assert whole.microseconds == pytest.approx([7, 100])


def test_the_tables_choose_well_on_architectures_that_they_were_not_fitted_to(source, family):
    estimator = library.Estimator(source.device, family)
    problems = [p for w in layers.read() if w.architecture in HELD_OUT for p in w.problems()]
    data = fit.samples(source, estimator, problems)
    assert len(data) > 400
    assert lost(data, estimator, estimator.terms.fitted[family]) < 1.05


def test_8_bit_layers_have_tables_of_their_own_that_choose_well(family, monkeypatch):
    saved = times.read(INT8[family])
    estimator = library.Estimator(saved.device, family)
    values = estimator.terms.fitted_int8[family]
    text = report.table_text(estimator, values, saved.device["name"])
    assert (TABLES / f"{family}_int8.inc").read_text() == text
    problems = [
        p for w in quantized.workloads() if w.architecture in HELD_OUT for p in w.problems()
    ]
    data = fit.samples(saved, estimator, problems)
    assert len(data) > 100
    assert lost(data, estimator, values) < lost(data, estimator, estimator.terms.fitted[family])

    monkeypatch.setenv("ONNXFUSE_FAMILY", "sm86" if family == "sm80" else "")
    device = library.device_facts()
    best = native.candidates(problems[0])[0]
    own = estimator.terms.fitted_int8[device["family"]]
    [expected] = library.Estimator(device, device["family"])(problems[0], [best.name], own)
    assert best.predicted == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--family", "sm70"], "--family takes sm75, sm80, sm90, not sm70"),
        ([], "is no file of times"),
    ],
)
def test_the_command_names_a_bad_argument(tmp_path, arguments, message):
    command = [sys.executable, "-m", "benchmarks.costs", layers.PATH, "--only", "fit", *arguments]
    result = subprocess.run(
        [*command, "--tables", tmp_path], capture_output=True, text=True, cwd=TABLES.parents[2]
    )
    assert result.returncode != 0
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("int8", [False, True])
def test_chains_are_chosen_well_and_only_where_they_gain(family, int8):
    name = f"h200{'_sm86' * (family == 'sm80')}_chains{'_int8' * int8}.xz"
    saved = times.read(layers.PATH.with_name(name))
    estimator = library.Estimator(saved.device, family)
    values = (estimator.terms.fitted_int8 if int8 else estimator.terms.fitted)[family]
    data = fit.samples(saved, estimator, [p for w in chains.workloads(int8) for p in w.problems()])
    assert len(data) > 100
    added = np.vectorize(fit.added_in_network, [float])
    inside = [
        replace(s, microseconds=s.microseconds + added(s.names, s.microseconds)) for s in data
    ]
    assert lost(inside, estimator, values) < 1.03
    for sample in data:
        chosen = sample.microseconds[estimator(sample.problem, sample.names, values).argmin()]
        assert chosen <= 1.1 * sample.microseconds[sample.names == native.APART], sample.problem


def test_mobile_blocks_are_chosen_well(family):
    saved = times.read(layers.PATH.with_name(f"h200{'_sm86' * (family == 'sm80')}_mobile.xz"))
    estimator = library.Estimator(saved.device, family)
    values = estimator.terms.fitted[family]
    data = fit.samples(saved, estimator, [p for w in mobile.workloads() for p in w.problems()])
    data = [sample for sample in data if native.APART in sample.names]
    chosen = [s.microseconds[estimator(s.problem, s.names, values).argmin()] for s in data]
    ratios = np.divide(chosen, [s.microseconds[s.names == native.APART][0] for s in data])
    assert len(ratios) > 50
    assert max(ratios) < 1.05
    assert np.mean(ratios) < 0.96


@pytest.mark.parametrize(("name", "family"), [("h200.xz", "sm90"), ("h200_sm86_mobile.xz", "sm80")])
def test_slim_is_chosen_only_where_it_was_no_slower(name, family):
    saved = times.read(layers.PATH.with_name(name))
    estimator = library.Estimator(saved.device, family)
    ratios = []
    for sample in fit.samples(saved, estimator, saved.microseconds):
        order = estimator(sample.problem, sample.names, estimator.terms.fitted[family]).argsort()
        is_slim = np.char.startswith(sample.names[order], "slim")
        if is_slim[0] and not is_slim.all():
            ratios.append(sample.microseconds[order[0]] / sample.microseconds[order[~is_slim][0]])
    assert len(ratios) > 50
    assert max(ratios) < 1.05
    assert np.mean(ratios) < 0.96
