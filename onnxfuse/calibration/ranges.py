"""The range of each feature map over the samples, from ONNX Runtime's own calibrator."""

import math
from collections.abc import Iterable

import onnx
from onnxruntime.quantization import CalibrationDataReader, CalibrationMethod, create_calibrator

from onnxfuse.calibration.placement import MOVES
from onnxfuse.errors import InputError
from onnxfuse.files.atomic import scratch_folder
from onnxfuse.files.model_io import needs_external_data, save_model
from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.runner import RunError, runtime_errors
from onnxfuse.ops.grid import Bounds


class _One(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Feeds) -> None:
        self._left = iter([feeds])

    def get_next(self) -> Feeds | None:
        return next(self._left, None)


def ranges_of(model: onnx.ModelProto, samples: Iterable[Feeds]) -> dict[str, Bounds]:
    """The calibrator is handed one sample at a time, and keeps only the extremes."""
    with scratch_folder() as folder:
        save_model(model, folder / "model.onnx")
        with runtime_errors():
            calibrator = create_calibrator(
                folder / "model.onnx",
                ["Add", "Conv", *MOVES],
                str(folder / "probed.onnx"),
                CalibrationMethod.MinMax,
                use_external_data_format=needs_external_data(model),
                providers=["CPUExecutionProvider"],
            )
        ranges: dict[str, Bounds] = {}
        for number, feeds in enumerate(samples, 1):
            try:
                with runtime_errors():
                    calibrator.collect_data(_One(feeds))
                    found = calibrator.compute_data()
            except RunError as error:
                raise InputError(f"the model cannot run on sample {number}: {error}") from None
            for name, data in found.items():
                low, high = (float(value.item()) for value in data.range_value)
                if math.isfinite(low) and math.isfinite(high):
                    ranges[name] = low, high
    return ranges
