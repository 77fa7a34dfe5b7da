// The alerts panel: the selected alert with its buttons, the confirmed finds, and all other alerts.

import { compareReviews, createDetail, createNotes, createRow, getAlertState } from "./alert_nodes.js";
import { store } from "./api.js";
import { getCoordinateFormat } from "./coordinates.js";
import { $, h, renderChildren, reorderChildren } from "./dom.js";
import {
  getReviewMessage,
  getUndoName,
  hasPendingReview,
  reviewAlert,
  sendPendingReview,
  undoReview,
} from "./reviews.js";
import {
  compareUrgency,
  getSelectedAlert,
  isAlertSeen,
  isAlertVisible,
  listUnreviewedAlerts,
  scrollToAlert,
  selectAlert,
  selectNextAlert,
  updateSelection,
  updateVisibility,
} from "./selection.js";

const PAGE_SIZE = 100;

const rowCache = new WeakMap(); // By alert object. An update replaces the object, which invalidates its entry.
// Confirmed and unsure alerts are never truncated: their positions must remain accessible.
const maxRowsByState = { new: PAGE_SIZE, confirmed: Infinity, unsure: Infinity, rejected: PAGE_SIZE };

let renderedKey = "";
let coordinateFormat = "";

export function openAlert(id) {
  selectAlert(id, true);
  renderAlerts();
  scrollToAlert();
}

export function openNextAlert() {
  selectNextAlert();
  renderAlerts();
  scrollToAlert();
}

export async function answerAlert(decision, options) {
  await reviewAlert(decision, options);
  renderAlerts();
}

function getRow(alert) {
  const isSelected = alert === getSelectedAlert();
  const key = `${isSelected}/${coordinateFormat}`;
  if (rowCache.get(alert)?.key !== key) rowCache.set(alert, { key, node: createRow(alert, isSelected) });
  return rowCache.get(alert).node;
}

function createRows(state, alerts) {
  const matchingAlerts = alerts.filter((alert) => getAlertState(alert) === state);
  matchingAlerts.sort(state === "new" ? compareUrgency : compareReviews);
  const hiddenCount = matchingAlerts.length - maxRowsByState[state];
  const moreButtons =
    hiddenCount > 0 ? [h("button", { class: "row", "data-more": state }, `Show more: ${hiddenCount} ${state}`)] : [];
  return [...matchingAlerts.slice(0, maxRowsByState[state]).map(getRow), ...moreButtons];
}

function renderLists(alerts) {
  const confirmedRows = createRows("confirmed", alerts);
  const previousFirstId = $("confirmed-list").firstChild?.dataset.id;
  reorderChildren($("confirmed-list"), confirmedRows);
  if (confirmedRows[0]?.dataset.id !== previousFirstId) $("confirmed-list").scrollTop = 0;
  $("confirmed").hidden = !confirmedRows.length;
  renderChildren($("confirmed-count"), confirmedRows.length);
  reorderChildren(
    $("alert-list"),
    ["new", "unsure", "rejected"].flatMap((state) => createRows(state, alerts)),
  );
  renderChildren($("alert-count"), alerts.length > 0 && `${listUnreviewedAlerts().length} new of ${alerts.length}`);
}

function renderSelectedAlert() {
  const alert = getSelectedAlert();
  const placeholder = h("p", { class: "empty" }, "None so far. That does not mean that nobody is there.");
  renderChildren($("alert"), alert ? createDetail(alert) : placeholder);
  renderChildren($("alert-notes"), alert ? createNotes(alert) : []);
  $("alert-next").disabled = listUnreviewedAlerts().every((other) => other === alert);
}

// While the alert is off screen its buttons stay enabled, because a click then scrolls it into view.
function renderControls() {
  const isDisabled = !getSelectedAlert() || hasPendingReview() || (isAlertVisible() && !isAlertSeen());
  for (const button of $("alerts").querySelectorAll("[data-answer]")) button.ariaDisabled = isDisabled;
  $("alert-undo").disabled = !getUndoName() || hasPendingReview();
  renderChildren($("alert-undo"), `Undo ${getUndoName() ?? ""}`);
  renderChildren($("alert-message"), getReviewMessage());
}

export function renderAlerts() {
  sendPendingReview();
  updateSelection();
  if (!getSelectedAlert() && store.alerts.size) {
    const alerts = [...store.alerts.values()].sort(compareReviews);
    selectAlert((alerts.find((alert) => alert.answer === "confirmed") ?? alerts[0]).id, false);
  }
  coordinateFormat = getCoordinateFormat();
  const rowLimits = Object.values(maxRowsByState);
  const renderKey = [store.run, store.alertRevision, getSelectedAlert()?.id, rowLimits, coordinateFormat].join();
  if (renderKey !== renderedKey) {
    renderSelectedAlert();
    renderLists([...store.alerts.values()]);
    renderedKey = renderKey;
  }
  updateVisibility();
  renderControls();
}

$("alerts").addEventListener("click", ({ target }) => {
  const { id, more, answer } = target.closest("button")?.dataset ?? {};
  if (id) openAlert(id);
  if (answer) answerAlert(answer);
  if (more) {
    maxRowsByState[more] += PAGE_SIZE;
    renderAlerts();
  }
});
$("alert-next").onclick = openNextAlert;
$("alert-undo").onclick = () => undoReview().then(renderAlerts);
