// The Leaflet map and its view, which fits the search until the user pans or zooms.

import { $ } from "../dom.js";

export const MAX_ZOOM = 21;
const MAX_FIT_ZOOM = 19;
const FIT_PADDING_PX = 24;
const REVEAL_PADDING_PX = 48;
// From bottom to top, above the base maps and below the markers. A layer selects one with its `pane` option.
const PANES = ["pod", "tracks", "segments", "finds"];

// Animations cost time on a tablet and delay the next shortcut. The page handles the keyboard itself.
export const map = L.map("map-view", {
  center: [0, 0],
  zoom: 2,
  minZoom: 1, // Otherwise a base map would set the limit.
  maxZoom: MAX_ZOOM,
  zoomSnap: 0.25,
  zoomControl: false,
  attributionControl: false,
  keyboard: false,
  zoomAnimation: false,
  fadeAnimation: false,
  inertia: false,
  trackResize: false,
});
PANES.forEach((name, index) => (map.createPane(name).style.zIndex = 410 + index));
L.control.scale({ imperial: false, maxWidth: 120 }).addTo(map);

let fitBounds = null;
let isAutoFit = true;
let isAdjusting = false;
let originLon_deg = null;

// Longitudes are unwrapped around the first one, so that a search across the antimeridian is contiguous.
export function toLatLng(lat_deg, lon_deg) {
  originLon_deg ??= lon_deg;
  return L.latLng(lat_deg, lon_deg - 360 * Math.round((lon_deg - originLon_deg) / 360));
}

export const isMapVisible = () => $("map-view").clientWidth > 0 && $("map-view").clientHeight > 0;

// Runs `changeView` without counting it as the user's pan or zoom.
function adjustView(changeView) {
  isAdjusting = true;
  try {
    changeView();
  } finally {
    isAdjusting = false;
  }
}

// Unless `isForced`, a view that still suits the bounds is kept, so that it does not shift with every position.
function applyAutoFit(isForced) {
  if (!isAutoFit || !fitBounds || !isMapVisible()) return;
  const padding = L.point(FIT_PADDING_PX, FIT_PADDING_PX);
  const zoom = Math.min(MAX_FIT_ZOOM, map.getBoundsZoom(fitBounds, false, padding.multiplyBy(2)));
  if (isForced || zoom !== map.getZoom() || !map.getBounds().contains(fitBounds))
    adjustView(() => map.fitBounds(fitBounds, { padding, maxZoom: MAX_FIT_ZOOM, animate: false }));
}

export function setFitBounds(bounds) {
  fitBounds = bounds;
  applyAutoFit(false);
}

// Pans by the shortest distance that brings `latLng` into view.
export function revealPosition(latLng) {
  if (isAutoFit && map.getBounds().contains(latLng)) return;
  map.panInside(latLng, { padding: [REVEAL_PADDING_PX, REVEAL_PADDING_PX], animate: false });
}

export function showBounds(bounds) {
  map.fitBounds(bounds, { padding: [REVEAL_PADDING_PX, REVEAL_PADDING_PX], maxZoom: MAX_FIT_ZOOM, animate: false });
  $("map-view").scrollIntoView({ block: "nearest" });
}

// While the user draws, the view must not follow the search.
export const stopAutoFit = () => (isAutoFit = false);

export function updateSize() {
  const { clientWidth, clientHeight } = $("map-view");
  if (!isMapVisible() || map.getSize().equals([clientWidth, clientHeight])) return;
  adjustView(() => map.invalidateSize());
  applyAutoFit(true);
}

// The interface of the editor's Viewport, for the shared buttons and shortcuts.
export const mapViewport = {
  zoom: (factor) => map.setZoom(map.getZoom() + Math.sign(factor - 1), { animate: false }),
  pan: ([x, y]) => map.panBy([-x, -y], { animate: false }),
  fit() {
    isAutoFit = true;
    applyAutoFit(true);
  },
};

map.on("movestart", () => (isAutoFit &&= isAdjusting));
