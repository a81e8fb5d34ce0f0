"""Saves that race, are killed or overwrite something lose nothing, and leave nothing behind."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from onnxfuse.cli.files import write_text
from onnxfuse.files import atomic, model_io
from onnxfuse.files.model_io import load_model, save_model
from tests.support.graphs import build

# The calls that a save with a data file makes, when it replaces one with other weights.
STEPS = [("fsync", 1), ("fsync", 2), ("replace", 1), ("replace", 2), ("unlink", 3)]


def model(filters):
    return build("c = Conv(x, w) y = Relu(c)", w=(filters, 4, 3, 3))


def suffixes(folder):
    return sorted(path.suffix for path in folder.iterdir())


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def large(monkeypatch):
    """Every model counts as large enough for a data file."""
    monkeypatch.setattr(model_io, "EXTERNAL_DATA_BYTES", 0)


@pytest.fixture
def out(tmp_path):
    save_model(model(16), tmp_path / "out.onnx")
    return tmp_path / "out.onnx"


@pytest.mark.parametrize("step", STEPS, ids=str)
@pytest.mark.parametrize("filters", [(32, 16), (32, 32), (32, 64), (16, 32)], ids=str)
def test_a_second_save_at_any_step_of_the_first(out, step, filters, monkeypatch):
    (name, count), calls, rivals = step, itertools.count(1), []
    real = getattr(os, name)

    def interrupted(*arguments, **options):
        if threading.current_thread() is threading.main_thread() and next(calls) == count:
            rivals.append(pool.submit(save_model, model(filters[1]), out))
            # The rival either finishes, or has to wait for its turn.
            wait(rivals, timeout=0.1)
        return real(*arguments, **options)

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(os, name, interrupted)
        save_model(model(filters[0]), out)
        for rival in rivals:
            rival.result()
    # A save of the same weights has no data file to remove.
    assert rivals or (name, filters[0]) == ("unlink", 16)
    assert load_model(out) in map(model, filters)
    assert suffixes(out.parent) == [".data", ".onnx"]


def test_many_saves_at_once(out):
    models = [model(filters) for filters in (16, 32, 48)]
    with ThreadPoolExecutor(6) as pool:
        for _ in range(10):
            list(pool.map(save_model, 2 * models, itertools.repeat(out)))
            assert load_model(out) in models
            assert suffixes(out.parent) == [".data", ".onnx"]


KILLED_SAVE = """
import itertools, os, signal, sys
from onnxfuse.files import model_io
source, target, name, count = sys.argv[1:]
real, calls = getattr(os, name), itertools.count(1)
def fatal(*arguments):
    if next(calls) == int(count):
        os.kill(os.getpid(), signal.SIGKILL)
    real(*arguments)
setattr(os, name, fatal)
model_io.EXTERNAL_DATA_BYTES = 0
model_io.save_model(model_io.load_model(source), target)
"""


def run_until_killed(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], timeout=120)
    assert done.returncode == -signal.SIGKILL


@pytest.mark.parametrize("step", STEPS[1:], ids=str)
def test_the_next_save_removes_what_a_kill_left(out, step, tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "model.onnx"
    save_model(model(32), source)
    run_until_killed(KILLED_SAVE, source, out, *step)
    assert load_model(out) == model(32 if step[0] == "unlink" else 16)
    assert len(suffixes(out.parent)) > 2
    save_model(model(48), out)
    assert suffixes(out.parent) == [".data", ".onnx"]


def test_a_scratch_folder_lasts_as_long_as_its_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    script = """
import os, signal
from onnxfuse.files.atomic import scratch_folder
with scratch_folder() as folder:
    (folder / "model.onnx").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    run_until_killed(script)
    assert suffixes(tmp_path) == [".tmp"]
    with atomic.scratch_folder() as first, atomic.scratch_folder() as second:
        assert set(tmp_path.iterdir()) == {first.parent, second.parent}
        assert mode(first.parent) == 0o700
        with atomic.exclusive(first):  # as a save with a data file does
            (first / "model.onnx").touch()
    assert suffixes(tmp_path) == []


def test_a_draft_that_is_removed_before_it_is_locked_is_made_again(out, monkeypatch):
    real = fcntl.flock

    def late(descriptor, operation):
        monkeypatch.setattr(fcntl, "flock", real)
        write_text(out.with_name("page.html"), "a rival")
        real(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", late)
    save_model(model(32), out)
    assert load_model(out) == model(32)
    assert suffixes(out.parent) == [".data", ".html", ".onnx"]


def test_a_file_system_without_locks_is_written_to(out, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    save_model(model(32), out)
    assert load_model(out) == model(32)
    assert suffixes(out.parent) == [".data", ".onnx"]


def test_other_files_are_left_alone(out):
    names = [".onnxfuse-notes.tmp", "out.onnx.data", "other.onnx.0123456789abcdef.data"]
    for name in names:
        out.with_name(name).touch()
    os.mkfifo(out.with_name("pipe.json"))
    out.with_name("dangling.onnx").symlink_to("nowhere")
    save_model(model(32), out)
    assert all(out.with_name(name).exists() for name in names)
    assert len(suffixes(out.parent)) == len(names) + 4


def move_behind_a_link(path, new):
    path.rename(new)
    path.symlink_to(new.name)


@pytest.mark.parametrize("keep", [shutil.copy, os.rename, os.link, move_behind_a_link])
def test_an_earlier_output_that_was_kept_keeps_its_weights(out, keep):
    keep(out, out.with_name("first.bak"))
    for filters in (32, 48):
        save_model(model(filters), out)
    assert (load_model(out.with_name("first.bak")), load_model(out)) == (model(16), model(48))
    assert suffixes(out.parent) == [".bak", ".data", ".data", ".onnx"]


WRITERS = {
    "model": lambda path: save_model(model(32), path),
    "page": lambda path: write_text(path, "new"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o755], ids=oct)
def test_overwriting_keeps_the_mode_and_a_data_file_shares_it(write, wanted, tmp_path):
    path = tmp_path / "out"
    path.touch()
    path.chmod(wanted)
    os.utime(path, (0, 0))
    write(path)
    for written in tmp_path.iterdir():
        assert mode(written) == wanted
        assert written.stat().st_mtime > 0


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_new_file_follows_the_umask(write, tmp_path):
    before = os.umask(0o027)
    try:
        write(tmp_path / "out")
    finally:
        os.umask(before)
    assert set(map(mode, tmp_path.iterdir())) == {0o640}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_overwriting_keeps_the_owner(out):
    os.chown(out, 1234, 5678)
    save_model(model(32), out)
    assert {(p.stat().st_uid, p.stat().st_gid) for p in out.parent.iterdir()} == {(1234, 5678)}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_link_is_replaced_and_what_it_led_to_is_kept(out, write, tmp_path_factory):
    link = tmp_path_factory.mktemp("links") / out.name
    link.symlink_to(out)
    out.chmod(0o640)
    write(link)
    assert (link.is_symlink(), mode(link)) == (False, 0o640)
    assert load_model(out) == model(16)
