"""Concurrent, repeated and withdrawn answers to spot checks, across restarts and power losses."""

import shutil
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.ground import annotation_service, views
from skytally.ground.annotation_service import AnnotationService, SpotCheckKey
from skytally.ground.database import DATABASE_FILE, StationDatabase
from skytally.ground.flight_state import DRONE_FIND_TIMEOUT_S
from skytally.ground.mqtt_service import MqttService
from skytally.ground.state import StationState
from skytally.link.compact_summary import build_summary_message
from skytally.link.connection import IncomingMessage
from skytally.link.protocol import decode_message, encode_message
from skytally.link.settings import LinkSettings
from skytally.schema.messages import AnnotationAck, StatusAck, StatusMessage, VerdictDetails
from skytally.schema.records import ImageRecord, Label, LabelBox, SpotCheckRequest
from skytally.schema.summary import Health
from support.flights import FRAME_SIZE, make_header

KEY = SpotCheckKey(1, 1)
DETECTED = LabelBox((20, 40, 40, 80), "person", fit="tight")
MISSED = LabelBox((140, 120, 160, 160), "person", fit="tight")
TAP_ON_MISSED = LabelBox((146, 131, 158, 143), "person", fit="point")


class OfflineStation:
    """The station's services and database without sockets, with one flight of the drone "heron"."""

    def __init__(self, database):
        self.state = StationState(database)
        self.crew = AnnotationService(self.state, lambda: None)
        self.published = {}
        self._service = MqttService(self.state, LinkSettings("mqtt://127.0.0.1"))  # never started
        self._service.connection.connected = True
        self._service.connection.publish = self.published.__setitem__

    def add_picks(self, *frames, **fields):
        self.state.ingest_record("heron", "flight-1", replace(make_header(), seq=1))
        for frame in frames:
            pick = {
                "at_s": frame,
                "chance": 0.1,
                "size": FRAME_SIZE,
                "candidates": [(0, 0.9, *DETECTED.xyxy)],
            }
            name = f"check-{frame}.jpg"
            for record in (
                SpotCheckRequest(seq=2 * frame, frame=frame, picture=name, **pick | fields),
                ImageRecord(seq=2 * frame + 1, name=name, sha256="0", size_bytes=1),
            ):
                self.state.ingest_record("heron", "flight-1", record)

    def process_messages(self, delay_s=0.0, **messages):
        batch = [
            IncomingMessage("heron", kind, encode_message(body), False) for kind, body in messages.items()
        ]
        self._service.process_batch(batch, time.monotonic() + delay_s)
        assert not self._service.unexpected_error

    def send_status(self, beat=1, delay_s=0.0):
        status = StatusMessage(
            drone="heron",
            state="flying",
            run="a",
            beat=beat,
            flight_id="flight-1",
            as_of=(self.state.run_id, time.monotonic() + delay_s),
            judgement=VerdictDetails(verdict="ok", reason="Met."),
        )
        self.process_messages(delay_s, status=status)

    def get_updates(self):
        return views.build_updates(self.state, views.UpdateCursor(), time.monotonic())

    def list_mark_states(self):
        self.process_messages()
        return [alert["mark_state"] for alert in self.get_updates()["alerts"]]

    def get_label(self):
        return self.state.flights[1].labels[1]


@contextmanager
def open_station(directory):
    with closing(StationDatabase(directory)) as database:
        yield OfflineStation(database)


@pytest.fixture
def offline(tmp_path):
    with open_station(tmp_path) as station:
        station.add_picks(1)
        yield station


def test_lease_survives_restart_unless_it_had_expired(tmp_path, monkeypatch):
    with open_station(tmp_path) as station:
        station.add_picks(1, 2)
        assert station.crew.lease_spot_check("laptop").frame == 2
        with monkeypatch.context() as patch:
            patch.setattr(annotation_service, "LEASE_DURATION_S", -1)
            assert station.crew.lease_spot_check("sleeping tablet").frame == 1
        station.crew.renew_lease("laptop", SpotCheckKey(1, 2))
    with open_station(tmp_path) as station:
        assert station.crew.lease_spot_check("phone").frame == 1
        assert station.crew.lease_spot_check("sleeping tablet") is None
        assert station.crew.lease_spot_check("laptop").frame == 2


@pytest.mark.parametrize("other_boxes", [[], None, [DETECTED], [TAP_ON_MISSED]])
@pytest.mark.parametrize("order", [1, -1])
def test_marked_person_raises_one_alert_whoever_answers_first(offline, other_boxes, order):
    for client_id, boxes in [("laptop", other_boxes), ("tablet", [MISSED])][::order]:
        offline.crew.submit_label(KEY, boxes, client_id)
    assert offline.list_mark_states() == ["marked"]
    assert len(offline.get_label().marks) == (2 if other_boxes == [DETECTED] else 1)


def test_resend_after_restart_is_idempotent_and_adds_new_marks(tmp_path):
    with open_station(tmp_path) as station:
        station.add_picks(1)
        outcomes = station.crew.submit_label(KEY, [DETECTED], "tablet")
    with open_station(tmp_path) as station:
        assert station.crew.submit_label(KEY, [DETECTED], "tablet") == outcomes
        assert station.get_label().revision == 0
        station.crew.submit_label(KEY, [MISSED], "tablet")
        assert (station.get_label().marks, station.list_mark_states()) == ([DETECTED, MISSED], ["marked"])


