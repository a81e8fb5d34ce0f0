"""How a benchmark is set up, and how its results are shown."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.cli import page, terminal
from onnxfuse.harness.inputs import input_specs
from onnxfuse.harness.runner import RunError
from onnxfuse.measure import benchmark
from onnxfuse.measure.benchmark import Benchmark, Contender
from onnxfuse.measure.profile import Layer
from onnxfuse.measure.serving import Point
from onnxfuse.measure.standard_nodes import StandardNode, profile_standard_nodes
from onnxfuse.measure.timing import Job, Timing, time_in_subprocess
from onnxfuse.parity import probes
from onnxfuse.report import Leftover

HOSTILE = '[/bold]"><script>alert(1)</script>'


def timing(median_ms, cuda_graph=False):
    return Timing(
        median_ms, 1.1 * median_ms, 100, 250.0, 64 << 20, cuda_graph, 1.2 * median_ms, 5.0
    )


RESULT = Benchmark(
    "cuda",
    "Some GPU",
    "1.32.0",
    "fp16",
    {HOSTILE: (1, 3, 8, 8)},
    parity=None,
    contenders=(
        Contender("original, default", "", timing(8.0), 125.0),
        Contender("original, best", HOSTILE, timing(3.0), 333.3),
        Contender("fused, default", "", timing(2.0), 500.0),
        Contender("fused, best", "CUDA graph", timing(1.5), 666.7),
    ),
    layers=(Layer(HOSTILE, "FusedConv", "kernel", HOSTILE, 20.0, 5.0, "memory"),),
    standard_ops={HOSTILE: 1},
    leftovers=(Leftover(HOSTILE, "its weights are computed"),),
    notes=(HOSTILE,),
    sweep=tuple(
        Point(model, batch, threads, rate * batch * threads, 1.0, 2.0)
        for model, rate in (("original", 100), ("fused", 300), ("Tensorrt", 200))
        for batch in (1, 8)
        for threads in (1, 4)
    ),
    standard_nodes=(StandardNode(HOSTILE, "Softmax", "CUDAExecutionProvider", 12.0),),
)


def test_the_speedup_is_best_against_best():
    result = json.loads(json.dumps(RESULT.to_dict()))
    assert result["speedup"] == 2.0
    assert result["contenders"][0]["p95_ms"] == 8.8


def test_the_table_shows_names_as_text(capsys):
    terminal.print_benchmark(RESULT)
    lines = capsys.readouterr().out.splitlines()
    row = next(line for line in lines if line.startswith("original, best"))
    assert row.split()[2:] == ["3.000", "3.300", "3.600", "5.000", "333", "250", "64", HOSTILE]


def test_the_page_is_self_contained_and_shows_names_as_text():
    tags, attributes, texts = set(), set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.update(pairs)

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(page.render(RESULT, HOSTILE))
    assert tags.isdisjoint({"script", "link", "img"})
    assert {name for name, _ in attributes}.isdisjoint({"src", "href"})
    assert {("style", "width:100.0%"), ("style", "width:25.0%"), ("title", HOSTILE)} <= attributes
    assert texts.count(HOSTILE) == 6
    assert "its weights are computed" in texts


def test_the_best_original_is_the_fastest_setting_that_runs(monkeypatch):
    def time_job(job):
        if job.cuda_options.get("fuse_conv_bias"):
            raise RunError("no engine")
        assert job.cuda_options["use_tf32"] == 0
        assert job.with_library == (job.model_path == "fused")
        return timing(2.0 if job.cuda_options.get("prefer_nhwc") else 4.0, job.cuda_graph)

    monkeypatch.setattr(benchmark, "time_in_subprocess", time_job)
    feeds = {"x": np.zeros((8, 3))}
    jobs = list(benchmark._jobs(Job("original", feeds, "cuda", 1.0), "fused", "fp32"))
    contenders, [note] = benchmark._race(jobs, feeds, lambda *_: None)
    assert [entry.name for entry in contenders] == [entry.name for entry in RESULT.contenders]
    assert contenders[1].settings == "use_tf32=0, prefer_nhwc=1, CUDA graph"
    assert contenders[1].throughput == 4000
    assert "no engine" in note


def test_inputs_that_suit_neither_model_are_not_blamed_on_the_fused_one(monkeypatch):
    def refuse(job):
        raise RunError("a wrong size")

    monkeypatch.setattr(benchmark, "time_in_subprocess", refuse)
    jobs = list(benchmark._jobs(Job("original", {}, "cpu", 1.0), "fused", "fp32"))
    with pytest.raises(RunError, match="neither model runs on these inputs: a wrong size"):
        benchmark._race(jobs, {}, lambda *_: None)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_baseline_is_float16_with_the_fused_models_shapes(sample, precision):
    original = sample("unet")
    fused = onnxfuse.optimize(original, precision=precision, shapes={"image": (2, 3, 16, 32)}).model
    baseline = benchmark._equal_baseline(original, fused, precision)
    assert probes.element_types(baseline) & set(probes.NARROW_TYPES) == {onnx.TensorProto.FLOAT16}
    assert input_specs(baseline)[0].dims == (2, 3, 16, 32)
    assert input_specs(original)[0].dims == ("batch", 3, "height", "width")


def test_a_workers_failure_comes_back_as_its_message(tmp_path):
    with pytest.raises(RunError, match=r"absent\.onnx"):
        time_in_subprocess(Job(str(tmp_path / "absent.onnx"), {}, "cpu", 0.01))


def test_guessed_inputs_do_not_pass_parity(monkeypatch):
    monkeypatch.setattr(benchmark, "time_in_subprocess", lambda job: timing(1.0))
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        g (float[9, 4] x, int64[3] ids) => (float[3, 4] y) { y = Gather (x, ids) }"""
    )
    assert onnxfuse.bench(model, model, device="cpu").parity.status == "not verified"
    inputs = {"x": np.ones((9, 4), np.float32), "ids": np.array([8, 0, 3])}
    assert onnxfuse.bench(model, model, device="cpu", inputs=inputs).parity.passed


