"""Build small flight logs with the production writer and evaluator, and synthetic detections and labels."""

import random

import cv2
import numpy as np

from skytally import __version__
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.flightlog import keys
from skytally.flightlog.reader import read_records
from skytally.flightlog.writer import FlightLogWriter
from skytally.schema.calibration import Calibration, ClassCalibration, Matching, Pipeline, PlattParameters
from skytally.schema.pose import GeoPosition, Pose
from skytally.schema.records import (
    ESTIMATOR_VERSION,
    LEG_SPAN,
    LOG_FORMAT,
    Find,
    FlightHeader,
    Frame,
    Label,
    LabelBox,
    SpotCheckRequest,
    SummaryRecord,
    TrackPoint,
)
from skytally.schema.summary import Estimate, Health
from support.external_services import wait_until

SIGNING_KEY = keys.SigningKey.from_private_bytes(bytes(range(32)))
FRAME_SIZE = (320, 240)
THRESHOLD = 0.5
PIPELINE = Pipeline(model_sha256="ab" * 32, family="yolov8", preprocessing="RGB", nms_iou=0.7, floor=0.01)
PERSON_CALIBRATION = ClassCalibration(
    threshold=THRESHOLD,
    precision=Estimate(0.8, 0.75, 0.85),
    recall=Estimate(0.8, 0.75, 0.85),
    mean_iou=Estimate(0.9, 0.88, 0.92),
    required_precision=0.7,
    required_recall=0.7,
    reliability=PlattParameters(),
    objects=500,
)
CALIBRATION = Calibration(
    created="2026-01-01T00:00:00Z",
    pipeline=PIPELINE,
    matching=Matching(),
    objective="recall of at least 0.8",
    margin=0.1,
    flights=["validation-1", "validation-2"],
    frames=400,
    classes={"person": PERSON_CALIBRATION},
)


def make_header(flight_id="flight-1", **overrides):
    """Return a flight header, with any fields replaced by `overrides`."""
    fields = {
        "format": LOG_FORMAT,
        "flight_id": flight_id,
        "drone": "heron",
        "version": __version__,
        "source": "made up",
        "simulated": False,
        "model": "made-up.onnx",
        "provider": "CPU",
        "pipeline": PIPELINE,
        "classes": ["person"],
        "thresholds": [THRESHOLD],
        "calibration": CALIBRATION,
        "matching": Matching(),
        "window_s": 300.0,
        "estimator_version": ESTIMATOR_VERSION,
    }
    return FlightHeader(**fields | overrides)


def make_ground_truth(frame_number, class_name="person"):
    """Return the ground-truth boxes of the two people in the frame."""
    x = 20.0 + frame_number % 100
    return [
        LabelBox((x, 40.0, x + 20, 80.0), class_name),
        LabelBox((x + 120, 120.0, x + 140, 160.0), class_name),
    ]


def make_candidates(frame_number):
    """Return the frame's candidates, by decreasing score.

    The first person is always detected, the second scores 0.3 in every third frame, and every fourth frame
    has a false positive.
    """
    first, second = make_ground_truth(frame_number)
    unsorted = [(0, 0.9, *first.xyxy), (0, 0.3 if frame_number % 3 == 0 else 0.7, *second.xyxy)]
    if frame_number % 4 == 0:
        unsorted.append((0, 0.6, 280.0, 190.0, 300.0, 230.0))
    return sorted(unsorted, key=lambda candidate: -candidate[1])


def make_false_positives(count):
    """Return `count` candidates over the threshold that overlap no ground-truth box."""
    return [(0, 0.6, 10.0 + 30 * index, 190.0, 30.0 + 30 * index, 230.0) for index in range(count)]


def make_jpeg(frame_number):
    """Return a JPEG of the frame, with its ground-truth boxes filled."""
    image = np.full(
        (FRAME_SIZE[1], FRAME_SIZE[0], 3), (60, 90 + random.Random(frame_number).randrange(40), 70), np.uint8
    )
    for box in make_ground_truth(frame_number):
        x1, y1, x2, y2 = map(int, box.xyxy)
        image[y1:y2, x1:x2] = (40, 60, 220)
    return cv2.imencode(".jpg", image)[1].tobytes()


