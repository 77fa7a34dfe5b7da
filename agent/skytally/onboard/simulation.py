"""Opens `--source sim` from the run's settings. Only a simulated run imports this."""

import dataclasses

from skytally.camera.source import FrameSource
from skytally.onboard.settings import RunSettings
from skytally.sim.flight import SimulatedFlight
from skytally.sim.route import DEFAULT_PLAN, FlightPlan
from skytally.sim.site import ElevationRaster, select_site
from skytally.terrain.loader import open_terrain


def open_simulator(settings: RunSettings) -> SimulatedFlight:
    """Return the flight that `settings` describes. Raise InputError if it does not fit `--terrain`."""
    rasters = [
        ElevationRaster(grid.samples, (grid.north_deg, grid.west_deg), (grid.lat_step_deg, grid.lon_step_deg))
        for grid in (open_terrain(settings.terrain).grids if settings.terrain else ())
    ]
    return SimulatedFlight(
        settings.seed,
        settings.sim_frames,
        paced=settings.paced,
        scenario=settings.sim_scenario or "dense",
        site=select_site(rasters, settings.sim_origin, settings.sim_takeoff),
        plan=FlightPlan(height_m=settings.sim_height_m or DEFAULT_PLAN.height_m),
    )


def apply_simulator_defaults(settings: RunSettings, source: FrameSource) -> RunSettings:
    """Apply what `source` knows: whether its ground is flat, and where the `search` scenario's crew is."""
    if not isinstance(source, SimulatedFlight):
        return settings
    if source.site.raster is None and settings.max_slope_deg is None:
        settings = dataclasses.replace(settings, max_slope_deg=0.0)
    if settings.sim_scenario != "search" or settings.reference_position or settings.reference_frames:
        return settings
    return dataclasses.replace(settings, reference_position=source.reference_position)
