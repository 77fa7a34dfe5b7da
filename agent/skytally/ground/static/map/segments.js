// The outlines and names of the segments, and of the largest gaps.

import { coverage } from "../coverage_store.js";
import { h } from "../dom.js";
import { map, toLatLng } from "./view.js";

const MAX_FIT_DISTANCE_M = 50_000;
const MAX_LABEL_COUNT = 200;

export const getSegmentRings = ({ rings }) => rings.map((ring) => ring.map(([lon, lat]) => toLatLng(lat, lon)));
export const getGapRings = ({ polygons }) => polygons.flat().map((ring) => ring.map((vertex) => toLatLng(...vertex)));

// A white casing keeps the line visible on every POD band and base map.
function createOutline(rings, style) {
  const options = { pane: "segments", fill: false, interactive: false };
  return [L.polygon(rings, { ...options, color: "#fff", weight: 5 }), L.polygon(rings, { ...options, ...style })];
}

function createLabel(latLng, text, className) {
  const icon = L.divIcon({ className: `area-label ${className}`, iconSize: [0, 0], html: h("b", {}, text) });
  return L.marker(latLng, { icon, interactive: false, keyboard: false, zIndexOffset: -1000 });
}

export class SegmentLayer {
  #segments = L.layerGroup().addTo(map);
  #gaps = L.layerGroup().addTo(map);
  #plan;
  #gapsJson;
  #result;

  render() {
    if (this.#plan !== coverage.plan) this.#renderSegments((this.#plan = coverage.plan).segments);
    if (this.#result !== coverage.result) this.#renderGaps((this.#result = coverage.result)?.gaps ?? []);
  }

  remove() {
    this.#segments.remove();
    this.#gaps.remove();
  }

  // Returns `bounds`, which may be null, with the segments that are near it.
  extendBounds(bounds) {
    return coverage.plan.segments.reduce((union, segment) => {
      const segmentBounds = L.latLngBounds(getSegmentRings(segment).flat());
      if (!union) return segmentBounds;
      const isNear = segmentBounds.getCenter().distanceTo(union.getCenter()) < MAX_FIT_DISTANCE_M;
      return isNear ? segmentBounds.extend(union) : union;
    }, bounds);
  }

  #renderSegments(segments) {
    this.#segments.clearLayers();
    segments.forEach((segment, index) => {
      const [lon, lat] = segment.label_position;
      const layers = createOutline(getSegmentRings(segment), { color: "#000", weight: 2 });
      if (index < MAX_LABEL_COUNT) layers.push(createLabel(toLatLng(lat, lon), segment.name, "segment-label"));
      layers.forEach((layer) => this.#segments.addLayer(layer));
    });
    this.#gapsJson = this.#result = undefined; // Gaps are drawn after the segments, to lie above them.
  }

  #renderGaps(gaps) {
    const gapsJson = JSON.stringify(gaps);
    if (gapsJson === this.#gapsJson) return;
    this.#gapsJson = gapsJson;
    this.#gaps.clearLayers();
    for (const gap of gaps) {
      const outline = createOutline(getGapRings(gap), { color: "#c43e00", weight: 3, dashArray: "7 6", lineCap: "butt" });
      const label = createLabel(toLatLng(gap.lat_deg, gap.lon_deg), gap.number, "gap-label");
      [...outline, label].forEach((layer) => this.#gaps.addLayer(layer));
    }
  }
}
