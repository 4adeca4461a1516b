// Formats numbers and times, and puts text in the page. Text from the sidecar is never parsed as HTML.

const STAMP = new Intl.DateTimeFormat("en", {
  year: "numeric", month: "2-digit", day: "2-digit", hour: "2-digit", minute: "2-digit", second: "2-digit",
  hourCycle: "h23", timeZoneName: "short",
});
const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

export const byId = (id) => document.getElementById(id);
export const words = (name) => name.replaceAll("_", "-");
export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const rate = (value) => (value < 10 ? value.toFixed(1) : number(Math.round(value)));
export const sentences = (parts) => parts.filter(Boolean).join(" ");
export const byName = new Intl.Collator([], { numeric: true }).compare;
export const capital = (text) => text[0].toUpperCase() + text.slice(1);

/** Formats a time in the reader's zone. The zone is named, because the time may be pasted to someone in another. */
export function stamp(time) {
  const part = Object.fromEntries(STAMP.formatToParts(new Date(time)).map(({ type, value }) => [type, value]));
  return `${part.year}-${part.month}-${part.day} ${part.hour}:${part.minute}:${part.second} ${part.timeZoneName}`;
}

/** Formats a duration. One of an hour or more is rounded to the minute. */
export function span(ms) {
  if (ms < 10) return `${Math.max(0, ms).toFixed(1)} ms`;
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 10e3) return `${(ms / 1e3).toFixed(1)} s`;
  const seconds = ms < 3600e3 ? Math.round(ms / 1e3) : Math.round(ms / 60e3) * 60;
  const parts = UNITS.map(([size, unit], index) => [Math.floor((seconds % (UNITS[index - 1]?.[0] ?? Infinity)) / size), unit]);
  return parts.filter(([amount]) => amount > 0).map((part) => part.join(" ")).join(" ");
}

/** Says how long ago `time` was. It is coarser than `span`, so that a line doesn't wrap anew each second. */
export function ago(time, now) {
  const age = now - Date.parse(time);
  return `${age < 120e3 ? `${Math.max(1, Math.round(age / 1e3))} s` : span(age - (age % 60e3))} ago`;
}

/** Lists the first `most` names, and says how many more there are. */
export function some(names, most) {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${number(names.length - most)} more` : "");
}

/** Replaces the characters that set text direction, with which a caller's text could pass for another's. */
export const plain = (text) => String(text ?? "").replace(/[\u202a-\u202e\u2066-\u2069]/g, "\ufffd");

/** Replaces line breaks, with which a caller's text could pass for another line of the page's own. */
export const oneLine = (text) => text.replace(/[\n\r\u2028\u2029]+/g, " ");

export function element(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: plain(text) });
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Sets a node's text only if it has changed, so that a selection survives and a screen reader doesn't repeat it. */
export function write(node, text) {
  const shown = plain(text);
  if (node.textContent !== shown) node.textContent = shown;
}

/** Makes `nodes` the children of `parent`, in order. The node with the focus is never moved, since it would lose it. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = null;
  for (const node of nodes.toReversed()) {
    const isInPlace = node.parentNode === parent && (node.nextElementSibling === next || node.contains(document.activeElement));
    if (!isInPlace) parent.insertBefore(node, next);
    next = node;
  }
}

/**
 * Calls `change`. If that removes or hides what had the focus, the focus goes to the section. It doesn't go to the next
 * button, where a second Enter would act on something else.
 */
export function keepingFocus(section, change) {
  const focused = document.activeElement;
  const wasInside = section.contains(focused);
  change();
  if (wasInside && (!focused.isConnected || focused.closest("[hidden]"))) section.focus({ preventScroll: true });
}

/**
 * Fills a section's table with a row for each item, and returns the rows. A row is reused while its key stays, and a
 * cell whose text is null keeps what the template put in it.
 */
export function fillTable(section, template, items, key, cells) {
  const body = section.querySelector("tbody");
  const known = new Map([...body.rows].map((row) => [row.dataset.key, row]));
  const headings = section.querySelector("thead tr").cells;
  const rows = items.map((item) => {
    const row = known.get(key(item)) ?? fromTemplate(template);
    row.dataset.key = key(item);
    cells(item).forEach((text, index) => {
      if (text === null) return;
      write(row.cells[index], text);
      row.cells[index].dataset.label = headings[index].textContent;
    });
    return row;
  });
  arrange(body, rows);
  section.querySelector("table").hidden = rows.length === 0;
  return rows;
}
