"""The station's state and services without sockets or threads, and messages to drive them."""

from contextlib import closing, contextmanager
from pathlib import Path

from skytally.ground import views
from skytally.ground.annotation_service import AnnotationService
from skytally.ground.database import StationDatabase
from skytally.ground.mqtt_service import MqttService
from skytally.ground.review_service import ReviewService
from skytally.ground.state import StationState
from skytally.link.connection import IncomingMessage
from skytally.link.protocol import encode_message
from skytally.link.settings import LinkSettings
from skytally.link.transfer import encode_record_message
from skytally.schema.records import Find, SpotCheckRequest

GOLDEN_DATABASE = Path(__file__).parents[1] / "ground" / "golden" / "station-format-1.db"


class ServiceHarness:
    def __init__(self, database):
        self.state = StationState(database)
        self.service = MqttService(self.state, LinkSettings("mqtt://127.0.0.1"))  # never started
        self.service.connection.connected = True
        self.service.connection.publish = lambda topic, payload: self.published_kinds.append(
            topic.rsplit("/")[-1]
        )
        self.crew = AnnotationService(self.state, lambda: None)
        self.reviews = ReviewService(self.state, lambda: None)

    def process_messages(self, *messages, at_s=100.0):
        """Process `messages` at `at_s` and return the kinds of the messages published in response."""
        self.published_kinds = []
        self.service.process_batch(list(messages), at_s)
        assert not self.service.unexpected_error
        return self.published_kinds

    def get_updates(self, at_s=100.0):
        return views.build_updates(self.state, views.UpdateCursor(), at_s)


@contextmanager
def open_harness(directory):
    with closing(StationDatabase(directory)) as database:
        yield ServiceHarness(database)


def make_message(kind, payload, drone="heron", retained=False):
    return IncomingMessage(
        drone, kind, payload if isinstance(payload, bytes) else encode_message(payload), retained
    )


def make_find(seq, number=1, **changes):
    fields = {"seq": seq, "find": number, "name": "person", "score": 0.5, "frame": 1, "xyxy": (1, 1, 9, 9)}
    return make_message("record", encode_record_message("flight-1", Find(**fields | changes)))


SPOT_CHECK = SpotCheckRequest(seq=2, frame=1, chance=1.0, at_s=0.0, size=(320, 240), candidates=[])
