// The DOM nodes and texts that describe one alert.

import { store } from "./api.js";
import { formatPosition } from "./coordinates.js";
import { createSvg, formatPercent, formatTime, h } from "./dom.js";

const ANSWER_VERBS = { confirmed: "confirmed it", unsure: "was unsure", rejected: "rejected it" };
const MARK_NOTES = {
  unsure: "Whoever marked this could not tell. Look closely.",
  withdrawn: "Whoever marked this has withdrawn the mark. Look at it, then answer.",
};

export const getAlertState = (alert) => alert.answer ?? "new";
export const hasConflict = (alert) => alert.review.objections.length > 0;
export const needsRecheck = (alert) => hasConflict(alert) || alert.review.position_change !== null;
export const compareReviews = (a, b) =>
  needsRecheck(b) - needsRecheck(a) || b.review.utc_s - a.review.utc_s || b.revision - a.revision;

const formatAuthor = (name) => (!name || name === "crew" ? "Someone" : name);
export const formatAnswer = ({ by, answer }) => `${formatAuthor(by)} ${ANSWER_VERBS[answer]}`;
const formatMark = (alert) => (alert.is_marked ? "Crew's mark" : "Withdrawn mark");
const formatSource = (alert) => (alert.by_crew ? formatMark(alert) : `Score ${formatPercent(alert.score)}`);
const createBadge = (alert) => h("span", { class: `state ${getAlertState(alert)}` }, getAlertState(alert));
const createSimulatedChip = (alert) =>
  store.flights.get(alert.flight)?.about?.simulated && h("span", { class: "chip note" }, "Simulated");

function createCrop({ picture, within }, placeholderText) {
  if (picture) return h("img", { class: "crop", loading: "lazy", src: picture, alt: "" });
  if (!within?.picture) return h("small", { class: "crop" }, placeholderText);
  const [x1, y1, x2, y2] = within.xyxy;
  const cropSize = Math.max(72, 2.5 * (x2 - x1), 2.5 * (y2 - y1));
  const viewBox = [(x1 + x2 - cropSize) / 2, (y1 + y2 - cropSize) / 2, cropSize, cropSize].join(" ");
  return createSvg(
    "svg",
    { class: "crop", viewBox },
    createSvg("image", { href: within.picture, width: within.size[0], height: within.size[1] }),
    createSvg("rect", {
      x: x1 - 2,
      y: y1 - 2,
      width: x2 - x1 + 4,
      height: y2 - y1 + 4,
      fill: "none",
      stroke: "#ffd200",
      "stroke-width": cropSize / 160,
    }),
  );
}

function createPosition({ place, position_texts }) {
  if (!place) return h("span", { class: "position" }, h("b", {}, "No position"));
  const accuracy = place.radius_m === null ? "(drone)" : `±\u00a0${Math.ceil(place.radius_m)}\u00a0m`;
  return h("span", { class: "position" }, h("b", {}, formatPosition(position_texts)), ` ${accuracy}`);
}

export function createDetail(alert) {
  return h(
    "figure",
    {},
    createCrop(alert, "The picture has not come yet"),
    h(
      "figcaption",
      {},
      h("h3", {}, alert.radio_name),
      h("p", {}, createBadge(alert)),
      alert.answered_by && h("p", {}, h("small", {}, `by ${alert.answered_by}`)),
      [alert.name, formatSource(alert)].map((line) => h("p", {}, line)),
      !alert.origin && h("p", {}, formatTime(alert.utc_s)),
      h("p", {}, createSimulatedChip(alert) || alert.drone),
    ),
    createPosition(alert),
    alert.origin && h("small", { class: "origin" }, alert.origin),
  );
}

function formatConflict(alert) {
  const answers = [{ by: alert.answered_by, answer: alert.answer }, ...alert.review.objections].map(formatAnswer);
  return `Answers differ. ${answers.join(". ")}. It stays ${alert.answer}: look at it together.`;
}

function formatPositionChange({ previous, previous_texts, distance_m }) {
  const change = previous ? `moved ${Math.round(distance_m)} m from ${formatPosition(previous_texts)}` : "now arrived";
  return `The position has ${change}. Read the new one out.`;
}

function formatPositionCaveat({ place, no_place }) {
  if (!place) return `No position: ${no_place || "the drone gave none"}. Ask the pilot where the drone was.`;
  return place.radius_m === null && `Say that this is the drone's own position: ${place.aircraft_because}.`;
}

// Every note says what to do. The button of a recheck repeats the answer, which dismisses the note for all users.
export function createNotes(alert) {
  const { position_change, is_marked_after_rejection } = alert.review;
  const recheckTexts = [
    hasConflict(alert) && formatConflict(alert),
    position_change && formatPositionChange(position_change),
  ].filter(Boolean);
  const buttonText = hasConflict(alert) ? `Keep it ${alert.answer}` : "I have read it out";
  const warnings = [
    is_marked_after_rejection && "This was rejected, but someone has since marked it in a spot check. Look again.",
    MARK_NOTES[alert.mark_state],
    formatPositionCaveat(alert),
  ].filter(Boolean);
  return [
    recheckTexts.length > 0 &&
      h(
        "div",
        { class: "recheck" },
        recheckTexts.map((text) => h("p", {}, text)),
        h("button", { "data-answer": alert.answer }, buttonText),
      ),
    ...warnings.map((text) => h("p", { class: "warning" }, text)),
  ];
}

export function createRow(alert, isSelected) {
  const flags = [hasConflict(alert) && "answers differ", alert.review.position_change && "moved"].filter(Boolean);
  const isConfirmed = alert.answer === "confirmed";
  const details = [alert.name, !isConfirmed && formatSource(alert), alert.origin ?? formatTime(alert.utc_s), alert.drone];
  return h(
    "button",
    { class: "row", "data-id": alert.id, "aria-current": isSelected },
    createCrop(alert, ""),
    h(
      "span",
      {},
      h(
        "span",
        { class: "head" },
        alert.radio_name,
        flags.map((text) => h("span", { class: "state flag" }, text)),
        isConfirmed ? createSimulatedChip(alert) : createBadge(alert),
      ),
      isConfirmed && createPosition(alert),
      h("small", {}, details.filter(Boolean).join(" · ")),
    ),
  );
}
