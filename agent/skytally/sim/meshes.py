"""Draws vehicles and buildings as flat-shaded polygon meshes with back-face culling.

Mesh coordinates are metres right, forward and up from the object's position.
"""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from skytally.camera.source import Image
from skytally.sim.entities import Building, Target, transform_to_world
from skytally.sim.pinhole import PinholeCamera
from skytally.sim.site import Coordinates

_FRACTION_BITS = 4
_Face = tuple[Coordinates, float]
"""The vertices, anticlockwise as seen from outside, and the intensity."""


@dataclass(frozen=True, slots=True)
class _Mesh:
    """Faces in drawing order (painter's algorithm), with their vertices in one array for projection."""

    vertices: Coordinates
    face_offsets: list[int]
    intensities: list[float]

    @staticmethod
    def from_faces(faces: list[_Face]) -> "_Mesh":
        polygons = [vertices for vertices, _ in faces]
        face_offsets = np.cumsum([0, *map(len, polygons)]).tolist()
        return _Mesh(np.vstack(polygons), face_offsets, [intensity for _, intensity in faces])

    def draw_faces(
        self, image: Image, camera: PinholeCamera, position_m: Coordinates, heading_rad: float
    ) -> Coordinates:
        """Draw the front faces into `image` and return the pixels of all vertices."""
        pixels, _ = camera.project_points(transform_to_world(self.vertices, position_m, heading_rad))
        fixed_point = np.rint((pixels - 0.5) * 2**_FRACTION_BITS).astype(np.int32)
        offsets = self.face_offsets
        for start, end, intensity in zip(offsets, offsets[1:], self.intensities, strict=False):
            if cv2.contourArea(fixed_point[start:end], oriented=True) < 0:
                cv2.fillConvexPoly(image, fixed_point[start:end], (intensity,), cv2.LINE_AA, _FRACTION_BITS)
        return pixels


def draw_vehicle(
    image: Image, camera: PinholeCamera, vehicle: Target, position_m: Coordinates
) -> Coordinates:
    """Draw `vehicle` at `position_m` and return the pixels of its vertices."""
    mesh = _build_vehicle_mesh(vehicle.shape_factor, vehicle.intensity)
    return mesh.draw_faces(image, camera, position_m, vehicle.heading_rad)


def draw_building(image: Image, camera: PinholeCamera, building: Building, position_m: Coordinates) -> None:
    _build_building_mesh(building).draw_faces(image, camera, position_m, building.heading_rad)


@lru_cache(32)
def _build_vehicle_mesh(shape_factor: float, intensity: float) -> _Mesh:
    """Build a saloon car (`shape_factor` 0) to a van (1). The glass and the roof reflect the cold sky."""
    half_width, half_length = 0.85 + 0.1 * shape_factor, 2.05 + 0.35 * shape_factor
    cabin_rear, cabin_front = -half_length * (0.62 + 0.33 * shape_factor), half_length * 0.48
    roof_height = 1.4 + 0.35 * shape_factor

    shadow = _build_octagon(half_width + 0.12, -half_length - 0.05, half_length + 0.05, 0, 0.4)
    axles = [
        _build_octagon(half_width + 0.05, centre - 0.33, centre + 0.33, 0.3, 0.05)
        for centre in (-0.6 * half_length, 0.6 * half_length)
    ]
    body_bottom = _build_octagon(half_width, -half_length, half_length, 0.25, 0.35)
    body_top = _build_octagon(half_width - 0.04, 0.06 - half_length, half_length - 0.1, 0.9, 0.4)
    bonnet = _build_octagon(half_width - 0.25, half_length * 0.54, half_length - 0.25, 0.9, 0.2)
    cabin_bottom = _build_octagon(half_width - 0.1, cabin_rear, cabin_front, 0.9, 0.14)
    roof = _build_octagon(
        half_width - 0.27, cabin_rear + 0.6 - 0.4 * shape_factor, cabin_front - 0.7, roof_height, 0.1
    )

    body_intensity = intensity + 0.25 * (200 - intensity)
    body_intensities = [body_intensity + offset for offset in (0, 12, 25, 12, 0, -8, -12, 0)]
    glass, pillar = intensity * 0.55, body_intensity + 12
    cabin_intensities = [glass + 25, pillar, glass, pillar, glass + 25, pillar, glass + 8, pillar]
    return _Mesh.from_faces(
        [
            (shadow, 0.3 * intensity + 25),
            *((axle, body_intensity + 30) for axle in axles),
            *_build_side_faces(body_bottom, body_top, body_intensities),
            (body_top, intensity + 8),
            (bonnet, intensity * 1.14),
            *_build_side_faces(cabin_bottom, roof, cabin_intensities),
            (roof, intensity * 0.92),
        ]
    )


