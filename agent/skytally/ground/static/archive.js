// The dialog that describes the current search, starts a new one, and lists the earlier flights a page at a time.

import { getJson, postJson, store } from "./api.js";
import { $, formatCount, formatTime, h, renderChildren } from "./dom.js";
import { listUnreviewedAlerts } from "./selection.js";

let pageIndex = 0;
let displayedSearchNumber = 0;

export function renderArchiveNotice() {
  const { archived_unreviewed_count: count } = store.search;
  $("archive-notice").hidden = !count;
  renderChildren($("archive-notice"), `Earlier flights have ${formatCount(count, "unanswered alert")}…`);
}

function createFlightRow({ key, drone, flight_id, start_utc_s, is_open, unreviewed_count, confirmed_count }) {
  const counts = is_open ? "open on the page" : `${unreviewed_count} unanswered, ${confirmed_count} confirmed`;
  const details = h("small", {}, `${formatTime(start_utc_s ?? NaN)} · ${counts}`);
  return h(
    "li",
    { "data-flight": key },
    h("span", {}, `${drone}, ${flight_id}`, details),
    !is_open && h("button", { "data-action": "open" }, "Open"),
    h("button", { "data-action": "add" }, "Add to this search"),
  );
}

async function showPage(index) {
  const { flights, has_next_page } = await getJson("archive", { page: index });
  pageIndex = index;
  renderChildren($("archive-list"), flights.length ? flights.map(createFlightRow) : h("li", {}, "None."));
  $("archive-previous").disabled = index === 0;
  $("archive-next").disabled = !has_next_page;
}

function openDialog() {
  const { number, first_utc_s, flight_count } = store.search;
  displayedSearchNumber = number;
  const startText = first_utc_s === null ? "" : ` since ${formatTime(first_utc_s)}`;
  renderChildren($("search-summary"), `${formatCount(flight_count, "flight")}${startText}.`);
  $("archive").showModal();
  showPage(0);
}

$("archive-open").onclick = $("archive-notice").onclick = openDialog;
$("archive-previous").onclick = () => showPage(pageIndex - 1);
$("archive-next").onclick = () => showPage(pageIndex + 1);
$("archive-list").onclick = async ({ target }) => {
  const { action } = target.dataset;
  if (!action || (action === "add" && !confirm("Count this flight's ground as seen in this search?"))) return;
  $("archive").close();
  await postJson("archive/open", { flight: +target.closest("li").dataset.flight, add_to_search: action === "add" });
};
$("search-start").onclick = async () => {
  const count = listUnreviewedAlerts().length;
  const warning = count ? ` NOT ANSWERED YET: ${formatCount(count, "alert")}.` : "";
  if (!confirm(`Clear the map and the alerts on every page? Their flights become earlier flights.${warning}`)) return;
  $("archive").close();
  await postJson("search", { current_search: displayedSearchNumber });
};
