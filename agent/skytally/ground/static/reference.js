// The reference pass of the selected flight: its start and end commands, its recall estimates and their evidence.

import { postJson, store } from "./api.js";
import { formatPosition } from "./coordinates.js";
import { $, formatCount, formatPercent, formatTime, h, renderChildren } from "./dom.js";

const MAX_SUBJECT_IMAGES = 24;
const MIN_REGION_TARGETS = 5; // A region with fewer injected targets is not highlighted.
const POSITION_PATTERN = /^([+-]?\d+(?:\.\d+)?)\s*[,\s]\s*([+-]?\d+(?:\.\d+)?)$/;
const CARD_ADVICE = {
  flying: "Reference pass in progress",
  unlabelled: "Label the reference pass",
  withdrawn: "Fly a new reference pass",
};
const BASIS_TEXTS = {
  reference_pass: "The verdict uses the expected figure.",
  spot_checks: "The verdict uses spot checks.",
};
const NO_PASS_TEXT = "Not known. Fly a reference pass over your own people, then label its pictures.";

let displayedFlight = null;
let isSending = false;
let commandError = { flightKey: null, text: "" };

// Returns the action that the flight's reference pass requires of the crew, if any.
export const getReferenceAdvice = (flight) => CARD_ADVICE[flight?.judgement?.reference?.state];

function createEstimateRow(id, label, description, estimate, undefinedText) {
  const { value = null, low, high } = estimate ?? {};
  const output =
    value === null
      ? [undefinedText]
      : [formatPercent(value), h("small", {}, ` (${Math.round(low * 100)}–${formatPercent(high)})`)];
  return h("p", { id, class: "estimate" }, h("span", {}, label, h("small", {}, description)), h("output", {}, output));
}

function createEstimates(reference, estimates = {}) {
  const expectedText = reference.state === "withdrawn" ? "withdrawn" : "not known";
  return [
    ["expected_recall", "Expected here", "if in the open", expectedText],
    ["reference_recall", "Reference pass", "your own people", "not known"],
    ["injected_recall", "Pasted in", "copies of them", "not known"],
  ].map(([key, label, description, text]) => createEstimateRow(key, label, description, estimates[key], text));
}

function createRegionGrid(regions, requiredRecall) {
  const cells = regions.map(([found, total]) => {
    const isLow = total >= MIN_REGION_TARGETS && found / total < requiredRecall;
    return h("span", { class: isLow ? "low" : "" }, total ? `${isLow ? "⚠ " : ""}${found} of ${total}` : "none");
  });
  return [h("p", {}, "Copies found, in each part of the picture:"), h("div", { id: "reference-regions" }, cells)];
}

function createExample(url) {
  return [
    h("p", {}, "A test picture. The outlined copies are pasted in: they are not there."),
    h("a", { href: url, target: "_blank" }, h("img", { id: "injection-example", src: url, alt: "Open the picture" })),
  ];
}

function createSubjectImage({ radio_name, name, picture, position_texts, utc_s }) {
  const position = position_texts ? `, ${formatPosition(position_texts)}` : "";
  const description = `${radio_name}, ${name}, ${formatTime(utc_s)}${position}`;
  return h("img", { loading: "lazy", src: picture, alt: description, title: description });
}

function createSubjects(flight) {
  const subjects = [...store.referenceSubjects.values()].filter((subject) => subject.flight === flight.key);
  if (!subjects.length) return [];
  const images = subjects.filter((subject) => subject.picture).slice(-MAX_SUBJECT_IMAGES);
  return [
    h("p", {}, `${formatCount(subjects.length, "sighting")} of reference subjects, with no alert:`),
    h("div", { id: "reference-subjects" }, images.map(createSubjectImage)),
  ];
}

function createEvidence(flight, reference, className) {
  const { labelled_frames = 0, picked_frames = 0, injected_frames = 0, reused_from, subjects, regions } = reference;
  const progressText =
    `${labelled_frames} of ${formatCount(picked_frames, "picture")} labelled` +
    `${reused_from ? ` in flight ${reused_from}` : ""}, showing ${formatCount(subjects?.[className] ?? 0, "subject")}. ` +
    `Copies pasted into ${formatCount(injected_frames, "search frame")}.`;
  const requiredRecall = flight.about?.validated?.[className]?.required_recall ?? 0;
  return [
    h("p", {}, progressText),
    ...(regions?.[className] ? createRegionGrid(regions[className], requiredRecall) : []),
    ...(flight.injection_example ? createExample(flight.injection_example) : []),
    ...createSubjects(flight),
  ];
}

// `selectedClass` is empty for "all classes", which have no joint estimate: the first class is shown instead.
export function renderReference(flight, selectedClass, isLive) {
  displayedFlight = flight;
  const { reference, basis, classes = {} } = flight.judgement ?? {};
  const className = selectedClass || Object.keys(classes)[0] || "person";
  const createWarning = (text) => text && h("p", { class: "warning" }, text);
  $("reference").hidden = false;
  renderChildren(
    $("reference-summary"),
    h("h3", {}, `Would it find a ${className}?`),
    reference
      ? createEstimates(reference, classes[className])
      : h("p", {}, basis ? "See Recall below." : flight.ended ? "Not known: no reference pass." : NO_PASS_TEXT),
    reference && basis && h("p", { id: "reference-basis" }, BASIS_TEXTS[basis]),
    [reference?.advice, ...Object.values(reference?.disagreements ?? {})].map(createWarning),
    commandError.flightKey === flight.key && createWarning(commandError.text),
  );
  $("reference-details").hidden = !reference;
  renderChildren($("reference-evidence"), reference && createEvidence(flight, reference, className));

  const actionText = reference?.is_flying ? "End the pass" : `Start a ${reference ? "new" : "reference"} pass`;
  $("reference-controls").hidden = !isLive || flight.ended;
  $("reference-position-open").hidden = Boolean(reference?.is_flying);
  renderChildren($("reference-position-open"), `at ${$("reference-position").value.trim() || "take-off"}…`);
  $("reference-command").disabled = isSending;
  renderChildren($("reference-command"), isSending ? "Asking the drone…" : actionText);
}

// Returns [latitude, longitude], or null for blank `text`. Throws a RangeError if it is not a position.
function parsePosition(text) {
  if (!text.trim()) return null;
  const [latitude, longitude] = text.trim().match(POSITION_PATTERN)?.slice(1).map(Number) ?? [];
  if (Math.abs(latitude) <= 90 && Math.abs(longitude) <= 180) return [latitude, longitude];
  throw new RangeError("Type the position in degrees, like 47.21482, 14.56526, or leave it empty.");
}

// The field is in a modal dialog, so it cannot keep the focus and consume a shortcut.
$("reference-position-open").onclick = () => $("reference-position-dialog").showModal();

$("reference-command").onclick = async () => {
  const { key, judgement } = displayedFlight;
  const action = judgement?.reference?.is_flying ? "end" : "start";
  [isSending, commandError] = [true, { flightKey: key, text: "" }];
  try {
    const position = action === "start" ? parsePosition($("reference-position").value) : null;
    await postJson("reference", { flight: key, action, position });
  } catch (error) {
    commandError.text = error.message;
  } finally {
    isSending = false;
  }
};
