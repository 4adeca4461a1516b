// Keeps the second half of a double tap or a double click from pressing whatever has just appeared under it.

/** Phones and desktops allow at most this many milliseconds between the two halves by default. */
const DOUBLE_TAP = 500;

const { classList } = document.documentElement;
let timer = null;

/** Makes the page ignore taps and clicks until they pause. The keyboard still works. */
export function ignoreDoubleTap() {
  classList.add("ignores-taps");
  clearTimeout(timer);
  timer = setTimeout(() => classList.remove("ignores-taps"), DOUBLE_TAP);
}

addEventListener("pointerdown", (event) => {
  if (!classList.contains("ignores-taps")) return;
  // This keeps the focus where it is.
  event.preventDefault();
  ignoreDoubleTap();
});
