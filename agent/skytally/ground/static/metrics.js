// Charts of a flight's recall, false-positive rate, precision and IoU, with confidence intervals and baselines.
// An undefined metric is shown as "not known" and leaves a gap in the line.

import { getJson, store } from "./api.js";
import {
  $,
  createSvg,
  formatCount,
  formatDuration,
  formatPercent,
  formatRate,
  formatTime,
  h,
  renderChildren,
} from "./dom.js";
import { getFailureAdvice, getLinkState } from "./drones.js";
import { renderReference } from "./reference.js";

const RATE_METRIC = "false_positives_per_frame";
const METRICS = [
  ["recall", "Recall", "share found"],
  [RATE_METRIC, "False alarms", "per frame"],
  ["precision", "Precision", "share real"],
  ["mean_iou", "IoU", "box fit"],
];
const [LEFT, RIGHT, TOP, BOTTOM] = [37, 214, 6, 56];
const WIDTH = 290;
const CHARACTER_WIDTH = 6.4;
const ALL_CLASSES = "";

let selectedFlightKey = null;
let newestKeyAtSelection = 0;
let selectedClass = null;
let history = { seriesKey: "", metricsJson: "", points: [] };
let isFetching = false;

export function selectFlight(key) {
  [selectedFlightKey, newestKeyAtSelection] = [key, Math.max(...store.flights.keys())];
  renderMetrics();
}

async function refreshHistory(flight, name) {
  const [seriesKey, metricsJson] = [`${store.run}/${flight.key}/${name}`, JSON.stringify(flight.figures)];
  if (seriesKey !== history.seriesKey) history = { seriesKey, metricsJson: "", points: [] };
  if (isFetching || metricsJson === history.metricsJson) return;
  isFetching = true;
  const points = await getJson("history", { flight: flight.key, ...(name && { name }) }).catch(() => null);
  isFetching = false;
  if (points && seriesKey === history.seriesKey) history = { seriesKey, metricsJson, points };
}

// A rate's axis covers its line, its limit and its newest interval. Wider early intervals are clipped.
function computeRateAxisMax(...baselines) {
  const rates = history.points.map((point) => point[RATE_METRIC].value);
  const maxRate = Math.max(...rates, history.points.at(-1)?.[RATE_METRIC].high ?? 0, ...baselines) || 1;
  const decade = 10 ** Math.floor(Math.log10(maxRate));
  return decade * [1, 2, 5, 10, 20].find((factor) => factor * decade > maxRate);
}

// A label wider than `maxWidth` is compressed, since a clipped 0.0005 would read as 0.
function createLabel(text, attributes, maxWidth) {
  const compression = text.length * CHARACTER_WIDTH > maxWidth && {
    textLength: maxWidth,
    lengthAdjust: "spacingAndGlyphs",
  };
  return createSvg("text", { ...attributes, ...compression }, text);
}

