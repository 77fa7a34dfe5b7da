"""Memory cards of a flight south over a long strip of textured ground, with people that are bright blobs."""

import cv2
import numpy as np

from support.external_services import run_skytally
from support.recordings import format_keyed_entry, format_srt, write_video

SIZE = WIDTH_PX, HEIGHT_PX = 320, 240
FRAMES_PER_S = 10
_PERSON_SIDE_PX = 16
# At 40 mm and 50 m, a pixel covers 0.135 m. The subtitles describe a flight of 4 pixels per frame.
_SPEED_M_S = 4 * FRAMES_PER_S * 0.135
_FIELDS = "[focal_len: 40.00] [rel_alt: 50.000 abs_alt: 900.000]"
_ANGLE_FIELDS = {"with angles": " [gb_yaw: 0.0 gb_pitch: -90.0 gb_roll: 0.0]", "without angles": ""}


def draw_ground(people_px=(), length_px=1200):
    """Return dark textured ground with a bright square at each top-left corner in `people_px`."""
    noise = np.random.default_rng(1).integers(0, 90, (length_px // 4, WIDTH_PX // 4), np.uint8)
    ground = cv2.resize(noise, (WIDTH_PX, length_px), interpolation=cv2.INTER_CUBIC)
    for x, y in people_px:
        ground[y : y + _PERSON_SIDE_PX, x : x + _PERSON_SIDE_PX] = 255
    return cv2.cvtColor(ground, cv2.COLOR_GRAY2BGR)


def list_views(ground, offsets_px):
    return [ground[offset : offset + HEIGHT_PX] for offset in offsets_px]


def write_card(directory, frames, subtitles=None, key_interval=FRAMES_PER_S):
    """Write `frames` as a video in `directory`. `subtitles` is None or a key of _ANGLE_FIELDS."""
    directory.mkdir()
    write_video(directory / "flight.mp4", frames, FRAMES_PER_S, key_interval=key_interval)
    if subtitles:
        times_s = np.arange(len(frames)) / FRAMES_PER_S
        fields = _FIELDS + _ANGLE_FIELDS[subtitles]
        entries = [format_keyed_entry(time_s, -_SPEED_M_S * time_s, 0, fields) for time_s in times_s]
        (directory / "flight.srt").write_text(format_srt(entries, 1 / FRAMES_PER_S))
    return directory


def run_command(directory, *arguments):
    """Run `skytally` in `directory`, require success, and return its standard output."""
    result = run_skytally(*arguments, cwd=directory)
    assert result.returncode == 0, result.stderr
    return result.stdout
