// Turns the search form above the doubts into a query, and says in words when that query matches nothing.

import { CAUSES, spaced } from "./doubt-text.js";
import { arrange, byId, byName, plain, sentences } from "./text.js";

const form = byId("doubt-filter");
const { reference, route, cause, state } = form.elements;
const routeOptions = new Map();

/** This is the filter in force. Text that has been typed but not yet searched for is not part of it. */
export let filter = { state: "open" };
/** Until the user chooses a state, the list has the open doubts and a search has the resolved ones too. */
let hasChosenState = false;

export const isFiltered = () => Object.keys(filter).length > 1 || filter.state !== "open";

export function onFilterChange(listener) {
  const apply = () => {
    const wanted = reference.value.trim();
    if (!hasChosenState) state.value = wanted ? "all" : "open";
    const terms = { reference: wanted, route: route.value, cause: cause.value, state: state.value };
    filter = Object.fromEntries(Object.entries(terms).filter(([, value]) => value));
    listener();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    apply();
  };
  reference.oninput = () => reference.value === "" && apply();
  route.onchange = cause.onchange = apply;
  state.onchange = () => {
    hasChosenState = true;
    apply();
  };
  byId("clear-filter").onclick = () => {
    form.reset();
    hasChosenState = false;
    apply();
  };
}

/** Adds routes to the filter's choices. None is ever taken away, since a removed route may still have doubts. */
export function offerRoutes(names) {
  const added = names.filter((name) => !routeOptions.has(name));
  if (added.length === 0) return;
  for (const name of added) routeOptions.set(name, new Option(plain(name), name));
  const chosen = route.value;
  arrange(route, [route.options[0], ...[...routeOptions.keys()].sort(byName).map((name) => routeOptions.get(name))]);
  route.value = chosen;
}

export function nothingMatches() {
  if (!isFiltered()) return "No payment is in doubt.";
  const kind = filter.state === "all" ? "doubt, open or resolved," : `${filter.state} doubt`;
  const terms = [
    filter.reference && `the reference “${filter.reference}”`,
    filter.route && `the route “${filter.route}”`,
    filter.cause && `the cause “${spaced(filter.cause)}”`,
  ].filter(Boolean);
  return sentences([
    `No ${kind} ${terms.length ? `has ${terms.join(" and ")}` : "is on record"}.`,
    filter.reference && "A reference must match exactly, and a payment that was never in doubt is not listed.",
  ]);
}

cause.append(...Object.keys(CAUSES).map((name) => new Option(spaced(name), name)));
