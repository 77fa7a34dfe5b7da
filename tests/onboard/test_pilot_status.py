from unittest.mock import Mock

from msgspec.structs import replace

from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.onboard.reporters import FlightStatusReporter
from skytally.schema.summary import Health
from support.flights import make_header

MAX_STATUSTEXT_BYTES = 50


def test_each_failure_change_is_recorded_and_sent_to_pilot_once():
    dispatcher, autopilot = Mock(), Mock()
    reporter = FlightStatusReporter(dispatcher, autopilot)
    degraded = replace(OnlineEvaluator(make_header()).compute_summary(), verdict="degraded")
    for failures in (
        ["false_alerts"],
        ["false_alerts"],
        ["missed_objects", "false_alerts"],
        ["missed_objects"],
    ):
        dispatcher.evaluator.compute_summary.return_value = replace(degraded, failures=failures)
        reporter.report_status(Health(camera="seeing", detector="running"))
    texts = [call.args[0] for call in autopilot.send_status_text.call_args_list]
    assert texts == [
        "Skytally: DEGRADED, too many false alerts",
        "Skytally: DEGRADED, misses people + false alerts",
        "Skytally: DEGRADED, misses people, search again",
    ]
    assert max(len(text.encode()) for text in texts) <= MAX_STATUSTEXT_BYTES
    assert [call.args[0] for call in dispatcher.dispatch_event.call_args_list] == ["verdict"] * 3

    reporter.report_status(Health(camera="blind", detector="running"))
    assert autopilot.send_status_text.call_args.args[0] == "Skytally: NOT SEARCHING"
