"""The agent on emulated Raspberry Pi processors, against this machine. `.ci/arm` runs this file."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from skytally.common.progress import ignore_progress
from skytally.detector.detector import Detector
from skytally.detector.settings import DetectorSettings
from skytally.flightlog.reader import read_records
from skytally.metrics.boxes import compute_iou
from skytally.optimize.frame_sample import sample_frames
from skytally.optimize.settings import OptimizeSettings
from skytally.optimize.transforms import ModelTransformer
from skytally.schema.records import Frame
from support.external_services import ROOT, SKYTALLY_COMMAND, require_program

ARM_ROOT = Path(os.environ["ARM_ROOT"])
FRAME_COUNT = 2
THRESHOLD = 0.3
TOLERANCES = {"float": (0.002, 0.99), "int8": (0.03, 0.95)}
"""The maximum score difference and the minimum IoU of a detection and its counterpart."""
PROCESSORS = {
    "cortex-a72": ("0xd08", "fp asimd evtstrm crc32 cpuid"),  # Raspberry Pi 4
    "cortex-a76": ("0xd0b", "fp asimd evtstrm crc32 atomics fphp asimdhp cpuid asimdrdm asimddp"),  # Pi 5
}


@pytest.fixture(scope="module")
def video(data, tmp_path_factory):
    """A strip of 1080p video, whose few rows keep inference short. A scale of 1/3 needs no rounding."""
    path = tmp_path_factory.mktemp("video") / "strip.mp4"
    source = ["-loglevel", "error", "-i", data / "pets09/vtest.avi"]
    selection = [
        "-vf",
        "crop=640:192:128:140,framestep=60,scale=1920:576",
        "-frames:v",
        str(FRAME_COUNT),
        "-crf",
        "16",
    ]
    subprocess.run([require_program("ffmpeg"), *source, *selection, path], check=True)
    return path


@pytest.fixture(scope="module")
def sources(video, tmp_path_factory):
    """The float model reads images, and the int8 model the video."""
    directory = tmp_path_factory.mktemp("images")
    subprocess.run(
        [require_program("ffmpeg"), "-loglevel", "error", "-i", video, directory / "%d.png"], check=True
    )
    return {"float": directory, "int8": video}


@pytest.fixture(scope="module")
def models(data, video, tmp_path_factory):
    """YOLOv8n after `optimize`'s transforms. Its search is bypassed, because that selects by timing."""
    directory = tmp_path_factory.mktemp("models")
    paths = {precision: directory / f"{precision}.onnx" for precision in TOLERANCES}
    detector_settings = DetectorSettings(model=str(data / "models/yolov8n.onnx"), classes=("person",))
    original = Detector(detector_settings)
    settings = OptimizeSettings(detector=detector_settings, source=str(video), out=paths["int8"])
    transformer = ModelTransformer(original, sample_frames(settings, original, directory, ignore_progress))
    variant = transformer.apply_camera_shape(transformer.build_float_variant(False), 0)
    variant = transformer.apply_uint8_input(transformer.rewrite_head(variant))
    paths["float"].write_bytes(transformer.build_candidate(variant).to_bytes())
    quantizer = transformer.create_quantizer(variant, Detector(DetectorSettings(model=str(paths["float"]))))
    quantized = variant.with_transform("int8", quantizer.build_int8_graph(2, False))
    paths["int8"].write_bytes(transformer.build_candidate(quantized).to_bytes())
    return paths


def run_detector(command, model, source, log_directory, environment=None):
    """Run a flight with `command`, and return the candidates of each frame."""
    options = ["--source", source, "--model", model, "--threshold", str(THRESHOLD), "--workers", "1"]
    options += ["--log-dir", log_directory, "--flight-id", "flight"]
    result = subprocess.run([*command, "run", *options], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    records = read_records(log_directory / "flight")
    return [np.array(record.candidates) for record in records if isinstance(record, Frame)]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("processor", PROCESSORS)
def test_detections_on_emulated_processor_match_this_machine(processor, precision, models, sources, tmp_path):
    part, features = PROCESSORS[processor]
    # ONNX Runtime selects its kernels by /proc/cpuinfo, which QEMU takes from the root directory.
    root = tmp_path / "root"
    (root / "proc").mkdir(parents=True)
    for name in ("lib", "usr", "etc"):
        (root / name).symlink_to(ARM_ROOT / name)
    core = f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    core += f"CPU part\t: {part}\nCPU revision\t: 1\n"
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {n}\n{core}\n" for n in range(os.cpu_count())))
    emulator = [require_program("qemu-aarch64"), "-cpu", processor, "-L", root]
    command = [*emulator, ARM_ROOT / "usr/bin/python3", "-m", "skytally"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'agent'}:{ARM_ROOT / 'wheels'}"}

    emulated = run_detector(
        command, models[precision], sources[precision], tmp_path / "emulated", environment
    )
    native = run_detector(SKYTALLY_COMMAND, models[precision], sources[precision], tmp_path / "native")

    assert len(emulated) == len(native) == FRAME_COUNT
    max_score_difference, min_iou = TOLERANCES[precision]
    for candidates, counterparts in [
        *zip(emulated, native, strict=True),
        *zip(native, emulated, strict=True),
    ]:
        detections = candidates[candidates[:, 1] >= THRESHOLD]
        assert len(detections) >= 2
        ious = compute_iou(detections[:, None, 2:], counterparts[:, 2:])
        score_differences = abs(detections[:, 1] - counterparts[ious.argmax(axis=1), 1])
        print(f"score difference {score_differences.max():.4f}, IoU {ious.max(axis=1).min():.3f}")
        assert score_differences.max() <= max_score_difference
        assert ious.max(axis=1).min() >= min_iou