def test_frame_withdrawn_after_restart_is_redone_only_by_another_client(tmp_path):
    with open_station(tmp_path) as station:
        station.add_picks(1)
        station.crew.submit_label(KEY, [MISSED], "tablet")
    with open_station(tmp_path) as station:
        assert station.crew.submit_label(KEY, None, "tablet") is None
    with open_station(tmp_path) as station:
        assert (station.get_label().marks, station.list_mark_states()) == (None, ["withdrawn"])
        assert station.crew.lease_spot_check("tablet") is None
        assert station.crew.submit_label(KEY, [MISSED], "tablet") is None
        assert station.get_label().marks is None
        assert station.crew.lease_spot_check("laptop") == KEY
        station.crew.submit_label(KEY, [MISSED], "laptop")
        assert (station.get_label().marks, station.list_mark_states()) == ([MISSED], ["marked"])


def test_withdrawal_keeps_marks_of_other_client_and_of_external_label(offline):
    offline.state.ingest_record("heron", "flight-1", Label(seq=9, frame=1, marks=[DETECTED], id="script"))
    for client_id, boxes in [("laptop", [MISSED]), ("tablet", [TAP_ON_MISSED]), ("tablet", None)]:
        offline.crew.submit_label(KEY, boxes, client_id)
    assert (offline.get_label().marks, offline.list_mark_states()) == ([DETECTED, MISSED], ["marked"])


def test_unsure_marks_raise_alert_but_do_not_count(offline):
    assert offline.crew.submit_label(KEY, [MISSED], "tablet", is_unsure=True) is None
    assert (offline.get_label().marks, offline.list_mark_states()) == (None, ["unsure"])
    offline.add_picks(2)
    assert offline.crew.lease_spot_check("laptop").frame == 2
    assert offline.crew.lease_spot_check("phone") == KEY
    assert len(offline.crew.submit_label(KEY, [MISSED], "tablet")) == 2
    assert (offline.get_label().marks, offline.list_mark_states()) == ([MISSED], ["marked"])


def test_acknowledged_mark_raises_alert_if_drone_sends_no_find(offline):
    offline.send_status()
    offline.crew.submit_label(KEY, [MISSED], "tablet")
    offline.process_messages(taken=AnnotationAck(flight_id="flight-1", logged=[offline.get_label().id]))
    assert offline.get_updates()["alerts"] == []
    offline.send_status(2, delay_s=DRONE_FIND_TIMEOUT_S)
    assert [alert["mark_state"] for alert in offline.get_updates()["alerts"]] == ["marked"]


def test_reference_picks_come_first_and_do_not_throttle_sampler(offline):
    offline.add_picks(2, 3, reference_pass=1, chance=1.0)
    offline.add_picks(4, 5)
    offline.crew.submit_label(KEY, None, "tablet")
    offline.send_status()
    assert decode_message(offline.published["skytally/heron/receipt"], StatusAck).waiting == 2
    assert [offline.crew.lease_spot_check(client_id).frame for client_id in "abcde"] == [3, 2, 5, 4, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_bystander_of_either_answer_raises_alert(offline, order):
    offline.add_picks(2, reference_pass=1, chance=1.0)
    answers = [("laptop", [MISSED, DETECTED], []), ("tablet", [DETECTED], [0])]
    for client_id, boxes, bystanders in answers[::order]:
        offline.crew.submit_label(SpotCheckKey(1, 2), boxes, client_id, bystanders=bystanders)
    offline.process_messages()
    assert [alert["within"]["xyxy"] for alert in offline.get_updates()["alerts"]] == [DETECTED.xyxy]


def test_answers_after_pulled_battery_update_metrics_and_verdict(offline):
    offline.add_picks(*range(2, 13))
    summary = replace(OnlineEvaluator(make_header()).compute_summary(), frames=120, verdict="ok")
    offline.process_messages(summary=build_summary_message("heron", 12.0, summary, Health()))
    offline.send_status()
    offline.crew.submit_label(KEY, [DETECTED, MISSED], "tablet")
    offline.process_messages(delay_s=600)
    (flight,) = offline.get_updates()["flights"]
    metrics = flight["figures"].classes["person"]
    assert (metrics.tp, metrics.fn, metrics.recall.value, metrics.mean_iou.value) == (1, 1, 0.5, 1.0)
    assert metrics.recall.low < 0.1 and flight["judgement"].verdict == "unknown"

    for frame in range(2, 13):
        offline.crew.submit_label(SpotCheckKey(1, frame), [MISSED], "tablet")
    (flight,) = offline.get_updates()["flights"]
    assert (flight["figures"].labelled_frames, flight["figures"].overall.recall.value) == (12, 0.08)
    assert flight["figures"].overall.false_positives_per_frame.value == 0.92
    assert (flight["judgement"].verdict, flight["judgement"].failures) == ("degraded", ["missed_objects"])


def test_golden_database_gains_leases_and_keeps_its_label(tmp_path):
    shutil.copy(Path(__file__).with_name("golden") / "station-format-1.db", tmp_path / DATABASE_FILE)
    with open_station(tmp_path) as station:
        label = next(label for label in station.state.flights[1].labels.values() if label.marks is not None)
        key = station.crew.lease_spot_check("tablet")
        station.crew.submit_label(SpotCheckKey(1, label.frame), None, "phone")
    with open_station(tmp_path) as station:
        assert station.state.flights[1].labels[label.frame] == label
        assert [station.crew.lease_spot_check(client_id) for client_id in ("laptop", "tablet")] == [None, key]
