// Feeds the store to the map's layers, and keeps the search and the selected find in view.
//
// To add a layer, list its class in LAYER_CLASSES and its pane in view.js. An instance lasts for one `store.run` and
// has `render()`, which is called after every update, `remove()`, and optionally `addTrackPoint(point)`.

import { store } from "../api.js";
import { coverage } from "../coverage_store.js";
import { $, formatCount, renderChildren } from "../dom.js";
import { getSelection } from "../selection.js";
import { AircraftLayer } from "./aircraft.js";
import { PositionGrid, computeExtent } from "./extent.js";
import { FindLayer, getAlertLatLng } from "./finds.js";
import { PodLayer } from "./pod.js";
import { SegmentLayer } from "./segments.js";
import { MAX_ZOOM, isMapVisible, map, revealPosition, setFitBounds, toLatLng, updateSize } from "./view.js";

// Below a file's lowest level, Leaflet shrinks its tiles, and needs four times as many for each level.
const MAX_UNDERZOOM_LEVELS = 2;

class BasemapLayer {
  #group = L.layerGroup().addTo(map);

  constructor() {
    const { basemaps } = store.settings;
    basemaps.forEach(({ tile_size_px, min_zoom }, index) => {
      const zoomOffset = tile_size_px >= 512 ? -1 : 0;
      const minNativeZoom = min_zoom - zoomOffset;
      const zooms = { zoomOffset, minNativeZoom, minZoom: minNativeZoom - MAX_UNDERZOOM_LEVELS, maxZoom: MAX_ZOOM };
      const options = { ...zooms, tileSize: zoomOffset ? 512 : 256, updateWhenZooming: false };
      this.#group.addLayer(L.tileLayer(`/api/tiles/${index}/{z}/{x}/{y}?run=${store.run}`, options));
    });
    // Leaflet's attribution control would interpret the text as HTML.
    const attributions = new Set(basemaps.map(({ attribution }) => attribution).filter(Boolean));
    renderChildren($("map-attribution"), [...attributions].join(" · "));
  }

  render() {}

  remove() {
    this.#group.remove();
  }
}

const LAYER_CLASSES = {
  basemap: BasemapLayer,
  pod: PodLayer,
  segments: SegmentLayer,
  aircraft: AircraftLayer,
  finds: FindLayer,
};

let scene = null;

function createScene() {
  Object.values(scene?.layers ?? {}).forEach((layer) => layer.remove());
  const layers = Object.fromEntries(Object.entries(LAYER_CLASSES).map(([name, Layer]) => [name, new Layer()]));
  return { run: store.run, layers, trackPositions: new PositionGrid(), trackPointCount: 0, bounds: null };
}

function addNewTrackPoints() {
  const layers = Object.values(scene.layers);
  for (const [flightKey, t_s, lat_deg, lon_deg, footprint, leg] of store.track.slice(scene.trackPointCount)) {
    const latLng = toLatLng(lat_deg, lon_deg);
    scene.trackPositions.addPosition(latLng, footprint.map((vertex) => toLatLng(...vertex)));
    for (const layer of layers) layer.addTrackPoint?.({ flightKey, t_s, leg, latLng });
  }
  scene.trackPointCount = store.track.length;
}

function updateExtent() {
  const extentKey = `${scene.trackPointCount}/${store.alertRevision}/${coverage.versions.plan}`;
  if (extentKey === scene.extentKey) return;
  const dronePositions = store.drones
    .filter(({ position, state }) => position && state === "flying")
    .map(({ position }) => toLatLng(position.lat_deg, position.lon_deg));
  const extent = computeExtent([scene.trackPositions, scene.layers.finds.positions], dronePositions);
  const [bounds, outlierCount] = [scene.layers.segments.extendBounds(extent.bounds), extent.outlierCount];
  Object.assign(scene, { bounds, extentKey });
  setFitBounds(bounds);
  $("map-empty").hidden = bounds !== null;
  const note = `Fit leaves out ${formatCount(outlierCount, "position")} far from the search.`;
  renderChildren($("map-outliers"), outlierCount > 0 && note);
}

// Once for each selection and position, so that the user can pan away. An outlier waits until the user selects it.
function revealSelectedFind() {
  const selection = getSelection();
  const alert = store.alerts.get(selection.id);
  if (!alert?.place) return;
  const latLng = getAlertLatLng(alert);
  if (selection === scene.revealed?.selection && latLng.equals(scene.revealed.latLng)) return;
  scene.revealed = { selection, latLng };
  if (selection.isPinned || scene.bounds.contains(latLng)) revealPosition(latLng);
}

export function renderMap() {
  if (!isMapVisible() || !store.run) return;
  updateSize();
  if (scene?.run !== store.run) scene = createScene();
  addNewTrackPoints();
  for (const layer of Object.values(scene.layers)) layer.render();
  updateExtent();
  revealSelectedFind();
}

new ResizeObserver(renderMap).observe($("map-view"));
