// Keeps the selected doubts across pages, filters and refreshes, and draws the bar that resolves them together.

import { confirmResolution, MOST_AT_ONCE } from "./doubt-resolve.js";
import { byId, keepingFocus, number, sentences, write } from "./text.js";

const [section, bar, wholePage] = ["doubts", "selection", "select-page"].map(byId);
const outcomeButtons = bar.querySelectorAll("button[value]");

/** This maps an id to the doubt as it was when the user selected it, so that a later attempt is not resolved unseen. */
const selected = new Map();
/** This holds each doubt on the page with its checkbox. */
let shown = [];

export function showSelection(doubts, rows) {
  shown = doubts.map((doubt, index) => ({ doubt, box: rows[index].querySelector("input") }));
  for (const { doubt, box } of shown) box.onchange = () => select([doubt], box.checked);
  draw();
}

export function deselect(ids) {
  for (const id of ids) selected.delete(id);
  draw();
}

function select(doubts, isSelected) {
  for (const doubt of doubts) {
    if (!isSelected) selected.delete(doubt.id);
    else if (!selected.has(doubt.id)) selected.set(doubt.id, doubt);
  }
  draw();
}

function draw() {
  for (const { doubt, box } of shown) box.checked = selected.has(doubt.id);
  const here = shown.filter(({ box }) => box.checked).length;
  wholePage.checked = here > 0 && here === shown.length;
  wholePage.indeterminate = here > 0 && here < shown.length;

  const isTooMany = selected.size > MOST_AT_ONCE;
  write(bar.querySelector("p"), sentences([
    `${number(selected.size)} selected${selected.size > here ? `, ${number(selected.size - here)} of them not on this page` : ""}.`,
    isTooMany && `At most ${number(MOST_AT_ONCE)} can be resolved at once.`,
  ]));
  for (const button of outcomeButtons) button.disabled = isTooMany;
  keepingFocus(section, () => (bar.hidden = selected.size === 0));
}

wholePage.onchange = () => select(shown.map(({ doubt }) => doubt), wholePage.checked);
bar.querySelector(".clear").onclick = () => deselect([...selected.keys()]);
for (const button of outcomeButtons) button.onclick = () => confirmResolution([...selected.values()], button.value);
