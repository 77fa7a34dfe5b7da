// Each drone's tracks and its last position. Colour, dash pattern, symbol and name all identify the drone.

import { getUpdateAge_s, store } from "../api.js";
import { formatPosition } from "../coordinates.js";
import { $, createSvg, formatDuration, h, renderChildren } from "../dom.js";
import { getLinkState, listDroneStatuses } from "../drones.js";
import { map, toLatLng } from "./view.js";

// Dark, for contrast in sunlight. The lengths have no common factor, so 210 drones differ in their combination.
const COLOURS = ["#0b4fb3", "#a8005f", "#111111", "#8a4b00", "#006d6d", "#5b2fa8", "#4d6100"];
const DASH_ARRAYS = [null, "10 6", "2 5", "14 5 2 5", "5 5", "20 5"];
const SYMBOLS = ["M0-11L11 9H-11Z", "M-9-9H9V9H-9Z", "M0-12L12 0L0 12L-12 0Z", "M0 11L11-9H-11Z", "M0-11L11-3L7 10H-7L-11-3Z"];
const MAX_SPEED_M_S = 150;
const MIN_JUMP_M = 100;
const FAULT_Z_INDEX_OFFSET = 5000;

// Returns each drone's style by name, in the order of first flights, which is the same on every page.
function assignStyles() {
  const flights = [...store.flights.values()].sort((a, b) => a.key - b.key);
  return new Map(
    [...new Set(flights.map(({ drone }) => drone))].map((name, index) => {
      const [color, dashArray, symbol] = [COLOURS, DASH_ARRAYS, SYMBOLS].map((values) => values[index % values.length]);
      return [name, { color, dashArray, symbol }];
    }),
  );
}

// Points arrive in any order, so the page finds the breaks itself. A GPS glitch is a break too.
function splitTrack(points) {
  points.sort((a, b) => a.leg - b.leg || a.t_s - b.t_s);
  const lines = [];
  points.forEach(({ t_s, leg, latLng }, index) => {
    const previous = points[index - 1];
    const isContinuous =
      previous?.leg === leg &&
      t_s - previous.t_s <= store.max_track_gap_s &&
      latLng.distanceTo(previous.latLng) <= MIN_JUMP_M + MAX_SPEED_M_S * (t_s - previous.t_s);
    if (isContinuous) lines.at(-1).push(latLng);
    else lines.push([latLng]);
  });
  return lines;
}

const createSymbol = ({ color, symbol }) =>
  createSvg("svg", { class: "symbol", viewBox: "-14 -14 28 28", color }, createSvg("path", { d: symbol }));

function createLegendEntry([name, style]) {
  const line = { d: "M0 4H44", stroke: style.color, "stroke-width": 3, "stroke-dasharray": style.dashArray ?? "none" };
  const sample = createSvg("svg", { width: 44, height: 8 }, createSvg("path", line));
  return h("span", {}, sample, createSymbol(style), name);
}

// Only a drone that is flying and in contact has a solid symbol. A lost one shows where it was last heard.
function createMarkerContent({ drone, flight, severity, title }, style) {
  const isLost = severity === "stale";
  const isFlying = drone.state === "flying" && !flight?.ended && getLinkState(drone) === "live";
  const state = isLost ? "lost" : isFlying ? "flying" : "landed";
  const ageText = drone.age_s === null ? "" : ` for ${formatDuration(drone.age_s + getUpdateAge_s())}`;
  const stateText = { lost: title + ageText, landed: flight?.ended ? "LANDED" : title }[state];
  const suffix = stateText ?? (severity === "broken" ? title : "");
  return h(
    "div",
    { class: `aircraft ${state}` },
    createSymbol(style),
    h("b", {}, suffix ? `${drone.name}: ${suffix}` : drone.name, isLost && h("span", {}, formatPosition(drone.position.texts))),
  );
}

export class AircraftLayer {
  #renderer = L.canvas({ pane: "tracks" });
  #group = L.layerGroup([this.#renderer]).addTo(map);
  #tracks = new Map(); // By flight key.
  #markers = new Map(); // By drone name.

  addTrackPoint({ flightKey, t_s, leg, latLng }) {
    if (!this.#tracks.has(flightKey)) {
      const options = { renderer: this.#renderer, interactive: false, lineCap: "butt", weight: 2 };
      this.#tracks.set(flightKey, { points: [], line: L.polyline([], options).addTo(this.#group) });
    }
    const track = this.#tracks.get(flightKey);
    track.points.push({ t_s, leg, latLng });
    track.isDirty = true;
  }

  render() {
    const styles = assignStyles();
    for (const [flightKey, track] of this.#tracks) {
      const { color, dashArray } = styles.get(store.flights.get(flightKey).drone);
      const { options } = track.line;
      if (options.color !== color || options.dashArray !== dashArray) track.line.setStyle({ color, dashArray });
      if (track.isDirty) track.line.setLatLngs(splitTrack(track.points));
      track.isDirty = false;
    }
    this.#renderMarkers(styles);
    renderChildren($("drone-legend"), [...styles].map(createLegendEntry));
  }

  remove() {
    this.#group.remove();
  }

  #renderMarkers(styles) {
    const statuses = new Map(listDroneStatuses().map((status) => [status.drone.name, status]));
    for (const [name, marker] of this.#markers) if (!statuses.get(name)?.drone.position) this.#group.removeLayer(marker);
    for (const [name, status] of statuses) {
      if (!status.drone.position) continue;
      const latLng = toLatLng(status.drone.position.lat_deg, status.drone.position.lon_deg);
      if (!this.#markers.has(name)) {
        const icon = L.divIcon({ className: "", iconSize: [0, 0] });
        this.#markers.set(name, L.marker(latLng, { icon, interactive: false, keyboard: false }));
      }
      const marker = this.#markers.get(name).setLatLng(latLng).addTo(this.#group);
      const element = marker.setZIndexOffset(status.isFaulty ? FAULT_Z_INDEX_OFFSET : 0).getElement();
      renderChildren(element, createMarkerContent(status, styles.get(name)));
      // A label that is shifted in proportion to its position is never clipped by the sides of the map.
      const widthFraction = map.latLngToContainerPoint(latLng).x / map.getSize().x;
      element.style.setProperty("--label-shift", `${-100 * Math.max(0, Math.min(1, widthFraction))}%`);
    }
  }
}
