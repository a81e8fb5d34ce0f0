"""Times several builds of onnxfuse side by side. This file must not import onnxfuse."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Build:
    name: str
    library: str
    #: The folder that holds its `onnxfuse` package.
    tree: str = str(Path(__file__).parents[2])
    family: str = ""

    @staticmethod
    def parse(text: str) -> "Build":
        """Reads `NAME=LIBRARY[,tree=FOLDER][,family=FAMILY]`."""
        first, *options = (part.split("=", 1) for part in text.split(","))
        return Build(*first, **dict(options))

    def processes(self, count: int) -> ProcessPoolExecutor:
        """Processes in which `onnxfuse` is this build."""
        return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), self._enter)

    def _enter(self) -> None:
        os.environ.update(ONNXFUSE_LIBRARY=self.library, ONNXFUSE_FAMILY=self.family)
        sys.path.insert(0, self.tree)
        found = Path(importlib.import_module("onnxfuse").__file__).parents[1]
        sys.path.pop(0)
        if not found.samefile(self.tree):
            raise ImportError(f"onnxfuse was imported from {found}, not from {self.tree}")
