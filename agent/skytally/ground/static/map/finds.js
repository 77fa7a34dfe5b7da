// The alerts that have a position. All are dots on a canvas; the most important ones in view also get a pin,
// which shows the state as a symbol and the radio name.

import { getAlertState } from "../alert_nodes.js";
import { openAlert } from "../alerts.js";
import { store } from "../api.js";
import { getThemeColour, h } from "../dom.js";
import { compareUrgency, getSelectedAlert } from "../selection.js";
import { isDrawing } from "./drawing.js";
import { PositionGrid } from "./extent.js";
import { map, toLatLng } from "./view.js";

const MAX_PINS = 40;
const MAX_CLICK_DISTANCE_PX = 22;
const LABEL_SIZE_PX = [90, 18];
// In descending priority.
const STATE_SYMBOLS = { confirmed: "✓", unsure: "?", new: "!", rejected: "" };
const STATES = Object.keys(STATE_SYMBOLS);

export const getAlertLatLng = ({ place }) => toLatLng(place.lat_deg, place.lon_deg);

function createPin({ alert, latLng }, isSelected, hasLabel) {
  const state = getAlertState(alert);
  const html = h(
    "div",
    { class: `pin${isSelected ? " selected" : ""}`, "data-id": alert.id },
    h("i", { class: state }, STATE_SYMBOLS[state] || "×"),
    hasLabel && h("b", {}, alert.radio_name),
  );
  const icon = L.divIcon({ html, className: "", iconSize: [0, 0] });
  const zIndexOffset = isSelected ? 9000 : (hasLabel ? 1000 : 0) - 2000 * STATES.indexOf(state);
  return L.marker(latLng, { icon, zIndexOffset, interactive: false, keyboard: false });
}

export class FindLayer {
  positions = new PositionGrid();
  #renderer = L.canvas({ pane: "finds" });
  #pins = L.layerGroup();
  #group = L.layerGroup([this.#renderer, this.#pins]).addTo(map);
  #entries = new Map(); // By alert ID.
  #alertRevision = null;
  #pinKey = "";
  #colours = Object.fromEntries(STATES.map((state) => [state, getThemeColour(state)]));
  #handlers = { moveend: () => this.#renderPins(), click: (event) => isDrawing() || this.#openNearestAlert(event) };

  constructor() {
    map.on(this.#handlers);
  }

  render() {
    if (this.#alertRevision !== store.alertRevision) this.#renderDots();
    this.#alertRevision = store.alertRevision;
    const pinKey = `${store.alertRevision}/${getSelectedAlert()?.id}`;
    if (pinKey !== this.#pinKey) this.#renderPins();
    this.#pinKey = pinKey;
  }

  remove() {
    map.off(this.#handlers);
    this.#group.remove();
  }

  // An update replaces an alert's object, so only the dots of changed alerts are rebuilt.
  #renderDots() {
    for (const [id, { alert, dot }] of this.#entries) {
      if (store.alerts.get(id) === alert) continue;
      this.#group.removeLayer(dot);
      this.#entries.delete(id);
    }
    this.positions = new PositionGrid();
    for (const alert of store.alerts.values()) {
      if (!alert.place) continue;
      if (!this.#entries.has(alert.id)) this.#entries.set(alert.id, this.#createEntry(alert));
      this.positions.addPosition(this.#entries.get(alert.id).latLng);
    }
  }

  #createEntry(alert) {
    const [latLng, state] = [getAlertLatLng(alert), getAlertState(alert)];
    const style = state === "rejected" ? { radius: 2.5, stroke: false } : { radius: 4, color: "#000", weight: 1 };
    const options = { renderer: this.#renderer, interactive: false, fillColor: this.#colours[state], fillOpacity: 1 };
    const dot = L.circleMarker(latLng, { ...options, ...style }).addTo(this.#group);
    if (state === "rejected") dot.bringToBack();
    return { alert, latLng, dot };
  }

  // A confirmed find always has a pin. A label that would overprint a more important one is omitted.
  #renderPins() {
    const [selectedAlert, viewBounds] = [getSelectedAlert(), map.getBounds()];
    const getRank = ({ alert }) => (alert === selectedAlert ? -1 : STATES.indexOf(getAlertState(alert)));
    const entries = [...this.#entries.values()]
      .filter(({ alert, latLng }) => alert === selectedAlert || (alert.answer !== "rejected" && viewBounds.contains(latLng)))
      .sort((a, b) => getRank(a) - getRank(b) || compareUrgency(a.alert, b.alert))
      .filter(({ alert }, index) => index < MAX_PINS || alert.answer === "confirmed");
    this.#pins.clearLayers();
    const labelPoints = [];
    for (const entry of entries) {
      const { x, y } = map.latLngToContainerPoint(entry.latLng);
      const hasLabel = labelPoints.every(
        (other) => Math.abs(other.x - x) > LABEL_SIZE_PX[0] || Math.abs(other.y - y) > LABEL_SIZE_PX[1],
      );
      if (hasLabel) labelPoints.push({ x, y });
      this.#pins.addLayer(createPin(entry, entry.alert === selectedAlert, hasLabel));
    }
    if (selectedAlert?.place?.radius_m) {
      const style = { radius: selectedAlert.place.radius_m, color: "#000", weight: 2, fill: false, interactive: false };
      this.#pins.addLayer(L.circle(getAlertLatLng(selectedAlert), { pane: "finds", ...style }));
    }
  }

  // Leaflet suppresses the click that ends a drag, after which a shortcut would review an unintended alert.
  #openNearestAlert({ containerPoint }) {
    const [nearest] = [...this.#entries.values()]
      .map(({ alert, latLng }) => ({ alert, distance: map.latLngToContainerPoint(latLng).distanceTo(containerPoint) }))
      .filter(({ distance }) => distance < MAX_CLICK_DISTANCE_PX)
      .sort((a, b) => a.distance - b.distance);
    if (nearest) openAlert(nearest.alert.id);
  }
}
