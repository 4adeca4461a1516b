// Lists the payments in doubt, with buttons to resolve them.

import { guarded, hasToken } from "./api.js";
import { ask } from "./dialog.js";
import { byId, fillTable, number, stamp, write } from "./text.js";

const FIRST = 10;
const MORE = 100;
const MOST = 1000;
const STALE_AFTER = 10e3;
const VERDICTS = {
  made: ["Was made", "The gateway has this payment. It leaves the list."],
  not_made: ["Was not made", "The gateway doesn't have this payment. It leaves the list, and its key may be sent again."],
};

const section = byId("doubts");
const [note, unlock, more] = [".note", ".unlock", ".more"].map((selector) => section.querySelector(selector));
let limit = FIRST;
/** This holds the total, the limit and the time of the last request for the list. */
let lastRequest = {};
/** This says why the sidecar refused to show the list. It logs each refusal, so the page doesn't ask again. */
let forbidden = null;

export async function updateDoubts({ journal, sidecar }, now) {
  const total = journal.in_doubt;
  section.hidden = byId("to-doubts").hidden = total === 0;
  const isLocked = sidecar.needs_token && !hasToken();
  unlock.hidden = !isLocked;
  if (total === 0 || isLocked || forbidden?.run === sidecar.started) {
    lastRequest = {};
    return draw([], isLocked ? "The list holds your references, so it needs the admin token." : (forbidden?.note ?? ""), false);
  }
  if (lastRequest.total === total && lastRequest.limit === limit && now < lastRequest.at + STALE_AFTER) return;
  try {
    const { doubts, next, is_current: isCurrent } = await guarded("GET", "doubts", { limit });
    lastRequest = { total, limit, at: now };
    const part = next ? ` These are the oldest ${number(doubts.length)} of ${number(total)}; “breakerd doubts --csv” lists them all.` : "";
    const fleet = isCurrent ? "" : " The fleet can't be reached, so other replicas may have more.";
    draw(doubts, `Each may or may not have been made: look it up at the gateway, then say which.${part}${fleet}`, next && limit < MOST);
  } catch (error) {
    if (error.status === 403) forbidden = { run: sidecar.started, note: `The list is guarded like a control: ${error.message}.` };
  }
}

function draw(doubts, text, hasMore) {
  const hadFocus = section.contains(document.activeElement);
  const rows = fillTable(section, "doubt", doubts, ({ id }) => id, (doubt) => [
    stamp(doubt.time),
    doubt.route,
    payment(doubt),
    doubt.cause.replaceAll("_", " ") + (doubt.status ? `, status ${doubt.status}` : "") + repeats(doubt),
    doubt.replica,
  ]);
  rows.forEach((row, index) => {
    for (const button of row.querySelectorAll("button")) button.onclick = () => confirmVerdict(doubts[index], button.value);
  });
  write(note, text);
  more.hidden = !hasMore;
  // Focus goes to the section and not to the next row's button, where a second Enter would resolve another payment.
  if (hadFocus && !section.contains(document.activeElement)) section.focus({ preventScroll: true });
}

function repeats({ attempts, got_2xx: got2xx }) {
  return attempts > 1 ? `\n${number(attempts)} attempts${got2xx ? ", and one got a 2xx" : ""}` : "";
}

/** Returns the identifiers by which a payment can be looked up, one on each line. */
function payment({ id, reference, tenant, upstream_request_id: request, key_hash: key, trace_id: trace }) {
  const ids = [["tenant", tenant], ["request", request], ["key hash", key], ["trace", trace], ["id", id]];
  return [reference, ...ids.map(([name, value]) => value && `${name} ${value}`)].filter(Boolean).join("\n");
}

function confirmVerdict(doubt, verdict) {
  const [label, effect] = VERDICTS[verdict];
  ask({
    subject: `Resolve “${doubt.reference ?? doubt.id}” as ${verdict.replace("_", " ")}`,
    effect: `${doubt.method} on “${doubt.route}” at ${stamp(doubt.time)}. ${effect} This can't be undone.`,
    label,
    send: (form, token) => guarded("POST", `doubts/${doubt.id}/resolve`, { as: verdict, attempts: doubt.attempts }, token).finally(() => (lastRequest = {})),
  });
}

unlock.onclick = () => ask({
  subject: "Show the payments in doubt",
  effect: "The token is kept until this page is closed or reloaded.",
  label: "Show",
  needsToken: true,
  send: (form, token) => guarded("GET", "doubts", { limit: 1 }, token),
});
more.onclick = () => {
  limit = Math.min(MOST, limit + MORE);
  document.dispatchEvent(new Event("refresh"));
};
