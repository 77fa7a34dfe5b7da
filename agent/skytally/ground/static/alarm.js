// Announces new alerts, finds to recheck and problems with a flashing button, the document title, a sound and a
// vibration. An event stays unannounced until a sound has played, so none is lost to throttling or blocked audio.

import { compareReviews, needsRecheck } from "./alert_nodes.js";
import { openAlert, openNextAlert } from "./alerts.js";
import { store } from "./api.js";
import { $, formatCount, h, renderChildren } from "./dom.js";
import { getSelectedAlert, listUnreviewedAlerts, scrollToAlert } from "./selection.js";
import { listProblems } from "./status.js";

const MIN_SOUND_INTERVAL_MS = 2000;
const PROBLEM_REPEAT_INTERVAL_MS = 20_000;
const ALERT_TONES_HZ = [880, 1320];
const PROBLEM_TONES_HZ = [660, 520, 400];

const audioContext = new AudioContext();
let announcedKeys = new Set();
let lastSoundAtMs = -Infinity;

const isSoundEnabled = () => audioContext.state === "running" && localStorage.muted !== "yes";
const listRechecks = () => [...store.alerts.values()].filter(needsRecheck).sort(compareReviews);

function playTones(frequencies_hz) {
  navigator.vibrate?.([150, 80, 150]);
  frequencies_hz.forEach((frequency, index) => {
    const oscillator = new OscillatorNode(audioContext, { frequency });
    oscillator.connect(audioContext.destination);
    oscillator.start(audioContext.currentTime + index * 0.18);
    oscillator.stop(audioContext.currentTime + index * 0.18 + 0.15);
  });
}

function announceEvents(alertKeys, problemKeys) {
  announcedKeys = new Set([...alertKeys, ...problemKeys].filter((key) => announcedKeys.has(key)));
  const silence_ms = performance.now() - lastSoundAtMs;
  if (!isSoundEnabled() || silence_ms < MIN_SOUND_INTERVAL_MS) return;
  const isProblemDue = problemKeys.some((key) => !announcedKeys.has(key) || silence_ms > PROBLEM_REPEAT_INTERVAL_MS);
  if (!isProblemDue && alertKeys.every((key) => announcedKeys.has(key))) return;
  playTones(isProblemDue ? PROBLEM_TONES_HZ : ALERT_TONES_HZ);
  lastSoundAtMs = performance.now();
  (isProblemDue ? problemKeys : alertKeys).forEach((key) => announcedKeys.add(key));
}

export function renderAlarm() {
  const [unreviewed, rechecks, problems] = [listUnreviewedAlerts(), listRechecks(), listProblems()];
  const recheckText = rechecks.length > 0 && `CHECK ${rechecks[0].radio_name}`;
  const lines = [recheckText, unreviewed.length > 0 && formatCount(unreviewed.length, "NEW ALERT", "NEW ALERTS")];
  $("alarm").disabled = !lines.some(Boolean);
  renderChildren($("alarm"), $("alarm").disabled ? "No new alert" : lines.map((text) => text && h("span", {}, text)));
  renderChildren($("sound"), isSoundEnabled() ? "Sound is on" : "Turn sound on");
  $("sound").classList.toggle("off", !isSoundEnabled());
  const alertText = unreviewed.length > 0 && `(${unreviewed.length}) ALERT`;
  document.title = [alertText, problems[0]?.title, recheckText, "Skytally"].filter(Boolean).join(" · ");
  announceEvents(
    [...unreviewed, ...rechecks].map((alert) => `${alert.id}/${alert.review.version}`),
    problems.filter((problem) => !problem.isAcknowledged).map((problem) => problem.key),
  );
}

$("alarm").onclick = () => {
  const [selectedAlert, [recheck]] = [getSelectedAlert(), listRechecks()];
  if (recheck && recheck !== selectedAlert) openAlert(recheck.id);
  else if (selectedAlert.answer) openNextAlert();
  else scrollToAlert();
};
$("sound").onclick = () => {
  localStorage.muted = isSoundEnabled() ? "yes" : "no";
  if (localStorage.muted === "no") audioContext.resume().then(() => playTones(ALERT_TONES_HZ.slice(0, 1)));
};
// Browsers start audio only after a user gesture, and may suspend it again when the device sleeps.
addEventListener("click", () => audioContext.resume());
addEventListener("keydown", ({ target }) => target === $("sound") || audioContext.resume());
