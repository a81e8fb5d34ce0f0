"""Arrays by name: a run's inputs, and its results, of which the large ones lie on disk."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfuse.runtime import native

Array = NDArray[Any]
Feeds = dict[str, Array]

_SPILLED_BYTES = 1 << 20


class Results(Mapping[str, Array]):
    """The outputs of one run. Sequences and maps are spread into arrays named `output[key]`."""

    def __init__(self, outputs: Mapping[str, Any], stem: Path) -> None:
        self.launches: list[native.Launch] = []
        self._entries: dict[str, Array | Path] = {}
        #: The output that each array is, or is part of.
        self.sources: dict[str, str] = {}
        for output, value in outputs.items():
            for name, array in _flattened(output, value):
                self._entries[name], self.sources[name] = array, output
                if array.nbytes > _SPILLED_BYTES and not array.dtype.hasobject:
                    path = self._entries[name] = Path(f"{stem}-{len(self._entries)}.npy")
                    np.save(path, array)

    def __getitem__(self, name: str) -> Array:
        entry = self._entries[name]
        return np.asarray(np.load(entry, mmap_mode="r")) if isinstance(entry, Path) else entry

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def files(self) -> list[Path]:
        return [entry for entry in self._entries.values() if isinstance(entry, Path)]


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, list | dict):
        yield f"len({name})", np.array(len(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{name}[{key}]", item)
    else:
        yield name, np.asarray([] if value is None else value)
