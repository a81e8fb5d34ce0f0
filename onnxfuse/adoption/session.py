"""The public `InferenceSession`, which can also optimize the model that it is given."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from onnxfuse.errors import InputError
from onnxfuse.runtime import environment, session
from onnxfuse.runtime.environment import CUDA_PROVIDER
from onnxfuse.runtime.session import ProviderOptions, Providers, provider_table, source_of, warn

if TYPE_CHECKING:
    import onnx

    from onnxfuse.adoption.cache import Optimization


class InferenceSession(session.InferenceSession):
    """A drop-in for `onnxruntime.InferenceSession` that runs fused nodes on the CUDA kernels.

    With a `precision`, it optimizes the model and checks its parity, and keeps the result in the
    user's cache folder for the next time. `shapes` and `keep_fp32` are those of `optimize`. If
    parity fails, it warns and runs the original. The base class describes the other arguments.
    """

    #: What `precision` led to, unless the model was optimized already.
    optimization: "Optimization | None" = None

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
        precision: str | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        keep_fp32: Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        source = self._given = source_of(path_or_bytes)
        patterns = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
        if precision is not None:
            table = provider_table(providers, provider_options)
            wanted = "auto" if not table else "cuda" if CUDA_PROVIDER in table else "cpu"
            device = environment.resolve_device(wanted)
            source = self._optimize(source, device, precision, shapes, patterns)
        elif shapes or patterns:
            raise InputError('shapes and keep_fp32 need a precision, such as precision="keep"')
        kwargs |= {"cuda_graph": cuda_graph, "max_graphs": max_graphs, "max_lanes": max_lanes}
        super().__init__(source, sess_options, providers, provider_options, **kwargs)

    def _optimize(self, source: str | bytes, *options: Any) -> str | bytes:
        from onnxfuse.adoption.cache import optimized

        found = self.optimization = optimized(source, *options)
        if found is None:
            return source
        label = repr(source) if isinstance(source, str) else "the model"
        if found.model is None:
            warn(f"{label} runs as it was, since the optimized one failed parity: {found.reason}")
            return source
        if found.status != "passed":
            warn(f"{label} was optimized, but is not verified: {found.reason}")
        if found.obstacle:
            warn(f"{label} will be optimized again at every start: {found.obstacle}")
        return source_of(found.model)

    def _open(self, providers: Providers | None, provider_options: ProviderOptions | None) -> None:
        super()._open(providers, provider_options)
        # Libraries such as optimum look beside this file for the model's other ones, and copy it.
        if isinstance(self._given, str):
            self._model_path = self._given
