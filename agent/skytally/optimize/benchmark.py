"""Measure the speed and accuracy of candidate models, each loaded from a file exactly as in flight."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
from msgspec import Struct

from skytally.camera.source import CapturedFrame
from skytally.common.errors import InputError
from skytally.common.names import normalize_name
from skytally.common.progress import ProgressCallback
from skytally.detector.detector import Detector
from skytally.detector.model_file import OPTIMIZATION_METADATA_KEY, OptimizationMetadata
from skytally.detector.pool import detect_all
from skytally.detector.runtime import OPENVINO_NATIVE, list_installed_providers
from skytally.metrics.boxes import Detections
from skytally.optimize.accuracy_gate import AccuracyGate, AccuracyMetrics
from skytally.optimize.frame_sample import CachedFrame, FrameSample
from skytally.optimize.graph import update_metadata
from skytally.optimize.settings import OptimizeSettings
from skytally.optimize.thresholds import select_thresholds

logger = logging.getLogger(__name__)

_ROUND_COUNT, _ROUND_DURATION_S = 3, 0.2
_MIN_ELAPSED_S = 0.001
_REMEASURE_MARGIN = 0.12  # relative difference in throughput
_MIN_OPENVINO_SPEEDUP = 1.1  # it costs about 100 MB, and the aircraft must have it installed too


class TrialResult(Struct, kw_only=True):
    """The measurements of one model on one provider. The field names are keys of the JSON report."""

    levers: list[str]
    """Names of the applied transforms. Empty for the original."""
    provider: str
    frames_per_s: float | None = None
    """Throughput of the detector alone, without video decoding."""
    accuracy: AccuracyMetrics | None = None
    classes: dict[str, AccuracyMetrics] = {}
    rejected: str = ""
    """The reason for rejection, or "" if the model passed."""


@dataclass(frozen=True)
class CandidateModel:
    """An ONNX model, with the metadata that `optimize` stores in its file."""

    model: onnx.ModelProto
    transform_names: list[str]
    metadata: OptimizationMetadata

    def with_metadata(self, **overrides: Any) -> "CandidateModel":
        return replace(self, metadata=msgspec.structs.replace(self.metadata, **overrides))

    def to_bytes(self) -> bytes:
        """Store `metadata` in `model`, and serialize it."""
        update_metadata(self.model, {OPTIMIZATION_METADATA_KEY: msgspec.json.encode(self.metadata).decode()})
        serialized: bytes = self.model.SerializeToString()
        return serialized


class CandidateBenchmark:
    """Runs trials and tracks the fastest one that passes the accuracy gate. `trials[0]` is the original's."""

    def __init__(
        self,
        settings: OptimizeSettings,
        original: Detector,
        known_thresholds: Mapping[str, float],
        sample: FrameSample,
        temporary_directory: Path,
        progress: ProgressCallback,
    ) -> None:
        self._settings, self._frames, self._progress = settings, sample.validation_frames, progress
        requested_provider = normalize_name(settings.detector.provider)
        self.providers = list_installed_providers() if requested_provider == "auto" else [requested_provider]
        self._min_score = original.pipeline.floor
        self._candidate_path = temporary_directory / "candidate.onnx"
        detections = self._detect_frames(original, "original")
        self.thresholds = select_thresholds(
            known_thresholds, original.classes, self._min_score, sample, detections
        )
        self.gate, *self._other_gates = (
            AccuracyGate(sample, original.classes, detections, thresholds, settings.max_loss)
            for thresholds in self.thresholds.operating_points
        )
        self.trials = [self._measure_trial(original, [], detections)]
        self.best_trial = self.trials[0]
        self.best_candidate: CandidateModel | None = None
        """None while the original is the fastest."""
        self._best_detector = original

    def run_trial(self, candidate: CandidateModel, provider: str) -> bool:
        """Measure `candidate` on `provider`, record the result, and return whether it passed.

        A candidate that cannot be loaded or run is recorded as rejected.
        """
        description = ", ".join(candidate.transform_names) or provider
        try:
            detector = self.load_candidate(candidate, provider)
            detections = self._detect_frames(detector, description)
            trial = self._measure_trial(detector, candidate.transform_names, detections)
        except InputError as error:
            logger.info("Candidate %r does not run on provider %s", description, provider, exc_info=True)
            reason = str(error).removeprefix(f"{self._candidate_path}: ")
            trial = TrialResult(levers=candidate.transform_names, provider=provider, rejected=reason)
        self.trials.append(trial)
        if not trial.rejected and self._compare_with_best(trial, detector):
            self.best_trial, self.best_candidate, self._best_detector = trial, candidate, detector
        return not trial.rejected

    def _compare_with_best(self, trial: TrialResult, detector: Detector) -> bool:
        """Return whether `trial` is faster than `best_trial`.

        Within _REMEASURE_MARGIN, both are measured again, interleaved, and both results are updated: a
        machine's speed can drift by more than such a difference between trials.
        """
        rate, best_rate = trial.frames_per_s or 0, self.best_trial.frames_per_s or 0
        if self.best_candidate and abs(rate - best_rate) < _REMEASURE_MARGIN * best_rate:
            rounds = [
                [self._measure_uncontended_throughput(entry) for entry in (detector, self._best_detector)]
                for _ in range(2)
            ]
            rate, best_rate = np.max(rounds, axis=0).tolist()
            trial.frames_per_s, self.best_trial.frames_per_s = rate, best_rate
        return _discount_rate(trial) > _discount_rate(self.best_trial)

    def load_candidate(self, candidate: CandidateModel, provider: str, **overrides: Any) -> Detector:
        """Write `candidate` to a temporary file and open it. `overrides` replace detector settings."""
        self._candidate_path.write_bytes(candidate.to_bytes())
        return Detector(
            replace(self._settings.detector, model=str(self._candidate_path), provider=provider, **overrides)
        )

    def measure_throughput(self, detector: Detector, clock: Callable[[], float] = time.perf_counter) -> float:
        """Return the maximum frames per second of a few short rounds: other load can only slow a round."""
        rate = 0.0
        for _ in range(1 + _ROUND_COUNT):
            frame_count = detector.workers * max(1, round(rate * _ROUND_DURATION_S / detector.workers))
            start_s = clock()
            for _result in detect_all(detector, _load_captures(islice(cycle(self._frames), frame_count))):
                pass
            elapsed_s = clock() - start_s
            rate = max(rate, frame_count / max(elapsed_s, _MIN_ELAPSED_S))
            if elapsed_s > _ROUND_COUNT * _ROUND_DURATION_S and detector.pipeline.tiling:
                break  # one round of tiled frames already averages many inferences
        return round(rate, 2)

    def _measure_uncontended_throughput(self, detector: Detector) -> float:
        """Measure by CPU time if no provider uses a GPU, so that other processes have no effect."""

        def get_cpu_time_per_thread_s() -> float:
            return time.process_time() / (detector.workers * detector.threads)

        is_cpu_only = set(self.providers) <= {"cpu", OPENVINO_NATIVE}
        clock = get_cpu_time_per_thread_s if is_cpu_only else time.perf_counter
        return self.measure_throughput(detector, clock)

    def _measure_trial(
        self, detector: Detector, transform_names: list[str], detections: Sequence[Detections]
    ) -> TrialResult:
        accuracy = self.gate.measure_accuracy(detections)
        trial = TrialResult(
            levers=transform_names,
            provider=detector.provider,
            frames_per_s=self._measure_uncontended_throughput(detector),
            accuracy=accuracy.overall,
            classes=accuracy.classes,
            rejected=self.gate.describe_regression(accuracy) or self._check_other_thresholds(detections),
        )
        logger.info(
            "Trial of %s on provider %s: %s frames/s, %s",
            transform_names or "the original",
            trial.provider,
            trial.frames_per_s,
            trial.rejected or "passed",
        )
        return trial

    def _check_other_thresholds(self, detections: Sequence[Detections]) -> str:
        """Describe the first regression at an operating point after the first, or return ""."""
        first, *others = self.thresholds.operating_points
        for gate, thresholds in zip(self._other_gates, others, strict=True):
            if regression := gate.describe_regression(gate.measure_accuracy(detections)):
                swept = next(value for name, value in thresholds.items() if value != first[name])
                return f"{regression} at threshold {swept:g}"
        return ""

    def _detect_frames(self, detector: Detector, description: str) -> Sequence[Detections]:
        """Return the detections on each validation frame, in the coordinates of its original size."""
        results = self._progress(
            detect_all(detector, _load_captures(self._frames)), len(self._frames), f"Trying {description}"
        )
        frame_detections = []
        for (capture, detections), frame in zip(results, self._frames, strict=True):
            assert detections is not None
            # Detections below the original's minimum score would inflate the candidate's AP.
            detections = detections[detections.score >= self._min_score]
            scale = np.divide(frame.original_size, capture.size)
            frame_detections.append(replace(detections, xyxy=detections.xyxy * np.tile(scale, 2)))
        return frame_detections


def _discount_rate(trial: TrialResult) -> float:
    """Return the frames per second of `trial`, less the margin by which its provider must be faster."""
    return (trial.frames_per_s or 0) / (_MIN_OPENVINO_SPEEDUP if trial.provider == OPENVINO_NATIVE else 1)


def _load_captures(frames: Iterable[CachedFrame]) -> Iterator[CapturedFrame]:
    return (CapturedFrame(frame.load_image(), number, 0.0) for number, frame in enumerate(frames, 1))
