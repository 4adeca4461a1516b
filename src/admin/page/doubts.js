// Loads the page of doubts that the filter and the pager ask for, keeps it fresh, and exports the filter's rows.

import { download, guarded, hasToken, Refusal, tokenVersion } from "./api.js";
import { asSentence } from "./dialog.js";
import { filter, isFiltered, nothingMatches, offerRoutes, onFilterChange } from "./doubt-filter.js";
import { drawPager, goToPage, onPageChange, pageQuery } from "./doubt-pager.js";
import { drawRows } from "./doubt-rows.js";
import { deselect, showSelection } from "./doubt-selection.js";
import { byId, keepingFocus, number, sentences, write } from "./text.js";

const STALE_AFTER = 5000;

const section = byId("doubts");
const part = (selector) => section.querySelector(selector);
const exportButton = byId("export");

let overview = null;
/** This describes the latest request for the list. The response to any earlier one is dropped. */
let latest = null;
/** This is the query whose rows are on the page. */
let shownQuery = null;

/** Returns a value that changes when the sidecar might let the user read what it has refused. */
const access = () => `${overview.sidecar.started} ${tokenVersion()}`;

/** Reloads the list if it may have changed. It doesn't wait, so that a slow list can't hold up the rest of the page. */
export function updateDoubts(current) {
  overview = current;
  offerRoutes(Object.keys(overview.routes));
  const isLocked = overview.sidecar.needs_token && !hasToken();
  keepingFocus(section, () => (part(".list").hidden = isLocked));
  write(part(".advice"), isLocked ? "The list holds your references, so it needs an admin token." : advice());
  if (isLocked) latest = null;
  else if (latest === null || isDue()) load();
}

function isDue() {
  if (latest.access !== access()) return true;
  // The sidecar logs each request that it forbids, so the page doesn't repeat one.
  if (latest.isPending || latest.isForbidden) return false;
  return latest.inDoubt !== overview.journal.in_doubt || performance.now() > latest.at + STALE_AFTER;
}

function advice() {
  if (overview.journal.in_doubt === 0) return "";
  const hasHandler = Object.values(overview.routes).some((route) => route.reconciles && route.in_doubt > 0);
  const remedy = hasHandler ? "Your service is asked about those on routes with a handler. For any other, look" : "Look";
  return `A payment in doubt may or may not have been made. ${remedy} it up at the gateway, then say which.`;
}

async function load() {
  const query = { ...filter, ...pageQuery() };
  const request = { access: access(), inDoubt: overview.journal.in_doubt, at: performance.now(), isPending: true };
  latest = request;
  const { list, error } = await guarded("GET", "doubts", { query }).then((list) => ({ list }), (error) => ({ error }));
  if (request !== latest) return;
  request.isPending = part("table").ariaBusy = false;
  request.isForbidden = error?.status === 403;
  keepingFocus(section, () => (error ? drawFailure(query, error) : drawList(query, list)));
}

function drawList(query, { doubts, total, is_current: isCurrent }) {
  drawPager(total);
  // The list has shrunk, and the pager has moved to what is now the last page.
  if (pageQuery().offset !== query.offset) return load();
  shownQuery = JSON.stringify(query);
  offerRoutes(doubts.map(({ route }) => route));
  showSelection(doubts, drawRows(doubts));
  const range = `${number(query.offset + 1)} to ${number(query.offset + doubts.length)} of ${number(total)}, oldest first.`;
  drawSummary(sentences([total ? range : nothingMatches(), !isCurrent && "The fleet can't be reached, so other replicas may have more."]), total);
  write(part(".failed"), "");
}

function drawFailure(query, error) {
  // Rows that belong to another filter or page must not pass for the ones that were asked for.
  const keepsRows = shownQuery === JSON.stringify(query) && !part("table").hidden;
  if (!keepsRows) {
    showSelection([], drawRows([]));
    drawSummary("", 0);
  }
  write(part(".failed"), sentences(["The list could not be loaded.", reasonFor(error), keepsRows && "These rows may be out of date."]));
}

function drawSummary(text, total) {
  write(part(".range"), text);
  exportButton.hidden = part(".whole-page").hidden = total === 0;
  byId("clear-filter").hidden = !isFiltered();
}

const reasonFor = (error) => (error instanceof Refusal ? asSentence(error.message) : "The sidecar did not answer.");

function loadForUser() {
  write(part(".result"), "");
  part("table").ariaBusy = true;
  load();
}

exportButton.onclick = async () => {
  if (exportButton.ariaDisabled === "true") return;
  exportButton.ariaDisabled = true;
  write(part(".export-failed"), "");
  try {
    await download("doubts", { ...filter, format: "csv" }, "doubts.csv");
  } catch (error) {
    write(part(".export-failed"), `The list could not be exported. ${reasonFor(error)}`);
  }
  exportButton.ariaDisabled = false;
};
onPageChange(loadForUser);
onFilterChange(() => {
  goToPage(1);
  loadForUser();
});
document.addEventListener("resolved", ({ detail: { ids, summary } }) => {
  deselect(ids);
  write(part(".result"), summary);
  load();
});
