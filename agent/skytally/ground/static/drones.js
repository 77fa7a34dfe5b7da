// One status card per drone. Green requires a live link, a camera signal, a running detector and the verdict "ok".

import { getUpdateAge_s, isStationUnreachable, store } from "./api.js";
import { $, formatCount, formatDuration, h, renderChildren } from "./dom.js";
import { getReferenceAdvice } from "./reference.js";

const VERDICT_LABELS = { ok: "OK", degraded: "DEGRADED", unknown: "UNKNOWN" };
const SEVERITY_ADVICE = {
  ok: "Good enough, so far",
  degraded: "Tell the search leader",
  broken: "Tell the pilot",
  stale: "Tell the pilot",
};
const FAILURE_ADVICE = {
  missed_objects: "Misses people: search this ground again",
  false_alerts: "Too many false alerts: the crew cannot keep up",
};
const MAX_SUGGESTED_CHECKS = 100;
const SEVERITY_ORDER = ["broken", "stale", "degraded", "unknown", "ok", "idle"];
const MAX_EXPANDED_CARDS = 3;

let expandedDroneName = null;

const compareNames = new Intl.Collator([], { numeric: true }).compare;
const isFault = (severity) => SEVERITY_ORDER.indexOf(severity) < SEVERITY_ORDER.indexOf("unknown");

export const getLinkState = (drone) => (drone.link === "live" && isStationUnreachable() ? "lost" : drone.link);

export const getFailureAdvice = (judgement) => (judgement?.failures ?? []).map((failure) => FAILURE_ADVICE[failure]);

// False alerts alone neither validate the searched area nor require searching it again.
const hasOnlyFalseAlerts = (judgement) => judgement?.failures?.join() === "false_alerts";

// Recall needs labelled objects, so no number of spot checks of empty frames can determine it.
function getSpotCheckAdvice(flight) {
  if (!flight?.about?.validated) return "";
  if (flight.judgement?.reference) return getReferenceAdvice(flight) ?? "Keep doing spot checks";
  if (!flight.figures?.labelled_frames) return "Do spot checks";
  const { checks_needed } = flight.judgement ?? {};
  const hasNoGroundTruth = ({ tp, fn }) => tp + fn === 0;
  if (
    hasNoGroundTruth(flight.figures.overall) ||
    (!checks_needed && Object.values(flight.figures.classes).some(hasNoGroundTruth))
  ) {
    return "Checks of empty ground cannot settle this: fly a reference pass";
  }
  return checks_needed <= MAX_SUGGESTED_CHECKS && checks_needed
    ? `About ${checks_needed} more spot checks`
    : "Keep doing spot checks";
}

// A landed drone sends no further spot checks, so only those at the station can still change its verdict.
function getLandedAdvice({ judgement, checks_waiting, checks_to_redo }) {
  const checkCount = checks_waiting + checks_to_redo;
  const verdictAdvice = { ok: "Good enough", degraded: SEVERITY_ADVICE.degraded }[judgement?.verdict];
  return [
    ...getFailureAdvice(judgement),
    verdictAdvice ?? "Do not count this ground as cleared",
    checkCount > 0 && `${formatCount(checkCount, "spot check is", "spot checks are")} left to do`,
  ].filter(Boolean);
}

function getAdvice(severity, flight) {
  if (severity !== "broken" && flight?.ended) return getLandedAdvice(flight);
  if (severity === "unknown") return [getSpotCheckAdvice(flight)].filter(Boolean);
  const failureAdvice = severity === "degraded" ? getFailureAdvice(flight.judgement) : [];
  return [...failureAdvice, SEVERITY_ADVICE[severity]].filter(Boolean);
}

function buildHeadline(drone, flight) {
  const { verdict = "unknown", reason = "Waiting for the first figures." } = flight?.judgement ?? {};
  const lastVerdict = [`The last verdict was ${VERDICT_LABELS[verdict]}`, ...getFailureAdvice(flight?.judgement)];
  const lastVerdictText = flight?.judgement ? `${lastVerdict.join(". ")}.` : "";
  const link = getLinkState(drone);
  const isFlying = drone.state === "flying" && !flight?.ended;
  if (link === "lost" && !flight?.ended) {
    return [
      "stale",
      "NO NEWS",
      `The link is lost: alerts wait until it is back or the log is uploaded. All else here is old. ${lastVerdictText}`,
    ];
  }
  if (drone.has_namesake) {
    return ["broken", "NAME CLASH", "Two aircraft use this name. Give each its own with --drone."];
  }
  if (link === "live" && drone.health?.detector === "stopped") {
    return ["broken", "DETECTOR STOPPED", `Nothing is being searched. ${lastVerdictText}`];
  }
  if (link === "live" && drone.health?.camera === "blind") {
    return ["broken", "CAMERA BLIND", `Nothing is being searched: ${drone.health.camera_fault}. ${lastVerdictText}`];
  }
  if (isFlying && link === "live") {
    const isOperational = drone.health?.camera === "seeing" && drone.health.detector === "running";
    return isOperational
      ? [verdict, VERDICT_LABELS[verdict], reason]
      : ["idle", "STARTING", `Nothing is searched yet. ${lastVerdictText}`];
  }
  if (flight?.ended) return [verdict === "degraded" ? verdict : "idle", `LANDED: ${VERDICT_LABELS[verdict]}`, reason];
  return ["idle", link === "stopped" ? "STOPPED" : "ON THE GROUND", `Nothing is being searched. ${lastVerdictText}`];
}

