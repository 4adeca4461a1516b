// Asks for confirmation before a change. Each question has its own dialog, so a late response can't affect another.

import { Refusal } from "./api.js";
import { byId, fromTemplate, plain, write } from "./text.js";

/**
 * Shows a dialog with any extra `fields`. On confirmation it calls `send` with the form and the token that was typed,
 * and `send` throws if the request is refused.
 */
export function ask({ subject, effect, label, fields, needsToken = false, send }) {
  const dialog = fromTemplate("dialog");
  const part = (selector) => dialog.querySelector(selector);
  const [form, token, refusal] = [part("form"), part("[name=token]"), part(".refusal")];
  part("h2").textContent = dialog.ariaLabel = `${plain(subject)}?`;
  part(".effect").textContent = effect;
  if (fields) part("fieldset").prepend(fields);
  token.parentElement.hidden = !needsToken;

  const setSending = (isSending) => {
    if (isSending) part(".cancel").focus();
    part("fieldset").disabled = part(".proceed").disabled = isSending;
    part(".sending").hidden = !isSending;
    part(".proceed").textContent = isSending ? "Sending…" : label;
    part(".cancel").textContent = isSending ? "Close" : "Cancel";
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const typed = token.value.trim();
    token.value = refusal.textContent = "";
    setSending(true);
    const error = await attempt(() => send(form, typed), typed);
    setSending(false);
    if (!dialog.open) write(byId("outcome"), `${subject}: ${error ? explain(error, typed) : "done."}`);
    else if (error) refusal.textContent = explain(error, typed);
    else dialog.close();
    if (error?.status === 401) {
      token.parentElement.hidden = false;
      token.focus();
    }
    document.dispatchEvent(new Event("refresh"));
  };
  part(".cancel").onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();

  setSending(false);
  write(byId("outcome"), "");
  document.body.append(dialog);
  dialog.showModal();
  if (needsToken) token.focus();
}

/** Calls `send`, and returns its error, or null if it succeeded. */
async function attempt(send, typed) {
  if (/[^!-~]/.test(typed)) return new Refusal(401, "");
  return send().then(() => null, (error) => error);
}

function explain(error, typed) {
  if (!(error instanceof Refusal)) return "The sidecar did not answer: look at the state before trying again.";
  if (error.status !== 401) return error.message;
  if (/[^!-~]/.test(typed)) return "A token has only ASCII letters, digits and signs.";
  return typed ? "That is not the admin token." : "This sidecar needs its admin token.";
}
