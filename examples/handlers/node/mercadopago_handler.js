// This handler finds payments at Mercado Pago, for the route that `breakerd init mercadopago` writes.
import { MercadoPagoConfig, Payment } from "mercadopago";
import { AppConfig } from "mercadopago/dist/utils/config/index.js";

import { serve } from "./server.js";

// The SDK has no option for its address. This changes it for every client in the process.
AppConfig.BASE_URL = process.env.SIDECAR_URL ?? "http://127.0.0.1:8480";

async function searchPayments(reference, tenant) {
  // In a marketplace only the seller's own token finds the payment, so a missing token must be an error.
  const variable = tenant ? `MERCADOPAGO_ACCESS_TOKEN_${tenant}` : "MERCADOPAGO_ACCESS_TOKEN";
  const accessToken = process.env[variable];
  if (!accessToken) throw new Error(`${JSON.stringify(variable)} is not set`);
  const options = { timeout: 8000, maxRetries: 0 }; // breakerd waits 10 s for an answer.
  const payments = new Payment(new MercadoPagoConfig({ accessToken, options }));
  // The SDK turns a body that isn't JSON into {}, so `results` must not default to an empty list.
  const { paging, results } = await payments.search({ options: { external_reference: reference } });
  if (paging.total > results.length) throw new RangeError("the search has more results than one page holds");
  return results.map((each) => ({ id: String(each.id), reference: each.external_reference, outcome: outcomeOf(each) }));
}

function outcomeOf({ status, status_detail: detail }) {
  if (["approved", "authorized"].includes(status)) return "made";
  const isDeclined = ["rejected", "cancelled"].includes(status);
  // A decline as a duplicate suggests that another payment went through.
  const isDuplicate = detail === "cc_rejected_duplicated_payment";
  return isDeclined && !isDuplicate ? "declined" : "unknown";
}

serve({ mercadopago_payment: searchPayments });
