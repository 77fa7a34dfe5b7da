"""Configure ONNX Runtime and its memory, and open a session on the requested execution provider.

- ONNX Runtime falls back to the CPU silently, so the active provider is read back from the session.
- A provider is accepted only after a warm-up run: a GPU can load a model and lack the memory to run it.
- An explicitly requested provider that fails is an error. With `auto`, the next one is tried, with a note.
- All workers share one session, and therefore one copy of the weights.
- Each run uses one preplanned memory block. Buffers allocated individually from a shared arena migrate
  between cores, which costs up to 20% of the inference time.
"""

import importlib.util
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import onnxruntime

from skytally.common.errors import InputError
from skytally.common.files import get_cache_directory

logger = logging.getLogger(__name__)

T = TypeVar("T")

PROVIDERS = {
    "tensorrt": "TensorrtExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "openvino": "OpenVINOExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
OPENVINO_NATIVE = "openvino-native"
"""The provider name of the `openvino` package, which runs the model without ONNX Runtime."""
_AUTO_PROVIDER_ORDER = ("tensorrt", "cuda", "cpu")
_LOG_SEVERITY_FATAL = 4

# With TF32, CUDA and TensorRT multiply with a float16 mantissa, which shifts the calibrated scores.
_TF32_OVERRIDE = os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

# This arena grows by exactly the requested size, so that shrinking it can release all of its memory.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1}),
)


@dataclass(frozen=True)
class OpenedSession(Generic[T]):
    warm_up_result: T
    provider: str
    notes: list[str]
    """One message for each provider that was tried and failed."""


def count_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def list_installed_providers() -> list[str]:
    """Return the keys of PROVIDERS that ONNX Runtime's build includes, and OPENVINO_NATIVE if installed."""
    available = onnxruntime.get_available_providers()
    names = [name for name, onnx_name in PROVIDERS.items() if onnx_name in available]
    return [*names, OPENVINO_NATIVE] if importlib.util.find_spec("openvino") else names


def format_runtime_error(error: Exception) -> str:
    """Return the message of an ONNX Runtime `error` on one line, without its status code prefix."""
    return " ".join(str(error).split(" : ", 3)[-1].split())[:400]


def open_session(
    path: Path,
    sha256: str,
    *,
    requested_provider: str,
    preferred_provider: str | None,
    workers: int,
    threads: int,
    warm_up: Callable[[Any], T],
) -> OpenedSession[T]:
    """Load the model at `path` on the first provider on which `warm_up(session)` succeeds.

    `preferred_provider` is the one that `optimize` measured as fastest. It is tried first if it is installed
    and `requested_provider` is "auto". Raises InputError if no provider succeeds.
    """
    notes: list[str] = []
    for provider in _list_candidate_providers(requested_provider, preferred_provider):
        try:
            if provider == OPENVINO_NATIVE:
                session = _create_openvino_session(path, workers, threads)
            else:
                # Each worker's own thread also computes, so the intra-op pool supplies only the remainder.
                session = _create_inference_session(path, sha256, provider, workers * (threads - 1) + 1)
            return OpenedSession(warm_up(session), provider, notes)
        except InputError as error:
            if provider == "cpu":
                raise
            reason = str(error).removeprefix(f"{path}: ")
            notes.append(f"{provider} is installed and could not be used: {reason}")
            if requested_provider == "auto":
                logger.warning("Provider %s failed for %s; trying the next", provider, path, exc_info=True)
    raise InputError(f"{path}: --provider {notes[-1]}")


