"""Annotations, summaries, the heartbeat, the rate limit and the settings, without a broker."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from skytally.common.errors import InputError
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.link.annotation_inbox import AnnotationInbox, build_annotation_message
from skytally.link.compact_summary import (
    SummaryTrimmer,
    build_summary_message,
    build_verdict_details,
    encode_summary,
    fill_omitted_metrics,
)
from skytally.link.connection import IncomingMessage
from skytally.link.heartbeat import HEALTH_TIMEOUT_S, StatusHeartbeat
from skytally.link.protocol import InvalidMessageError, decode_message, encode_message
from skytally.link.rate_limiter import EventRateLimiter, RateLimiter
from skytally.link.settings import LinkSettings
from skytally.schema.messages import Ping, StatusAck, SummaryMessage
from skytally.schema.records import Label, LabelBox, Review
from skytally.schema.summary import Estimate, Health, Metrics
from support.flights import make_header

SUMMARY = OnlineEvaluator(make_header()).compute_summary()


def build_label_message(**fields):
    text = json.dumps({"flight_id": "flight-1", "frame": 1, "marks": []} | fields)
    return IncomingMessage("heron", "label", text.encode(), False)


@pytest.fixture
def inbox():
    inbox = AnnotationInbox(make_header())
    inbox.restore_logged_ids(["from-an-earlier-leg"])
    return inbox


def test_annotation_is_deduplicated_and_acknowledged_only_after_sync(inbox):
    assert inbox.parse_message(build_label_message(id="a")).id == "a"
    assert inbox.parse_message(build_label_message(id="a")) is None and inbox.pop_ack(100) is None
    inbox.set_outcome("a", 7)
    assert inbox.pop_ack(6) is None and inbox.pop_ack(7).logged == ["a"]
    assert inbox.parse_message(build_label_message(id="from-an-earlier-leg")) is None
    assert inbox.pop_ack(7).logged == ["from-an-earlier-leg"]


@pytest.mark.parametrize(
    "annotation",
    [
        Label(
            frame=3,
            marks=[LabelBox((1, 2, 3, 4), "person", difficult=True)],
            id="a",
            revision=2,
            by="spotter",
        ),
        Label(frame=3, marks=None, id="a"),
        Review(find=4, answer="unsure", id="a"),
    ],
)
def test_annotation_round_trips_through_its_message(inbox, annotation):
    kind, payload = build_annotation_message("flight-1", annotation)
    assert inbox.parse_message(IncomingMessage("heron", kind, encode_message(payload), False)) == annotation


def test_class_name_is_normalized_and_defaults_to_the_only_class(inbox):
    boxes = [{"xyxy": [1, 1, 9, 9], "name": " Person"}, {"xyxy": [1, 1, 9, 9]}]
    assert [box.name for box in inbox.parse_message(build_label_message(marks=boxes)).marks] == [
        "person",
        "person",
    ]


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"boxes": []}, "unknown field `boxes`"),
        ({"flight_id": "other"}, "for flight 'other'"),
        ({"frame": 0}, ">= 1"),
        ({"version": 2}, "version 2"),
        ({"marks": [{"xyxy": [9, 9, 1, 1]}]}, "with an area"),
        ({"marks": [{"xyxy": [1, 1, 9, 9], "name": "persno"}]}, "not one of person"),
        ({"marks": [{"xyxy": [1, 1, 9, 9]}] * 2001}, "length <= 2000"),
    ],
)
def test_invalid_label_is_rejected_with_the_reason(inbox, fields, expected_error):
    with pytest.raises(InvalidMessageError, match=expected_error):
        inbox.parse_message(build_label_message(**fields))


@given(
    st.lists(st.floats(0, 1).map(lambda fraction: round(fraction, 6)), min_size=3, max_size=3, unique=True)
)
def test_rounded_ratio_stays_below_one_and_its_interval_only_widens(fractions):
    low, value, high = sorted(fractions)
    summary = replace(SUMMARY, overall=Metrics(recall=Estimate(value, low, high)))
    sent = decode_message(
        encode_summary(build_summary_message("heron", 1.0, summary, Health())), SummaryMessage
    ).overall
    assert sent.recall.low <= low and high <= sent.recall.high
    assert sent.recall.low <= sent.recall.value <= sent.recall.high and sent.recall.value < 1
    assert sent.precision == Estimate()


@pytest.mark.parametrize(("extra_class", "primary_class"), [("person", "person"), ("kite", "class 19")])
def test_classes_above_the_size_limit_are_rotated_and_inactive_classes_are_omitted(
    extra_class, primary_class
):
    active_classes = {extra_class: Metrics(detections=1)} | {
        f"class {index}": Metrics(detections=index) for index in range(1, 20)
    }
    message = build_summary_message(
        "heron", 1.0, replace(SUMMARY, classes=active_classes | {"inactive": Metrics()}), Health()
    )
    trimmer = SummaryTrimmer()
    sent = [trimmer.trim_to_size(message, 1000) for _ in active_classes]
    assert all(primary_class in trimmed.classes and len(encode_summary(trimmed)) <= 1000 for trimmed in sent)
    assert {name for trimmed in sent for name in trimmed.classes} == set(active_classes)
    assert trimmer.trim_to_size(message, 10_000) == message


@given(st.lists(st.integers(1, 10**8).map(lambda count: count / 10**6), min_size=3, max_size=3, unique=True))
def test_rounded_rate_is_never_zero_and_its_interval_only_widens(rates):
    low, value, high = sorted(rates)
    rate = Estimate(value, low, high)
    summary = replace(SUMMARY, overall=Metrics(false_positives_per_frame=rate), false_alerts_per_minute=rate)
    message = decode_message(
        encode_summary(build_summary_message("heron", 1.0, summary, Health())), SummaryMessage
    )
    for sent in (
        message.overall.false_positives_per_frame,
        build_verdict_details(summary).false_alerts_per_minute,
    ):
        assert 0 < sent.low <= low and high <= sent.high
        assert sent.low <= sent.value <= sent.high and sent.value == pytest.approx(value, rel=0.05)


def test_two_classes_fit_the_bandwidth_and_the_receiver_restores_omitted_metrics():
    ratios = dict.fromkeys(("precision", "recall", "f1", "mean_iou"), Estimate(0.53, 0.41, 0.67))
    rate = Estimate(0.0052, 0.00051, 0.012)
    metrics = Metrics(threshold=0.25, detections=1234, false_positives_per_frame=rate, **ratios)
    summary = replace(SUMMARY, overall=metrics, classes={"person": metrics, "car": metrics})
    summary = replace(summary, overall=replace(metrics, threshold=None))
    complete, trimmer, received = (
        build_summary_message("heron", 1.0, summary, Health()),
        SummaryTrimmer(),
        None,
    )
    for _ in range(6):
        payload = encode_summary(trimmer.trim_to_size(complete, 966))
        assert len(payload) <= 966
        received = fill_omitted_metrics(decode_message(payload, SummaryMessage), received)
        for sent in (received.overall, received.classes["person"], received.classes["car"]):
            assert (sent.recall, sent.precision) == (metrics.recall, metrics.precision)
            assert sent.false_positives_per_frame == rate
    assert received == complete


def test_undefined_metric_replaces_the_previous_value():
    defined = build_summary_message(
        "heron", 1.0, replace(SUMMARY, overall=Metrics(f1=Estimate(0.5, 0.4, 0.6))), Health()
    )
    undefined = decode_message(
        encode_summary(build_summary_message("heron", 2.0, SUMMARY, Health())), SummaryMessage
    )
    assert fill_omitted_metrics(undefined, defined).overall.f1 == Estimate()


def test_change_of_failure_is_sent_before_the_status_interval_elapses():
    heartbeat, summary = (
        StatusHeartbeat("heron", 0.0),
        replace(SUMMARY, verdict="degraded", failures=["false_alerts"]),
    )
    heartbeat.verdict_details = build_verdict_details(summary)
    heartbeat.build_next_status(1, 0, 0.0, 0.0)
    assert not heartbeat.is_status_due(1, 0.5)
    heartbeat.verdict_details = build_verdict_details(replace(summary, failures=["missed_objects"]))
    assert heartbeat.is_status_due(1, 0.5)
    assert json.loads(encode_summary(build_summary_message("heron", 1.0, summary, Health())))["failures"] == [
        "false_alerts"
    ]


def test_rate_limiter_holds_the_mean_rate_to_the_bandwidth():
    rate_limiter, sent_bytes = RateLimiter(64), 0
    for step in range(6000):
        while rate_limiter.can_send(step / 100):
            rate_limiter.record_sent(2000, step / 100)
            sent_bytes += 2000
    assert sent_bytes == pytest.approx(60 * 8000, rel=0.01)


def test_heartbeat_reports_stale_health_as_stopped_and_ignores_a_replayed_ack():
    heartbeat = StatusHeartbeat("heron", 0.0)
    heartbeat.health = Health(camera="seeing", detector="running")
    assert heartbeat.build_next_status(1, 0, 1.0, 0.0).health.detector == "running"
    assert heartbeat.build_next_status(1, 0, HEALTH_TIMEOUT_S, 0.0).health.detector == "stopped"
    ack = StatusAck(run=heartbeat.run_id, beat=2, station="s", clock_s=0.0)
    assert heartbeat.accept_ack(ack, 6.0) and not heartbeat.accept_ack(ack, 60.0)
    assert not heartbeat.is_station_reachable(60.0)


@pytest.mark.parametrize(
    "url", ["host:1883", "http://u:secret@host", "mqtt://u:secret@host:port", "mqtt://:1", ""]
)
def test_invalid_broker_url_is_rejected_without_revealing_the_password(url):
    with pytest.raises(InputError, match="mqtt://HOST:PORT") as error_info:
        LinkSettings(url)
    assert "secret" not in str(error_info.value)


def test_password_in_broker_url_is_used_and_never_displayed():
    settings = LinkSettings("mqtts://:hu%40sh@[::1]")
    assert settings.get_credentials("heron") == ("heron", "hu@sh")
    assert str(settings.address) == "mqtts://[::1]:8883" and "hu" not in repr(settings)


def test_event_rate_limiter_allows_events_again_after_a_minute():
    rate_limiter = EventRateLimiter(max_per_minute=2)
    assert [rate_limiter.try_acquire(now_s) for now_s in (0, 30, 60, 61, 62)] == [
        True,
        True,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("payload", [b'{"version":2,"run":"a"}', b'{"run":[],"version":2}'])
def test_version_mismatch_is_reported_whether_or_not_the_schema_matches(payload):
    with pytest.raises(InvalidMessageError, match="version 2"):
        decode_message(payload, Ping)
