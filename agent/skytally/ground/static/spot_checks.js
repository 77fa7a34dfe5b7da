// The spot-check workflow: wait for an image, mark it, send the answer, show the result.
// The draft is saved on every change, so a reload or a discarded tab loses nothing, and an answer is resent until
// the station replies. All tabs of a browser share the draft and the annotator ID, because they have one user.

import { RejectedRequestError, isStationUnreachable, postJson, store } from "./api.js";
import { $, formatCount, formatTime, h, renderChildren } from "./dom.js";
import { BoxEditor } from "./editor.js";
import { selectFlight } from "./metrics.js";

const DRAFT_KEY = "spotCheckDraft";
const RETRY_INTERVAL_MS = 700;
const RENEWAL_INTERVAL_MS = 20_000;
// The buttons of a new step are disabled for this long, so that a repeated key or tap cannot reach them.
const INPUT_DELAYS_MS = { drawing: 400, result: 1000, refused: 1000 };

// `step` is waiting, drawing, sending, result or refused. `skipped` is the previous draft, if it was skipped.
const EMPTY_DRAFT = { step: "pending-count", check: null, boxes: [], answer: null, outcomes: [], error: "", skipped: null };

const annotatorId = (localStorage.annotatorId ??= crypto.getRandomValues(new Uint32Array(2)).join("-"));
let draft = EMPTY_DRAFT;
let hasImageError = false;
let isBusy = false;
let inputTimer = null;
let attemptedAtMs = -Infinity;
let renewedAtMs = -Infinity;

export const editor = new BoxEditor($("check-canvas"), () => updateDraft({ boxes: editor.boxes }));

function updateDraft(changes) {
  const next = { ...draft, ...changes };
  localStorage[DRAFT_KEY] = JSON.stringify(next);
  showDraft(next);
}

function showDraft(next) {
  const { check, step, boxes, outcomes } = next;
  const isNewImage = check?.picture !== draft.check?.picture;
  if (isNewImage || step !== draft.step) {
    [attemptedAtMs, hasImageError] = [-Infinity, false];
    delayInput(step);
  }
  if (isNewImage) editor.reset(check?.size ?? [1, 1], structuredClone(boxes));
  if (check && !check.classes.includes(editor.className))
    editor.className = check.classes.includes("person") ? "person" : check.classes[0];
  Object.assign(editor, { outcomes, isEditable: step === "drawing", hasClassCaptions: check?.classes.length > 1 });
  editor.view.redraw();
  draft = next;
  renderSpotChecks();
}

function restoreDraft() {
  const saved = { ...EMPTY_DRAFT, ...JSON.parse(localStorage[DRAFT_KEY] ?? "{}") };
  draft = EMPTY_DRAFT;
  editor.reset([1, 1], []);
  showDraft(saved);
}

function delayInput(step) {
  clearTimeout(inputTimer);
  inputTimer = setTimeout(() => {
    inputTimer = null;
    renderSpotChecks();
  }, INPUT_DELAYS_MS[step] ?? 0);
}

const startNextSpotCheck = (skipped = null) => updateDraft({ ...EMPTY_DRAFT, boxes: [], skipped });

const postForCheck = (path, { flight, frame, picture }, fields) =>
  postJson(path, { who: annotatorId, flight, frame, picture, ...fields });

async function leaseSpotCheck() {
  const check = await postJson("take", { who: annotatorId });
  renewedAtMs = Date.now();
  if (check && draft.step === "pending-count") updateDraft({ step: "drawing", check });
}

async function renewLease() {
  const { check } = draft;
  renewedAtMs = Date.now();
  try {
    await postForCheck("renew", check);
  } catch (error) {
    if (error instanceof RejectedRequestError && draft.check === check && !draft.boxes.length) startNextSpotCheck();
  }
}

async function loadImage() {
  const image = h("img", { src: draft.check.picture });
  const isDecoded = await image.decode().then(
    () => true,
    () => false,
  );
  if (image.getAttribute("src") !== draft.check?.picture) return;
  hasImageError = !isDecoded;
  if (!isDecoded) return;
  editor.image = image;
  editor.view.fit();
  delayInput(draft.step);
}

