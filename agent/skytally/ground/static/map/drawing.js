// Draws a segment: each click or tap adds a corner, and a corner can be dragged.

import { postJson } from "../api.js";
import { coverage } from "../coverage_store.js";
import { $, renderChildren } from "../dom.js";
import { map, stopAutoFit } from "./view.js";

const CORNER_ICON = L.divIcon({ className: "drawing-corner", iconSize: [32, 32] });
const outline = L.polygon([], { pane: "segments", color: "#0b4fb3", weight: 3, interactive: false });
const corners = [];

export const isDrawing = () => !$("drawing").hidden;

function renderDrawing() {
  outline.setLatLngs(corners.map((corner) => corner.getLatLng()));
  $("drawing-save").disabled = corners.length < 3;
  $("drawing-undo").disabled = !corners.length;
  renderChildren($("drawing-hint"), "Tap each corner in turn. Drag a corner to move it.");
  $("drawing-hint").className = "";
}

function setDrawing(isActive) {
  corners.splice(0).forEach((corner) => corner.remove());
  $("drawing").hidden = !isActive;
  map.doubleClickZoom[isActive ? "disable" : "enable"]();
  map[isActive ? "addLayer" : "removeLayer"](outline);
  renderDrawing();
}

export function startDrawing() {
  const names = new Set(coverage.plan.segments.map(({ name }) => name));
  $("drawing-name").value = [..."ABCDEFGHIJKLMNOPQRSTUVWXYZ"].find((name) => !names.has(name)) ?? "";
  stopAutoFit();
  setDrawing(true);
  $("workspace").scrollIntoView({ block: "nearest" });
}

map.on("click", ({ latlng }) => {
  if (!isDrawing()) return;
  const options = { icon: CORNER_ICON, draggable: true, keyboard: false, zIndexOffset: 10_000 };
  corners.push(L.marker(latlng, options).on("drag", renderDrawing).addTo(map));
  renderDrawing();
});

$("drawing-undo").onclick = () => {
  corners.pop().remove();
  renderDrawing();
};
$("drawing-cancel").onclick = () => setDrawing(false);
$("drawing").onsubmit = async (event) => {
  event.preventDefault();
  const vertices = corners.map((corner) => corner.getLatLng().wrap()).map(({ lat, lng }) => [lng, lat]);
  try {
    await postJson("segments/draw", { segment: $("drawing-name").value, vertices }, { isErrorLocal: true });
    setDrawing(false);
  } catch (error) {
    renderChildren($("drawing-hint"), error.message);
    $("drawing-hint").className = "warning";
  }
};
