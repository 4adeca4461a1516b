// Draws the table of outages.

import { get } from "./api.js";
import { byId, fillTable, number, span, stamp } from "./text.js";

const FIRST = 8;
const MORE = 100;

const section = byId("outages");
let limit = FIRST;
let listed = [];

export const lasted = ({ began, ended }, now) => span((ended ? Date.parse(ended) : now) - Date.parse(began));

const refused = ({ refused, mode, would_refuse: would }) => number(refused) + (mode === "shadow" ? ` (${number(would)} if enforced)` : "");

export const cost = (outage) => `${number(outage.failed)} failed, ${refused(outage)} refused, ${number(outage.in_doubt)} put in doubt`;

/** Returns a route's outages that the page knows of: those in the table, and the route's latest. */
export function outagesOf({ name, last_outage: latest }) {
  return [...listed.filter(({ route, began }) => route === name && began !== latest?.began), ...(latest ? [latest] : [])];
}

export async function updateOutages(now) {
  const { outages, total } = await get("outages", { limit });
  listed = outages;
  const rows = fillTable(section, "outage", outages, ({ route, began }) => began + route, (outage) => [
    outage.route,
    stamp(outage.began),
    outage.reason,
    outage.ended ? `${stamp(outage.ended)}\n${outage.end_reason}` : "not yet",
    lasted(outage, now),
    number(outage.failed),
    refused(outage),
    number(outage.in_doubt),
  ]);
  rows.forEach((row, index) => (row.dataset.state = outages[index].ended ? "" : "open"));
  section.querySelector(".note").hidden = total > 0;
  section.querySelector(".more").hidden = total <= outages.length;
}

section.querySelector(".more").onclick = () => {
  limit += MORE;
  document.dispatchEvent(new Event("refresh"));
};
