"""A child process to call functions in, so that a crash is an error and not the end."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import onnxfuse
from onnxfuse.errors import OnnxfuseError
from onnxfuse.harness.runner import RunError

_Result = TypeVar("_Result")
_PROGRAM = "from onnxfuse.harness.worker import serve; serve()"


class Worker:
    """Starts at once, and again after a crash. Functions, arguments and results are pickled.

    `multiprocessing` would run the caller's script again in the child, or fork its CUDA state.
    """

    _connection: Connection
    _is_ready: bool

    def __init__(self, **variables: str) -> None:
        """`variables` are added to the child's environment."""
        self._variables = variables
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Raises what the function raises, and `RunError` if the process dies."""
        if self._connection.closed:
            self._start()
        try:
            if not self._is_ready:
                self._is_ready = self._connection.recv()
            self._connection.send((function, arguments))
            error, result = self._connection.recv()
        except (EOFError, ConnectionError):
            ending = self._ending()
            self._stop()
            if not self._is_ready:
                raise OnnxfuseError(f"a child process could not start: it {ending}") from None
            raise RunError(f"the process {ending}") from None
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def _start(self) -> None:
        # The child must import these very packages, even when they come from a checkout.
        roots = [str(Path(onnxfuse.__file__).parents[1]), *filter(None, sys.path)]
        self._is_ready = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **self._variables, "PYTHONPATH": os.pathsep.join(roots)},
            )

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _ending(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        if status == -signal.SIGKILL:
            cause = "was killed, perhaps for lack of memory"
        elif status < 0:
            cause = f"crashed ({signal.strsignal(-status)})"
        else:
            cause = f"ended with status {status}"
        return ": ".join([cause, *last_words])


def serve() -> None:
    """The child's side. It ends when the parent does."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection = Connection(int(sys.argv[1]))
    connection.send(True)
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((None, function(*arguments)))
        except Exception as error:
            connection.send((error, None))
