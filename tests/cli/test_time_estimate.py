from skytally.cli.time_estimate import TimeEstimator


def list_announcements(estimator, frame_interval_s):
    texts = (estimator.update_progress(int(now_s / frame_interval_s), now_s) for now_s in range(20))
    return list(filter(None, texts))


def test_long_run_is_announced_once_with_what_looks_would_save():
    assert list_announcements(TimeEstimator(36_000, 1200, has_looks=False), 3) == [
        "This will take about 30.0 h. At a typical search speed, --looks 3 would process "
        "721 of the 36,000 frames, in about 36 min plus decoding."
    ]


def test_looks_is_not_suggested_for_sparse_stills_and_short_run_is_not_announced():
    assert list_announcements(TimeEstimator(602, 1200, has_looks=False), 3) == [
        "This will take about 30 min."
    ]
    assert list_announcements(TimeEstimator(900, 30, has_looks=False), 0.05) == []
