// Keeps track of which page of doubts is wanted, and draws the controls that change it.

import { byId, number, write } from "./text.js";

const [form, nextAtEnd] = ["pager", "next-page"].map(byId);
const { page: field, size } = form.elements;
const buttons = form.querySelectorAll("button[value]");

let page = 1;
let lastPage = 1;
let limit = Number(size.value);

export const pageQuery = () => ({ offset: (page - 1) * limit, limit });

const targetOf = (button) => ({ first: 1, previous: page - 1, next: page + 1, last: lastPage })[button.value];
const nearest = (wanted) => Math.max(1, Math.min(wanted, lastPage));

export function goToPage(wanted) {
  field.value = page = nearest(wanted);
}

/** Draws the controls for a list of `total` rows. If the list has shrunk, this moves to its last page. */
export function drawPager(total) {
  lastPage = Math.max(1, Math.ceil(total / limit));
  if (page > lastPage) goToPage(lastPage);
  write(form.querySelector(".pages"), `of ${number(lastPage)}`);
  // A button that was really disabled would lose the focus.
  for (const button of buttons) button.ariaDisabled = nearest(targetOf(button)) === page;
  form.hidden = total <= Number(size.options[0].value);
  nextAtEnd.hidden = page === lastPage;
}

export function onPageChange(listener) {
  const go = (wanted) => {
    goToPage(wanted);
    listener();
  };
  for (const button of buttons) button.onclick = () => go(targetOf(button));
  form.onsubmit = (event) => {
    event.preventDefault();
    go(field.valueAsNumber);
  };
  size.onchange = () => {
    // The row that was first stays on the page.
    const { offset } = pageQuery();
    limit = Number(size.value);
    field.value = page = Math.floor(offset / limit) + 1;
    listener();
  };
  nextAtEnd.onclick = () => {
    form.querySelector("[value=next]").focus();
    form.scrollIntoView();
    go(page + 1);
  };
}
