"""Takes other libraries' tensors as inputs, without copying them."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxfuse.errors import InputError
from onnxfuse.runtime import cuda

_DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 2, 3, 13
_NO_STREAM_WAIT = -1


def import_feeds(feeds: Mapping[str, Any], device_id: int | None) -> tuple[dict[str, Any], bool]:
    """Wraps DLPack tensors as arrays or OrtValues, and says whether any is on the GPU.

    On return, the work that produces them has finished. `device_id` is None for a CPU session.
    """
    imported = dict(feeds)
    streams: set[int] = set()
    for name, value in feeds.items():
        if isinstance(value, np.ndarray | ort.OrtValue) or not hasattr(value, "__dlpack_device__"):
            continue
        kind, index = value.__dlpack_device__()
        if kind == _DLPACK_MANAGED:
            _wait_for_managed(value, index)
        elif kind == _DLPACK_PINNED:
            _wait_for_pinned(value, device_id)
        if kind != _DLPACK_CUDA:
            imported[name] = np.from_dlpack(value)
            continue
        if index != device_id:
            where = "the CPU" if device_id is None else f"GPU {device_id}"
            raise InputError(f"input {name!r} is on GPU {index}, but the session runs on {where}")
        cuda.set_device(index)
        capsule, stream = _export(value, index)
        try:
            imported[name] = ort.OrtValue.from_dlpack(capsule)
        except RuntimeError as error:
            raise InputError(
                f"input {name!r} must be a contiguous tensor of an ONNX type: {error}"
            ) from error
        streams.add(stream)
    for stream in streams:
        cuda.synchronize(stream)
    return imported, bool(streams)


def _wait_for_managed(value: Any, device_id: int) -> None:
    """The host can read managed memory at any time, even before a stream has written it."""
    cuda.set_device(device_id)
    _, stream = _export(value, device_id)
    cuda.synchronize(stream)


def _wait_for_pinned(value: Any, device_id: int | None) -> None:
    """Pinned memory belongs to no GPU, but a copy from one may still be on its way there."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        for device in {torch.cuda.current_device(), device_id} - {None}:
            torch.cuda.current_stream(device).synchronize()
        return
    # A producer that counts this as host memory refuses a stream, with an error of its choice.
    with contextlib.suppress(Exception):
        value.__dlpack__(stream=cuda.DEFAULT_STREAM)
    cuda.synchronize(cuda.DEFAULT_STREAM)


def _export(value: Any, device_id: int) -> tuple[object, int]:
    """A GPU tensor's capsule, and the stream to wait for before reading it."""
    torch = sys.modules.get("torch")
    if torch is not None and type(value) is torch.Tensor:
        # Naming torch's stream is quicker than having torch make another wait for it.
        stream = torch.cuda.current_stream(device_id).cuda_stream
        return value.__dlpack__(stream=_NO_STREAM_WAIT), stream
    # The producer makes the default stream wait for whichever stream it is writing on.
    return value.__dlpack__(stream=cuda.DEFAULT_STREAM), cuda.DEFAULT_STREAM