function createPlot(metric, title, validated) {
  const isRate = metric === RATE_METRIC;
  const format = isRate ? formatRate : formatPercent;
  const validatedValue = validated?.[metric].value ?? null;
  const required = (metric === "recall" ? validated?.required_recall : null) ?? null;
  const limit = (isRate ? validated?.max_false_positives_per_frame : null) ?? null;
  const axisMax = isRate ? computeRateAxisMax(validatedValue, limit) : 1;
  const span_s = Math.max(10, history.points.at(-1)?.t_s ?? 0);
  const scaleX = (t_s) => (LEFT + ((RIGHT - LEFT) * t_s) / span_s).toFixed(1);
  const scaleY = (value) => BOTTOM - (BOTTOM - TOP) * Math.min(1, value / axisMax);
  const segments = [[]];
  for (const { t_s, [metric]: estimate } of history.points) {
    if (estimate.value === null) segments.push([]);
    else segments.at(-1).push({ t_s, value: estimate.value, low: estimate.low ?? 0, high: estimate.high ?? axisMax });
  }
  const formatPoints = (segment, key) =>
    segment.map((point) => `${scaleX(point.t_s)},${scaleY(point[key]).toFixed(1)}`);
  const visibleSegments = segments.filter((segment) => segment.length);
  const createReferenceLine = (kind, label, value, textY) =>
    value === null
      ? []
      : [
          createSvg("line", { class: kind, x1: LEFT, x2: RIGHT, y1: scaleY(value), y2: scaleY(value) }),
          createLabel(`${label} ${format(value)}`, { x: RIGHT + 4, y: textY + 4 }, WIDTH - RIGHT - 4),
        ];
  return createSvg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${BOTTOM + 14}`, role: "img", "aria-label": `${title} over time` },
    visibleSegments.map((segment) =>
      createSvg("polygon", {
        class: "band",
        points: [...formatPoints(segment, "high"), ...formatPoints(segment, "low").reverse()],
      }),
    ),
    createSvg("rect", { class: "frame", x: LEFT, y: TOP, width: RIGHT - LEFT, height: BOTTOM - TOP }),
    ...createReferenceLine(
      "validated",
      "tested",
      validatedValue,
      limit === null ? scaleY(validatedValue) : Math.max(scaleY(validatedValue), scaleY(limit) + 11),
    ),
    ...createReferenceLine(
      "required",
      "needed",
      required,
      Math.max(scaleY(required), validatedValue === null ? 0 : scaleY(validatedValue) + 11),
    ),
    ...createReferenceLine("required", "limit", limit, scaleY(limit)),
    visibleSegments.map((segment) =>
      createSvg("polyline", { class: "line", points: formatPoints([segment[0], ...segment], "value") }),
    ),
    [0, axisMax].map((value) =>
      createLabel(format(value), { x: LEFT - 3, y: scaleY(value) + 4, "text-anchor": "end" }, LEFT - 3),
    ),
    createSvg("text", { x: LEFT, y: BOTTOM + 12 }, "take-off"),
    createSvg("text", { x: RIGHT, y: BOTTOM + 12, "text-anchor": "end" }, formatDuration(span_s)),
  );
}

function formatRatioEstimate({ value = null, low = null, high = null } = {}) {
  if (value === null) return ["not known"];
  const interval = low !== null && low !== high && h("small", {}, ` (${Math.round(low * 100)}–${formatPercent(high)})`);
  return [formatPercent(value), interval];
}

function formatRateEstimate({ value = null, low = null, high = null } = {}) {
  if (value === null) return ["not known"];
  const hasInterval = low !== null && high !== null && low !== high;
  return [formatRate(value), hasInterval && h("small", {}, ` (${formatRate(low)}–${formatRate(high)})`)];
}

function createChart([metric, label, description], metrics, validated) {
  const estimate = (metric === RATE_METRIC ? formatRateEstimate : formatRatioEstimate)(metrics?.[metric]);
  return h(
    "div",
    { class: "chart", id: metric },
    h("h3", {}, h("span", {}, `${label} `, h("small", {}, description)), h("output", {}, estimate)),
    createPlot(metric, label, validated),
  );
}

function showFalseAlerts(judgement) {
  const { false_alerts_per_minute: rate, max_false_alerts_per_minute: capacity = null } = judgement ?? {};
  $("false-alerts").classList.toggle("over-capacity", capacity !== null && rate?.value > capacity);
  renderChildren(
    $("false-alerts"),
    "False alerts a minute: ",
    h("b", {}, formatRateEstimate(rate)),
    ".",
    capacity !== null && ` The crew can handle ${formatRate(capacity)}.`,
  );
}

function createNotes(flight, metrics) {
  const createParagraph = (...parts) => h("p", {}, ...parts);
  const { about, judgement } = flight;
  const checkedText = `${formatCount(flight.figures?.labelled_frames ?? 0, "frame")} checked of ${flight.figures?.frames ?? 0}`;
  const counts =
    metrics &&
    `: ${formatCount(metrics.tp, "hit")}, ${formatCount(metrics.fn, "miss", "misses")}, ` +
      formatCount(metrics.fp, "false alarm");
  const unloggedText = formatCount(flight.answers_unlogged, "answer");
  const lateText = flight.counts_late_answers ? "counted here" : "counted only in the flight's report";
  const hasDroneCard = store.drones.some((drone) => drone.flight === flight.key);
  return [
    !hasDroneCard &&
      judgement &&
      h(
        "p",
        { class: "warning" },
        `Last verdict: ${judgement.verdict.toUpperCase()}. ${judgement.reason}`,
        getFailureAdvice(judgement).map((advice) => ` ${advice}.`),
      ),
    h("p", { id: "counts" }, h("b", {}, checkedText), counts, "."),
    (judgement?.recent_recall?.value ?? judgement?.recent_false_positives_per_frame?.value) != null &&
      createParagraph(
        "Lately, all classes: recall ",
        formatRatioEstimate(judgement.recent_recall),
        ", precision ",
        formatRatioEstimate(judgement.recent_precision),
        ", false alarms per frame ",
        formatRateEstimate(judgement.recent_false_positives_per_frame),
        ".",
      ),
    createParagraph("Precision is not judged: it is low whenever few people are in view."),
    flight.labelled_by && createParagraph(`Last spot check by ${flight.labelled_by}.`),
    flight.answers_unlogged > 0 &&
      createParagraph(
        flight.ended ? `${unloggedText} after landing, ${lateText}.` : `${unloggedText} not yet with the drone.`,
      ),
    flight.declined.map((reason) => h("p", {}, `The drone declined an answer: ${reason}`)),
    about &&
      createParagraph(
        `Bands are 95% intervals. A hit is ${about.matching}. Model ${about.model}`,
        metrics?.threshold != null && `, threshold ${metrics.threshold}`,
        ".",
      ),
    flight.events
      .toReversed()
      .map(
        ({ utc_s, kind, text }) =>
          kind !== "verdict" && createParagraph(`${formatTime(utc_s)} ${kind.replace("_", " ")}`, text && `: ${text}`),
      ),
  ];
}

function renderOptions(select, options, selected) {
  renderChildren(
    select,
    options.map(([value, text]) => h("option", { value }, text)),
  );
  select.hidden = options.length < 2;
  if (document.activeElement !== select) select.value = selected;
}

export function renderMetrics() {
  const flights = [...store.flights.values()].sort((a, b) => b.key - a.key);
  const selected = store.flights.get(selectedFlightKey);
  const successor = flights.find(({ key, drone }) => key > newestKeyAtSelection && drone === selected?.drone);
  const flight = successor ?? selected ?? flights[0];
  if (!flight) {
    // A new search must not show the previous one's metrics.
    for (const id of ["metric-selectors", "reference"]) $(id).hidden = true;
    renderChildren($("metrics-title"), "How well it detects");
    for (const id of ["false-alerts", "metric-notes"]) renderChildren($(id));
    return renderChildren($("charts"), h("p", { class: "empty" }, "Figures come with the first flight."));
  }
  const byClass = flight.figures?.classes ?? {};
  const classes = Object.keys(byClass);
  const names = classes.length === 1 ? classes : [...classes, ALL_CLASSES];
  const name = [selectedClass, "person", names[0]].find((candidate) => names.includes(candidate));
  renderOptions(
    $("flight"),
    flights.map(({ key, drone, flight_id }) => [key, `${drone}, ${flight_id}`]),
    flight.key,
  );
  renderOptions(
    $("metric-class"),
    names.map((className) => [className, className || "all classes"]),
    name,
  );
  $("metric-selectors").hidden = $("flight").hidden && $("metric-class").hidden;
  refreshHistory(flight, name);
  const isLive = store.drones.some((drone) => drone.flight === flight.key && getLinkState(drone) === "live");
  const isStale = !isLive && !flight.ended;
  $("metrics").classList.toggle("stale", isStale);
  renderChildren($("metrics-title"), isStale ? "Old figures: no news" : "How well it detects");
  const metrics = name === ALL_CLASSES ? flight.figures?.overall : byClass[name];
  const validated = new Map(Object.entries(flight.about?.validated ?? {})).get(name);
  renderReference(flight, name, isLive);
  showFalseAlerts(flight.judgement);
  renderChildren(
    $("charts"),
    METRICS.map((metric) => createChart(metric, metrics, validated)),
  );
  renderChildren($("metric-notes"), ...createNotes(flight, metrics));
}

$("flight").onchange = ({ target }) => selectFlight(+target.value);
$("metric-class").onchange = ({ target }) => {
  selectedClass = target.value;
  renderMetrics();
};
