// Which alert is displayed, and whether the user has seen it. An alert is answered only after its image has been on
// screen for MIN_VIEW_MS, which is longer than any double click.

import { hasConflict } from "./alert_nodes.js";
import { store } from "./api.js";
import { $ } from "./dom.js";

const MIN_VIEW_MS = 1000;
// For this long after another user's answer, the alert stays displayed and an answer counts as concurrent.
const REMOTE_REVIEW_HOLD_MS = 3000;

let selection = { id: null };

export const getSelection = () => selection; // Each selection is a new object, even of the same alert.
export const getSelectedAlert = () => store.alerts.get(selection.id);
export const listUnreviewedAlerts = () => [...store.alerts.values()].filter((alert) => !alert.answer);

// Alerts that the crew marked sort first, then by descending score, then newest first.
export const compareUrgency = (a, b) => b.by_crew - a.by_crew || b.score - a.score || b.utc_s - a.utc_s;

// A pinned alert stays displayed after it is answered, until the user selects another.
export function selectAlert(id, isPinned) {
  selection = { id, isPinned, visibleSinceMs: null, hasShownImage: false, unreviewed: null };
}

// Cycles through the unreviewed alerts, so that a difficult one can be skipped.
export function selectNextAlert() {
  const alerts = listUnreviewedAlerts().sort(compareUrgency);
  const next = alerts[(alerts.indexOf(getSelectedAlert()) + 1) % alerts.length];
  if (next) selectAlert(next.id, false);
}

// Returns the selected alert as it was before another user's answer, if that answer has only just arrived.
export function getConcurrentAlert() {
  const { alert, atMs } = selection.unreviewed ?? {};
  return getSelectedAlert()?.answer && performance.now() - atMs <= REMOTE_REVIEW_HOLD_MS ? alert : undefined;
}

export function updateSelection() {
  const alert = getSelectedAlert();
  if (alert && !alert.answer) selection.unreviewed = { alert, atMs: performance.now() };
  else if (!alert || !(selection.isPinned || hasConflict(alert) || getConcurrentAlert())) selectNextAlert();
}

// The hit test also fails if the sticky bar or a dialog covers the image.
export function isAlertVisible() {
  const crop = $("alert").querySelector(".crop");
  if (!crop || document.hidden) return false;
  const { left, top, width, height } = crop.getBoundingClientRect();
  const isUncovered = (fraction) => crop.contains(document.elementFromPoint(left + width / 2, top + fraction * height));
  return isUncovered(0.2) && isUncovered(0.8);
}

// Call after the selected alert is rendered. The arrival of its image restarts the timer.
export function updateVisibility() {
  const crop = $("alert").querySelector(".crop");
  if (!isAlertVisible()) {
    selection.visibleSinceMs = null;
  } else if (!selection.hasShownImage && (crop.matches("svg") || crop.naturalWidth > 0)) {
    Object.assign(selection, { hasShownImage: true, visibleSinceMs: performance.now() });
  } else {
    selection.visibleSinceMs ??= performance.now();
  }
}

export const hasShownImage = () => selection.hasShownImage;
export const isAlertSeen = () => performance.now() - (selection.visibleSinceMs ?? Infinity) >= MIN_VIEW_MS;

export const scrollToAlert = () => isAlertVisible() || $("alerts").scrollIntoView({ block: "start" });

// A sleeping tablet renders nothing, so it must not count as viewing time.
document.addEventListener("visibilitychange", () => (selection.visibleSinceMs = null));
