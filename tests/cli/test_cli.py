"""The commands as a user meets them: files in, files out, messages and exit codes."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse import cli
from onnxfuse.files import model_io
from tests.support.faults import shift_one_bias

HOSTILE = "[red]<b>\x1b[2J\n"


def tiny(signature="(float[n, 8, h, w] x) => (float[n, 8, h, w] y)", tail="y = Relu (c)"):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ c = Conv (x, k, b) {tail} }}")
    random = np.random.default_rng(0)
    for name, shape in (("k", (8, 8, 1, 1)), ("b", (8,))):
        values = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """Runs a command line in a folder that holds model.onnx."""
    monkeypatch.chdir(tmp_path)
    onnx.save(tiny(), "model.onnx")

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["onnxfuse", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capfd.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return invoke


def run_script(script, *arguments):
    roots = [str(Path(onnxfuse.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, roots))}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(run, arguments, message):
    before = snapshot()
    result = run(*arguments)
    assert result.code == 2
    assert "Parity" not in result.out
    assert "Wrote" not in result.out
    assert result.err.startswith("error: ")
    assert result.err.count("\n") == 1
    assert message in result.err
    assert snapshot() == before


def save_external(path, location="weights.bin"):
    onnx.save(tiny(), path, save_as_external_data=True, location=location, size_threshold=0)


def test_optimize_reports_checks_and_writes(run):
    result = run("optimize", "model.onnx", "--device", "cpu")
    assert (result.code, result.err) == (0, "")
    for line in (
        "Conv+Relu",
        "Parity: passed",
        "GPU kernels were not run",
        "Wrote model.fused.onnx",
    ):
        assert line in result.out
    assert "FusedConv" in {node.op_type for node in onnx.load("model.fused.onnx").graph.node}
    assert run("verify", "model.onnx", "model.fused.onnx").code == 0


def test_ordinary_forms_work(run):
    Path("mes modèles").mkdir()
    Path("model.onnx").rename("mes modèles/Réseau v1.2.ONNX")
    options = ["--precision", "FP16", "--shape", "x:1X8X4X6", "--device", "CPU", "--json"]
    result = json.loads(run("optimize", "mes modèles/Réseau v1.2.ONNX", *options).out)
    assert result["output"] == "mes modèles/Réseau v1.2.fused.onnx"
    assert (result["precision"], result["fusions"]) == ("fp16", {"Conv+Relu": 1})
    assert result["parity"]["input_shapes"] == {"x": [1, 8, 4, 6]}
    assert result["parity"]["passed"]
    assert Path(result["output"]).is_file()


def test_a_hugging_face_cache_works(run):
    Path("blobs").mkdir()
    Path("snapshot").mkdir()
    save_external("blobs/model.onnx")
    for name, digest in (("model.onnx", "aa"), ("weights.bin", "bb")):
        Path("blobs", name).rename(Path("blobs", digest))
        Path("snapshot", name).symlink_to(f"../blobs/{digest}")
    assert "Parity: passed" in run("optimize", "snapshot/model.onnx").out
    assert Path("snapshot/model.fused.onnx").is_file()


def save_loud():
    loud = tiny(tail="a = Abs (c) y = Sqrt (a)")
    loud.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(np.full((8, 8, 1, 1), 3e4, np.float32), "k")
    )
    onnx.save(loud, "model.onnx")


def test_failed_parity_exits_1_and_writes_nothing(run):
    Path("model.fused.onnx").write_bytes(b"an earlier output")
    before = snapshot()
    options = ["optimize", "model.onnx", "--precision", "fp16", "--rtol", "0", "--atol", "1e-7"]
    result = run(*options)
    assert result.code == 1
    for line in ("Parity: failed", "atol=1e-07", "Nothing was written. Add --layers"):
        assert line in result.out
    assert "--layers" not in run(*options, "--layers").out
    assert snapshot() == before
    assert "not checked" in run(*options, "--no-verify").out


def test_what_overflows_float16_is_kept_wide_and_checked_again(run):
    save_loud()
    result = run("optimize", "model.onnx", "--precision", "fp16")
    assert result.code == 0
    for line in ("Float16 overflows at c: values reach", "kept in float32: c, a", "Parity: passed"):
        assert line in result.out
    assert "--keep-fp32" not in result.out
    report = json.loads(run("optimize", "model.onnx", "--precision", "fp16", "--json").out)
    assert report["parity"]["passed"]
    assert "float16 overflowed at c" in report["notes"][-1]


def test_the_advice_on_an_overflow_works(run):
    save_loud()
    run("optimize", "model.onnx", "--precision", "fp16", "--no-verify")
    result = run("verify", "model.onnx", "model.fused.onnx")
    assert (result.code, "First float16 overflow" in result.out) == (1, True)
    advice = result.out.partition("Optimize again with: ")[2].splitlines()[0].split()
    again = run("optimize", "model.onnx", "--precision", "fp16", *advice)
    assert (again.code, "overflow" in again.out) == (0, False)


def test_the_report_comes_before_the_check(run, monkeypatch, capfd):
    def verify(*_, **__):
        assert "Conv+Relu" in capfd.readouterr().out
        raise onnxfuse.InputError("reached")

    monkeypatch.setattr(onnxfuse, "verify", verify, raising=False)
    assert run("optimize", "model.onnx").err == "error: reached\n"


def test_a_shape_for_the_check_leaves_the_model_open(run):
    assert "x 3x8x5x7" in run("optimize", "model.onnx", "--verify-shape", "x=3x8x5x7").out
    assert onnx.load("model.fused.onnx").graph.input[0] == tiny().graph.input[0]


def test_inputs_may_be_several_files_and_a_folder(run):
    Path("more").mkdir()
    for seed, name in enumerate(("first.npy", "more/a.npy", "more/b.npy")):
        np.save(name, np.random.default_rng(seed).normal(size=(1, 8, 3, 4 + seed)))
    result = run("optimize", "model.onnx", "--inputs", "first.npy", "--inputs", "more")
    for text in ("Parity: passed", "x 1x8x3x4, in 3 samples", "converted from float64 to float32"):
        assert text in result.out


def test_verify_and_bench_exit_1_on_a_wrong_model(run):
    onnx.save(shift_one_bias(onnxfuse.optimize("model.onnx").model, position=0)[0], "wrong.onnx")
    result = run("verify", "model.onnx", "wrong.onnx", "--json")
    assert (result.code, json.loads(result.out)["status"]) == (1, "failed")
    assert run("verify", "model.onnx", "wrong.onnx", "--atol", "2", "--rtol", "0").code == 0
    result = run("bench", "model.onnx", "wrong.onnx", "--report", "page.html")
    assert result.code == 1
    assert "Nothing was timed" in result.out
    assert not Path("page.html").exists()


def test_an_unverifiable_model_is_written_with_a_warning(run):
    signature = "(float[1, 8, 2, 3] x, int64[2] size) => (float[?, ?] y)"
    onnx.save(tiny(signature, "y = Reshape (c, size)"), "model.onnx")
    result = run("optimize", "model.onnx")
    assert result.code == 0
    assert "not verified" in result.err
    assert "--inputs" in result.out
    assert "passed" not in result.out
    assert run("verify", "model.onnx", "model.fused.onnx").code == 2
    result = run("optimize", "model.onnx", "--strict", "-o", "strict.onnx")
    assert (result.code, Path("strict.onnx").exists()) == (2, False)
    assert "Nothing was written" in result.out
    np.savez("in.npz", x=np.ones((1, 8, 2, 3), np.float32), size=np.array([6, 8]))
    assert run("verify", "model.onnx", "model.fused.onnx", "--inputs", "in.npz").code == 0


def write_checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


def write_cycle(path):
    onnx.save(tiny(tail="p = Add (c, y) y = Relu (p)"), path)


def write_short_data(path):
    save_external(path)
    os.truncate("weights.bin", 100)


def write_without_data(path):
    save_external(path)
    os.remove("weights.bin")


def write_escaping_data(path):
    save_external(path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    path.write_bytes(model.SerializeToString())


BAD_MODELS = {
    "does not exist": lambda path: None,
    "is empty": Path.touch,
    "truncated": lambda path: path.write_bytes(tiny().SerializeToString()[:200]),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "PyTorch checkpoint": write_checkpoint,
    "directory": Path.mkdir,
    "cycle": write_cycle,
    "is missing": write_without_data,
    "too short": write_short_data,
    "outside the model's folder": write_escaping_data,
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model_is_refused_by_every_command(run, message):
    BAD_MODELS[message](Path("bad.onnx"))
    for arguments in (
        ["optimize", "bad.onnx"],
        ["verify", "bad.onnx", "model.onnx"],
        ["verify", "model.onnx", "bad.onnx"],
        ["bench", "model.onnx", "bad.onnx"],
        ["tune", "bad.onnx"],
    ):
        assert_refused(run, arguments, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shape", "image:1x8x4x4"], "'image'"),
        (["--shape", "x:8x4x4"], "rank"),
        (["--shape", "x:1x3x4x4"], "8"),
        (["--shape", "x:big"], "positive sizes"),
        (["--shape", "x:9999x8x9999x9999"], "limit"),
        (["--device", "tpu"], "choose auto, cuda or cpu"),
        (["--inputs", "absent.npz"], "absent.npz"),
        (["--inputs", "model.onnx"], "not an .npz file"),
    ],
)
def test_a_bad_option_is_refused_by_every_command(run, options, message):
    assert_refused(run, ["optimize", "model.onnx", *options], message)
    for command in ("verify", "bench"):
        assert_refused(run, [command, "model.onnx", "model.onnx", *options], message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--precision", "int4"], "fp16"),
        (["--strict", "--no-verify"], "--strict needs the check"),
        (["--rtol", "-1"], "rtol must be"),
        (["--verify-shape", "x:big"], "--verify-shape 'x:big'"),
        (["--verify-shape", "1x8x4x4", "--shape", "1x8x2x2"], "freezes input 'x'"),
        (["-o", "absent/out.onnx"], "its folder does not exist"),
        (["-o", "."], "it is a directory"),
        (["-o", "./model.onnx"], "it is an input of this command"),
        (["-o", "n" * 300], "too long"),
    ],
)
def test_a_bad_optimize_option_is_refused(run, options, message):
    assert_refused(run, ["optimize", "model.onnx", *options], message)


def test_the_output_may_not_replace_the_models_own_weights(run):
    save_external("big.onnx")
    assert_refused(run, ["optimize", "big.onnx", "-o", "weights.bin"], "an input of this command")


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": np.zeros((1, 8, 2, 2), np.float32)}, "named 'image', but the model's are 'x'"),
        ({"x": np.zeros((1, 8, 2, 2), np.uint8)}, "has type float32, not uint8"),
        ({"x": np.zeros((8, 2, 2), np.float32)}, "has rank 4"),
        ({"x": np.zeros((1, 3, 2, 2), np.float32)}, "has shape nx8xhxw, not 1x3x2x2"),
        ({"x": np.array([Tripwire()])}, "only plain numeric arrays"),
    ],
)
def test_a_bad_npz_is_refused(run, arrays, message):
    np.savez("in.npz", **arrays)
    assert_refused(run, ["optimize", "model.onnx", "--inputs", "in.npz"], message)


@pytest.mark.parametrize("external_data_bytes", [0, 1 << 30])
def test_a_full_disk_leaves_the_earlier_output_whole(run, monkeypatch, external_data_bytes):
    def fill_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(model_io, "EXTERNAL_DATA_BYTES", external_data_bytes)
    assert run("optimize", "model.onnx").code == 0
    monkeypatch.setattr(os, "fsync", fill_disk)
    assert_refused(run, ["optimize", "model.onnx", "--precision", "fp16"], "No space left")


def test_a_kill_during_the_save_leaves_the_earlier_output_whole(run):
    Path("model.fused.onnx").write_bytes(b"an earlier output")
    before = snapshot()
    script = (
        "import os, signal, onnxfuse.cli;"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL);"
        "onnxfuse.cli.main()"
    )
    done = run_script(script, "optimize", "model.onnx", "--no-verify")
    assert done.returncode == -signal.SIGKILL
    assert before.items() <= snapshot().items()


@pytest.mark.parametrize("broken", ["None", "types.ModuleType('onnxruntime')"])
def test_a_broken_onnx_runtime_is_named_with_its_fix(run, broken):
    script = f"import sys, types, onnxfuse.cli; sys.modules['onnxruntime'] = {broken};"
    done = run_script(script + "onnxfuse.cli.main()", "optimize", "model.onnx")
    assert done.returncode == 2
    assert done.stderr.startswith("error: ONNX Runtime does not import")
    assert "pip install" in done.stderr


def test_an_old_onnx_runtime_is_not_mistaken_for_failed_parity(run, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.24.2")
    assert_refused(run, ["optimize", "model.onnx", "--device", "cpu"], "older than 1.27")


def test_an_unusable_temporary_folder_is_refused(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", "absent")
        assert_refused(run, ["bench", "model.onnx", "model.onnx", "--device", "cpu"], "absent")


def test_a_shape_needs_no_name_if_there_is_one_input(run):
    result = json.loads(run("optimize", "model.onnx", "--shape", "1,8,4,6", "--json").out)
    assert result["parity"]["input_shapes"] == {"x": [1, 8, 4, 6]}
    assert "x 2x8x3x5" in run("verify", "model.onnx", "model.onnx", "--shape", "2X8X3X5").out
    twice = ["--shape", "1x8x4x6", "--shape", "x:1x8x4x6"]
    assert_refused(run, ["optimize", "model.onnx", *twice], "twice")
    signature = "(float[n, 8, h, w] x, float[n, 8, h, w] z) => (float[n, 8, h, w] y)"
    onnx.save(tiny(signature, "y = Add (c, z)"), "model.onnx")
    assert_refused(run, ["optimize", "model.onnx", "--shape", "1x8x4x6"], "are 'x', 'z'")


def test_names_from_a_model_stay_text(run):
    model = tiny()
    model.graph.input[0].name = model.graph.node[0].input[0] = HOSTILE
    model.graph.output[0].name = model.graph.node[1].output[0] = HOSTILE + "out"
    onnx.save(model, "model.onnx")
    outputs = [
        run("optimize", "model.onnx").out,
        run("verify", "model.onnx", "model.fused.onnx", "--shape", "absent:1").err,
    ]
    for text in outputs:
        assert r"[red]<b>\x1b[2J\n" in text
        assert "\x1b" not in text
    result = json.loads(run("verify", "model.onnx", "model.fused.onnx", "--json").out)
    assert list(result["input_shapes"]) == [HOSTILE]


def test_bench_prints_a_plain_table_and_writes_its_page(run):
    run("optimize", "model.onnx")
    options = ["--device", "cpu", "--seconds", "0.02", "--shape", "x:2,8,5,7", "--report", "p.html"]
    result = run("bench", "model.onnx", "model.fused.onnx", *options)
    assert (result.code, result.err) == (0, "")
    for text in ("x 2x8x5x7", "p95 ms", "original, default", "fused, default", "Timed on the CPU"):
        assert text in result.out
        assert text in Path("p.html").read_text()
    assert "\x1b" not in result.out


def test_info_and_help(run):
    assert onnxfuse.get_library_path() in run("info").out
    assert json.loads(run("info", "--json").out)["onnxfuse"] == onnxfuse.__version__
    assert run("--version").out == f"onnxfuse {onnxfuse.__version__}\n"
    assert all(
        name in run("--help").out for name in ("optimize", "verify", "bench", "tune", "info")
    )
    assert run("optimise").code == 2


def test_optimize_takes_numbers_as_people_type_them(run):
    models = set()
    for mean in ("1,2,3,4,5,6,7,8", "[1, 2, 3, 4, 5, 6, 7, 8]", "1 2 3 4 5 6 7 8.0"):
        options = ["--uint8-input", "--mean", mean, "--std", "255", "--fp16-outputs", "--no-verify"]
        assert run("optimize", "model.onnx", *options, "--no-function-bodies").code == 0
        models.add(Path("model.fused.onnx").read_bytes())
    [model] = map(onnx.load_from_string, models)
    types = [
        value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)
    ]
    assert (types, len(model.functions)) == ([onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT16], 0)
    assert_refused(run, ["optimize", "model.onnx", "--std", "255"], "need --uint8-input")
    assert_refused(run, ["optimize", "model.onnx", "--uint8-input", "--std", "a"], "takes numbers")
    assert_refused(run, ["bench", "model.onnx", "--batch", "1.5"], "takes whole numbers")
