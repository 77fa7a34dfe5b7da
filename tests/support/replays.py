"""Fully labelled flights to replay through the sampler and the online evaluator.

Real flights are the days of HIT-UAV with a baseline detector's candidates. Synthetic flights have a known
recall, and cover the faults and borderline cases that the real days lack.
"""

import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache

import cv2
import numpy as np
from msgspec.structs import replace

from skytally.calibrate.settings import DEFAULT_MARGIN
from skytally.detector.settings import STARTER, DetectorSettings
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.estimation.sampler import SpotCheckSampler, SystematicSampler
from skytally.estimation.score_model import ScoreModel
from skytally.estimation.spot_check import count_outcomes, match_spot_check
from skytally.metrics import platt_scaling
from skytally.metrics.boxes import Detections, GroundTruth
from skytally.metrics.matcher import match_detections
from skytally.onboard.run_context import open_run_context
from skytally.onboard.settings import SIMULATOR_SOURCE, RunSettings
from skytally.schema.calibration import (
    DEFAULT_FALSE_POSITIVE_FACTOR,
    Calibration,
    ClassCalibration,
    Matching,
    Pipeline,
    PlattParameters,
)
from skytally.schema.records import (
    LOG_FORMAT,
    Candidate,
    FlightHeader,
    Frame,
    Label,
    LabelBox,
    SpotCheckRequest,
)
from skytally.schema.summary import Estimate, Summary
from skytally.sim.flight import FRAMES_PER_S, SimulatedFlight
from support.external_services import ROOT

BASELINE = ROOT.parent / "shared" / "data" / "hit-uav" / "baseline"
VALIDATION_DAYS = ("20210116", "20210118")
DAYS = (*VALIDATION_DAYS, "20210121", "20210123")
PIPELINE = Pipeline(model_sha256="0" * 64, family="replayed", preprocessing="none", nms_iou=None, floor=0.1)

Scene = tuple[list[Candidate], list[LabelBox]]


@dataclass
class Replay:
    name: str
    flight: FlightHeader
    scenes: Sequence[Scene]
    frames_per_s: float = 7.0
    is_live: bool = False
    """The sampler is given a rate, and does not know the length."""
    outage: range = range(0)
    """No check of these frames is answered."""
    frames: list[Frame] = field(init=False)

    def __post_init__(self) -> None:
        self.frames = [
            Frame(frame=index + 1, at_s=index / self.frames_per_s, size=(640, 512), candidates=candidates)
            for index, (candidates, _) in enumerate(self.scenes)
        ]

    def plan_sampling(self, check_count: int) -> None:
        """Compute the seed-independent target inclusion probabilities once for all trials."""
        frame_count = len(self.frames)
        if self.is_live and check_count < frame_count:
            sampler = SpotCheckSampler(
                self.flight, 0, checks_per_minute=60 * check_count * self.frames_per_s / frame_count
            )
        else:
            sampler = SpotCheckSampler(self.flight, 0, check_count=check_count, frame_count=frame_count)
        self._target_probabilities = [sampler.compute_target_probability(frame) for frame in self.frames]

    def iter_evaluations(self, seed: int, nonresponse_rate: float = 0.0) -> Iterator[OnlineEvaluator]:
        """Yield the evaluator after each label, and once more after landing."""
        evaluator, systematic_sampler, response_generator = (
            OnlineEvaluator(self.flight),
            SystematicSampler(seed),
            random.Random(f"crew {seed}"),
        )
        for frame, target_probability, (candidates, label_boxes) in zip(
            self.frames, self._target_probabilities, self.scenes, strict=True
        ):
            evaluator.add_record(frame)
            inclusion_probability, is_picked = systematic_sampler.draw_sample(target_probability)
            if is_picked:
                evaluator.add_record(
                    SpotCheckRequest(
                        frame=frame.frame,
                        chance=inclusion_probability,
                        at_s=frame.at_s,
                        size=frame.size,
                        candidates=candidates,
                    )
                )
                if response_generator.random() >= nonresponse_rate and frame.frame not in self.outage:
                    evaluator.add_record(Label(frame=frame.frame, marks=label_boxes, final=True))
                    yield evaluator
        evaluator.end_flight("replayed")
        yield evaluator

    def compute_final_summary(self, seed: int, nonresponse_rate: float = 0.0) -> Summary:
        *_, evaluator = self.iter_evaluations(seed, nonresponse_rate)
        return evaluator.compute_summary()

    def compute_exact_summary(self) -> Summary:
        self.plan_sampling(len(self.frames))
        return self.compute_final_summary(0)

    def compute_random_sampling_mse(self, check_count: int) -> np.ndarray:
        """Return the mean squared error of precision and recall, by class, under simple random sampling."""
        edges = np.array(ScoreModel(self.flight).edges)
        by_frame = np.array(
            [
                count_outcomes(match_spot_check(candidates, label_boxes, self.flight, edges))
                for candidates, label_boxes in self.scenes
            ]
        )
        draw = np.random.default_rng(0).choice
        sampled_indices = np.array([draw(len(by_frame), check_count, replace=False) for _ in range(5000)])
        sums, truth = by_frame[sampled_indices].sum(axis=1), by_frame.sum(axis=0)
        with np.errstate(invalid="ignore"):
            errors = sums[:, :1] / (sums[:, :1] + sums[:, 1:]) - truth[:1] / (truth[:1] + truth[1:])
            return np.nansum(errors**2, axis=0) / np.isfinite(errors).sum(axis=0)

    def map_scenes(self, name: str, transform: Callable[[int, Scene], Scene]) -> "Replay":
        return Replay(
            name,
            self.flight,
            [transform(index, scene) for index, scene in enumerate(self.scenes)],
            self.frames_per_s,
        )


