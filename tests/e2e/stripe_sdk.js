// Makes calls with Stripe's Node SDK: reads [resource, method, arguments] a line, and writes each result as a line.
import { createInterface } from "node:readline";
import Stripe from "stripe";

const [url, key, retries] = process.argv.slice(2);
const { hostname, port } = new URL(url);
const stripe = new Stripe(key, {
  host: hostname,
  port,
  protocol: "http",
  maxNetworkRetries: Number(retries),
  telemetry: false,
});

async function call(resource, method, args) {
  try {
    return { value: await stripe[resource][method](...args) };
  } catch (error) {
    if (!(error instanceof Stripe.errors.StripeError)) throw error;
    return { error: { type: error.type, status: error.statusCode, body: { ...error.raw, code: error.code } } };
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await call(...JSON.parse(line))));
}
