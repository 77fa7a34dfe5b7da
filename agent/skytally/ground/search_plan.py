"""The segments and the gap threshold of the current search, which are stored with it.

Segments are often drawn before the first flight. So a search that starts by itself, after a gap, takes over
those that were added within that gap.
"""

import logging
import threading
from collections.abc import Callable

import shapely
from msgspec.structs import replace

from skytally.common.clock import get_utc_s
from skytally.common.errors import InputError
from skytally.coverage.segments import MAX_SEGMENT_COUNT, SegmentFile
from skytally.ground.database_rows import SearchPlan, StoredSegment
from skytally.ground.search_index import MAX_SEARCH_GAP_S
from skytally.ground.state import StationState

logger = logging.getLogger(__name__)


class SearchPlanStore:
    """Reads and edits the current search's plan. Thread-safe. An invalid edit raises `InputError`."""

    def __init__(self, state: StationState) -> None:
        self._state = state
        self._lock = threading.RLock()
        self._search_number, self._plan = state.database.read_last_search_plan() or (0, SearchPlan())

    def get_plan(self) -> SearchPlan:
        """Return the plan of the current search. It is immutable, and each edit replaces it."""
        with self._lock:
            search = self._state.registry.searches.current
            if search.number != self._search_number:
                is_next_by_gap = search.requested_utc_s is None and search.number == self._search_number + 1
                min_utc_s = get_utc_s() - MAX_SEARCH_GAP_S
                recent = tuple(entry for entry in self._plan.segments if entry.added_utc_s > min_utc_s)
                self._search_number = search.number
                self._plan = replace(self._plan, segments=recent) if is_next_by_gap else SearchPlan()
                self._state.database.put_search_plan(self._search_number, self._plan)
            return self._plan

    def add_segments(self, segment_file: SegmentFile, may_replace: bool) -> list[str]:
        """Add the segments of `segment_file`, and return notes for the user.

        With `may_replace`, a segment replaces one of the same name that it overlaps, as a revised map does.
        """
        notes = list(segment_file.notes)

        def merge_segments(segments: dict[str, StoredSegment]) -> None:
            stored_geometries = {entry.wkb for entry in segments.values()}
            for segment in segment_file.segments:
                name, wkb = segment.name, segment.geometry.wkb
                if may_replace and wkb in stored_geometries:
                    continue
                if name in segments and not may_replace:
                    raise InputError(f"a segment named {name!r} already exists; choose another name")
                if (
                    name in segments
                    and shapely.from_wkb(segments[name].wkb).intersection(segment.geometry).area
                ):
                    notes.append(f"{name!r} has a new outline.")
                elif name in segments:
                    names = (f"{name} ({suffix})" for suffix in range(2, len(segments) + 2))
                    name = next(candidate for candidate in names if candidate not in segments)
                    notes.append(f"{segment.name!r} is the name of other ground, so this one is {name!r}.")
                segments[name] = StoredSegment(name, wkb, get_utc_s())
            if len(segments) > MAX_SEGMENT_COUNT:
                raise InputError(
                    f"a search has at most {MAX_SEGMENT_COUNT:,} segments, got {len(segments):,}"
                )

        self._edit_segments(merge_segments)
        return notes

    def rename_segment(self, name: str, new_name: str) -> None:
        def set_name(segments: dict[str, StoredSegment]) -> None:
            if name not in segments:
                raise InputError(f"there is no segment named {name!r}")
            if new_name != name and new_name in segments:
                raise InputError(f"a segment named {new_name!r} already exists; choose another name")
            segments[name] = replace(segments[name], name=new_name)

        self._edit_segments(set_name)

    def delete_segment(self, name: str) -> None:
        """Delete the segment `name`. A repeated request has no effect."""
        self._edit_segments(lambda segments: segments.pop(name, None))

    def set_min_pod(self, min_pod: float) -> None:
        with self._lock:
            self._save_plan(replace(self.get_plan(), min_pod=min_pod))

    def _edit_segments(self, edit: Callable[[dict[str, StoredSegment]], object]) -> None:
        """Call `edit` with a copy of the segments by name, and save the result unless it raises."""
        with self._lock:
            plan = self.get_plan()
            segments = {segment.name: segment for segment in plan.segments}
            edit(segments)
            self._save_plan(replace(plan, segments=tuple(segments.values())))

    def _save_plan(self, plan: SearchPlan) -> None:
        self._plan = plan
        self._state.database.put_search_plan(self._search_number, plan)
        self._state.database.commit()
        logger.info("Search %d has %d segments", self._search_number, len(plan.segments))
