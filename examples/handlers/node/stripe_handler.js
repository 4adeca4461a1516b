// This handler finds payments at Stripe, for the routes that `breakerd init stripe` writes.
import Stripe from "stripe";

import { serve } from "./server.js";

const sidecar = new URL(process.env.SIDECAR_URL ?? "http://127.0.0.1:8480");
const stripe = new Stripe(process.env.STRIPE_SECRET_KEY, {
  protocol: "http",
  host: sidecar.hostname,
  port: sidecar.port,
  timeout: 8000, // breakerd waits 10 s for an answer.
  maxNetworkRetries: 0,
  telemetry: false,
});

const searchIn = (resource) => async (reference, tenant) => {
  const query = `metadata["order_id"]:"${reference.replace(/["\\]/g, "\\$&")}"`;
  const payments = [];
  for await (const found of resource.search({ query }, { stripeAccount: tenant })) {
    payments.push({ id: found.id, reference: found.metadata.order_id, outcome: outcomeOf(found) });
  }
  return payments;
};

function outcomeOf({ status, last_payment_error: error, outcome }) {
  if (["succeeded", "requires_capture"].includes(status)) return "made";
  // An intent that has never been tried requires a payment method too, but has no error.
  const isDeclined = ["failed", "canceled"].includes(status) || (status === "requires_payment_method" && error);
  // A decline as a duplicate suggests that another payment went through.
  const isDuplicate = [error?.decline_code, outcome?.reason].includes("duplicate_transaction");
  return isDeclined && !isDuplicate ? "declined" : "unknown";
}

serve({ stripe_payment: searchIn(stripe.paymentIntents), stripe_charge: searchIn(stripe.charges) });
