// The buttons that hold a circuit open or closed, end a hold, or reset the circuit.

import { guarded } from "./api.js";
import { ask } from "./dialog.js";
import { byId, fromTemplate } from "./text.js";

const CONTROLS = {
  "force-open": ["Force open", "Every call on this route gets 503, and none reaches the gateway."],
  "force-close": ["Force close", "Every call on this route goes to the gateway, however many fail."],
  "end-hold": ["End hold", "The circuit closes, and the breaker judges the gateway afresh."],
  reset: ["Reset", "Ends any hold, closes the circuit and clears what the breaker has counted."],
};

export function confirmControl(name, action) {
  const [label, effect] = CONTROLS[action];
  const isHold = action.startsWith("force-");
  const path = `circuit-breaker/${encodeURIComponent(name)}/${isHold ? action : "reset"}`;
  ask({
    subject: `${label} “${name}”`,
    effect: `${effect} ${byId("fleet").hidden ? "Other replicas are not affected." : "It acts on every replica in the fleet."}`,
    label,
    content: isHold && holdFields(),
    async send(form, typed) {
      await guarded("POST", path, { query: isHold ? holdQuery(form.elements) : {}, typed });
    },
  });
}

function holdFields() {
  const fields = fromTemplate("hold");
  const [choice, other] = ["duration", "other"].map((name) => fields.querySelector(`[name=${name}]`));
  choice.onchange = () => {
    other.required = choice.value === "other";
    other.parentElement.hidden = !other.required;
  };
  return fields;
}

/** Returns a hold's query. The sidecar parses the duration, so that it is spelt as on the command line. */
function holdQuery({ duration, other, reason }) {
  const length = duration.value === "other" ? other.value : duration.value;
  return { ...(duration.value && { for: length }), ...(reason.value && { reason: reason.value }) };
}
