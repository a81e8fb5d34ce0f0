"""Runs models in a child process, one at a time, with their weights and results on disk.

Memory then holds one session and the tensors that it is working on, however many variants of a
model are run and however many results are kept.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx

from onnxfuse.files.atomic import scratch_folder
from onnxfuse.files.model_io import ModelSource, borrow_model
from onnxfuse.files.weights import move_weights
from onnxfuse.harness.arrays import Feeds, Results
from onnxfuse.harness.programs import AS_WRITTEN, Program, Setting, run_program
from onnxfuse.harness.worker import Worker

# By default malloc keeps freed tensors of up to 32 MiB in a heap that grows to three times what is
# in use. This returns each to the system, and huge pages make up for the cost of that.
_MALLOC_SETTINGS = "glibc.malloc.mmap_threshold=1048576:glibc.malloc.hugetlb=1"


class Sandbox:
    def __init__(self, folder: Path, worker: Worker) -> None:
        self.folder = folder
        self._worker = worker
        self._stems = (folder / str(number) for number in itertools.count())

    def hold(self, source: ModelSource) -> onnx.ModelProto:
        """A copy of the model whose weights lie in the sandbox, so that it is cheap to edit."""
        model, path = borrow_model(source), next(self._stems)
        with path.open("wb") as file:
            return move_weights(model, file, path.name)

    def prepare(
        self, model: onnx.ModelProto, setting: Setting = AS_WRITTEN, outputs: Sequence[str] = ()
    ) -> Program:
        """`model` derives from one that the sandbox holds. It is loaded when it is run."""
        path = next(self._stems).with_suffix(".onnx")
        path.write_bytes(model.SerializeToString())
        return Program(path, setting, tuple(outputs))

    def run(
        self,
        program: Program,
        samples: Sequence[Feeds],
        shared: Callable[[], Feeds] = dict,
    ) -> list[Results]:
        """Runs each sample, with the further inputs that `shared` makes in the child."""
        results = self._worker.call(run_program, program, samples, shared, next(self._stems))
        for result in results:
            weakref.finalize(result, _remove, result.files())
        return results


@contextlib.contextmanager
def open_sandbox() -> Iterator[Sandbox]:
    with scratch_folder() as folder, Worker(GLIBC_TUNABLES=_MALLOC_SETTINGS) as worker:
        yield Sandbox(folder, worker)


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