class FlightBuilder:
    """An open flight log, to which a test can add synthetic frames or its own records."""

    def __init__(self, log: FlightLogWriter) -> None:
        self.log = log
        self.evaluator = OnlineEvaluator(log.flight)
        self.frame_number = log.leg * LEG_SPAN

    @classmethod
    def create(
        cls, log_directory, flight_id="flight-1", key=SIGNING_KEY, live=False, **overrides
    ) -> "FlightBuilder":
        return cls(FlightLogWriter.create(log_directory, make_header(flight_id, **overrides), key, live=live))

    @classmethod
    def resume(cls, directory, key=SIGNING_KEY) -> "FlightBuilder":
        builder = cls(FlightLogWriter.resume(directory, key))
        for record in read_records(directory):
            builder.evaluator.add_record(record)
        return builder

    def add_record(self, record):
        self.log.append_record(record)
        self.evaluator.add_record(record)

    def flush_log(self) -> "FlightBuilder":
        """End the current batch, and wait until it is on disk."""
        self.log._flush_thread.request_flush()
        wait_until(lambda: self.log.checkpoint and self.log.checkpoint.seq == self.log._last_seq)
        return self

    def add_frames(self, frame_count, spot_check_interval=5, labelled=True) -> "FlightBuilder":
        """Log frames with periodic spot checks and their images, and a track point and summary every 10."""
        class_name = self.log.flight.classes[0]
        for _ in range(frame_count):
            self.frame_number += 1
            frame_number, leg_frame_number = self.frame_number, self.frame_number % LEG_SPAN
            pose = Pose(
                47 + leg_frame_number * 1e-5, 8 + leg_frame_number % 20 * 1e-5, 30.0 + leg_frame_number % 40
            )
            frame_fields = {
                "frame": frame_number,
                "at_s": leg_frame_number / 10,
                "size": FRAME_SIZE,
                "candidates": make_candidates(frame_number),
            }
            self.add_record(Frame(**frame_fields, chance=1 / spot_check_interval, pose=pose))
            if leg_frame_number == 1:
                self._add_find(frame_number, class_name, pose)
            if leg_frame_number % spot_check_interval == 0:
                self.add_record(
                    SpotCheckRequest(
                        **frame_fields,
                        chance=1 / spot_check_interval,
                        pose=pose,
                        picture=f"check-{frame_number}.jpg",
                    )
                )
                self.evaluator.add_record(
                    self.log.append_image(f"check-{frame_number}.jpg", make_jpeg(frame_number))
                )
                if labelled:
                    self.add_record(
                        Label(
                            frame=frame_number,
                            marks=make_ground_truth(frame_number, class_name),
                            id=f"label-{frame_number}",
                            by="crew",
                        )
                    )
            if leg_frame_number % 10 == 0:
                self.add_record(
                    TrackPoint(lat_deg=pose.lat_deg, lon_deg=pose.lon_deg, height_m=pose.height_m)
                )
                self.add_record(
                    SummaryRecord(
                        summary=self.evaluator.compute_summary(),
                        health=Health(camera="seeing", detector="running"),
                    )
                )
        return self

    def add_labelled_frames(
        self, frame_count, false_positive_count=0, has_missed_people=False
    ) -> "FlightBuilder":
        """Log labelled spot checks, one per second, in which the detector finds no person."""
        for _ in range(frame_count):
            self.frame_number += 1
            detections = make_false_positives(false_positive_count)
            fields = {
                "frame": self.frame_number,
                "at_s": float(self.frame_number),
                "size": FRAME_SIZE,
                "candidates": detections,
            }
            self.add_record(Frame(**fields, chance=1.0))
            self.add_record(SpotCheckRequest(**fields, chance=1.0))
            self.add_record(
                Label(
                    frame=self.frame_number,
                    marks=make_ground_truth(self.frame_number) if has_missed_people else [],
                    by="crew",
                )
            )
            self.add_record(
                SummaryRecord(
                    summary=self.evaluator.compute_summary(),
                    health=Health(camera="seeing", detector="running"),
                )
            )
        return self

    def _add_find(self, frame_number, class_name, pose):
        image_name, position = (
            f"find-{frame_number}-{frame_number}.jpg",
            GeoPosition(pose.lat_deg, pose.lon_deg, 5.0),
        )
        xyxy = make_ground_truth(frame_number)[0].xyxy
        self.add_record(
            Find(
                find=frame_number,
                name=class_name,
                score=0.9,
                frame=frame_number,
                xyxy=xyxy,
                place=position,
                picture=image_name,
            )
        )
        self.evaluator.add_record(self.log.append_image(image_name, make_jpeg(frame_number)))

    def seal_log(self):
        """Seal the log, and return its directory."""
        self.log.seal(self.evaluator.end_flight("the source ended"))
        return self.log.directory


def make_flight(
    log_directory,
    flight_id="flight-1",
    *,
    frame_count=60,
    spot_check_interval=5,
    labelled=True,
    sealed=True,
    **options,
):
    """Write a flight, and return its directory. `options` may contain `key` and header fields."""
    builder = FlightBuilder.create(log_directory, flight_id, **options).add_frames(
        frame_count, spot_check_interval, labelled
    )
    if sealed:
        return builder.seal_log()
    builder.log.close()
    return builder.log.directory
