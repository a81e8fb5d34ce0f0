"""How far quantizing moves a model's answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxfuse.harness.arrays import Array, Feeds
from onnxfuse.harness.runner import Runner


@dataclass(frozen=True)
class Accuracy:
    #: The L2 norm of the difference over that of the float model's answer, in the worst output.
    error: float
    #: For a model whose one output is a score for each class.
    top1_agreement: float | None


class Judge:
    def __init__(self, plain: onnx.ModelProto, samples: Sequence[Feeds]) -> None:
        self._samples = samples
        runner = Runner(plain, "cpu")
        self._expected = [runner.run(feeds) for feeds in samples]

    def __call__(self, model: onnx.ModelProto, count: int | None = None) -> Accuracy:
        """On the first `count` samples."""
        runner = Runner(model, "cpu")
        squares: dict[str, Array] = {}
        same: list[bool] = []
        for feeds, expected in zip(self._samples[:count], self._expected, strict=False):
            for name, found in runner.run(feeds).items():
                wanted = expected[name]
                # An output whose size follows a threshold has no elementwise error.
                if not _is_float(wanted) or wanted.shape != found.shape:
                    continue
                exists = np.isfinite(wanted)
                terms = (found[exists].astype(np.float64) - wanted[exists], wanted[exists])
                sums = np.array([np.square(term, dtype=np.float64).sum() for term in terms])
                squares[name] = squares.get(name, 0) + sums
                if len(expected) == 1 and wanted.ndim == 2 and wanted.shape[1] > 1:
                    same += list(found.argmax(1) == wanted.argmax(1))
        errors = [float(np.sqrt(error / size)) for error, size in squares.values() if size]
        return Accuracy(max(errors, default=0.0), float(np.mean(same)) if same else None)


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
