// The status bar, which is on screen at every size and scroll position. Its height is constant, so a problem that
// appears moves no button. A tap lists every problem in full and acknowledges them, which stops their sound.

import { getRequestError, getUpdateAge_s, isStationUnreachable, store } from "./api.js";
import { $, formatCount, formatDuration, h, renderChildren } from "./dom.js";
import { listDroneStatuses } from "./drones.js";

let acknowledgedKeys = new Set();
let renderError = "";

export const setRenderError = (text) => (renderError = text);

function listStationProblems() {
  const advice = "Tell whoever runs the station.";
  const age = formatDuration(getUpdateAge_s());
  return [
    isStationUnreachable() && {
      key: "unreachable",
      title: "NO CONTACT",
      text: `No contact with the station for ${age}. All below is old. ${advice}`,
    },
    // Keyed by index, because a fault's text can change with every message and must not sound each time.
    ...store.faults.map((fault, index) => ({
      key: `fault ${index}`,
      title: "STATION FAULT",
      text: `${fault} ${advice}`,
    })),
    renderError && { key: "render", title: "PAGE FAULT", text: renderError },
  ].filter(Boolean);
}

function listDroneProblems() {
  const faultyStatuses = listDroneStatuses().filter((status) => status.isFaulty);
  return faultyStatuses.map(({ drone, title, advice }) => ({
    key: JSON.stringify([drone.name, drone.flight, title, advice]),
    title: `${drone.name}: ${title}`,
    text: `${drone.name}: ${title}. ${advice.join(". ")}.`,
    isDrone: true,
  }));
}

// Unacknowledged problems come first, so that a known one never masks a new one.
export function listProblems() {
  return [...listStationProblems(), ...listDroneProblems()]
    .map((problem) => ({ ...problem, isAcknowledged: acknowledgedKeys.has(problem.key) }))
    .sort((a, b) => a.isAcknowledged - b.isAcknowledged);
}

function formatDroneProblems(problems) {
  if (problems.length < 2) return problems[0]?.text;
  return `${problems.length} drones need help. ${problems.map((problem) => problem.title).join(" · ")}`;
}

export function renderStatus() {
  const problems = listProblems();
  // A problem that ends and recurs needs a new acknowledgement.
  acknowledgedKeys = new Set(problems.filter((problem) => problem.isAcknowledged).map((problem) => problem.key));
  const stationTexts = problems.filter((problem) => !problem.isDrone).map((problem) => problem.text);
  const faultText = [...stationTexts, getRequestError()].filter(Boolean).join(" ");
  renderChildren($("faults"), faultText);
  renderChildren($("drone-faults"), formatDroneProblems(problems.filter((problem) => problem.isDrone)));

  const hasProblems = problems.length > 0 || faultText !== "";
  const verdictText = listDroneStatuses()
    .map(({ drone, title }) => `${drone.name}: ${title}`)
    .join(" · ");
  renderChildren($("verdicts"), !hasProblems && (verdictText || "No drone has been heard yet"));
  $("status").classList.toggle("faulty", hasProblems);
  $("status").classList.toggle("unacknowledged", problems[0]?.isAcknowledged === false);

  const texts = [getRequestError(), ...problems.map((problem) => problem.text)].filter(Boolean);
  renderChildren(
    $("problem-list"),
    texts.map((text) => h("li", {}, text)),
  );
  const rejectionText = `For whoever runs the station: it refused ${formatCount(store.refused, "message")}.`;
  renderChildren($("refusals"), store.refused > 0 && `${rejectionText} ${store.refusals.at(-1) ?? ""}`);
}

$("status").onclick = () => {
  if (!$("status").matches(".faulty")) return $("drones").scrollIntoView({ block: "nearest" });
  acknowledgedKeys = new Set(listProblems().map((problem) => problem.key));
  $("problems").showModal();
};
