// The segment table and the gaps, and the controls that edit segments and download the result.

import { postJson } from "./api.js";
import { formatPosition } from "./coordinates.js";
import { coverage } from "./coverage_store.js";
import { $, h, renderChildren } from "./dom.js";
import { startDrawing } from "./map/drawing.js";
import { getGapRings, getSegmentRings } from "./map/segments.js";
import { showBounds } from "./map/view.js";

const MAX_FILE_MB = 32;
const IMPORT_TIMEOUT_MS = 120_000;
const MIN_POD_PERCENTS = [10, 20, 30, 40, 50, 60, 70, 80, 90];

let rendered = {};
let editedName = "";

const findSegment = (name) => coverage.plan.segments.find((segment) => segment.name === name);

function createHeader() {
  const createSymbol = (state, symbol, title) => h("i", { class: `round ${state}`, role: "img", title }, symbol);
  const titles = ["segment", "covered", "POD", "sweep width"];
  const symbols = [createSymbol("new", "!", "unreviewed alerts"), createSymbol("confirmed", "✓", "confirmed finds")];
  return h("thead", {}, h("tr", {}, [...titles, ...symbols].map((title) => h("th", { scope: "col" }, title))));
}

function createRow(row, heading, className) {
  const basis = row.covered_fraction ? row.pod_basis : "uncovered";
  return h(
    "tr",
    { class: className },
    h("th", { scope: "row" }, heading),
    h("td", {}, row.covered_text),
    h("td", { class: `pod ${basis}` }, h("b", {}, row.pod_text), h("small", {}, row.basis_text)),
    h("td", {}, row.sweep_width_text),
    h("td", {}, row.unreviewed_alerts ? h("span", { class: "state new" }, row.unreviewed_alerts) : 0),
    h("td", {}, row.confirmed_finds),
  );
}

function createSegmentRows(row) {
  const heading = [h("b", {}, row.name), h("small", {}, row.area_text)];
  const sorties = coverage.result.sorties.length > 1 ? row.sorties : [];
  return h(
    "tbody",
    {},
    createRow(row, findSegment(row.name) ? h("button", { "data-segment": row.name }, heading) : heading, "segment"),
    sorties.map((sortie) => createRow(sortie, sortie.flight_id, "sortie")),
  );
}

// Without a result, the segments can still be renamed and deleted.
const createPendingRow = ({ name }) =>
  h("tbody", {}, h("tr", {}, h("th", {}, h("button", { "data-segment": name }, name)), h("td", { colspan: 5 }, "…")));

const createGapButton = (gap) =>
  h(
    "button",
    { class: "row", "data-gap": gap.number },
    h("b", {}, `Gap ${gap.number}`),
    h("span", {}, `${gap.segment}: ${gap.cause_text}, ${gap.area_text}`, h("small", {}, formatPosition(gap.position_texts))),
  );

export function renderSegments() {
  const { result, plan } = coverage;
  if ($("segments").hidden) return;
  if (document.activeElement !== $("min-pod")) $("min-pod").value = plan.min_pod;
  renderChildren($("gap-list"), result?.gaps.map(createGapButton) ?? []);
  if (rendered.result === result && rendered.plan === plan) return;
  rendered = { result, plan };
  const rows = result?.segments.map(createSegmentRows) ?? plan.segments.map(createPendingRow);
  renderChildren($("segment-table"), createHeader(), rows);
  const hint = plan.segments.length ? [] : ["This search has no segments. Import them from CalTopo, or draw them."];
  const sentences = [...hint, ...(result ? [...result.remainder, ...result.conditions, ...result.notes] : [])];
  renderChildren($("coverage-notes"), sentences.map((sentence) => h("p", {}, sentence)));
  $("plan-flat").hidden = Boolean(result?.has_terrain);
}

// Runs `action`, and shows in the element `id` the text that it returns, or its error.
async function reportOutcome(id, action) {
  renderChildren($(id), "Working…");
  renderChildren($(id), await action().catch((error) => error.message));
  $(id).scrollIntoView({ block: "nearest" });
}

function readBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split("base64,")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function importFile(file) {
  if (file.size > MAX_FILE_MB * 2 ** 20) return `${file.name}: larger than the limit of ${MAX_FILE_MB} MB`;
  const fields = { file_name: file.name, content: await readBase64(file) };
  return (await postJson("segments/import", fields, { isErrorLocal: true, timeoutMs: IMPORT_TIMEOUT_MS })).join(" ");
}

async function editSegment(newName) {
  await postJson("segments/edit", { segment: editedName, new_name: newName }, { isErrorLocal: true });
  $("segment-dialog").close();
}

async function downloadFile(fileName, query = []) {
  const response = await fetch(`/api/coverage/files/${fileName}?${new URLSearchParams(query)}`);
  if (!response.ok) return response.text();
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), IMPORT_TIMEOUT_MS);
  return fileName.endsWith(".plan") ? "The pilot must check the route for trees, wires, airspace and battery." : "";
}

// Handles the form's submission, unless its Close button caused it.
function handleSubmit(formId, messageId, action) {
  $(formId).onsubmit = (event) => {
    if (event.submitter?.formMethod === "dialog") return;
    event.preventDefault();
    reportOutcome(messageId, action);
  };
}

$("min-pod").append(...MIN_POD_PERCENTS.map((percent) => new Option(`${percent}% POD`, percent / 100)));
$("min-pod").onchange = ({ target }) => postJson("coverage/min-pod", { min_pod: +target.value });
$("segment-draw").onclick = startDrawing;
$("segment-import").onclick = () => $("segment-file").click();
$("segment-file").onchange = async ({ target }) => {
  await reportOutcome("segment-message", () => importFile(target.files[0]));
  target.value = ""; // so that the corrected file can be selected again
};
$("segment-table").onclick = ({ target }) => {
  if (!target.closest("button")) return;
  $("segment-name").value = editedName = target.closest("button").dataset.segment;
  renderChildren($("segment-error"));
  $("segment-dialog").showModal();
};
handleSubmit("segment-form", "segment-error", () => editSegment($("segment-name").value));
$("segment-delete").onclick = () =>
  confirm(`Delete the segment ${editedName}?`) && reportOutcome("segment-error", () => editSegment(null));
$("segment-show").onclick = () => {
  $("segment-dialog").close();
  if (findSegment(editedName)) showBounds(getSegmentRings(findSegment(editedName)).flat());
};
$("gap-list").onclick = ({ target }) => {
  const gap = coverage.result?.gaps[target.closest("button")?.dataset.gap - 1];
  if (gap) showBounds(getGapRings(gap).flat());
};
$("downloads-open").onclick = () => $("downloads").showModal();
$("downloads").onclick = ({ target }) => {
  if (target.dataset.file) reportOutcome("download-message", () => downloadFile(target.dataset.file));
};
handleSubmit("plan-form", "download-message", () =>
  downloadFile("gaps.plan", [...new FormData($("plan-form"))].filter(([, value]) => value)),
);
