"""`run --looks`: which frames it selects, and how the log and the other commands account for the rest."""

import json
from contextlib import ExitStack

import cv2
import numpy as np
import pytest

from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings
from skytally.camera.source import CorruptFrame
from skytally.common.errors import InputError
from skytally.detector.settings import STARTER, DetectorSettings
from skytally.flightlog.reader import read_records
from skytally.geo.flight_map import MAX_TRACK_GAP_S
from skytally.onboard.frame_selection import select_frames
from skytally.onboard.run_context import open_run_context
from skytally.onboard.settings import RunSettings
from skytally.schema.records import Find, Frame, TrackPoint
from support.cards import FRAMES_PER_S, HEIGHT_PX, SIZE, draw_ground, list_views, run_command, write_card
from support.graphs import write_blob_detector
from support.recordings import write_video

GROUND = draw_ground()


def list_selected_items(source, looks=3, **settings):
    settings = RunSettings(
        source=str(source), detector=DetectorSettings(model=STARTER), threshold=0.5, looks=looks, **settings
    )
    with ExitStack() as exit_stack:
        return list(select_frames(open_run_context(settings, exit_stack)))


def select_numbers(tmp_path, frames, looks=3, subtitles=None, key_interval=FRAMES_PER_S, **settings):
    path = write_card(tmp_path / "card", frames, subtitles, key_interval)
    items = list_selected_items(path, looks, **settings)
    assert sum(1 + item.skipped_count for item in items) == len(frames)
    return np.array([item.number for item in items])


def count_min_looks(offsets_px, numbers):
    """Return the fewest looks at any row of ground that crosses the whole image."""
    rows_px = np.arange(min(offsets_px) + HEIGHT_PX, max(offsets_px))
    selected_px = np.array(offsets_px)[numbers - 1, None]
    return ((selected_px <= rows_px) & (rows_px < selected_px + HEIGHT_PX)).sum(axis=0).min()


@pytest.mark.parametrize(("looks", "key_interval"), [(1, 10), (3, 250), (6, 10)])
def test_each_ground_row_gets_its_looks_when_speed_changes(tmp_path, looks, key_interval):
    offsets_px = np.cumsum([4] * 60 + [14] * 25 + [6] * 35).tolist()
    numbers = select_numbers(tmp_path, list_views(GROUND, offsets_px), looks, key_interval=key_interval)
    assert count_min_looks(offsets_px, numbers) >= looks
    assert len(numbers) <= 1.6 * looks * offsets_px[-1] / HEIGHT_PX + 3


def test_steady_flight_selects_key_frames(tmp_path):
    numbers = select_numbers(tmp_path, list_views(GROUND, range(0, 484, 4)))
    assert len(numbers) <= 9
    assert (numbers % FRAMES_PER_S == 1).all()


def test_blurred_frames_are_avoided(tmp_path):
    frames = list_views(GROUND, range(0, 484, 4))
    is_blurred = np.arange(len(frames)) // 4 % 3 == 1
    frames = [cv2.blur(view, (5, 5)) if is_blurred[index] else view for index, view in enumerate(frames)]
    assert not is_blurred[select_numbers(tmp_path, frames, key_interval=250) - 1].any()


@pytest.mark.parametrize("subtitles", [None, "without angles"])
def test_every_featureless_frame_is_selected_without_measured_angles(tmp_path, subtitles):
    frames = list(np.random.default_rng(0).integers(200, 204, (25, *SIZE[::-1], 3), np.uint8))
    options = {"mount_pitch_deg": -90} if subtitles else {}
    assert len(select_numbers(tmp_path, frames, subtitles=subtitles, **options)) == 25


def test_measured_pose_selects_among_featureless_frames(tmp_path):
    frames = [np.full((*SIZE[::-1], 3), 200, np.uint8)] * 120
    numbers = select_numbers(tmp_path, frames, subtitles="with angles", max_slope_deg=0)
    assert count_min_looks(range(0, 480, 4), numbers) >= 3
    assert len(numbers) <= 10


def test_gimbal_swing_that_subtitles_omit_gets_its_looks(tmp_path):
    offsets_px = np.cumsum([4] * 32 + [50] * 12 + [4] * 20).tolist()
    frames = list_views(GROUND, offsets_px)
    numbers = select_numbers(tmp_path, frames, subtitles="without angles", mount_pitch_deg=-90)
    assert count_min_looks(offsets_px, numbers) >= 3