def test_the_page_plots_each_model_for_each_count_of_threads():
    plots = re.findall("<svg.*?</svg>", page.render(RESULT, "title"))
    assert len(plots) == 2
    lines = {g.get("class"): g[0].get("points") for g in ElementTree.fromstring(plots[1]).iter("g")}
    assert list(lines) == ["original", "fused", "rival"]
    # The best point is at the top of the frame, and an eighth of it an eighth of the way up.
    assert lines["fused"] == "119.0,152.0 229.0,12.0"


def test_no_speedup_is_stated_on_the_cpu(capsys):
    for result in (RESULT, replace(RESULT, device="cpu", gpu=None)):
        terminal.print_benchmark(result)
        for text in (capsys.readouterr().out, page.render(result, "title")):
            assert ("2.00x" in text) == (result is RESULT)


def test_a_single_original_is_optimized_and_swept_beside_another_provider(sample):
    options = {"device": "cpu", "seconds": 0.01, "shapes": {"image": (2, 3, 16, 16)}}
    result = onnxfuse.bench(
        sample("unet"), precision="FP16", batches=[3, 1], threads=[2], against=["cpu"], **options
    )
    assert (result.parity.status, result.precision) == ("passed", "fp16")
    assert [entry.name for entry in result.contenders] == [
        "original, default",
        "fused, default",
        "CPU",
    ]
    points = [(point.model, point.batch, point.threads) for point in result.sweep]
    assert points == [(name, n, 2) for name in ("original", "fused", "CPU") for n in (1, 3)]
    assert all(0 < point.median_ms <= point.p99_ms for point in result.sweep)
    assert len(json.loads(json.dumps(result.to_dict()))["sweep"]) == 6


def test_a_single_optimized_model_is_timed_alone_even_without_its_bodies(sample):
    shapes = {"image": (1, 3, 16, 16)}
    model = onnxfuse.optimize(sample("unet"), shapes=shapes, function_bodies=False).model
    result = onnxfuse.bench(model, device="cpu", seconds=0.01)
    assert [entry.name for entry in result.contenders] == ["fused, default"]
    assert (result.parity, result.speedup) == (None, None)
    for options, message in [
        ({"batches": [4]}, "batch size is fixed, so it cannot be timed at 4"),
        ({"threads": [0]}, "count of threads must be a positive integer, and is 0"),
        ({"against": ["tensorflow"]}, "no provider 'tensorflow', only .*CPUExecutionProvider"),
        ({"against": ["cpu"]}, "give that too"),
        ({"precision": "fp16"}, "not optimized yet"),
    ]:
        with pytest.raises(onnxfuse.InputError, match=message):
            onnxfuse.bench(model, device="cpu", **options)


def test_only_the_runtimes_own_nodes_are_profiled(fused_sample, tmp_path):
    onnx.save(fused_sample("resnet"), path := tmp_path / "model.onnx")
    feeds = {"image": np.ones((1, 3, 16, 16), np.float32)}
    nodes = profile_standard_nodes(Job(str(path), feeds, "cpu", 0.01, with_library=True))
    assert [(node.op, node.provider) for node in nodes] == [("Reshape", "CPUExecutionProvider")]
    assert nodes[0].microseconds > 0


@pytest.mark.parametrize(("after", "warns"), [(1.0, False), (1.99, True), (3.0, True)])
def test_the_quick_timing_warns_if_there_is_no_gain(capsys, after, warns):
    terminal.print_quick_timing({"original_ms": 2.0, "optimized_ms": after})
    out, err = capsys.readouterr()
    assert f"2.000 ms -> {after:.3f} ms ({2 / after:.2f}x)" in out
    assert ("no faster" in err) == warns
