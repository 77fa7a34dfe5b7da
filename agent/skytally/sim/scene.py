"""Renders one frame of the world through a thermal sensor model, with its ground truth.

A target is labelled regardless of its contrast. One that is more than half truncated or occluded is
`difficult`: it counts as neither a true positive nor a false negative. A fully occluded one has no label.
Terrain occludes an object either entirely or not at all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import TypeVar

import cv2
import numpy as np

from skytally.camera.source import Image
from skytally.schema.records import LabelBox
from skytally.sim.entities import Target, Tree
from skytally.sim.ground_renderer import GroundRenderer, find_cells
from skytally.sim.meshes import draw_building, draw_vehicle
from skytally.sim.pinhole import CameraSettings, PinholeCamera
from skytally.sim.route import CameraPose
from skytally.sim.site import Coordinates, Site
from skytally.sim.sprites import draw_person, draw_tree
from skytally.sim.surface import Surface, drape_points
from skytally.sim.textures import CROWN_TEXTURE_COUNT, generate_crown_texture
from skytally.sim.world import World

_LABEL_MARGIN_PX = 2.0
"""The typical padding around an object in the labels of public thermal datasets."""
_MIN_VISIBLE_FRACTION = 0.03
_DIFFICULT_VISIBLE_FRACTION = 0.5
_NOISE_PADDING_PX = 64
"""Each frame takes its noise from a different window of one array that is this much larger."""
_NOISE_BIAS = 128
"""Signed noise is stored in uint8 with this offset."""

_Entity = TypeVar("_Entity")


@dataclass(frozen=True, slots=True)
class VisibleTarget:
    """The ground truth of one target in one frame."""

    identity: str
    """The same in every frame that contains this target."""
    mark: LabelBox
    lat_deg: float
    lon_deg: float
    moving: bool


class SceneRenderer:
    """Renders frames of `world`, with textures and sensor noise derived from `seed`."""

    def __init__(
        self, seed: int, world: World, site: Site, surface: Surface, settings: CameraSettings
    ) -> None:
        # The seed string and the order in which `random` is used are frozen: both determine every image.
        random = np.random.default_rng(Random(f"scene {seed}").getrandbits(64))
        self._world, self._site, self._surface, self._settings = world, site, surface, settings
        self._ground_renderer = GroundRenderer(world, surface, random)
        self._sensor = _ThermalSensor(random, settings.image_size)
        self._crown_textures = [generate_crown_texture(random) for _ in range(CROWN_TEXTURE_COUNT)]

    def render_frame(
        self, pose: CameraPose, time_s: float, frame_number: int
    ) -> tuple[Image, list[VisibleTarget]]:
        """Return the image from `pose` at `time_s` and its targets. `frame_number` selects the noise."""
        camera = PinholeCamera(pose, self._settings)
        image, footprint_m = self._ground_renderer.render_view(camera)
        cells = [self._world.get_cell(*index) for index in product(*find_cells(footprint_m, margin_m=8))]
        buildings = [(each, (each.east_m, each.north_m, 0.0)) for cell in cells for each in cell.buildings]
        for building, position_m in self._select_visible(camera, buildings, radius_m=10):
            draw_building(image, camera, building, position_m)
        drawn_targets = self._draw_targets(image, camera, [t for cell in cells for t in cell.targets], time_s)
        visibility_mask = self._draw_trees(image, camera, [tree for cell in cells for tree in cell.trees])
        visible_targets = []
        for target, pixels in drawn_targets:
            if label := _label_target(target, pixels, visibility_mask):
                position_deg = self._site.convert_to_lat_lon(*target.compute_position_m(time_s)[:2])
                visible_targets.append(
                    VisibleTarget(target.identity, label, *position_deg, target.speed_m_s > 0)
                )
        return self._sensor.apply_effects(image, frame_number), visible_targets

    def _select_visible(
        self,
        camera: PinholeCamera,
        entities: list[tuple[_Entity, tuple[float, float, float]]],
        radius_m: float,
    ) -> Iterator[tuple[_Entity, Coordinates]]:
        """Yield each entity that is in the frustum and not behind terrain, with its world coordinates.

        Each of `entities` is paired with its position in metres east, north and above the ground.
        """
        positions_m = drape_points(self._surface, np.array([entry[1] for entry in entities]).reshape(-1, 3))
        indices = np.flatnonzero(camera.is_in_frustum(positions_m, radius_m))
        for index in indices[self._surface.is_in_sight(camera.position_m, positions_m[indices])]:
            yield entities[index][0], positions_m[index]

    def _draw_targets(
        self, image: Image, camera: PinholeCamera, targets: list[Target], time_s: float
    ) -> list[tuple[Target, Coordinates]]:
        """Draw the visible `targets` and return each with pixels that span its extent."""
        positioned = [(target, target.compute_position_m(time_s)) for target in targets]
        return [
            (target, draw_person(image, camera, target, position_m, time_s))
            if target.class_name == "person"
            else (target, draw_vehicle(image, camera, target, position_m))
            for target, position_m in self._select_visible(camera, positioned, radius_m=3.5)
        ]

    def _draw_trees(self, image: Image, camera: PinholeCamera, trees: list[Tree]) -> Image:
        """Draw `trees`, lowest first, and return the visibility mask: 255 where no crown occludes."""
        visibility_mask = np.full_like(image, 255)
        trees.sort(key=lambda tree: tree.height_m)
        positioned = [(tree, (tree.east_m, tree.north_m, tree.height_m)) for tree in trees]
        for tree, top_m in self._select_visible(camera, positioned, radius_m=3.5):
            centre_px, px_per_m = camera.project_points(top_m)
            radius_px, texture = tree.radius_m * float(px_per_m), self._crown_textures[tree.texture_index]
            draw_tree(image, visibility_mask, centre_px, radius_px, tree.intensity, texture)
        return visibility_mask


class _ThermalSensor:
    """An uncooled thermal camera: blur, sharpening, column stripes, vignetting and temporal noise."""

    def __init__(self, random: np.random.Generator, image_size: tuple[int, int]) -> None:
        width, height = image_size
        x = np.linspace(-1, 1, width, dtype=np.float32)
        y = np.linspace(-1, 1, height, dtype=np.float32)[:, None]
        column_offsets = random.normal(0, 0.7, width).astype(np.float32)
        self._fixed_pattern = np.rint(_NOISE_BIAS + 3 - 5 * x**2 + column_offsets - 4 * y**2).astype(np.uint8)
        noise_shape = (height + _NOISE_PADDING_PX, width + _NOISE_PADDING_PX)
        noise = cv2.GaussianBlur(random.standard_normal(noise_shape, np.float32), (3, 3), 0.6)
        self._temporal_noise = cv2.convertScaleAbs(noise, alpha=3.2, beta=_NOISE_BIAS)

    def apply_effects(self, image: Image, frame_number: int) -> Image:
        blurred = cv2.GaussianBlur(image, (5, 5), 0.8)
        sharpened = cv2.addWeighted(blurred, 1.7, cv2.blur(blurred, (5, 5)), -0.7, 0)
        top, left = divmod(frame_number * 1237 % _NOISE_PADDING_PX**2, _NOISE_PADDING_PX)
        temporal_noise = self._temporal_noise[top : top + image.shape[0], left : left + image.shape[1]]
        noise = cv2.addWeighted(self._fixed_pattern, 1, temporal_noise, 1, -_NOISE_BIAS)
        return np.asarray(cv2.addWeighted(sharpened, 1, noise, 1, -_NOISE_BIAS))


def _label_target(target: Target, pixels: Coordinates, visibility_mask: Image) -> LabelBox | None:
    """Return the ground truth of `target`, or None if less than `_MIN_VISIBLE_FRACTION` of it is visible."""
    image_size = visibility_mask.shape[::-1]
    bounds = np.array([pixels.min(axis=0), pixels.max(axis=0)])
    (left, top), (right, bottom) = np.rint(np.clip(bounds, 0, image_size)).astype(int).tolist()
    visible_fraction = visibility_mask[top:bottom, left:right].sum() / 255 / np.prod(bounds[1] - bounds[0])
    if visible_fraction < _MIN_VISIBLE_FRACTION:
        return None
    box = np.clip(bounds + np.array([[-_LABEL_MARGIN_PX], [_LABEL_MARGIN_PX]]), 0, image_size)
    x1, y1, x2, y2 = box.round(1).ravel().tolist()
    is_difficult = bool(visible_fraction < _DIFFICULT_VISIBLE_FRACTION)
    return LabelBox((x1, y1, x2, y2), target.class_name, difficult=is_difficult)