def build_header(classes: dict[str, ClassCalibration], window_s: float = 300.0) -> FlightHeader:
    calibration = Calibration(
        created="",
        pipeline=PIPELINE,
        matching=Matching(),
        objective="",
        margin=DEFAULT_MARGIN,
        flights=[],
        frames=0,
        classes=classes,
    )
    return FlightHeader(
        format=LOG_FORMAT,
        flight_id="replay",
        drone="",
        version="",
        source="",
        simulated=False,
        model="",
        provider="",
        pipeline=PIPELINE,
        classes=list(classes),
        thresholds=[entry.threshold for entry in classes.values()],
        calibration=calibration,
        matching=Matching(),
        window_s=window_s,
    )


def build_class_calibration(
    threshold: float, precision: float, recall: float, false_positive_rate: float, fit: PlattParameters
) -> ClassCalibration:
    return ClassCalibration(
        threshold=threshold,
        precision=Estimate(precision),
        recall=Estimate(recall),
        mean_iou=Estimate(),
        required_precision=precision - DEFAULT_MARGIN,
        false_positives_per_frame=Estimate(false_positive_rate),
        max_false_positives_per_frame=DEFAULT_FALSE_POSITIVE_FACTOR * false_positive_rate,
        required_recall=recall - DEFAULT_MARGIN,
        reliability=fit,
        objects=0,
    )


def calibrate_class(name: str, scenes: Sequence[Scene]) -> ClassCalibration:
    """Calibrate class `name` on `scenes` at the threshold that maximizes F1."""
    frames = [
        (Detections.from_candidates(candidates), GroundTruth.from_label_boxes(label_boxes, [name]))
        for candidates, label_boxes in scenes
    ]
    score = np.concatenate([candidates.score for candidates, _ in frames])
    is_true_positive = np.concatenate(
        [match_detections(candidates, truth, Matching()).is_true_positive for candidates, truth in frames]
    )
    object_count = sum(len(truth) for _, truth in frames)
    order = np.argsort(-score)
    cumulative_tp = np.cumsum(is_true_positive[order])
    best = int(np.argmax(cumulative_tp / (object_count + 1 + np.arange(len(cumulative_tp)))))
    fit = platt_scaling.fit_platt_scaling(score, is_true_positive, object_count)
    true_positives, detections = int(cumulative_tp[best]), best + 1
    rate = (detections - true_positives) / len(scenes)
    return build_class_calibration(
        float(score[order[best]]), true_positives / detections, true_positives / object_count, rate, fit
    )


def load_real_replay(day: str, classes: Sequence[str], calibrated: bool = True) -> Replay:
    flight = build_header({name: _calibrate_on_validation_days(name) for name in classes})
    name = f"{' and '.join(classes)}, {day}"
    return Replay(
        name, flight if calibrated else replace(flight, calibration=None), _load_scenes(day, tuple(classes))
    )


@cache
def _calibrate_on_validation_days(name: str) -> ClassCalibration:
    return calibrate_class(name, [scene for day in VALIDATION_DAYS for scene in _load_scenes(day, (name,))])


@cache
def _load_baseline() -> tuple[dict, list]:
    return json.loads((BASELINE / "labels.json").read_text()), json.loads(
        (BASELINE / "detections.json").read_text()
    )


@cache
def _load_scenes(day: str, classes: tuple[str, ...]) -> list[Scene]:
    labels, detections = _load_baseline()
    names = {category["id"]: category["name"].lower() for category in labels["categories"]}
    candidates, label_boxes = defaultdict(list), defaultdict(list)
    for row in sorted(detections, key=lambda row: -row["score"]):
        if (name := names[row["category_id"]]) in classes:
            candidates[row["image_id"]].append(
                (classes.index(name), row["score"], *_convert_to_xyxy(*row["bbox"]))
            )
    for row in labels["annotations"]:
        if (name := names[row["category_id"]]) in classes:
            label_boxes[row["image_id"]].append(LabelBox(_convert_to_xyxy(*row["bbox"]), name))
    images = sorted(labels["images"], key=lambda image: image["file_name"])
    return [
        (candidates[image["id"]], label_boxes[image["id"]])
        for image in images
        if image["date_captured"] == day
    ]


