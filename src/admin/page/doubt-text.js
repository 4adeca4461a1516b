// Puts a doubt's fields into words, for the list, the history and the confirmations.

import { number, oneLine } from "./text.js";

/** This maps each cause to its explanation. The filter offers these causes. */
export const CAUSES = {
  timeout: "The gateway did not answer in time.",
  connection_lost: "The connection broke before the answer came.",
  bad_response: "The gateway's answer could not be read.",
  failure: "The gateway reported a failure, which may have come after it charged.",
  key_in_use: "The gateway said that another request has this key.",
  resend_refused: "An attempt was lost, and the answer to its resend was not final.",
  caller_left: "The caller did not get the answer.",
  sidecar_died: "The sidecar was stopped or killed while the write was in flight.",
  replica_lost: "The replica went silent while the write was in flight.",
  key_unchecked: "The write was not sent, but the journal could not tell whether its key had been sent before.",
  sent_before: "The write was not sent, but an earlier attempt with its key had been.",
};

const CHECK_RESULTS = {
  unknown: "the handler could not tell",
  not_made_too_early: "the handler said not made, too early to rely on",
  failed: "the handler gave no usable answer",
  postponed: "the handler will be told once another attempt at this payment has ended",
  delivered: "the handler took the resolution",
};

export const spaced = (name) => name.replaceAll("_", " ");

/** Returns what people call the payment: its reference, or else the doubt's id. */
export const nameOf = ({ reference, id }) => oneLine(reference ?? id);

export const got2xx = ({ got_2xx: got, status }) => got ?? (status >= 200 && status < 300);

export const repeatsOf = (doubt) => doubt.attempts > 1 && `${number(doubt.attempts)} attempts${got2xx(doubt) ? ", and one got a 2xx" : ""}`;

export const quoted = (note) => note && `“${oneLine(note)}”`;

export function resolutionText({ outcome, by }) {
  return (outcome === "other" ? "resolved with no recorded outcome" : `resolved as ${spaced(outcome)}`) + (by ? ` by ${oneLine(by)}` : "");
}

export const checkResult = ({ result }) => CHECK_RESULTS[result] ?? spaced(result);
