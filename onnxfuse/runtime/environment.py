"""What this machine has for a GPU run, what it lacks, and how to fix that."""

import contextlib
import ctypes
import io
import os
import platform
import re
import sys
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import onnxfuse
from onnxfuse.errors import InputError, OnnxfuseError
from onnxfuse.runtime import native
from onnxfuse.runtime.library import get_library_path

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"

# Older releases ignore function overloads, and are built for CUDA 12.
OLDEST_RUNTIME = (1, 27)
# Older releases crash on a stride of 0, and those before 1.21 fold -7 / 2 to -4.
OLDEST_ONNX = (1, 22)
OLDEST_CAPABILITY = 75
# As `cuDriverGetVersion` counts: 1000 * major + 10 * minor.
OLDEST_DRIVER_API = 13000
CUDA_RUNTIME_LIBRARY = "libcudart.so.13"
CUDA_LIBRARIES = (CUDA_RUNTIME_LIBRARY, "libcublasLt.so.13", "libcublas.so.13", "libcurand.so.10")
CUDNN_LIBRARY = "libcudnn.so.9"

_INSTALL_RUNTIME = "pip install --upgrade 'onnxruntime-gpu[cuda,cudnn]'"
_REPLACE_RUNTIME = f"pip uninstall -y onnxruntime onnxruntime-gpu && {_INSTALL_RUNTIME}"


@dataclass(frozen=True)
class Fault:
    problem: str
    fix: str
    # False where fused models may still run on the GPU.
    blocking: bool = True

    def __str__(self) -> str:
        return f"{self.problem}. Fix: {self.fix}"


@dataclass(frozen=True)
class Environment:
    """The facts that decide whether a GPU run can work. None means absent."""

    onnxfuse: str
    python: str
    onnx: str | None
    onnxruntime: str | None
    runtime_error: str | None
    runtime_packages: tuple[str, ...]
    providers: tuple[str, ...]
    library_path: str | None
    library: native.LibraryInfo | None
    library_error: str | None
    driver_api: int | None
    missing_libraries: tuple[str, ...]

    @property
    def gpu(self) -> native.Device | None:
        return self.library.device if self.library else None

    @property
    def faults(self) -> list[Fault]:
        return [*_runtime_faults(self), *_library_faults(self), *_cuda_faults(self)]

    @property
    def obstacle(self) -> Fault | None:
        """The first reason why fused kernels cannot run here."""
        return next((fault for fault in self.faults if fault.blocking), None)

    def to_dict(self) -> dict[str, Any]:
        faults = [asdict(fault) for fault in self.faults]
        return {**asdict(self), "gpu_ready": self.obstacle is None, "faults": faults}


@cache
def inspect() -> Environment:
    """Looks at the machine once, and loads the CUDA libraries that pip has installed."""
    runtime, runtime_error = None, None
    try:
        import onnxruntime

        runtime = onnxruntime
        version, providers = runtime.__version__, tuple(runtime.get_available_providers())
    except (ImportError, AttributeError) as error:
        # Uninstalling one of two overlapping packages leaves an empty module behind.
        version, providers, runtime_error = None, (), str(error)

    path, library, library_error = None, None, None
    try:
        path = get_library_path()
        library = native.info()
    except OnnxfuseError as error:
        library_error = str(error)

    driver_api = _driver_api()
    can_use_cuda = runtime is not None and driver_api is not None and CUDA_PROVIDER in providers
    return Environment(
        onnxfuse=onnxfuse.__version__,
        python=platform.python_version(),
        onnx=_installed_version("onnx"),
        onnxruntime=version,
        runtime_error=runtime_error,
        runtime_packages=tuple(filter(_installed_version, ("onnxruntime", "onnxruntime-gpu"))),
        providers=providers,
        library_path=path,
        library=library,
        library_error=library_error,
        driver_api=driver_api,
        missing_libraries=_load_cuda_libraries(runtime) if runtime and can_use_cuda else (),
    )


def resolve_device(device: str) -> str:
    """Turns `auto`, `cuda` or `cpu` into the one to use. Asking for a missing GPU is an error."""
    device = device.lower()
    if device not in ("auto", "cuda", "cpu"):
        raise InputError(f"unknown device {device!r}: choose auto, cuda or cpu")
    if device == "cpu":
        return device
    obstacle = inspect().obstacle
    if obstacle and device == "cuda":
        raise OnnxfuseError(f"cannot run on CUDA: {obstacle}")
    return "cpu" if obstacle else "cuda"


