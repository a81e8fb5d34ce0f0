"""CUDA graphs behind a plain `run()`: lanes for each input signature, usable from any thread."""

import logging
import queue
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxfuse.runtime import cuda
from onnxfuse.runtime.lane import DTYPES, Lane, NotCapturableError, RecordLane, Signature

_log = logging.getLogger(__name__)

# Another thread's device-wide wait can spoil a capture, so one failure proves nothing.
_MAX_FAILURES = 3
# Further lanes are a luxury, so they leave this share of the GPU's memory to others.
_SPARED_MEMORY = 0.25
_ELEMENT_TYPES = {dtype: code for code, dtype in DTYPES.items()}


class _Lanes:
    """Those of one signature."""

    def __init__(self, first: Lane) -> None:
        self.first, self.count, self.failures = first, 1, 0
        # The one that ran last still has its tensors in the cache.
        self.idle: queue.LifoQueue[Lane] = queue.LifoQueue()
        self.idle.put(first)


class GraphCache:
    """Keeps a graph for each of the first `limit` signatures. Others are left to a plain run.

    A call that finds its signature's lanes busy records one more, up to `max_lanes`, or else waits.
    """

    def __init__(self, record: RecordLane, device_id: int, limit: int, max_lanes: int = 1) -> None:
        self._record = record
        self._device_id = device_id
        self._limit, self._max_lanes = limit, max_lanes
        self._graphs: dict[Signature, _Lanes] = {}
        self._failures = 0

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def lane_count(self) -> int:
        return sum(lanes.count for lanes in list(self._graphs.values()))

    def replay(
        self, names: Sequence[str], feeds: Mapping[str, Any], on_gpu: bool
    ) -> list[Any] | None:
        """The results, or None if no graph serves these inputs."""
        feeds = {name: _dense(value) for name, value in feeds.items()}
        lanes = self._graphs.get(signature := _signature(feeds))
        if lanes is None or not lanes.first.can_return(names, on_gpu):
            return None
        try:
            lane = lanes.idle.get_nowait()
        except queue.Empty:
            lane = self._further_lane(lanes, signature, feeds) or lanes.idle.get()
        try:
            return lane.replay(names, feeds, on_gpu)
        finally:
            lanes.idle.put(lane)

    def learn(self, feeds: Mapping[str, Any]) -> None:
        """Records a graph for inputs that have just run correctly, if there is room for one."""
        if not self._has_room():
            return
        feeds = {name: _dense(value) for name, value in feeds.items()}
        signature = _signature(feeds)
        if not signature:
            return
        with cuda.capture_lock:
            if signature in self._graphs or not self._has_room():
                return
            try:
                lane = Lane(self._record, self._device_id, signature, feeds)
            except Exception as error:
                _log.info("could not record a CUDA graph for %s: %s", signature, str(error))
                final = isinstance(error, NotCapturableError)
                self._failures = _MAX_FAILURES if final else self._failures + 1
                if self._failures == _MAX_FAILURES:
                    message = f"running without a CUDA graph: {' '.join(str(error).split())}"
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
            else:
                self._graphs[signature] = _Lanes(lane)
                self._failures = 0

    def _has_room(self) -> bool:
        return len(self._graphs) < self._limit and self._failures < _MAX_FAILURES

    def _further_lane(
        self, lanes: _Lanes, signature: Signature, feeds: Mapping[str, Any]
    ) -> Lane | None:
        def may_grow() -> bool:
            return lanes.count < self._max_lanes and lanes.failures < _MAX_FAILURES

        # While one call records, the others go on with the lanes that there are.
        if not (may_grow() and cuda.capture_lock.acquire(blocking=False)):
            return None
        try:
            if not may_grow():
                return None
            cuda.set_device(self._device_id)
            if cuda.free_memory_share() < _SPARED_MEMORY:
                raise MemoryError("the GPU has little memory left")
            lane = Lane(self._record, self._device_id, signature, feeds)
        except Exception as error:
            _log.info("could not record another lane for %s: %s", signature, str(error))
            lanes.failures += 1
            return None
        else:
            lanes.count += 1
            return lane
        finally:
            cuda.capture_lock.release()


def _dense(value: Any) -> Any:
    return np.asarray(value, order="C") if isinstance(value, np.ndarray) else value


def _signature(feeds: Mapping[str, Any]) -> Signature:
    """Empty for inputs that a graph cannot take: strings, sequences and empty tensors."""
    entries = []
    for name, value in feeds.items():
        if isinstance(value, np.ndarray) and value.dtype in _ELEMENT_TYPES:
            entries.append((name, _ELEMENT_TYPES[value.dtype], value.shape))
        elif isinstance(value, ort.OrtValue) and value.is_tensor():
            entries.append((name, value.element_type(), tuple(value.shape())))
        else:
            return ()
        if 0 in entries[-1][2]:
            return ()
    return tuple(sorted(entries))