async function sendAnswer() {
  const { check, answer, boxes } = draft;
  try {
    const outcomes = await postForCheck("label", check, answer);
    if (draft.answer !== answer) return;
    if (!outcomes) return startNextSpotCheck(answer.is_unsure ? { check, boxes } : null);
    updateDraft({ step: "result", outcomes, skipped: null });
    editor.view.fit();
    selectFlight(check.flight);
  } catch (error) {
    if (!(error instanceof RejectedRequestError)) throw error;
    if (draft.answer === answer) updateDraft({ step: "refused", error: error.message });
  }
}

// Start the request that the draft needs, if any. A failed one is retried by a later call.
async function advanceDraft() {
  const { step, check, boxes } = draft;
  const isVisible = !$("checks").hidden;
  const isRenewalDue = Math.abs(Date.now() - renewedAtMs) > RENEWAL_INTERVAL_MS && !isStationUnreachable();
  if (step === "drawing" && isRenewalDue && (isVisible || boxes.length)) renewLease();
  const foregroundTask = check ? !editor.image && loadImage : leaseSpotCheck;
  const task = step === "sending" ? sendAnswer : isVisible && foregroundTask;
  if (!task || isBusy || performance.now() - attemptedAtMs < RETRY_INTERVAL_MS) return;
  [isBusy, attemptedAtMs] = [true, performance.now()];
  try {
    await task();
  } finally {
    isBusy = false;
    renderSpotChecks();
  }
}

function submitMarks(isUnsure) {
  const round = (value) => Math.round(value * 10) / 10;
  const marks = editor.boxes.map(({ name, xyxy, fit }) => ({ name, xyxy: xyxy.map(round), fit }));
  const bystanders = editor.boxes.flatMap((box, index) => (box.isBystander ? [index] : []));
  updateDraft({ step: "sending", answer: { marks, bystanders, is_unsure: isUnsure } });
}

function formatOutcomes({ outcomes, check, boxes }) {
  if (!outcomes.length) return "Sent. The detector saw nothing here either.";
  const countOutcomes = (kind) => outcomes.filter((outcome) => outcome.kind === kind).length;
  const alertNote = check.is_reference
    ? boxes.some((box) => box.isBystander) && " Whoever is not one of the crew is now an alert."
    : countOutcomes("miss") && " What it missed is now an alert.";
  return (
    `Sent. The detector had ${formatCount(countOutcomes("hit"), "hit")}, ` +
    `${formatCount(countOutcomes("miss"), "miss", "misses")} and ` +
    `${formatCount(countOutcomes("false alarm"), "false alarm")}.${alertNote || ""}`
  );
}

const sumOverFlights = (field) => [...store.flights.values()].reduce((sum, flight) => sum + flight[field], 0);