@lru_cache(16)
def _build_building_mesh(building: Building) -> _Mesh:
    """Build warm walls with warmer windows, under a pitched roof of ribbed sheets."""
    half_width, half_length, eaves_height = building.size_m[0] / 2, building.size_m[1] / 2, building.size_m[2]
    ridge_height = eaves_height + half_width * 0.55
    gable = np.array(
        [
            (half_width, half_length, 0),
            (-half_width, half_length, 0),
            (-half_width, half_length, eaves_height),
            (0, half_length, ridge_height),
            (half_width, half_length, eaves_height),
        ]
    )
    wall = _build_rectangle((half_width, 0), (half_width, eaves_height), -half_length, half_length)
    roof_edges = ((half_width + 0.2, eaves_height - 0.1), (0.0, ridge_height))
    roof = _build_rectangle(*roof_edges, -half_length - 0.2, half_length + 0.2)

    wall_faces: list[_Face] = []
    roof_faces: list[_Face] = []
    # The second half of the building is the first, rotated by 180° about the vertical axis.
    for axis_signs, intensity_offset in ((np.array([1, 1, 1]), 0), (np.array([-1, -1, 1]), 18)):
        wall_faces += [(gable * axis_signs, 150), (wall * axis_signs, 140)]
        for rear in np.arange(1 - half_length, half_length - 1.5, 2.2):
            window = _build_rectangle((half_width, 1), (half_width, 2), rear, rear + 1.1)
            wall_faces.append((window * axis_signs, 185))
        roof_intensity = building.intensity + intensity_offset
        roof_faces.append((roof * axis_signs, roof_intensity + 14))
        for rear in np.arange(-half_length, half_length - 0.5, 0.9):
            sheet = _build_rectangle(*roof_edges, rear, rear + 0.62)
            roof_faces.append((sheet * axis_signs, roof_intensity + 3 * np.sin(rear * 5)))
    return _Mesh.from_faces(wall_faces + roof_faces)


def _build_octagon(half_width: float, rear: float, front: float, height: float, bevel: float) -> Coordinates:
    """Return a horizontal rectangle with bevelled corners, anticlockwise from the rear of its right side."""
    inner = half_width - bevel
    right_and_front = [
        (half_width, rear + bevel),
        (half_width, front - bevel),
        (inner, front),
        (-inner, front),
    ]
    left_and_rear = [(-half_width, front - bevel), (-half_width, rear + bevel), (-inner, rear), (inner, rear)]
    return np.array([(x, y, height) for x, y in right_and_front + left_and_rear])


def _build_side_faces(bottom: Coordinates, top: Coordinates, intensities: list[float]) -> list[_Face]:
    """Return the quadrilaterals that join corresponding edges of the polygons `bottom` and `top`."""
    quads = np.stack([bottom, np.roll(bottom, -1, axis=0), np.roll(top, -1, axis=0), top], axis=1)
    return list(zip(quads, intensities, strict=True))


def _build_rectangle(
    lower_edge: tuple[float, float], upper_edge: tuple[float, float], rear: float, front: float
) -> Coordinates:
    """Return a rectangle on the right side, between two lengthwise edges, each given as (right, up)."""
    (lower_x, lower_z), (upper_x, upper_z) = lower_edge, upper_edge
    return np.array(
        [
            (lower_x, rear, lower_z),
            (lower_x, front, lower_z),
            (upper_x, front, upper_z),
            (upper_x, rear, upper_z),
        ]
    )
