"""Runs tasks in processes of their own, and suspends all the others while one is timing.

Building contenders takes far longer than timing them, so this keeps the cores busy and still
gives each measurement an idle machine.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

# A suspended process leaves the launches that it has queued.
_DRAIN_SECONDS = 0.05


class Machine:
    """What a task asks for its share of the machine."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def alone(self) -> AbstractContextManager[None]:
        """No other task runs meanwhile. Do not yield a result in here."""
        return self._granted(("alone", None), "together")

    def room(self, size: float) -> AbstractContextManager[None]:
        """Waits until so many bytes of the GPU's memory are spare, or no task holds any."""
        return self._granted(("hold", size), "release")

    @contextlib.contextmanager
    def _granted(self, request: tuple[str, float | None], ending: str) -> Iterator[None]:
        self._pipe.send(request)
        self._pipe.recv()
        try:
            yield
        finally:
            self._pipe.send((ending, None))


Task = Callable[[Machine], Iterable[Any]]


@dataclass
class _Worker:
    number: int
    process: BaseProcess
    held: float = 0


def results(tasks: Sequence[Task], processes: int, memory: float) -> Iterator[tuple[int, Any]]:
    """Each task's number with what it yields, as that comes. Tasks start in their order.

    A task that fails prints why, and the others go on. The caller must not have started CUDA.
    """
    unstarted = deque(enumerate(tasks))
    workers: dict[Connection, _Worker] = {}
    wanted: dict[Connection, float] = {}
    try:
        while unstarted or workers:
            while unstarted and len(workers) < processes:
                workers.update([_start(*unstarted.popleft())])
            for pipe in wait(list(workers)):
                match _receive(pipe):
                    case "result", value:
                        yield workers[pipe].number, value
                    case "alone", _:
                        _give_turn(pipe, [w for p, w in workers.items() if p is not pipe])
                    case "hold", size:
                        wanted[pipe] = size
                    case "release", _:
                        workers[pipe].held = 0
                    case _:
                        wanted.pop(pipe, None)
                        _end([workers.pop(pipe)])
            for pipe, size in list(wanted.items()):
                held = sum(worker.held for worker in workers.values())
                if held and held + size > memory:
                    break
                workers[pipe].held = wanted.pop(pipe)
                _answer(pipe)
    finally:
        _end(list(workers.values()))


def _start(number: int, task: Task) -> tuple[Connection, _Worker]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_work, args=(task, theirs))
    process.start()
    theirs.close()
    # A signal to the group also reaches the processes that the task starts.
    os.setpgid(process.pid, process.pid)
    _answer(ours)
    return ours, _Worker(number, process)


def _work(task: Task, pipe: Connection) -> None:
    pipe.recv()
    try:
        for value in task(Machine(pipe)):
            pipe.send(("result", value))
    except Exception:
        traceback.print_exc()
    pipe.send(("finished", None))
    pipe.recv()  # Exiting frees the GPU's memory, which must not fall in another's turn.


def _give_turn(pipe: Connection, others: Sequence[_Worker]) -> None:
    _signal(others, signal.SIGSTOP)
    time.sleep(_DRAIN_SECONDS)
    _answer(pipe)
    _receive(pipe)
    _signal(others, signal.SIGCONT)


def _end(workers: Sequence[_Worker]) -> None:
    _signal(workers, signal.SIGKILL)
    for worker in workers:
        worker.process.join()


def _signal(workers: Iterable[_Worker], number: int) -> None:
    for worker in workers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.process.pid, number)


def _answer(pipe: Connection) -> None:
    with contextlib.suppress(ConnectionError):
        pipe.send(None)


def _receive(pipe: Connection) -> Any:
    """The worker's next message, or None if it has died."""
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return None