function formatEmptyQueue() {
  const redoCount = sumOverFlights("checks_to_redo");
  const isFlying = store.drones.some((drone) => drone.state === "flying" && drone.link === "live");
  return [
    "No picture is waiting for you.",
    isFlying ? "The next one appears here by itself." : "No drone is sending any.",
    redoCount > 0 && `Ask someone on another device to do the ${formatCount(redoCount, "skipped picture")}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function createInstructions() {
  const { step, check } = draft;
  if (step === "pending-count") return formatEmptyQueue();
  if (step === "result") return formatOutcomes(draft);
  if (step === "sending") return "Sending. Your answer is saved here, and is sent again until the station has it.";
  if (step === "refused") return `Not sent: ${draft.error} If you see a person, tell the search leader.`;
  if (!editor.image)
    return hasImageError ? "The picture did not load. Trying again. If it never comes, choose Can't tell." : "Loading.";
  const targetText = check.classes.length > 4 ? "object of the listed classes" : check.classes.join(" and every ");
  const heightText = check.height_m === null ? "" : `, from ${Math.round(check.height_m)} m`;
  return [
    check.is_reference
      ? `Reference pass: drag a box round every ${targetText}. Flag anyone who is not one of the crew. `
      : `Tap every ${targetText}, or drag a box round each. `,
    h("small", {}, `${check.drone}, ${check.origin ?? formatTime(check.utc_s)}${heightText}`),
  ];
}

function renderTools() {
  const classes = draft.check?.classes ?? [];
  $("check-tools").hidden = draft.step !== "drawing";
  $("undo").disabled = !editor.canUndo;
  $("delete").disabled = !editor.selected;
  $("pan").setAttribute("aria-pressed", editor.isPanning);
  $("bystander").hidden = !draft.check?.is_reference;
  $("bystander").disabled = !editor.current;
  $("bystander").setAttribute("aria-pressed", Boolean(editor.current?.isBystander));
  $("class").hidden = classes.length < 2;
  renderChildren(
    $("class"),
    classes.map((name, index) => h("option", { value: name }, `${index + 1}: ${name}`)),
  );
  if (document.activeElement !== $("class")) $("class").value = editor.selected?.name ?? editor.className;
}

function renderButtons() {
  const { step, skipped } = draft;
  const markCount = editor.boxes.length;
  const isReady = step === "drawing" && !inputTimer;
  renderChildren($("submit").firstChild, markCount ? `Send ${formatCount(markCount, "mark")}` : "Send marks");
  $("check-buttons").hidden = step !== "drawing" && step !== "sending";
  $("submit").disabled = step !== "drawing" || !markCount;
  $("nothing").disabled = !isReady || !editor.image || markCount > 0;
  $("cant-tell").disabled = !isReady || !(editor.image || hasImageError);
  $("result-buttons").hidden = step !== "result" && step !== "refused";
  $("next").disabled = $("withdraw").disabled = Boolean(inputTimer);
  $("withdraw").hidden = step === "refused";
  $("go-back").hidden = step !== "refused" && !(skipped && (step === "pending-count" || step === "drawing"));
  $("go-back").disabled = step === "drawing" && markCount > 0;
}

export function renderSpotChecks() {
  queueMicrotask(advanceDraft);
  const { step, boxes } = draft;
  const pendingCount = sumOverFlights("checks_waiting");
  const hasUnsentMarks = $("checks").hidden && boxes.length > 0 && step !== "result";
  renderChildren($("pending-count"), hasUnsentMarks ? "not sent" : pendingCount > 0 && `${pendingCount} waiting`);
  if ($("checks").hidden) return;
  $("checks").dataset.step = step;
  renderChildren($("check-task"), createInstructions());
  renderTools();
  renderButtons();
}

export function selectClass(index) {
  const name = draft.step === "drawing" && !$("checks").hidden && draft.check.classes[index];
  if (name) editor.selectClass(name);
}

$("submit").onclick = $("nothing").onclick = () => submitMarks(false);
$("cant-tell").onclick = () => submitMarks(true);
$("withdraw").onclick = () => updateDraft({ step: "sending", answer: { marks: null } });
$("next").onclick = () => startNextSpotCheck();
$("go-back").onclick = () => {
  const { check, boxes } = draft.step === "refused" ? draft : draft.skipped;
  if (draft.step === "refused" && !draft.answer.marks) return updateDraft({ step: "result" });
  updateDraft({ ...EMPTY_DRAFT, step: "drawing", check, boxes });
  renewLease();
};
$("undo").onclick = () => editor.undo();
$("delete").onclick = () => editor.removeSelectedBox();
$("bystander").onclick = () => editor.toggleBystander();
$("class").onchange = ({ target }) => editor.selectClass(target.value);
$("pan").onclick = () => {
  editor.isPanning = !editor.isPanning;
  renderSpotChecks();
};
addEventListener("storage", ({ key }) => key === DRAFT_KEY && restoreDraft());
addEventListener("DOMContentLoaded", () => {
  restoreDraft();
  if (draft.boxes.length && draft.step !== "result") $("show-checks").click();
});