def _convert_to_xyxy(x: float, y: float, width: float, height: float) -> tuple[float, float, float, float]:
    return x, y, x + width, y + height


def detect_starter_days(days: Sequence[str]) -> list[Replay]:
    """Run the starter's person detection on all images of `days` of HIT-UAV."""
    labels = json.loads((BASELINE.parent / "labels.json").read_text())
    (person,) = (category["id"] for category in labels["categories"] if category["name"].lower() == "person")
    label_boxes, scenes = defaultdict(list), defaultdict(list)
    for row in labels["annotations"]:
        if row["category_id"] == person:
            label_boxes[row["image_id"]].append(LabelBox(_convert_to_xyxy(*row["bbox"]), "person"))
    with ExitStack() as cleanup:
        detector = DetectorSettings(model=STARTER, classes=("person",))
        context = open_run_context(RunSettings(source=SIMULATOR_SOURCE, detector=detector), cleanup)
        for image in sorted(labels["images"], key=lambda image: image["file_name"]):
            if image["date_captured"] in days:
                pixels = cv2.imread(str(BASELINE.parent / "images" / image["file_name"]))
                candidates = context.detector.detect(pixels).to_candidates()
                scenes[image["date_captured"]].append((candidates, label_boxes[image["id"]]))
    return [Replay(f"starter, {day}", context.header, scenes[day]) for day in days]


def build_simulated_replay(seed: int, frame_count: int, stride: int) -> Replay:
    """Run the starter on one frame in `stride` of a simulated flight: easy ground, then hard ground."""
    source, scenes = SimulatedFlight(seed, frame_count), []
    with ExitStack() as cleanup:
        context = open_run_context(
            RunSettings(source=SIMULATOR_SOURCE, detector=DetectorSettings(model=STARTER)), cleanup
        )
        for number in range(1, frame_count + 1, stride):
            capture = source.capture(number)
            scenes.append((context.detector.detect(capture.image).to_candidates(), capture.truth))
    return Replay(f"simulator, seed {seed}", context.header, scenes, FRAMES_PER_S / stride)


def generate_scenes(
    seed: int, frame_count: int, recall: Callable[[float], float], *, correlated: bool = False
) -> list[Scene]:
    """Generate autocorrelated groups of people. `recall` is a function of flight progress (0 to 1).

    With `correlated`, all people in a frame are detected or missed together: the worst case for an interval.
    """
    generator, scenes, log_density = random.Random(seed), [], 0.0
    for index in range(frame_count):
        log_density = 0.9 * log_density + generator.gauss(0, 0.44)
        candidates, label_boxes, frame_draw = [], [], generator.random()
        for k in range(int(1.5 * math.exp(0.7 * log_density) + generator.random())):
            label_boxes.append(LabelBox((30.0 * k, 0, 30.0 * k + 20, 40), "person"))
            box = (30.0 * k + generator.uniform(0, 5), 0.0, 30.0 * k + 20, 40.0)
            if (frame_draw if correlated else generator.random()) < recall(index / frame_count):
                candidates.append((0, generator.triangular(0.5, 1, 0.85), *box))
            elif generator.random() < 0.5:
                candidates.append((0, generator.uniform(0.1, 0.5), *box))
        for k in range(3):
            if (score := generator.random() ** 8) >= 0.1:
                candidates.append((0, score * 0.9, 30.0 * k, 100.0, 30.0 * k + 20, 140.0))
        scenes.append((sorted(candidates, key=lambda candidate: -candidate[1]), label_boxes))
    return scenes


def generate_clustered_scenes(seed: int, frame_count: int, precision: float) -> list[Scene]:
    """Generate frames whose alerts are all true or all false positives: the worst case for the verdict."""
    generator, scenes = random.Random(seed), []
    for _ in range(frame_count):
        boxes = [
            (30.0 * k, 0.0, 30.0 * k + 20, 40.0) for k in range(generator.choice([0, 0, 0, 1, 1, 2, 3, 5]))
        ]
        people = boxes if generator.random() < precision else []
        undetected = [(0.0, 100.0, 20.0, 140.0)] if generator.random() < 0.3 else []
        candidates = sorted(((0, generator.uniform(0.55, 0.95), *box) for box in boxes), reverse=True)
        scenes.append((candidates, [LabelBox(box, "person") for box in people + undetected]))
    return scenes


