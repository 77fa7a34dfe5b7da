"""Select the files of one flight from a directory, such as a camera's memory card."""

import re
from dataclasses import dataclass
from pathlib import Path

from skytally.camera.images import IMAGE_SUFFIXES, get_natural_sort_key, is_image_path
from skytally.camera.recordings import sanitize_text
from skytally.camera.settings import CAMERA_NAMES, SCREEN_SUFFIX, RecordingSettings
from skytally.common.errors import InputError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".h264", ".h265"}
)
_PROXY_SUFFIXES = frozenset({".lrf", ".lrv"})
_COMPANION_SUFFIXES = frozenset({".srt", ".tlog", ".thm", ".scr", ".aac", ".m4a"}) | _PROXY_SUFFIXES
_CAMERA_SUFFIX = re.compile(rf"DJI_\d+(?:_\d+)?_([{''.join(CAMERA_NAMES)}])(?:_.*)?", re.IGNORECASE)
_MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class FileSelection:
    """The files to read, in natural order of their names, and warnings about those that are not read."""

    paths: list[Path]
    has_videos: bool
    notes: list[str]


def select_files(directory: Path, settings: RecordingSettings) -> FileSelection:
    """Return the videos or the stills directly in `directory`.

    Raises InputError if there are none, or if the videos are from several cameras and none is selected.
    """
    entries = list_entries(directory)
    files = [path for path in entries if not (path.is_dir() or path.name.startswith("."))]
    stills = [path for path in files if is_image_path(path)]
    videos = [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
    media = settings.media or ("stills" if stills and settings.prefers_stills else None)
    has_videos = media == "videos" if media else _is_video_flight(videos, stills, files)
    candidates = videos if has_videos else stills
    if not candidates:
        raise InputError(_describe_missing_media(directory, entries, settings))
    paths, notes = _select_camera(directory, candidates, settings.camera_suffix, has_videos)
    accounted_paths = set(candidates)
    if has_videos:
        stems = {path.stem.lower() for path in videos}
        accounted_paths.update(
            path
            for path in files
            if path.suffix.lower() in _COMPANION_SUFFIXES and path.stem.lower() in stems
        )
    if other_count := sum(_get_size(path) > 0 for path in (stills if has_videos else videos)):
        other_media = "stills" if has_videos else "videos"
        accounted_paths.update(stills + videos)
        notes.append(
            f"{directory}: its {other_media} ({other_count:,}) are not searched; "
            f"run again with --media {other_media}."
        )
    if skipped_names := sorted(path.name for path in entries if path not in accounted_paths):
        notes.append(
            _describe_skipped_entries(directory, skipped_names, "videos" if has_videos else "images")
        )
    return FileSelection(paths, has_videos, [sanitize_text(note) for note in notes])


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` in natural order. Raises InputError if it is unreadable."""
    try:
        return sorted(directory.iterdir(), key=get_natural_sort_key)
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}") from error


def get_camera_suffix(path: Path) -> str | None:
    """Return the key of CAMERA_NAMES in a name such as DJI_20230628182818_0001_T.MP4, or None."""
    return match[1].upper() if (match := _CAMERA_SUFFIX.fullmatch(path.stem)) else None


def _is_video_flight(videos: list[Path], stills: list[Path], files: list[Path]) -> bool:
    """Return whether to read `videos`: they have subtitles, or more data than `stills`."""
    if not (videos and stills):
        return bool(videos)
    subtitle_stems = {path.stem.lower() for path in files if path.suffix.lower() == ".srt"}
    has_subtitles = any(path.stem.lower() in subtitle_stems for path in videos)
    return has_subtitles or sum(map(_get_size, videos)) > sum(map(_get_size, stills))


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _select_camera(
    directory: Path, paths: list[Path], selected: str | None, has_videos: bool
) -> tuple[list[Path], list[str]]:
    """Return those of `paths` from the `selected` camera or from no named camera, and any warning."""
    suffixes = [get_camera_suffix(path) for path in paths]
    present = sorted(set(filter(None, suffixes)))
    names = ", ".join(f"{suffix} ({CAMERA_NAMES[suffix]})" for suffix in present)
    if selected and selected not in present:
        raise InputError(
            f"{directory}: no file for --camera-suffix {selected}; it has {names or 'no suffix'}"
        )
    if len(present) < 2:
        return paths, []
    if not (selected or has_videos):
        return paths, [f"{directory}: reading the stills of cameras {names}; --camera-suffix selects one."]
    cameras = [selected] if selected else [suffix for suffix in present if suffix != SCREEN_SUFFIX]
    if len(cameras) > 1:
        raise InputError(
            f"{directory}: it has videos of cameras {names}; select the detector's with --camera-suffix"
        )
    selected_paths = [
        path for path, suffix in zip(paths, suffixes, strict=True) if suffix in (None, *cameras)
    ]
    return selected_paths, [f"{directory}: of cameras {names}, only {cameras[0]} is searched."]


def _describe_missing_media(directory: Path, entries: list[Path], settings: RecordingSettings) -> str:
    suffixes = {"videos": VIDEO_SUFFIXES, "stills": IMAGE_SUFFIXES}.get(
        settings.media or "", IMAGE_SUFFIXES | VIDEO_SUFFIXES
    )
    kind = {"videos": "videos", "stills": "images"}.get(settings.media or "", "images or videos")
    message = f"{directory}: no {kind} directly in this directory ({', '.join(sorted(suffixes))})"
    names = [path.name for path in entries if path.is_dir() and not path.name.startswith(".")]
    return f"{message}; give a subdirectory: {', '.join(names[:_MAX_LISTED_NAMES])}" if names else message


def _describe_skipped_entries(directory: Path, names: list[str], kind: str) -> str:
    """Count and list `names`. One name of each suffix is listed first, so that sidecar files hide none."""
    examples = sorted({Path(name).suffix.lower(): name for name in reversed(names)}.values())
    listed = list(dict.fromkeys([*examples, *names]))[: max(len(examples), _MAX_LISTED_NAMES)]
    remainder = f" and {len(names) - len(listed):,} more" if len(names) > len(listed) else ""
    return (
        f"{directory}: skipped {len(names):,} of its entries, which are not {kind} in a supported format: "
        f"{', '.join(listed)}{remainder}."
    )
