"""`InferenceSession`: ONNX Runtime's, with the native library, DLPack and graph replay."""

import copy
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from onnxfuse.errors import InputError, OnnxfuseError
from onnxfuse.runtime import cuda, environment
from onnxfuse.runtime.dlpack import import_feeds
from onnxfuse.runtime.environment import CPU_PROVIDER, CUDA_PROVIDER
from onnxfuse.runtime.lane_sessions import LaneSessions, config_entry, file_stamp
from onnxfuse.runtime.library import get_library_path
from onnxfuse.runtime.recording import Recorder
from onnxfuse.runtime.replay import GraphCache

if TYPE_CHECKING:
    import onnx

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = Sequence[Mapping[str, Any]]
# Provider names in order of priority, each with its options.
ProviderTable = dict[str, dict[str, Any]]

_REGISTERED_KEY = "onnxfuse.library"
# Taken, and never released, by the first session that warns of running on the CPU.
_cpu_warning = threading.Lock()


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """Runs the fused nodes of an optimized model on the CUDA kernels.

    Without `providers` it takes the GPU if one is usable, and otherwise warns once and runs the
    model's function bodies on the CPU. If `providers` names CUDA and CUDA is unusable, it raises.

    With `cuda_graph`, `run` records a CUDA graph for each of the first `max_graphs` sets of input
    shapes, and replays it from then on. Up to `max_lanes` calls with the same shapes overlap.

    The provider option `use_tf32=0` holds for the fused nodes too, unless the CUDA provider is a
    plugin, whose options the library cannot see. There, optimize with `precision="fp32"`.
    """

    def __init__(
        self,
        path_or_bytes: "str | bytes | os.PathLike[str] | onnx.ModelProto",
        sess_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        cuda_graph: bool = False,
        max_graphs: int = 8,
        max_lanes: int = 8,
        **kwargs: Any,
    ) -> None:
        for name, value in (("max_graphs", max_graphs), ("max_lanes", max_lanes)):
            if value < 1:
                raise InputError(f"{name} must be at least 1, and is {value}")
        environment.require_current_runtime(ort.__version__)
        self._source, self._given_options = source_of(path_or_bytes), sess_options
        self._graph_limits = (max_graphs, max_lanes) if cuda_graph else None
        self._keywords = kwargs
        self._open(providers, provider_options)

    def _open(self, providers: Providers | None, provider_options: ProviderOptions | None) -> None:
        source, sess_options, kwargs = self._source, self._given_options, dict(self._keywords)
        table = provider_table(providers, provider_options) or _default_providers()
        if CUDA_PROVIDER in table:
            environment.resolve_device("cuda")
        self._graphs: GraphCache | None = None
        self._device_id: int | None = None
        if CUDA_PROVIDER not in table:
            super().__init__(
                _for_the_bodies(source, sess_options), sess_options, list(table.items()), **kwargs
            )
            return

        options = _with_library(sess_options)
        # ONNX Runtime's fallback would move to the CPU without raising.
        kwargs["enable_fallback"] = 0
        stamp = file_stamp(source)
        with cuda.capture_lock, _explain_second_registration():
            super().__init__(source, options, list(table.items()), **kwargs)
        if CUDA_PROVIDER not in self.get_providers():
            problem = "ONNX Runtime could not start its CUDA provider"
            if providers:
                raise OnnxfuseError(f"cannot run on CUDA: {problem}. Run `onnxfuse info`.")
            _warn_of_cpu(problem)
            super().__init__(
                _for_the_bodies(source, sess_options), sess_options, [CPU_PROVIDER], **kwargs
            )
            return

        self._device_id = int(table[CUDA_PROVIDER].get("device_id", 0))
        if self._graph_limits:
            # The copy shares the weights, and makes no cycle that would keep them alive.
            record = Recorder(copy.copy(self), LaneSessions(source, stamp, options, table, kwargs))
            self._graphs = GraphCache(record, self._device_id, *self._graph_limits)

    @property
    def graph_count(self) -> int:
        """How many sets of input shapes have a CUDA graph."""
        return 0 if self._graphs is None else len(self._graphs)

    @property
    def lane_count(self) -> int:
        """How many lanes those graphs have in all."""
        return 0 if self._graphs is None else self._graphs.lane_count

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
    ) -> list[Any]:
        """Runs the model, and waits for it. Inputs may also be any tensors that speak DLPack.

        If one of those is on the GPU, the results stay there too, as `OrtValue`s that
        `torch.from_dlpack` and `cupy.from_dlpack` accept. Otherwise they are NumPy arrays.
        """
        feeds, on_gpu = import_feeds(input_feed, self._device_id)
        names = output_names or [output.name for output in self.get_outputs()]
        # A replay could not honour run options.
        graphs = self._graphs if run_options is None else None
        results = None if graphs is None else graphs.replay(names, feeds, on_gpu)
        if results is None:
            run = self._run_on_gpu if on_gpu else super().run
            results = run(names, feeds, run_options)
            if graphs is not None:
                graphs.learn(feeds)
        return results

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Recreates the session on other providers, with its other settings as they were."""
        may_fall_back = self._enable_fallback
        self._open(providers, provider_options)
        if not may_fall_back:
            self.disable_fallback()

    def _run_on_gpu(
        self, names: Sequence[str], feeds: Mapping[str, Any], run_options: ort.RunOptions | None
    ) -> list[Any]:
        binding = self.io_binding()
        for name, value in feeds.items():
            if isinstance(value, ort.OrtValue):
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, np.asarray(value, order="C"))
        distinct = list(dict.fromkeys(names))
        for name in distinct:
            binding.bind_output(name, "cuda", self._device_id)
        # Binding copies a host input through the default stream, which a run does not wait for.
        cuda.synchronize(cuda.DEFAULT_STREAM)
        self.run_with_iobinding(binding, run_options)
        results = dict(zip(distinct, binding.get_outputs(), strict=True))
        return [results[name] for name in names]


def source_of(model: Any) -> str | bytes:
    if isinstance(model, str | bytes | os.PathLike):
        return os.fspath(model)
    if not hasattr(model, "SerializeToString"):
        raise TypeError(f"expected a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
    return bytes(model.SerializeToString())


def provider_table(providers: Providers | None, options: ProviderOptions | None) -> ProviderTable:
    if isinstance(providers, str):
        raise InputError(f"providers must be a list, as in [{providers!r}]")
    if options is not None and len(options) != len(providers or ()):
        raise InputError("providers and provider_options must have the same length")
    table: ProviderTable = {}
    for index, provider in enumerate(providers or ()):
        name, settings = (provider, {}) if isinstance(provider, str) else provider
        table.setdefault(name, {**settings, **(options[index] if options else {})})
    return table


def _default_providers() -> ProviderTable:
    if obstacle := environment.inspect().obstacle:
        _warn_of_cpu(obstacle.problem)
        return {CPU_PROVIDER: {}}
    return {CUDA_PROVIDER: {}, CPU_PROVIDER: {}}


def _warn_of_cpu(problem: str) -> None:
    if _cpu_warning.acquire(blocking=False):
        warn(f"onnxfuse is running on the CPU, unfused: {problem}. Run `onnxfuse info`.")


def warn(message: str) -> None:
    """In the name of the first caller outside this package."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    modules = ((level, frame.f_globals.get("__name__", "")) for level, (frame, _) in frames)
    level = next((level for level, name in modules if not name.startswith("onnxfuse.")), 1)
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def _with_library(given: ort.SessionOptions | None) -> ort.SessionOptions:
    """Registers the library, once, however many sessions share the options."""
    options = given or ort.SessionOptions()
    if config_entry(options, _REGISTERED_KEY) is None:
        options.register_custom_ops_library(get_library_path())
        options.add_session_config_entry(_REGISTERED_KEY, "registered")
    return options


def _for_the_bodies(source: str | bytes, options: ort.SessionOptions | None) -> str | bytes:
    """The library's CPU kernels are slow, and it cannot be taken out of options again.

    So under such options the model's ops move to a domain that the library does not serve.
    """
    if options is None or config_entry(options, _REGISTERED_KEY) is None:
        return source
    from onnxfuse.runtime.models import with_our_ops_renamed

    return with_our_ops_renamed(source) or source


@contextmanager
def _explain_second_registration() -> Iterator[None]:
    """Options do not say which libraries they hold, so the clash shows only on loading a model."""
    try:
        yield
    except Exception as error:
        if "Domain already set" not in str(error):
            raise
        raise InputError(
            "sess_options holds a custom op library twice. onnxfuse.InferenceSession registers "
            "onnxfuse's own, so do not call register_custom_ops_library for it."
        ) from error
