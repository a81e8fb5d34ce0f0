"""The benchmarks' processes take turns, share memory, and outlive each other's failures."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.running.workers import results

# The test process has threads, but the tasks use none of their locks.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
PATIENCE = 30


def reaches(pid, states):
    """Whether the process comes to one of these states of /proc. X is for one that is gone."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            state = "X"
        if state in states:
            return True
        time.sleep(0.01)
    return False


def with_a_child(pids, done):
    def task(_):
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
            pids.put([os.getpid(), child.pid])
            yield "started"
            done.acquire(timeout=PATIENCE)
            child.communicate(b"\n")
        yield "finished"

    return task


def test_a_turn_suspends_the_others_and_their_children():
    pids, done = FORK.SimpleQueue(), FORK.Semaphore(0)

    def timer(machine):
        others = pids.get()
        with machine.alone():
            suspended = [reaches(pid, "Tt") for pid in others]
        done.release()
        yield suspended

    found = list(results([with_a_child(pids, done), timer], 2, 0))
    assert [value for number, value in found if number == 1] == [[True, True]]
    assert [value for number, value in found if number == 0] == ["started", "finished"]


@pytest.mark.parametrize("failure", [lambda: 1 / 0, lambda: os._exit(1)])
def test_a_failure_in_a_turn_frees_the_machine(failure):
    holding = FORK.Semaphore(0)

    def failing(machine):
        with machine.room(10):
            holding.release()
            yield "before"
            with machine.alone():
                failure()
        yield "after"

    def waiting(machine):
        holding.acquire(timeout=PATIENCE)
        with machine.room(10), machine.alone():
            pass
        yield "measured"

    assert list(results([failing, waiting], 2, 10)) == [(0, "before"), (1, "measured")]


@pytest.mark.parametrize(("processes", "size"), [(3, 6), (3, 11), (1, 1)])
def test_tasks_that_do_not_fit_together_follow_each_other(processes, size):
    def task(machine):
        with machine.room(size):
            yield 1
            time.sleep(0.05)
            yield -1

    assert [step for _, step in results([task] * 3, processes, 10)] == [1, -1] * 3


def test_tasks_that_fit_run_together():
    meeting = FORK.Barrier(2)

    def task(machine):
        with machine.room(5):
            yield meeting.wait(PATIENCE)

    assert sorted(place for _, place in results([task] * 2, 2, 10)) == [0, 1]


def test_an_abandoned_run_leaves_no_process():
    pids = FORK.SimpleQueue()
    coming = results([with_a_child(pids, FORK.Semaphore(0))], 1, 0)
    assert next(coming) == (0, "started")
    coming.close()
    assert [reaches(pid, "XZ") for pid in pids.get()] == [True, True]