function createChips(drone, flight) {
  const createChip = (text, kind = "") => h("span", { class: `chip ${kind}` }, text);
  const createStatusChip = (text, isHealthy) => createChip(text, isHealthy ? "" : "bad");
  const link = getLinkState(drone);
  const ageText = drone.age_s === null ? "age unknown" : `news ${formatDuration(drone.age_s + getUpdateAge_s())} old`;
  const health = link === "stopped" ? null : drone.health;
  const stalePrefix = link === "lost" ? "was " : "";
  return [
    flight?.about?.simulated && createChip("Simulated flight", "note"),
    flight?.about && !flight.about.validated && createChip("Uncalibrated", "note"),
    flight?.about?.other_version && createChip(`Runs another Skytally, ${flight.about.other_version}`, "note"),
    createStatusChip(`${link === "stopped" ? "Switched off" : `Link ${link}`}, ${ageText}`, link !== "lost"),
    health && [
      createStatusChip(`Camera ${stalePrefix}${health.camera}`, health.camera !== "blind"),
      createStatusChip(
        `Detector ${stalePrefix}${health.detector}, ${health.frames_per_s} frames/s`,
        health.detector !== "stopped",
      ),
      health.autopilot !== "none" &&
        createStatusChip(`GPS ${stalePrefix}${health.autopilot}`, health.autopilot === "fix"),
      health.blind_s > 0 && createChip(`Blind for ${formatDuration(health.blind_s)} in all`),
    ],
    link === "stopped"
      ? drone.unsent > 0 &&
        createStatusChip(`${formatCount(drone.unsent, "item")} not sent by radio: ask the pilot to upload the flight`, false)
      : drone.unsent > 20 && createChip(`${drone.unsent} items still to come`),
  ].flat();
}

// A warning leads with what the volunteer can do. Its causes follow in small print, to be passed on.
function createWarnings(drone, flight) {
  if (getLinkState(drone) !== "live") return [];
  const { faults = [], disk = "ok", autopilot, throttled } = drone.health ?? {};
  const aircraftFaults = [
    ...faults,
    disk !== "ok" && `The disk is ${disk}.`,
    (autopilot === "silent" || autopilot === "no fix") && "There is no GPS position.",
    throttled && "The detector is slowed by heat or low power.",
  ].filter(Boolean);
  const driftWarnings = flight?.ended ? [] : (flight?.judgement?.warnings ?? []);
  return [
    ["Tell the pilot:", aircraftFaults],
    ["Tell the search leader that the detector is untested in these conditions.", driftWarnings],
  ]
    .filter(([, causes]) => causes.length)
    .map(([advice, causes]) => h("p", { class: "warning" }, `⚠ ${advice} `, h("small", {}, causes.join(" "))));
}

function createCard({ drone, flight, severity, title, reason, advice }) {
  const warnings = createWarnings(drone, flight);
  const adviceNodes = advice.map((text) => h("span", {}, text));
  const attributes = { class: `drone ${severity}`, "data-name": drone.name, "data-flight": flight?.key ?? "" };
  const verdict = [h("b", {}, drone.name), h("strong", {}, title)];
  const isNominal = !isFault(severity) && !warnings.length;
  if (isNominal && store.drones.length > MAX_EXPANDED_CARDS && drone.name !== expandedDroneName) {
    return h("article", { ...attributes, class: `drone ${severity} small` }, h("div", { class: "verdict" }, verdict));
  }
  return h(
    "article",
    attributes,
    h("div", { class: "verdict" }, verdict, adviceNodes),
    h(
      "div",
      { class: "status-details" },
      h("p", { class: "reason" }, reason),
      severity === "degraded" &&
        hasOnlyFalseAlerts(flight.judgement) &&
        h("p", {}, "False alerts do not show that anyone was missed, and they do not clear this ground."),
      warnings,
      h("div", { class: "chips" }, createChips(drone, flight)),
    ),
  );
}

// Returns each drone's headline and advice, most severe first.
export function listDroneStatuses() {
  const statuses = store.drones.map((drone) => {
    const flight = store.flights.get(drone.flight);
    const [severity, title, reason] = buildHeadline(drone, flight);
    // Without the station every link looks lost, which is the station's fault and not each drone's.
    const isFaulty = isFault(severity) && !(severity === "stale" && drone.link === "live");
    return { drone, flight, severity, title, reason, isFaulty, advice: getAdvice(severity, flight) };
  });
  const getSeverityRank = ({ severity }) => SEVERITY_ORDER.indexOf(severity);
  return statuses.sort((a, b) => getSeverityRank(a) - getSeverityRank(b) || compareNames(a.drone.name, b.drone.name));
}

export function renderDrones() {
  const cards = listDroneStatuses();
  $("drones").classList.toggle("compact", cards.length > 1);
  const placeholder = h(
    "p",
    { class: "empty" },
    "No drone has been heard yet. Each appears here when its agent starts.",
  );
  renderChildren($("drones"), cards.length ? cards.map(createCard) : placeholder);
}

$("drones").addEventListener("click", ({ target }) => {
  expandedDroneName = target.closest(".drone")?.dataset.name;
  renderDrones();
});