@pytest.mark.parametrize(("turn_deg", "zoom_ratio", "min_count"), [(0, 1, 4), (6, 1, 8), (0, 1.07, 7)])
def test_hover_turn_and_zoom_select_at_least_a_frame_a_second(tmp_path, turn_deg, zoom_ratio, min_count):
    matrices = [cv2.getRotationMatrix2D((160, 120), turn_deg * i, zoom_ratio**i) for i in range(31)]
    numbers = select_numbers(tmp_path, [cv2.warpAffine(GROUND[:400], matrix, SIZE) for matrix in matrices])
    assert len(numbers) >= min_count
    assert np.diff(numbers).max() <= FRAMES_PER_S


def test_static_overlay_does_not_hide_the_motion_of_the_ground(tmp_path):
    offsets_px = range(0, 720, 12)
    frames = [
        np.hstack([GROUND[-HEIGHT_PX:, :170], view[:, 170:]]) for view in list_views(GROUND, offsets_px)
    ]
    assert count_min_looks(offsets_px, select_numbers(tmp_path, frames)) >= 3


def test_both_sides_of_a_cut_between_files_are_selected(tmp_path):
    for name, start_px in (("a.mp4", 0), ("b.mp4", 700)):
        write_video(tmp_path / name, list_views(GROUND, range(start_px, start_px + 100, 4)), FRAMES_PER_S)
    numbers = [item.number for item in list_selected_items(tmp_path)]
    assert {1, 25, 26, 27, 28, 50} <= set(numbers)
    assert len(numbers) <= 8


def test_overlapping_stills_are_skipped_except_beside_an_unreadable_one(tmp_path):
    for index, view in enumerate(list_views(GROUND, range(0, 240, 20))):
        cv2.imwrite(str(tmp_path / f"{index + 1}.png"), view)
    (tmp_path / "6.png").write_bytes(b"truncated")
    items = list_selected_items(tmp_path, looks=2)
    assert [item.number for item in items] == [1, 4, 5, 6, 7, 8, 11, 12]
    assert isinstance(items[3], CorruptFrame)


def test_reference_frames_are_selected(tmp_path):
    numbers = select_numbers(
        tmp_path, list_views(GROUND, range(0, 200, 4)), reference_frames=(range(14, 26),)
    )
    assert set(range(14, 26)) <= set(numbers)


@pytest.mark.parametrize("subtitles", [None, "with angles"])
def test_run_alerts_once_per_person_and_accounts_for_skipped_frames(tmp_path, subtitles):
    ground = draw_ground([(40, 300), (200, 310), (120, 520)])
    write_card(tmp_path / "card", list_views(ground, range(0, 640, 4)), subtitles)
    write_blob_detector(tmp_path / "blobs.onnx", SIZE, channels=1)
    options = ["--model", "blobs.onnx", "--threshold", 0.5, "--flight-id", "one", "--spot-checks", 5]
    output = run_command(tmp_path, "run", "--source", "card", "--looks", 3, *options)

    header, *records = read_records(tmp_path / "flights" / "one")
    frames = [record for record in records if isinstance(record, Frame)]
    assert header.settings["looks"] == "3"
    assert len({record.find for record in records if isinstance(record, Find)}) == 3
    assert sum(frame.chance for frame in frames) == pytest.approx(5, abs=1)
    skipped_text = f"Frames skipped by --looks 3: {160 - len(frames)}."
    assert skipped_text in output
    if subtitles:
        points = [record for record in records if isinstance(record, TrackPoint)]
        assert [point.view.frame for point in points] == [frame.frame for frame in frames]
        assert np.diff([point.at_s for point in points]).max() < MAX_TRACK_GAP_S
        audit = audit_flight(tmp_path / "flights" / "one", AuditSettings())
        assert (audit.frames, audit.figures_agree) == (len(frames), True)
        assert any(note.startswith(skipped_text) for note in audit.notes)
    else:
        (tmp_path / "gt.txt").write_text("".join(f"{n},1,0,0,9,9,1,1,1\n" for n in range(1, 161)))
        arguments = ["--labels", "gt.txt", "--detections", "flights/one", "--json"]
        notes = " ".join(json.loads(run_command(tmp_path, "evaluate", *arguments))["notes"])
        assert f"{160 - len(frames)} frames were skipped" in notes
        assert "missing from the log" not in notes


def test_group_that_walks_through_a_hover_does_not_reduce_the_frame_rate(tmp_path):
    views = list_views(GROUND, range(400, 524, 4))
    frames = [np.hstack([GROUND[:HEIGHT_PX, :200], view[:, 200:]]) for view in views]
    assert np.diff(select_numbers(tmp_path, frames)).max() <= FRAMES_PER_S


def test_live_source_is_refused():
    with pytest.raises(InputError, match="--looks 3 requires a recording, but sim is live"):
        list_selected_items("sim", paced=True)
