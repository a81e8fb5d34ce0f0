"""A model file with its settings, and how the sandbox's child process runs it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxfuse.harness.arrays import Feeds, Results
from onnxfuse.harness.runner import Runner
from onnxfuse.runtime import native


@dataclass(frozen=True)
class Setting:
    """The arguments of a `Runner`."""

    device: str = "cpu"
    tf32: bool = True
    rewrites: bool = False
    library: bool = False


AS_WRITTEN = Setting()


@dataclass(frozen=True)
class Program:
    path: Path
    setting: Setting
    #: Those to fetch, if not all.
    outputs: tuple[str, ...]


# The child's one session, which serves again if the same program comes next.
_loaded: dict[Program, Runner] = {}


def run_program(
    program: Program, samples: Sequence[Feeds], shared: Callable[[], Feeds], stem: Path
) -> list[Results]:
    if program not in _loaded:
        _loaded.clear()
        _loaded[program] = Runner(program.path, **vars(program.setting))
    runner, common, results = _loaded[program], shared(), []
    for number, feeds in enumerate(samples):
        launches: list[native.Launch] = []
        with contextlib.ExitStack() as stack:
            if program.setting.device == "cuda":
                launches = stack.enter_context(native.trace())
            outputs = runner.run({**feeds, **common}, program.outputs)
        results.append(Results(outputs, Path(f"{stem}-{number}")))
        results[-1].launches = launches
        del outputs
    return results
