// Entry point: re-renders every component on each update, and maps keyboard shortcuts to buttons.

import { renderAlarm } from "./alarm.js";
import { answerAlert, openNextAlert, renderAlerts } from "./alerts.js";
import { getUpdateAge_s, pollUpdates, store } from "./api.js";
import { renderArchiveNotice } from "./archive.js";
import { getCoordinateFormat, setCoordinateFormat } from "./coordinates.js";
import { coverage, pollCoverage } from "./coverage_store.js";
import { $, renderChildren } from "./dom.js";
import { renderDrones } from "./drones.js";
import { renderMap } from "./map/map.js";
import { mapViewport } from "./map/view.js";
import { renderMetrics, selectFlight } from "./metrics.js";
import { renderSegments } from "./segments.js";
import { editor, renderSpotChecks, selectClass } from "./spot_checks.js";
import { renderStatus, setRenderError } from "./status.js";

const ZOOM_STEP = 1.6;
const PAN_STEP_PX = 120;

let hasSelectedPane = false;

function renderCoordinateFormat() {
  if (document.activeElement !== $("coordinate-format")) $("coordinate-format").value = getCoordinateFormat();
}

const COMPONENT_RENDERERS = [
  selectDefaultPane,
  renderDrones,
  renderAlerts,
  renderAlarm,
  renderSpotChecks,
  renderSegments,
  renderMap,
  renderMetrics,
  renderCoordinateFormat,
  renderArchiveNotice,
];

// An exception in one component must not stop the others from rendering, and must be visible to the user.
function renderPage() {
  let renderError = "";
  for (const renderComponent of COMPONENT_RENDERERS) {
    try {
      renderComponent();
    } catch (error) {
      renderError = `Part of this page is out of date: reload it. (${error})`;
      console.error(error);
    }
  }
  setRenderError(renderError);
  renderStatus();
}

const renderName = () => renderChildren($("name-open"), localStorage.name || "Your name");

// The segment table is shown with the map.
function selectPane(name) {
  $("map").hidden = name === "checks";
  for (const pane of ["segments", "checks"]) $(pane).hidden = pane !== name;
  for (const pane of ["map", "segments", "checks"]) $(`show-${pane}`).setAttribute("aria-pressed", pane === name);
}

// Until the user selects a pane, the table of a search with segments is shown whenever no drone is in the air.
function selectDefaultPane() {
  if (hasSelectedPane) return;
  const isFlying = store.drones.some(({ state }) => state === "flying");
  selectPane(coverage.plan.segments.length && !isFlying ? "segments" : "map");
}

function showPane(name) {
  hasSelectedPane = true;
  selectPane(name);
  $("workspace").scrollIntoView({ block: "nearest" });
  renderPage();
}

const getActiveViewport = () => ($("map").hidden ? editor.view : mapViewport);
const clickVisibleButton = (...ids) =>
  ids
    .map($)
    .find((button) => button.offsetParent)
    ?.click();

const REPEATABLE_SHORTCUTS = {
  "+": () => clickVisibleButton("zoom-in"),
  "=": () => clickVisibleButton("zoom-in"),
  "-": () => clickVisibleButton("zoom-out"),
  arrowleft: () => getActiveViewport().pan([PAN_STEP_PX, 0]),
  arrowright: () => getActiveViewport().pan([-PAN_STEP_PX, 0]),
  arrowup: () => getActiveViewport().pan([0, PAN_STEP_PX]),
  arrowdown: () => getActiveViewport().pan([0, -PAN_STEP_PX]),
};
const SHORTCUTS = {
  ...REPEATABLE_SHORTCUTS,
  ...Object.fromEntries([..."123456789"].map((digit, index) => [digit, () => selectClass(index)])),
  c: () => answerAlert("confirmed", { isShortcut: true }),
  x: () => answerAlert("rejected", { isShortcut: true }),
  u: () => answerAlert("unsure", { isShortcut: true }),
  a: openNextAlert,
  n: () => clickVisibleButton("nothing"),
  t: () => clickVisibleButton("cant-tell"),
  z: () => clickVisibleButton($("checks").hidden ? "alert-undo" : "undo"),
  0: () => clickVisibleButton("zoom-fit"),
  enter: () => clickVisibleButton("submit", "next"),
  delete: () => clickVisibleButton("delete"),
  backspace: () => clickVisibleButton("delete"),
};

addEventListener("keydown", (event) => {
  // On a non-Latin layout, such as Thai or Russian, use the physical key code instead of the character.
  const character = event.key.toLowerCase();
  const key = /^[ -~]+$/.test(character) ? character : event.code.replace(/^(Key|Digit)/, "").toLowerCase();
  const isBrowserShortcut = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  const isHandledByControl =
    event.target.matches("input, select") || (key === "enter" && event.target.matches("button, a"));
  if (!SHORTCUTS[key] || isBrowserShortcut || isHandledByControl || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  if (!event.repeat || REPEATABLE_SHORTCUTS[key]) SHORTCUTS[key]();
});
// A control that keeps the focus after a click would consume the next shortcut.
addEventListener("click", ({ detail, target }) => detail && target.closest("button")?.blur());
addEventListener("change", ({ target }) => target.blur());
for (const dialog of document.querySelectorAll("dialog"))
  dialog.addEventListener("close", () => document.activeElement.blur());

$("show-map").onclick = () => showPane("map");
$("show-segments").onclick = () => showPane("segments");
$("segments").onclick = () => (hasSelectedPane = true);
$("show-checks").onclick = () => showPane("checks");
$("zoom-in").onclick = () => getActiveViewport().zoom(ZOOM_STEP);
$("zoom-out").onclick = () => getActiveViewport().zoom(1 / ZOOM_STEP);
$("zoom-fit").onclick = () => getActiveViewport().fit();
$("coordinate-format").onchange = ({ target }) => {
  setCoordinateFormat(target.value);
  renderPage();
};
$("help-open").onclick = () => $("help").showModal();
$("drones").onclick = ({ target }) => selectFlight(+target.closest(".drone")?.dataset.flight);
$("name").value = localStorage.name ?? "";
$("name").oninput = ({ target }) => {
  localStorage.name = target.value.trim();
  renderName();
};
// The field is in a modal dialog, so it cannot keep the focus and consume a shortcut.
$("name-open").onclick = () => $("name-dialog").showModal();

renderName();
pollUpdates(renderPage);
pollCoverage(renderPage);
setInterval(() => getUpdateAge_s() > 1 && renderPage(), 500); // Displayed ages must advance even without updates.
