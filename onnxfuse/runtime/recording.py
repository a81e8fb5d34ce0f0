"""Two ways to record a lane's graph.

ONNX Runtime's own capture does not fit. It keeps a graph per thread, and captures in global mode,
which fails other threads' allocations. So a run is captured here, on the lane's stream.

A graph holds raw pointers. If all the kernels are ours, they run in memory that the lane owns, and
read the weights of the caller's session. ONNX Runtime's kernels also point into their session's
arena, staging buffers and cached constants, which a later run may free or rewrite. A lane with any
of those has a session to itself, which never runs again.
"""

import ctypes
import functools
import logging
from collections.abc import Callable

import onnxruntime as ort

from onnxfuse.runtime import cuda, lane, native
from onnxfuse.runtime.lane import Buffer, Lane, NotCapturableError
from onnxfuse.runtime.lane_sessions import LaneSessions

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, plain: ort.InferenceSession, sessions: LaneSessions) -> None:
        self._plain, self._sessions = plain, sessions
        self._may_relocate = True

    def __call__(self, target: Lane) -> None:
        if self._may_relocate and self._sessions.has_only_our_kernels:
            if record_in_own_memory(target, self._plain):
                return
            _log.info("each lane will have a session, since ONNX Runtime copies some tensor")
            self._may_relocate = False
        record_on_own_session(target, self._sessions(target.stream), self._sessions)


def record_in_own_memory(target: Lane, session: ort.InferenceSession) -> bool:
    """Returns whether the graph gives the session's results, bit for bit."""
    run = _bind(target, session, _options())
    bound = [buffer.address for buffer in (*target.inputs.values(), *target.outputs.values())]
    native.call("OnnxfuseStartRelocation", (ctypes.c_void_p * len(bound))(*bound), len(bound))
    try:
        run(_options())
        expected = target.output_bytes()
        memory = lane.Memory(native.call("OnnxfusePlanRelocation")["bytes"])
        native.call("OnnxfuseRelocate", ctypes.c_void_p(memory.address))
        run(_options())
        stream = ctypes.c_void_p(target.stream)
        target.capture(lambda: native.call("OnnxfuseRepeatRelocated", stream), session, memory)
    finally:
        native.call("OnnxfuseEndRelocation")
    for each in (memory, *target.outputs.values()):
        cuda.poison(each.address, each.size_bytes, target.stream)
    return target.output_bytes() == expected


def record_on_own_session(target: Lane, session: ort.InferenceSession, weights: object) -> None:
    # The first runs take more memory than the planned ones after them, and give it back.
    arena = f"{'gpu' if lane.DEVICE == 'cuda' else lane.DEVICE}:{target.device_id}"
    shrinking = _options({"memory.enable_memory_arena_shrinkage": arena})
    run = _bind(target, session, shrinking)
    # Nothing may be allocated while recording, and the arena settles on its second run.
    for options in (shrinking, _options(), _options()):
        run(options)
    no_wait = _options({"disable_synchronize_execution_providers": "1"})
    target.capture(lambda: run(no_wait), weights, session)


def _options(entries: dict[str, str] | None = None) -> ort.RunOptions:
    """They keep ONNX Runtime from capturing."""
    options = ort.RunOptions()
    for key, value in {"gpu_graph_id": "-1", **(entries or {})}.items():
        options.add_run_config_entry(key, value)
    return options


def _bind(
    target: Lane, session: ort.InferenceSession, options: ort.RunOptions
) -> Callable[[ort.RunOptions], None]:
    """Runs once, to give the lane its outputs. Returns what runs on the lane's buffers."""
    _require_device_tensors(session)
    if target.inputs.keys() != {value.name for value in session.get_inputs()}:
        raise NotCapturableError("the inputs override an initializer or omit an optional value")
    binding = session.io_binding()

    def place(buffer: Buffer) -> tuple[object, ...]:
        return lane.DEVICE, target.device_id, buffer.element_type, buffer.shape, buffer.address

    for name, buffer in target.inputs.items():
        binding.bind_input(name, *place(buffer))
    names = [output.name for output in session.get_outputs()]
    for name in names:
        binding.bind_output(name, lane.DEVICE, target.device_id)
    session.run_with_iobinding(binding, options)
    found = [(y.shape(), y.element_type(), y.tensor_size_in_bytes()) for y in binding.get_outputs()]
    binding.clear_binding_outputs()
    for name, facts in zip(names, found, strict=True):
        target.outputs[name] = Buffer(*facts)
        binding.bind_output(name, *place(target.outputs[name]))
    return functools.partial(session.run_with_iobinding, binding)


def _require_device_tensors(session: ort.InferenceSession) -> None:
    """A value that ONNX Runtime reads on the host would be frozen into the graph."""
    values = [*session.get_inputs(), *session.get_outputs()]
    places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
    for value, place in zip(values, places, strict=True):
        memory = place.name.lower() if place is not None else ""
        if "cpu" in memory or "pinned" in memory or not value.type.startswith("tensor"):
            raise NotCapturableError(f"{value.name!r} is not a tensor on the GPU")
