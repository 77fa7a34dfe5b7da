"""Recompute each summary that the drone published from the records that precede it.

Counts must always match. Estimates and verdicts must match if the log has the current estimator version.
"""

import math
from typing import Any

import msgspec

from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.schema.records import ESTIMATOR_VERSION, AnyRecord, EndRecord, FlightHeader, SummaryRecord
from skytally.schema.summary import Metrics, Summary

ABSOLUTE_TOLERANCE = 1.5e-4
"""Metrics are logged to four decimal places, and another CPU may round the last digit differently."""


class SummaryVerifier:
    """Replays records through the on-board evaluator and compares its summaries with the logged ones."""

    def __init__(self, header: FlightHeader) -> None:
        self.evaluator = OnlineEvaluator(header)
        self.published_count = 0
        self.compared_count = 0
        self.first_mismatch = ""
        """The record and field of the first mismatch; empty if there is none."""
        self.has_different_estimates = False
        """Whether a summary from another estimator version differs from the recomputed one."""
        self.has_current_estimator = header.estimator_version == ESTIMATOR_VERSION
        self.last_published: Summary | None = None

    def add_record(self, record: AnyRecord, is_comparable: bool) -> None:
        """Replay `record`. Pass `is_comparable=False` once any input to the drone's summaries is missing."""
        if isinstance(record, SummaryRecord | EndRecord):
            self.published_count += 1
            self.last_published = record.summary
            if is_comparable:
                self._compare_summary(record)
        self.evaluator.add_record(record)

    def _compare_summary(self, record: SummaryRecord | EndRecord) -> None:
        self.compared_count += 1
        published, evaluator = record.summary, self.evaluator
        recomputed = (
            evaluator.end_flight(record.reason).summary
            if isinstance(record, EndRecord)
            else evaluator.compute_summary()
        )
        if recomputed == published or self.first_mismatch:
            return
        mismatch = _find_mismatch("summary", msgspec.to_builtins(published), msgspec.to_builtins(recomputed))
        if mismatch and not self.has_current_estimator:
            self.has_different_estimates = True
            mismatch = _find_mismatch("summary", _extract_counts(published), _extract_counts(recomputed))
        self.first_mismatch = f"record {record.seq}: {mismatch}" if mismatch else ""


def _extract_counts(summary: Summary) -> dict[str, Any]:
    """Return the fields of `summary` that do not depend on the estimator version."""

    def extract_class_counts(metrics: Metrics) -> dict[str, Any]:
        return {key: getattr(metrics, key) for key in ("threshold", "detections", "tp", "fp", "fn")}

    frame_count_fields = ("frames", "labelled_frames", "picked_frames", "corrupt_frames")
    return {key: getattr(summary, key) for key in frame_count_fields} | {
        "overall": extract_class_counts(summary.overall),
        "classes": {name: extract_class_counts(metrics) for name, metrics in summary.classes.items()},
        "crew_chosen": msgspec.to_builtins(summary.crew_chosen),
    }


def _find_mismatch(path: str, published: Any, recomputed: Any) -> str:
    """Describe the first difference between two JSON values at the dotted `path`, or return ""."""
    if isinstance(published, list) and isinstance(recomputed, list):
        published, recomputed = dict(enumerate(published)), dict(enumerate(recomputed))
    if isinstance(published, dict) and isinstance(recomputed, dict):
        keys = published | recomputed
        mismatches = (
            _find_mismatch(f"{path}.{key}", published.get(key), recomputed.get(key)) for key in keys
        )
        return next(filter(None, mismatches), "")
    if isinstance(published, float) and isinstance(recomputed, float):
        is_equal = math.isclose(published, recomputed, abs_tol=ABSOLUTE_TOLERANCE)
    else:
        is_equal = published == recomputed
    return "" if is_equal else f"{path} was published as {published!r}, and the records give {recomputed!r}"
