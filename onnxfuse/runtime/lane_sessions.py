"""Whether a model's lanes need sessions of their own, and those sessions."""

import logging
import os
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from onnxfuse.runtime.environment import CUDA_PROVIDER
from onnxfuse.runtime.lane import NotCapturableError

if TYPE_CHECKING:
    from onnxfuse.runtime.shared_weights import SharedWeights

_log = logging.getLogger(__name__)


def config_entry(options: ort.SessionOptions, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def file_stamp(source: str | bytes) -> tuple[int, int, int] | None:
    try:
        status = None if isinstance(source, bytes) else os.stat(source)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None


class LaneSessions:
    """Makes sessions like the caller's, each on a given stream. They share their weights."""

    def __init__(
        self,
        source: str | bytes,
        stamp: tuple[int, int, int] | None,
        options: ort.SessionOptions,
        table: Mapping[str, Mapping[str, Any]],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._source = source if isinstance(source, bytes) else os.path.abspath(source)
        self._stamp, self._options, self._table, self._kwargs = stamp, options, table, kwargs

    @cached_property
    def has_only_our_kernels(self) -> bool:
        from onnxfuse.runtime.models import has_only_our_kernels

        self._require_same_file()
        return has_only_our_kernels(self._source)

    @cached_property
    def _weights(self) -> "SharedWeights | None":
        from onnxfuse.runtime.shared_weights import SharedWeights

        self._require_same_file()
        device_id = int(self._table[CUDA_PROVIDER].get("device_id", 0))
        try:
            return SharedWeights(self._source, self._options, device_id)
        except Exception as error:  # ONNX Runtime also loads its own format, and over 2 GiB.
            _log.info("each CUDA graph will have its own weights: %s", str(error))
            return None

    def _require_same_file(self) -> None:
        if file_stamp(self._source) != self._stamp:
            raise NotCapturableError("the model file has changed since the session was created")

    def __call__(self, stream: int) -> ort.InferenceSession:
        if config_entry(self._options, "session.use_env_allocators") == "1":
            raise NotCapturableError("the session shares its memory, by session.use_env_allocators")
        # Although it will not capture, `enable_cuda_graph` makes ONNX Runtime refuse a model with
        # control flow or host copies, and keep host callbacks off the stream.
        settings = {
            **self._table[CUDA_PROVIDER],
            "arena_extend_strategy": "kSameAsRequested",
            "enable_cuda_graph": "1",
            "has_user_compute_stream": "1",
            "user_compute_stream": str(stream),
        }
        providers = list({**self._table, CUDA_PROVIDER: settings}.items())
        if self._weights is None:
            self._require_same_file()
        source = self._weights.model if self._weights else self._source
        try:
            return ort.InferenceSession(source, self._options, providers, **self._kwargs)
        except Exception as error:
            if "graph capture" not in str(error):
                raise
            raise NotCapturableError(
                "some of the model's nodes run on the CPU. `onnxfuse optimize --shape` removes "
                f"those that only compute shapes. ({error})"
            ) from error
