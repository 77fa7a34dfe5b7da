"""The `type` tags are stored in logs and sent over MQTT, so renaming a class must not change them."""

from typing import get_args

from skytally.schema.records import (
    AnyRecord,
    EndRecord,
    Event,
    Find,
    FlightHeader,
    Frame,
    ImageRecord,
    Injection,
    Label,
    ReferenceCommand,
    ReferencePass,
    ResumeRecord,
    Review,
    SpotCheckRequest,
    SummaryRecord,
    TrackPoint,
)

GOLDEN_TAGS = {
    FlightHeader: "flight",
    ResumeRecord: "resume",
    Frame: "frame",
    ImageRecord: "picture",
    SpotCheckRequest: "pick",
    Label: "label",
    Find: "find",
    Review: "review",
    ReferenceCommand: "reference",
    ReferencePass: "reference_pass",
    Injection: "injection",
    TrackPoint: "track",
    Event: "event",
    SummaryRecord: "tally",
    EndRecord: "end",
}


def test_every_record_class_has_its_golden_tag():
    configs = {record_class: record_class.__struct_config__ for record_class in get_args(AnyRecord)}
    assert {record_class: config.tag for record_class, config in configs.items()} == GOLDEN_TAGS
    assert {config.tag_field for config in configs.values()} == {"type"}
