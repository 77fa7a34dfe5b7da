// Sends the user's answers to alerts. An answer is retried until the station has it, also after a reload. This is
// safe because it names the version of the alert that the user saw: the station ignores a repeat, and does not let an
// outdated answer replace a more cautious one.

import { formatAnswer, hasConflict } from "./alert_nodes.js";
import { RejectedRequestError, postJson, store, storeAlert } from "./api.js";
import { $, renderChildren } from "./dom.js";
import {
  getConcurrentAlert,
  getSelectedAlert,
  hasShownImage,
  isAlertSeen,
  listUnreviewedAlerts,
  scrollToAlert,
  selectAlert,
  updateVisibility,
} from "./selection.js";

const RETRY_INTERVAL_MS = 1000;
const DIALOG_DELAY_MS = 1000; // The second click of a double click must not accept the dialog that the first opened.
const HINT_DISPLAY_MS = 4000;
const ACTION_LABELS = { confirmed: "Confirm", rejected: "Reject", unsure: "Mark unsure" };

let pendingReview = JSON.parse(sessionStorage.pendingReview ?? "null");
let isSending = false;
let failedAtMs = -Infinity;
let undoableReview = null;
let hint = { text: "", atMs: -Infinity };

export const hasPendingReview = () => pendingReview !== null;
export const getUndoName = () => undoableReview && store.alerts.get(undoableReview.id)?.radio_name;

// Returns the text for the line under the answer buttons, if any.
export function getReviewMessage() {
  if (pendingReview && Number.isFinite(failedAtMs))
    return `Your answer to ${pendingReview.radioName} is not sent yet. Keep this page open, and use the radio.`;
  return performance.now() - hint.atMs < HINT_DISPLAY_MS && hint.text;
}

function showHint(text) {
  hint = { text, atMs: performance.now() };
}

function setPendingReview(review) {
  [pendingReview, failedAtMs] = [review, -Infinity];
  sessionStorage.pendingReview = JSON.stringify(review);
}

// Returns why `decision` needs the user's explicit consent, or a falsy value if it does not.
function getConsentReason(alert, decision) {
  if (alert.answer === "confirmed" && decision !== "confirmed") {
    const confirmation = formatAnswer({ by: alert.answered_by, answer: "confirmed" });
    return `${confirmation}. Searchers may be on their way: if you change it, tell the search leader.`;
  }
  if (decision !== "rejected" || alert.answer === "rejected") return null;
  if (alert.is_marked) return "Someone marked it in a spot check.";
  return !hasShownImage() && "Its picture has not come yet, so you have not seen it.";
}

function requestConsent(alert, actionLabel, reason) {
  const dialog = $("change");
  renderChildren($("change-title"), `Change ${alert.radio_name}?`);
  renderChildren($("change-reason"), reason);
  renderChildren($("change-accept"), actionLabel);
  $("change-accept").disabled = true;
  const timer = setTimeout(() => ($("change-accept").disabled = false), DIALOG_DELAY_MS);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      clearTimeout(timer);
      resolve(dialog.returnValue === "accept");
    };
  });
}

function queueReview(alert, decision, { version = alert.review.version, isUndo = false } = {}) {
  setPendingReview({
    id: alert.id,
    radioName: alert.radio_name,
    flightId: store.flights.get(alert.flight)?.flight_id,
    previousDecision: alert.answer,
    isUndo,
    request: {
      flight: alert.flight,
      number: alert.number,
      answer: decision,
      displayed: { version, position: alert.place, is_marked: alert.is_marked },
    },
  });
  hint.text = "";
  return sendPendingReview();
}

export async function sendPendingReview() {
  if (!pendingReview || isSending || !store.run || performance.now() - failedAtMs < RETRY_INTERVAL_MS) return;
  const { request, flightId } = pendingReview;
  // A station that was restarted with another directory uses the same keys for other flights.
  if (store.flights.get(request.flight)?.flight_id !== flightId) {
    showHint(`Your answer to ${pendingReview.radioName} was not sent: the station no longer has that flight.`);
    return setPendingReview(null);
  }
  isSending = true;
  try {
    completeReview(pendingReview, storeAlert(await postJson("review", request)));
    setPendingReview(null);
  } catch (error) {
    if (error instanceof RejectedRequestError) setPendingReview(null);
    else failedAtMs = performance.now();
  } finally {
    isSending = false;
  }
}

// A confirmed alert stays displayed, because the user now reads its position out. So does one with a conflict.
function completeReview({ id, request, previousDecision, isUndo }, alert) {
  const isChanged = !isUndo && alert.answer === request.answer && alert.answer !== previousDecision;
  undoableReview = isChanged ? { id: alert.id, previousDecision, version: alert.review.version } : null;
  if (isUndo || hasConflict(alert) || getSelectedAlert()?.id === id)
    selectAlert(alert.id, isUndo || hasConflict(alert) || alert.answer === "confirmed");
}

export async function reviewAlert(decision, { isShortcut = false } = {}) {
  const alert = getConcurrentAlert() ?? getSelectedAlert();
  if (!alert || pendingReview) return;
  updateVisibility();
  if (!isAlertSeen()) {
    scrollToAlert();
    return showHint(`Not answered. Look at ${alert.radio_name} first.`);
  }
  // A key does not show what it applies to, and the user may mean the alert that has just sounded.
  if (isShortcut && alert.answer && (alert.answer === decision || listUnreviewedAlerts().length))
    return showHint(`${alert.radio_name} is already answered. Choose Next alert.`);
  const reason = getConsentReason(alert, decision);
  if (!reason || (await requestConsent(alert, `${ACTION_LABELS[decision]} anyway`, reason)))
    await queueReview(alert, decision);
}

export async function undoReview() {
  const { id, previousDecision, version } = undoableReview ?? {};
  const alert = store.alerts.get(id);
  if (!alert || pendingReview) return;
  const reason = alert.answer === "confirmed" && getConsentReason(alert, previousDecision);
  if (reason && !(await requestConsent(alert, "Undo anyway", reason))) return;
  await queueReview(alert, previousDecision, { version, isUndo: true });
  scrollToAlert();
}