def _create_inference_session(path: Path, sha256: str, provider: str, thread_count: int) -> Any:
    options = _build_session_options(thread_count)
    options.add_session_config_entry("session.use_env_allocators", "1")
    try:
        session = onnxruntime.InferenceSession(
            str(path), options, _build_provider_chain(provider, sha256), enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        prefix = f"{path}: not an ONNX model that can be loaded: " if provider == "cpu" else ""
        raise InputError(prefix + format_runtime_error(error)) from error
    if (active_provider := session.get_providers()[0]) != PROVIDERS[provider]:
        raise InputError(f"the session fell back to {active_provider}; check the drivers and libraries")
    session.disable_fallback()
    return session


def _create_openvino_session(path: Path, workers: int, threads: int) -> Any:
    try:
        from skytally.detector.openvino_session import OpenVinoSession

        return OpenVinoSession(path, workers, threads)
    except Exception as error:  # OpenVINO's exceptions have no narrower base class
        raise InputError(format_runtime_error(error)) from error


def _list_candidate_providers(requested: str, preferred: str | None) -> list[str]:
    installed = list_installed_providers()
    if requested == "auto":
        return [name for name in dict.fromkeys((preferred or "", *_AUTO_PROVIDER_ORDER)) if name in installed]
    if requested not in (known := [*PROVIDERS, OPENVINO_NATIVE]):
        raise InputError(f"--provider {requested} is unknown: choose from auto, {', '.join(known)}")
    if requested == OPENVINO_NATIVE and requested not in installed:
        raise InputError(f"--provider {requested} was requested, but the openvino package is not installed")
    if requested not in installed:
        raise InputError(
            f"--provider {requested} was requested, but this build of ONNX Runtime offers only "
            f"{', '.join(installed)}: install a build that has {PROVIDERS[requested]}"
        )
    return [requested]


def create_cpu_session(model: bytes) -> Any:
    """Create a CPU session for inspecting the tensors of the serialized `model`, not for use in flight."""
    options = _build_session_options(count_cores())
    options.enable_mem_pattern = False  # the planned block would add to the first run's allocations
    return onnxruntime.InferenceSession(model, options, [PROVIDERS["cpu"]])


def fold_constants(model: bytes, output_path: Path) -> None:
    """Apply the provider-independent graph optimizations to `model`, and write it to `output_path`."""
    options = _build_session_options(1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output_path)
    onnxruntime.InferenceSession(model, options, [PROVIDERS["cpu"]])


def _build_session_options(thread_count: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _LOG_SEVERITY_FATAL  # errors are also raised, and would be printed twice
    options.enable_mem_reuse = False  # a buffer reserved for a later layer is unavailable to the arena
    # A spinning thread competes for its core with the video decoder and the other workers.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def build_warm_up_options() -> Any:
    """Return run options for a session's first run, which plans the memory block and frees its buffers."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def _build_provider_chain(provider: str, sha256: str) -> list[tuple[str, dict[str, str]]]:
    """Return `provider` and its options, followed by the fallbacks for operators that it does not support."""
    cuda = (PROVIDERS["cuda"], {"cudnn_conv_algo_search": "HEURISTIC"})  # an exhaustive search slows startup
    cpu: tuple[str, dict[str, str]] = (PROVIDERS["cpu"], {})
    if provider == "tensorrt":
        cache_directory = get_engine_cache_directory(sha256)
        cache_directory.mkdir(parents=True, exist_ok=True)
        cache_options = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(cache_directory)}
        return [(PROVIDERS[provider], cache_options | {"trt_fp16_enable": "False"}), cuda, cpu]
    if provider == "openvino":
        return [(PROVIDERS[provider], {"device_type": "CPU", "precision": "FP32"}), cpu]
    return [cuda, cpu] if provider == "cuda" else [cpu]


def get_engine_cache_directory(sha256: str) -> Path:
    """Return the TensorRT cache directory for the model with digest `sha256` and the installed runtimes.

    With a shared directory, TensorRT can load the engine of another model.
    """
    from importlib import metadata  # costs 2 MB, which only this provider needs

    package_names = ("tensorrt", "tensorrt-cu12", "tensorrt-cu13")
    tensorrt_version = next(
        (package.version for name in package_names for package in metadata.distributions(name=name)), "system"
    )
    versions = f"ort{onnxruntime.__version__}-trt{tensorrt_version}-tf32-{_TF32_OVERRIDE}"
    return get_cache_directory() / "tensorrt" / f"{sha256}-{versions}"
