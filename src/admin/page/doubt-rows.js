// Draws the table of doubts, with each row's buttons.

import { showHistory } from "./doubt-history.js";
import { confirmCorrection, confirmResolution } from "./doubt-resolve.js";
import { checkResult, nameOf, quoted, repeatsOf, resolutionText, spaced } from "./doubt-text.js";
import { byId, fillTable, oneLine, plain, stamp } from "./text.js";

const lines = (parts) => parts.filter(Boolean).join("\n");

/** Draws a row for each doubt, and returns the rows. */
export function drawRows(doubts) {
  const rows = fillTable(byId("doubts"), "doubt", doubts, ({ id }) => id, (doubt) => [
    null,
    identifiers(doubt),
    stamp(doubt.time),
    doubt.route,
    lines([spaced(doubt.cause), doubt.status && `status ${doubt.status}`, repeatsOf(doubt)]),
    stateOf(doubt),
  ]);
  rows.forEach((row, index) => drawControls(row, doubts[index]));
  return rows;
}

/** Returns the identifiers by which a payment can be looked up, one on each line. Its history has the rarer ones. */
function identifiers({ id, reference, tenant, upstream_request_id: request, key_hash: key }) {
  const ids = [["tenant", tenant], ["request", request], ["key hash", !reference && key], ["id", !reference && id]];
  return lines([reference, ...ids.map(([name, value]) => value && `${name} ${value}`)].map((line) => line && oneLine(line)));
}

function stateOf({ resolution, last_check: check, awaits_delivery: awaitsDelivery }) {
  if (!resolution) return lines(["open", check && `last check: ${checkResult(check)}`]);
  return lines([
    resolutionText(resolution) + (resolution.replaced?.length ? " (a correction)" : ""),
    quoted(resolution.note),
    awaitsDelivery && "the handler has yet to take this",
  ]);
}

function drawControls(row, doubt) {
  const name = plain(nameOf(doubt));
  const part = (selector) => row.querySelector(selector);
  part("input").ariaLabel = `Select ${name}`;
  part("[role=group]").ariaLabel = name;
  for (const button of row.querySelectorAll("button[value]")) {
    button.hidden = Boolean(doubt.resolution);
    button.onclick = () => confirmResolution([doubt], button.value);
  }
  part(".correct").hidden = !doubt.resolution;
  part(".correct").onclick = () => confirmCorrection(doubt);
  part(".show-history").onclick = () => showHistory(doubt);
}
