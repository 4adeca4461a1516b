// Shows all that is known about one doubt: its identifiers, its attempts, its last check and its resolutions.

import { ask } from "./dialog.js";
import { CAUSES, checkResult, nameOf, quoted, repeatsOf, resolutionText, spaced } from "./doubt-text.js";
import { capital, element, fromTemplate, number, oneLine, sentences, stamp } from "./text.js";

export function showHistory(doubt) {
  const content = fromTemplate("history");
  content.querySelector("ol").append(...events(doubt).map(eventItem));
  for (const [name, value] of facts(doubt)) {
    if (value) content.querySelector("dl").append(element("dt", name), element("dd", oneLine(value)));
  }
  ask({ subject: `History of “${nameOf(doubt)}”`, content });
}

/** Returns the time and the description of each thing that happened to the payment, oldest first. */
function events(doubt) {
  const { resolution } = doubt;
  const resolutions = resolution ? [...(resolution.replaced ?? []), resolution] : [];
  return [
    [doubt.time, sentences([`Put in doubt: ${spaced(doubt.cause)}${doubt.status ? `, status ${doubt.status}` : ""}.`, CAUSES[doubt.cause]])],
    ...(doubt.attempts > 1 ? [[doubt.last_ended, `The last attempt ended. There were ${repeatsOf(doubt)}.`]] : []),
    ...resolutions.map((each) => [
      each.time,
      sentences([`${capital(resolutionText(each))}.`, quoted(each.note), each !== resolution && "This was corrected later."]),
    ]),
  ];
}

function eventItem([time, text]) {
  const item = element("li", text);
  item.prepend(element("time", stamp(time)));
  return item;
}

function facts(doubt) {
  const { last_check: check } = doubt;
  return [
    ["Last check", check ? sentences([`${stamp(check.time)}: ${checkResult(check)}.`, quoted(check.note)]) : "none"],
    ["Checks", check && number(check.count)],
    ["Next check", check?.next && stamp(check.next)],
    ["Service", doubt.awaits_delivery && "Its handler has yet to take the resolution."],
    ["Call", `${doubt.method} on ${doubt.route}`],
    ["Replica", doubt.replica],
    ["Tenant", doubt.tenant],
    ["Request", doubt.upstream_request_id],
    ["Key hash", doubt.key_hash],
    ["Trace", doubt.trace_id],
    ["Id", doubt.id],
  ];
}
