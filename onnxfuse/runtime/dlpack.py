"""Takes other libraries' tensors as inputs, without copying them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxfuse.errors import InputError
from onnxfuse.runtime import cuda

_DLPACK_CUDA = 2


def import_feeds(feeds: Mapping[str, Any], device_id: int | None) -> tuple[dict[str, Any], bool]:
    """Wraps DLPack tensors as arrays or OrtValues, and says whether any is on the GPU.

    On return, the work that produces them has finished. `device_id` is None for a CPU session.
    """
    imported, on_gpu = dict(feeds), False
    for name, value in feeds.items():
        if isinstance(value, np.ndarray | ort.OrtValue) or not hasattr(value, "__dlpack_device__"):
            continue
        kind, index = value.__dlpack_device__()
        if kind != _DLPACK_CUDA:
            imported[name] = np.from_dlpack(value)
            continue
        if index != device_id:
            where = "the CPU" if device_id is None else f"GPU {device_id}"
            raise InputError(f"input {name!r} is on GPU {index}, but the session runs on {where}")
        cuda.set_device(index)
        # The producer makes the default stream wait for whichever stream it is writing on.
        capsule = value.__dlpack__(stream=cuda.DEFAULT_STREAM)
        try:
            imported[name] = ort.OrtValue.from_dlpack(capsule)
        except RuntimeError as error:
            raise InputError(
                f"input {name!r} must be a contiguous tensor of an ONNX type: {error}"
            ) from error
        on_gpu = True
    if on_gpu:
        cuda.synchronize(cuda.DEFAULT_STREAM)
    return imported, on_gpu
