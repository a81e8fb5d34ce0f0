"""`patch`: makes `onnxruntime.InferenceSession(...)` build ours, whoever calls it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import onnxruntime as ort

from onnxfuse.adoption.session import InferenceSession
from onnxfuse.errors import InputError
from onnxfuse.runtime import environment
from onnxfuse.runtime.environment import CUDA_PROVIDER
from onnxfuse.runtime.session import ProviderOptions, Providers, provider_table, warn

# These run models for their own purposes, such as folding constants or calibrating.
_EXEMPT_PACKAGES = ("onnxfuse", "onnxruntime")


@dataclass(frozen=True, eq=False)
class Patch:
    """In force until `undo()`, or the end of a `with` block. Sessions outlive it."""

    precision: str
    providers: Providers | None
    settings: Mapping[str, Any]

    def undo(self) -> None:
        if self in _in_force:
            _in_force.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


# The latest decides.
_in_force: list[Patch] = []


def patch(
    precision: str = "keep",
    *,
    providers: Providers | None = None,
    cuda_graph: bool = False,
    max_graphs: int = 8,
    max_lanes: int = 8,
) -> Patch:
    """From now on and in every thread, new sessions are `onnxfuse.InferenceSession`s.

    Those that run on CUDA optimize their model at `precision`. With `providers` they all do, and
    take these in place of the ones that they ask for.
    """
    from onnxfuse.pipeline import checked_precision

    provider_table(providers, None)
    settings = {"cuda_graph": cuda_graph, "max_graphs": max_graphs, "max_lanes": max_lanes}
    _in_force.append(new := Patch(checked_precision(precision), providers, settings))
    # Unlike a new class in the module, this reaches the names that were imported earlier, and keeps
    # `isinstance` true. CPython cannot take a __new__ back, so it stays, and then does nothing.
    ort.InferenceSession.__new__ = staticmethod(_new)
    return new


def _new(kind: type, *_: Any, **__: Any) -> Any:
    caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
    latest = _in_force[-1:]
    if kind is not ort.InferenceSession or not latest or caller in _EXEMPT_PACKAGES:
        return object.__new__(kind)
    session = object.__new__(_PatchedSession)
    session._patch = latest[0]
    return session


class _PatchedSession(InferenceSession):
    """Its caller expects ONNX Runtime's, so what that would run is never refused."""

    _patch: Patch

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **kwargs: Any,
    ) -> None:
        asked, forced = provider_table(providers, provider_options), self._patch.providers
        table = {n: asked.get(n, {}) | own for n, own in provider_table(forced, None).items()}
        chosen = list(table.items()) or self._usable(providers, provider_options)
        first = chosen[0][0] if chosen else None
        is_on_gpu = first in (None, CUDA_PROVIDER) and not environment.inspect().obstacle
        if first not in (None, CUDA_PROVIDER) and not forced:
            warn(
                f"a session on {first} keeps its model as it is. Have the library ask for CUDA, or "
                f"call onnxfuse.patch(providers=[{CUDA_PROVIDER!r}])."
            )
        # A caller that saves ONNX Runtime's rewrite of the model wants its own model rewritten.
        is_saved = sess_options is not None and sess_options.optimized_model_filepath
        precision = self._patch.precision if (forced or is_on_gpu) and not is_saved else None
        kwargs |= self._patch.settings
        super().__init__(path_or_bytes, sess_options, chosen, precision=precision, **kwargs)

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        super().set_providers(self._usable(providers, provider_options))

    @staticmethod
    def _usable(providers: Providers | None, options: ProviderOptions | None) -> Providers:
        """With none, the session goes to the CPU and says why."""
        table = provider_table(providers, options)
        is_stuck = CUDA_PROVIDER in table and environment.inspect().obstacle
        return [] if is_stuck else list(table.items())

    def _optimize(self, source: str | bytes, *options: Any) -> str | bytes:
        try:
            needs_convs = True  # A library's text encoder would only lose precision.
            return super()._optimize(source, *options, needs_convs)
        except InputError as error:
            warn(f"a model runs as it was, since it cannot be optimized: {error}")
            return source