def generate_sparse_video(seed: int, frame_count: int, transients_are_true: bool = False) -> list[Scene]:
    """Generate empty ground with occasional two-second detections and single-frame transient ones.

    Persistent detections are people and transient ones are not; `transients_are_true` reverses this.
    """
    generator, scenes, visible_frames = random.Random(seed), [], 0
    box = (0.0, 0.0, 20.0, 40.0)
    for _ in range(frame_count):
        visible_frames = max(0, visible_frames - 1) or 60 * (generator.random() < 0.001)
        alert = generator.random() < (0.9 if visible_frames else 0.011)
        person = alert and not visible_frames if transients_are_true else visible_frames
        candidates = [(0, generator.uniform(0.5, 0.95), *box)] if alert else []
        scenes.append((candidates, [LabelBox(box, "person")] if person else []))
    return scenes


def build_search(
    source: Sequence[Replay], seed: int, frame_count: int, prevalence: float, recall: float, clutter: int = 1
) -> Replay:
    """Build a search of `frame_count` frames with one person in a fraction `prevalence` of them, in one run.

    The ground is `source`'s frames without a person, in their order, `clutter` of them overlaid per frame.
    Each appearance is a labelled person of `source` and its candidates, detected with probability `recall`.
    """
    flight, generator = source[0].flight, random.Random(f"search {seed}")
    scenes = [scene for replay in source for scene in replay.scenes]
    empty = [candidates for candidates, label_boxes in scenes if not label_boxes]
    people: dict[bool, list[Scene]] = {True: [], False: []}
    for candidates, label_boxes in scenes:
        for label_box in label_boxes:
            x1, y1, x2, y2 = label_box.xyxy
            person_candidates = [
                c for c in candidates if x1 < (c[2] + c[4]) / 2 < x2 and y1 < (c[3] + c[5]) / 2 < y2
            ]
            detections = Detections.from_candidates(person_candidates).filter_by_threshold(flight.thresholds)
            is_detected = match_detections(
                detections, GroundTruth.from_label_boxes([label_box], flight.classes), flight.matching
            ).is_true_positive.any()
            people[bool(is_detected)].append((person_candidates, [label_box]))
    offsets = [generator.randrange(len(empty)) for _ in range(clutter)]
    visible_count = round(prevalence * frame_count)
    first_visible = generator.randrange(frame_count - visible_count)
    search = []
    for index in range(frame_count):
        candidates, label_boxes = [c for offset in offsets for c in empty[(offset + index) % len(empty)]], []
        if 0 <= index - first_visible < visible_count:
            person_candidates, label_boxes = generator.choice(people[generator.random() < recall])
            candidates += person_candidates
        search.append((sorted(candidates, key=lambda candidate: -candidate[1]), label_boxes))
    return Replay(f"search {seed}", flight, search, is_live=True)


SYNTHETIC_FLIGHT = build_header(
    {"person": build_class_calibration(0.5, 0.85, 0.8, 0.21, PlattParameters(1.4, 0.3, 0.11))}
)
"""The header of a synthetic flight, calibrated at a recall of 0.8."""


def build_fault_replays(healthy: Replay) -> list[Replay]:
    """Return variants of `healthy` with detector faults that the calibration does not reflect."""
    half, generator = len(healthy.scenes) // 2, random.Random(0)

    def add_false_positives(_: int, scene: Scene) -> Scene:
        noise = [
            (0, generator.uniform(0.6, 1), 30.0 * k, 480.0, 30.0 * k + 9, 500.0)
            for k in range(generator.randint(10, 20))
        ]
        return sorted(scene[0] + noise, key=lambda candidate: -candidate[1]), scene[1]

    def lower_scores(index: int, scene: Scene) -> Scene:
        return [(k, score * (1 if index < half else 0.6), *box) for k, score, *box in scene[0]], scene[1]

    def displace_boxes(_: int, scene: Scene) -> Scene:
        offsets_px = [0 if generator.random() < 0.1 else 600 for _ in scene[0]]
        moved = zip(scene[0], offsets_px, strict=True)
        return [
            (k, score, x1, y1 + offset_px, x2, y2 + offset_px)
            for (k, score, x1, y1, x2, y2), offset_px in moved
        ], scene[1]

    return [
        healthy.map_scenes("no detections", lambda _, scene: ([], scene[1])),
        healthy.map_scenes(
            "no detections in second half", lambda index, scene: (scene[0] if index < half else [], scene[1])
        ),
        healthy.map_scenes(
            "no detections in random frames",
            lambda _, scene: (scene[0] if generator.random() < 0.5 else [], scene[1]),
        ),
        healthy.map_scenes("many false positives", add_false_positives),
        healthy.map_scenes("low scores in second half", lower_scores),
        healthy.map_scenes("displaced boxes", displace_boxes),
    ]
