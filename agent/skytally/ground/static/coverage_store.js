// Mirrors the search's segments and its POD. They have their own poll, so that they never delay an alert.

import { getJson } from "./api.js";

const MAX_CURRENT_AGE_S = 5;
const RETRY_DELAY_MS = 500;

export const coverage = {
  versions: { result: "", plan: "" },
  plan: { min_pod: null, segments: [] },
  result: null,
  bands: [],
  fault: "",
  collectedAtMs: performance.now(),
};

// The age of the newest record that the result is certain to include, or 0 while the result is current.
export function getCoverageLag_s() {
  const age_s = (performance.now() - coverage.collectedAtMs) / 1000;
  return age_s > MAX_CURRENT_AGE_S ? age_s : 0;
}

export async function pollCoverage(onChange) {
  for (;;) {
    const update = await getJson("coverage", coverage.versions).catch(() => null);
    if (update) {
      const { age_s, ...fields } = update;
      Object.assign(coverage, fields, { collectedAtMs: performance.now() - age_s * 1000 });
      if ("result" in update || "plan" in update) onChange();
    } else {
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
  }
}
