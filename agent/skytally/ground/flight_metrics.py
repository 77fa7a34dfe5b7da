"""The metrics shown for a flight: the drone's own summaries, and the final summary with late annotations."""

from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from skytally.estimation.online_evaluator import compute_summary_after_landing
from skytally.link.compact_summary import fill_omitted_metrics
from skytally.metrics.matcher import match_frame
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import (
    Box,
    BoxFit,
    EndRecord,
    Find,
    FlightHeader,
    Label,
    Review,
    SpotCheckRequest,
)
from skytally.schema.summary import Summary, Verdict


class SummaryHistory:
    """The summary messages received for one flight, in time order."""

    def __init__(self) -> None:
        self.messages: list[SummaryMessage] = []
        self.latest: SummaryMessage | None = None
        """The last message with the latest metrics of every class, since one message may omit classes."""

    def add_message(self, message: SummaryMessage) -> bool:
        """Add `message`, replacing a different one with the same `t_s`. Return False if it is not new."""
        message = fill_omitted_metrics(message, self.latest)
        previous = self.messages[-1] if self.messages else None
        if previous and (message.t_s < previous.t_s or message == previous):
            return False
        if previous and message.t_s == previous.t_s:
            self.messages.pop()
        self.messages.append(message)
        self.latest = replace(message, classes=(self.latest or message).classes | message.classes)
        return True


class MatchOutcome(NamedTuple):
    """A true positive, false negative or false positive. Fields and `kind` values are sent to the page."""

    kind: Literal["hit", "miss", "false alarm"]
    name: str
    xyxy: Box
    score: float | None
    fit: BoxFit = "exact"


def match_label(header: FlightHeader, request: SpotCheckRequest, label: Label) -> list[MatchOutcome]:
    """Match the detections of the spot check `request` against `label`. A skipped label has no outcomes."""
    if label.marks is None:
        return []
    frame = match_frame(header, request.candidates, label.marks)
    detections, matches = frame.detections, frame.matches
    outcomes = [
        MatchOutcome(
            "hit" if matches.is_true_positive[row] else "false alarm",
            header.classes[class_index],
            (x1, y1, x2, y2),
            score,
        )
        for row, (class_index, score, x1, y1, x2, y2) in enumerate(detections.to_candidates())
        if matches.is_true_positive[row] or matches.is_false_positive[row]
    ]
    return outcomes + [
        MatchOutcome("miss", box.name, box.xyxy, None, box.fit) for box in frame.list_false_negatives()
    ]


def recompute_summary(
    header: FlightHeader,
    end: EndRecord,
    requests: list[SpotCheckRequest],
    annotations: list[Label | Review],
    finds: list[Find],
) -> Summary:
    """Recompute the final summary in `end` with `annotations`, using the drone's own evaluator.

    Raises `ArithmeticError`, `LookupError`, `TypeError` or `ValueError` if the records are inconsistent.
    """
    labels = [annotation for annotation in annotations if isinstance(annotation, Label)]
    reviews = [annotation for annotation in annotations if isinstance(annotation, Review)]
    requests = sorted(requests, key=lambda request: request.seq)
    finds = sorted(finds, key=lambda find: find.seq)
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        return compute_summary_after_landing(header, end, requests, labels, reviews, finds)


def invalidate_verdict(summary: Summary, unscored_frame_count: int) -> Summary:
    """Withdraw an `ok` verdict, because `unscored_frame_count` late labels may contain false negatives."""
    verdict: Verdict = "degraded" if summary.verdict == "degraded" else "unknown"
    reason = (
        f"At landing the drone said {summary.verdict}. Spot checks since, which only the flight's "
        f"report can count: {unscored_frame_count}."
    )
    return replace(summary, verdict=verdict, reason=reason, checks_needed=None)
