from skytally.telemetry.status_text import StatusTextQueue


def drain_queue(queue):
    return [(now_s, message.text) for now_s in range(60) if (message := queue.pop_message(now_s))]


def test_burst_is_rate_limited_and_dropped_messages_are_counted():
    queue = StatusTextQueue()
    for number in range(8):
        queue.add_message(f"find {number}", status=False)
    assert drain_queue(queue) == [
        *((2 * index, f"find {3 + index}") for index in range(5)),
        (10, "Skytally: 3 more, see the station"),
    ]


def test_latest_status_is_sent_first_and_never_dropped():
    queue = StatusTextQueue()
    queue.add_message("OK", status=True)
    queue.add_message("DEGRADED", status=True)
    for _ in range(50):
        queue.add_message("find", status=False)
    texts = [text for _, text in drain_queue(queue)]
    assert texts[0] == "DEGRADED"
    assert "OK" not in texts
