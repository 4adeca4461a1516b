// The buttons with which the user gives a token, or another one.

import { guarded, hasToken } from "./api.js";
import { ask } from "./dialog.js";
import { write } from "./text.js";

const buttons = document.querySelectorAll(".give-token");

export function drawTokenButtons({ needs_token: needsToken }) {
  for (const button of buttons) {
    button.hidden = !needsToken;
    write(button, hasToken() ? "Change the token" : "Enter a token");
  }
}

function askForToken() {
  ask({
    subject: hasToken() ? "Use another token" : "Use a token",
    effect: "The token is kept until this page is closed or reloaded.",
    label: "Use",
    needsToken: true,
    // Every role may read the doubts, so this request tells a good token from a bad one.
    async send(form, typed) {
      await guarded("GET", "doubts", { query: { limit: 1 }, typed });
    },
  });
}

for (const button of buttons) button.onclick = askForToken;
