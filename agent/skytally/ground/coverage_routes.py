"""The HTTP routes of the segment table, the POD layer, the segments and the downloads."""

import time
from typing import Annotated, Literal

import msgspec
import shapely
from msgspec import Meta, Struct
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from skytally.common.errors import InputError
from skytally.coverage.result import DEFAULT_ROUTE_LENGTH_M, MIN_PLAN_HEIGHT_M, POD_BANDS
from skytally.coverage.segment_formats import MAX_FILE_BYTES
from skytally.coverage.segments import parse_segments
from skytally.ground.api_routes import MIN_COMPRESSED_BYTES, UPDATE_INTERVAL_S
from skytally.ground.coverage_service import CoverageService
from skytally.ground.database_rows import SearchPlan
from skytally.ground.endpoints import ClientIdentity, build_endpoint
from skytally.ground.state import StationState

SegmentName = Annotated[str, Meta(pattern=r"\S", max_length=200)]
MEDIA_TYPES = {
    "debrief.html": "text/html",
    "gaps.geojson": "application/geo+json",
    "gaps.kml": "application/vnd.google-earth.kml+xml",
    "gaps.plan": "application/json",
    "pod.tif": "image/tiff",
}
_OPTION_LABELS = {
    "--plan-height-m": "height",
    "--plan-length-m": "the route length",
    "pass --flat-ground": "select “The ground is flat”",
    "raise --min-pod, or omit the .plan output": "raise the POD below which ground is a gap",
}
"""The page's terms for the options that the errors of `coverage` name."""


class CoverageRequest(ClientIdentity):
    """The versions that the page has. The response omits what has not changed."""

    result: str = ""
    plan: str = ""


class TileRequest(Struct):
    name: str


class DownloadRequest(Struct):
    file_name: Literal["debrief.html", "gaps.geojson", "gaps.kml", "gaps.plan", "pod.tif"]
    height_m: Annotated[float, Meta(ge=MIN_PLAN_HEIGHT_M, le=500)] | None = None
    max_length_m: Annotated[float, Meta(gt=0, le=1e6)] = DEFAULT_ROUTE_LENGTH_M
    is_ground_flat: bool = False


class ImportRequest(ClientIdentity, forbid_unknown_fields=True):
    file_name: Annotated[str, Meta(max_length=255)]
    content: bytes


class DrawRequest(ClientIdentity, forbid_unknown_fields=True):
    segment: SegmentName
    vertices: list[tuple[float, float]]
    """Longitude and latitude."""


class EditRequest(ClientIdentity, forbid_unknown_fields=True):
    segment: str
    new_name: SegmentName | None
    """None deletes the segment."""


class MinPodRequest(ClientIdentity, forbid_unknown_fields=True):
    min_pod: Annotated[float, Meta(gt=0, lt=1)]


class CoverageRoutes:
    """The routes under /api/coverage and /api/segments."""

    def __init__(self, state: StationState, service: CoverageService) -> None:
        self._state, self._service, self._plans = state, service, service.plans

    def build_routes(self) -> list[BaseRoute]:
        max_import_bytes = MAX_FILE_BYTES * 3 // 2  # in base64
        return [
            Route(
                "/api/coverage",
                build_endpoint(CoverageRequest, self._get_coverage, self._request_update),
                middleware=[Middleware(GZipMiddleware, minimum_size=MIN_COMPRESSED_BYTES, compresslevel=1)],
            ),
            Route("/api/coverage/tiles/{name}", build_endpoint(TileRequest, self._get_tile)),
            Route("/api/coverage/files/{file_name}", build_endpoint(DownloadRequest, self._get_file)),
            Route(
                "/api/coverage/min-pod", build_endpoint(MinPodRequest, self._set_min_pod), methods=["POST"]
            ),
            Route(
                "/api/segments/import",
                build_endpoint(ImportRequest, self._import_segments, max_body_bytes=max_import_bytes),
                methods=["POST"],
            ),
            Route("/api/segments/draw", build_endpoint(DrawRequest, self._add_segment), methods=["POST"]),
            Route("/api/segments/edit", build_endpoint(EditRequest, self._edit_segment), methods=["POST"]),
        ]

    def _request_update(self, _request: CoverageRequest) -> float:
        """Start an update, and return the delay of the response, within which most updates finish."""
        self._service.request_update()
        return UPDATE_INTERVAL_S

    def _get_coverage(self, request: CoverageRequest) -> object:
        view_id, status, plan = self._state.view_id, self._service.status, self._plans.get_plan()
        snapshot = status.snapshot if status.view_id == view_id else None
        versions = {"result": f"{view_id}-{status.revision}-{bool(snapshot)}", "plan": f"{hash(plan):x}"}
        response: dict[str, object] = {
            "versions": versions,
            "fault": status.fault_message,
            "age_s": time.monotonic() - status.collected_s,
        }
        if request.result != versions["result"]:
            response["result"] = snapshot and msgspec.Raw(snapshot.view_json)
        if request.plan != versions["plan"]:
            response |= {"plan": _build_plan_view(plan), "bands": list(POD_BANDS.items())}
        return response

    def _get_tile(self, request: TileRequest) -> Response:
        snapshot = self._service.status.snapshot
        if snapshot is None or request.name not in snapshot.images:
            return PlainTextResponse("There is no such tile.", 404)
        return Response(snapshot.images[request.name], media_type="image/png")

    def _get_file(self, request: DownloadRequest) -> Response:
        options = msgspec.structs.asdict(request)
        file_name = options.pop("file_name")
        try:
            content = self._service.build_output(file_name[file_name.index(".") :], options)
        except InputError as error:
            message = str(error)
            for option, label in _OPTION_LABELS.items():
                message = message.replace(option, label)
            raise InputError(message) from error
        disposition = "inline" if file_name.endswith(".html") else f'attachment; filename="{file_name}"'
        return Response(
            content, media_type=MEDIA_TYPES[file_name], headers={"content-disposition": disposition}
        )

    def _set_min_pod(self, request: MinPodRequest) -> None:
        self._plans.set_min_pod(request.min_pod)

    def _import_segments(self, request: ImportRequest) -> list[str]:
        segment_file = parse_segments(request.content, request.file_name)
        notes = self._plans.add_segments(segment_file, may_replace=True)
        return [f"Segments in {request.file_name}: {len(segment_file.segments)}.", *notes]

    def _add_segment(self, request: DrawRequest) -> list[str]:
        geometry = {"type": "Polygon", "coordinates": [request.vertices]}
        feature = {"type": "Feature", "properties": {"name": request.segment}, "geometry": geometry}
        segment_file = parse_segments(msgspec.json.encode(feature), "The drawing")
        return self._plans.add_segments(segment_file, may_replace=False)

    def _edit_segment(self, request: EditRequest) -> None:
        if request.new_name is None:
            self._plans.delete_segment(request.segment)
        else:
            self._plans.rename_segment(request.segment, request.new_name.strip())


def _build_plan_view(plan: SearchPlan) -> dict[str, object]:
    """Return the segments with their rings and a point inside each, as (longitude, latitude)."""
    geometries = [shapely.from_wkb(segment.wkb) for segment in plan.segments]
    return {
        "min_pod": plan.min_pod,
        "segments": [
            {
                "name": segment.name,
                "rings": [
                    shapely.get_coordinates(ring).tolist()
                    for ring in shapely.get_rings(shapely.get_parts(area))
                ],
                "label_position": area.representative_point().coords[0],
            }
            for segment, area in zip(plan.segments, geometries, strict=True)
        ],
    }