def require_current_runtime(version: str) -> None:
    """An older release refuses optimized models, with a message that does not say why."""
    if problem := _too_old("ONNX Runtime", version, OLDEST_RUNTIME):
        raise OnnxfuseError(str(Fault(problem, _REPLACE_RUNTIME)))


def _too_old(package: str, version: str, oldest: tuple[int, int]) -> str | None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest:
        return None
    return f"{package} {version} is older than {oldest[0]}.{oldest[1]}"


def _runtime_faults(found: Environment) -> list[Fault]:
    if found.onnxruntime is None:
        return [Fault(f"ONNX Runtime does not import ({found.runtime_error})", _REPLACE_RUNTIME)]
    faults = []
    if problem := _too_old("ONNX Runtime", found.onnxruntime, OLDEST_RUNTIME):
        faults.append(Fault(problem, _REPLACE_RUNTIME))
    if found.onnx and (problem := _too_old("onnx", found.onnx, OLDEST_ONNX)):
        faults.append(Fault(problem, "pip install --upgrade onnx", blocking=False))
    if CUDA_PROVIDER not in found.providers:
        problem = (
            "the CPU-only onnxruntime package has overwritten onnxruntime-gpu"
            if len(found.runtime_packages) > 1
            else "this ONNX Runtime has no CUDA provider"
        )
        faults.append(Fault(problem, _REPLACE_RUNTIME))
    return faults


def _library_faults(found: Environment) -> list[Fault]:
    fix = "run `pip install .` in the onnxfuse checkout"
    if found.library is None:
        return [Fault(f"the native library is unusable ({found.library_error})", fix)]
    if found.library.version != found.onnxfuse:
        problem = f"the native library is version {found.library.version}, not {found.onnxfuse}"
        return [Fault(problem, fix)]
    return []


def _cuda_faults(found: Environment) -> list[Fault]:
    if found.driver_api is None:
        fix = "install NVIDIA driver 580 or later; in Docker, pass `--gpus all`"
        return [Fault("there is no NVIDIA driver", fix)]
    if found.driver_api < OLDEST_DRIVER_API:
        supported = f"{found.driver_api // 1000}.{found.driver_api % 1000 // 10}"
        problem = f"the NVIDIA driver supports CUDA {supported}, and CUDA 13 is needed"
        return [Fault(problem, "install NVIDIA driver 580 or later")]
    faults = []
    if found.library and not found.gpu:
        problem = f"no GPU is usable ({found.library.device_error})"
        faults.append(Fault(problem, "check `nvidia-smi` and CUDA_VISIBLE_DEVICES"))
    if found.gpu and found.gpu.capability < OLDEST_CAPABILITY:
        problem = f"{found.gpu.name} (sm_{found.gpu.capability}) is older than Turing"
        faults.append(Fault(problem, "use a GPU of compute capability 7.5 or later"))
    if missing := [name for name in found.missing_libraries if name != CUDNN_LIBRARY]:
        faults.append(Fault(f"CUDA libraries are missing: {', '.join(missing)}", _INSTALL_RUNTIME))
    if CUDNN_LIBRARY in found.missing_libraries:
        problem = "cuDNN 9 is missing, and ONNX Runtime's own CUDA kernels need it"
        faults.append(Fault(problem, _INSTALL_RUNTIME, blocking=False))
    return faults


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver_api() -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def _nvidia_folder(package: str, library: str) -> str | None:
    """Where pip put a library. ONNX Runtime looks only in the folder that it is installed in."""
    folders = (Path(entry, "nvidia", package, "lib").absolute() for entry in sys.path)
    return next((str(folder) for folder in folders if os.path.isfile(folder / library)), None)


def _load_cuda_libraries(runtime: ModuleType) -> tuple[str, ...]:
    """Returns the names of those that could not be loaded."""
    if hasattr(runtime, "preload_dlls"):
        # It reports failures on standard output, which may be carrying JSON.
        with contextlib.redirect_stdout(io.StringIO()):
            runtime.preload_dlls(
                cudnn=False, directory=_nvidia_folder("cu13", CUDA_RUNTIME_LIBRARY)
            )
            runtime.preload_dlls(cuda=False, directory=_nvidia_folder("cudnn", CUDNN_LIBRARY))
    missing = []
    for name in (*CUDA_LIBRARIES, CUDNN_LIBRARY):
        try:
            ctypes.CDLL(name)
        except OSError:
            missing.append(name)
    return tuple(missing)
