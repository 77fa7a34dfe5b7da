// The client of the station's HTTP API, and the store that mirrors the station's state.

const UPDATE_TIMEOUT_MS = 4000;
const REQUEST_TIMEOUT_MS = 8000;
const ERROR_DISPLAY_MS = 6000;

// Not persisted: a duplicated tab would share the ID, and therefore the leased spot check.
const clientId = crypto.getRandomValues(new Uint32Array(2)).join("-");

export const store = {
  run: "",
  settings: { coordinate_format: "dd", basemaps: [] },
  search: { archived_unreviewed_count: 0 },
  drones: [],
  flights: new Map(),
  alerts: new Map(),
  referenceSubjects: new Map(), // Finds of a reference pass's subjects. They are not alerts.
  alertRevision: 0,
  track: [],
  max_track_gap_s: 0,
  faults: [],
  refused: 0,
  refusals: [],
  updatedAtMs: performance.now(),
};
let requestError = null;

export const getUpdateAge_s = () => (performance.now() - store.updatedAtMs) / 1000;
export const isStationUnreachable = () => getUpdateAge_s() * 1000 > UPDATE_TIMEOUT_MS;

// The message of the last failed POST. It expires once the station has been reachable for long enough to read it.
export const getRequestError = () =>
  requestError && store.updatedAtMs - requestError.atMs < ERROR_DISPLAY_MS ? requestError.message : "";

class RequestError extends Error {}
export class RejectedRequestError extends RequestError {}

// A RequestError aborts its caller and is already displayed, so it is not reported as an unhandled rejection.
addEventListener("unhandledrejection", (event) => event.reason instanceof RequestError && event.preventDefault());

async function fetchJson(path, options, timeoutMs = REQUEST_TIMEOUT_MS) {
  const response = await fetch(`/api/${path}`, { ...options, signal: AbortSignal.timeout(timeoutMs) });
  if (response.status === 401) location.reload();
  if (!response.ok) throw new RejectedRequestError(await response.text());
  return response.json();
}

export const getJson = (path, query) => fetchJson(`${path}?${new URLSearchParams(query)}`);

// Throws a RequestError on failure, whose message is displayed until it expires or a POST succeeds.
// With `isErrorLocal`, the caller displays it instead.
export async function postJson(path, fields = {}, { isErrorLocal, timeoutMs } = {}) {
  const body = JSON.stringify({ who: clientId, name: localStorage.name ?? "", ...fields });
  try {
    const headers = { "content-type": "application/json" };
    const result = await fetchJson(path, { method: "POST", headers, body }, timeoutMs);
    requestError = null;
    return result;
  } catch (error) {
    const failure =
      error instanceof RejectedRequestError ? error : new RequestError("That did not reach the station. Try again.");
    if (!isErrorLocal) requestError = { message: failure.message, atMs: performance.now() };
    throw failure;
  }
}

export async function pollUpdates(onUpdate) {
  let cursor = [0, 0, 0];
  for (;;) {
    const [flights, alerts, track] = cursor;
    const update = await getJson("news", { who: clientId, run: store.run, flights, alerts, track }).catch(() => null);
    if (update) {
      cursor = update.cursor;
      applyUpdate(update);
      onUpdate();
    } else {
      await new Promise((resolve) => setTimeout(resolve, 500));
    }
  }
}

// Returns the stored alert. An update can be overtaken by the response to a review, and is then ignored.
export function storeAlert(alert) {
  const id = `${alert.flight}/${alert.number}`;
  if (alert.review.version < store.alerts.get(id)?.review.version) return store.alerts.get(id);
  store.alerts.delete(id);
  store.referenceSubjects.delete(id);
  const collection = alert.is_reference_subject ? store.referenceSubjects : store.alerts;
  return collection.set(id, { ...alert, id, revision: ++store.alertRevision }).get(id);
}

// The station unloads earlier flights, and lists the keys of the remaining ones.
function removeUnloadedFlights(flightKeys) {
  for (const key of store.flights.keys()) {
    if (flightKeys.has(key)) continue;
    store.flights.delete(key);
    for (const collection of [store.alerts, store.referenceSubjects])
      for (const [id, alert] of collection) if (alert.flight === key) collection.delete(id);
    store.alertRevision += 1;
  }
}

function applyUpdate({ cursor, flight_keys, flights, alerts, track, ...fields }) {
  if (fields.run !== store.run)
    Object.assign(store, { flights: new Map(), alerts: new Map(), referenceSubjects: new Map(), track: [] });
  Object.assign(store, fields, { updatedAtMs: performance.now() });
  removeUnloadedFlights(new Set(flight_keys));
  for (const flight of flights) store.flights.set(flight.key, flight);
  alerts.forEach(storeAlert);
  store.track.push(...track);
}
