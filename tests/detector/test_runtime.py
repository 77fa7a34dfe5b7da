"""Execution providers. A build that lists a GPU provider without a GPU simulates broken drivers."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from skytally.common.errors import InputError
from skytally.detector import runtime
from support.graphs import open_detector, write_blob_detector

pytestmark = pytest.mark.skipif(runtime.list_installed_providers() != ["cpu"], reason="needs the CPU build")


@pytest.fixture
def model(tmp_path):
    return write_blob_detector(tmp_path / "m.onnx")


@pytest.fixture
def broken_gpu(monkeypatch):
    providers = [runtime.PROVIDERS[name] for name in ("tensorrt", "cuda", "cpu")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)


@pytest.fixture
def out_of_memory_gpu(monkeypatch):
    cuda, cpu = runtime.PROVIDERS["cuda"], runtime.PROVIDERS["cpu"]

    class OutOfMemorySession(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **keywords):
            super().__init__(path, options, [cpu], **keywords)
            self.reported_providers = [name for name, _ in providers]

        def get_providers(self):
            return self.reported_providers

        def run(self, *arguments):
            if cuda in self.reported_providers:
                raise RuntimeError("CUDA failure 2: out of memory")
            return super().run(*arguments)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda, cpu])
    monkeypatch.setattr(onnxruntime, "InferenceSession", OutOfMemorySession)


def test_provider_is_read_from_session(model):
    detector = open_detector(model)
    assert (detector.provider, detector.notes, detector.fallback_warning) == ("cpu", [], "")


@pytest.mark.parametrize(
    ("provider", "message"),
    [("CUDA", "offers only cpu"), ("npu", "unknown"), ("openvino-native", "not installed")],
)
def test_unavailable_provider_is_rejected(model, provider, message):
    with pytest.raises(InputError, match=message):
        open_detector(model, provider=provider)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_requested_gpu_never_falls_back_to_cpu(model, broken_gpu, provider):
    with pytest.raises(InputError, match=f"--provider {provider} is installed and could not be used"):
        open_detector(model, provider=provider)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_auto_falls_back_to_cpu_with_notes(model, broken_gpu):
    detector = open_detector(model)
    assert detector.provider == "cpu"
    assert [note.split()[0] for note in detector.notes] == ["tensorrt", "cuda"]


def test_auto_skips_gpu_that_loads_model_but_fails_to_run(model, out_of_memory_gpu):
    detector = open_detector(model)
    (note,) = detector.notes
    assert detector.provider == "cpu"
    assert note.startswith("cuda is installed and could not be used") and "out of memory" in note
    assert "fell back to the CPU" in detector.fallback_warning
    assert len(detector.detect(np.full((64, 64, 3), 255, np.uint8)))


def test_requested_gpu_that_fails_to_run_raises(model, out_of_memory_gpu):
    with pytest.raises(InputError, match=r"--provider cuda .* out of memory"):
        open_detector(model, provider="cuda")


def test_openvino_cannot_import_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").touch()
    (tmp_path / "openvino.py").write_text(
        "try:\n    import openvino_telemetry\nexcept ImportError:\n    print('disabled')"
    )
    command = [sys.executable, "-c", "import skytally.detector.openvino_session"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == "disabled"


def test_openvino_model_runs_on_cpu_with_note_if_package_is_absent(tmp_path):
    metadata = '{"family": "yolov8", "classes": ["person"], "provider": "openvino-native"}'
    detector = open_detector(write_blob_detector(tmp_path / "m.onnx", skytally=metadata))
    assert detector.provider == "cpu"
    assert "was optimised for OpenVINO, and is slower on cpu" in detector.notes[0]


def test_engine_cache_is_specific_to_model_and_runtime():
    first, second = runtime.get_engine_cache_directory("a" * 64), runtime.get_engine_cache_directory("b" * 64)
    assert first != second
    assert onnxruntime.__version__ in first.name


def test_tf32_is_disabled_by_default(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE")
    script = "import os, skytally.detector.runtime; print(os.environ['NVIDIA_TF32_OVERRIDE'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "0"


def test_onnx_runtime_telemetry_is_disabled_despite_environment():
    script = "import os, skytally.detector.runtime; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "1"
