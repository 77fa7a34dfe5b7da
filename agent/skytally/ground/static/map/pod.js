// The POD of the ground that was observed. The station renders the images; those of assumed POD are striped by CSS.

import { store } from "../api.js";
import { coverage, getCoverageLag_s } from "../coverage_store.js";
import { $, formatDuration, h, renderChildren } from "../dom.js";
import { map, toLatLng } from "./view.js";

const OPACITY_OVER_BASEMAP = 0.7;
// Below this zoom, a cell is smaller than a pixel. Smoothing then averages cells instead of skipping some.
const MIN_PIXELATED_ZOOM = 15;

function renderLegend() {
  const bands = coverage.bands.map(([minPod, colour]) =>
    h("b", { style: `background: ${colour}`, class: minPod < 0.5 ? "" : "dark" }, minPod ? `${minPod * 100}%+` : "low"),
  );
  renderChildren(
    $("pod-legend"),
    h("span", { class: "pod-scale" }, "POD", h("b", {}, "not seen"), bands),
    h("span", {}, h("i", { class: "pod-assumed", style: `background: ${coverage.bands.at(-2)?.[1]}` }), "assumed"),
    h("span", {}, h("i", { class: "gap-outline" }), "gap"),
  );
}

function renderStatus() {
  const { result, fault } = coverage;
  const lag_s = getCoverageLag_s();
  const qualifiers = result?.tiles.length && [
    result.simulated && "SIMULATED",
    result.canopy_considered ? "canopy considered" : "canopy not considered",
    result.segments.some((row) => row.assumed_flat_fraction) && "flat ground assumed",
  ];
  const warning = fault || (lag_s && (result ? `POD is ${formatDuration(lag_s)} old` : "POD is being computed"));
  renderChildren($("pod-status"), warning || (qualifiers || []).filter(Boolean).join(" · "));
  $("pod-status").classList.toggle("stale", Boolean(warning));
}

export class PodLayer {
  #overlays = new Map(); // By tile name.
  #result;

  render() {
    const pane = map.getPane("pod");
    pane.style.opacity = store.settings.basemaps.length ? OPACITY_OVER_BASEMAP : 1;
    pane.style.imageRendering = map.getZoom() >= MIN_PIXELATED_ZOOM ? "pixelated" : "auto";
    renderLegend();
    renderStatus();
    if (this.#result !== coverage.result) this.#renderTiles((this.#result = coverage.result)?.tiles ?? []);
  }

  remove() {
    this.#renderTiles([]);
  }

  #renderTiles(tiles) {
    const previous = this.#overlays;
    this.#overlays = new Map();
    for (const { name, basis, digest, bounds } of tiles) {
      const [west, south, east, north] = bounds;
      const url = `/api/coverage/tiles/${name}?digest=${digest}`;
      const corners = [toLatLng(south, west), toLatLng(north, east)];
      const overlay =
        previous.get(name) ?? L.imageOverlay(url, corners, { pane: "pod", className: `pod-${basis}` }).addTo(map);
      if (overlay.getElement().getAttribute("src") !== url) overlay.setUrl(url);
      this.#overlays.set(name, overlay);
      previous.delete(name);
    }
    previous.forEach((overlay) => overlay.remove());
  }
}
