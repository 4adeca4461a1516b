// This module decides what to tell breakerd and what to do to the order. It is the same for every gateway.
import * as orders from "./orders.js";

const STATUS_AFTER = { made: "paid", declined: "declined", not_made: "queued" };

// `searches` maps a route to its search, which takes a reference and a tenant. A search returns a list of
// { id, reference, outcome }, and must throw unless it has the gateway's whole answer.
export async function reconcile(doubt, searches) {
  // A refund or a capture may have its order's reference too, so only the route says what is in doubt.
  const search = searches.get(doubt.route);
  const order = await orders.read(doubt.reference);
  if (!search || !order) return { outcome: "unknown", note: "the handler doesn't know this route or this order" };
  if (doubt.resolution) {
    await applyResolution(doubt, order);
    return {};
  }
  const [outcome, note] = await lookUp(doubt, order, search);
  return { outcome, note };
}

async function lookUp(doubt, order, search) {
  if (!isAboutLatestTry(doubt, order)) return ["unknown", "the order has been tried again since"];
  // A webhook may have come first. A decline is checked all the same, since its webhook may be for an earlier try.
  if (order.status === "paid") return ["made", order.payment_id ?? "the order is paid"];
  let found;
  try {
    // A search may ignore case, or match a longer reference.
    found = (await search(order.id, doubt.tenant)).filter((payment) => payment.reference === order.id);
  } catch (error) {
    console.error("the search failed:", error);
    return ["unknown", `the search failed with ${error.constructor.name}`];
  }

  // Earlier tries' declines are left out by count, because two clocks can't tell tries that are a second apart.
  const declines = found.filter((payment) => payment.outcome === "declined").slice(order.earlier_declines);
  const payments = [...found.filter((payment) => payment.outcome !== "declined"), ...declines];
  // The search may lag, so the order stays as it is until breakerd delivers this as a resolution.
  if (payments.length === 0) return ["not_made", "the search found nothing"];
  if (payments.length > 1) return ["unknown", `the search found ${payments.length} payments`];
  const [payment] = payments;
  if (payment.outcome === "made") {
    await orders.update(order, { status: "paid", payment_id: payment.id });
    return ["made", payment.id];
  }
  if (payment.outcome === "declined") {
    await orders.update(order, { status: "declined" });
    return ["declined", "the gateway declined it"];
  }
  return ["unknown", `${payment.id} is neither paid nor declined`];
}

async function applyResolution(doubt, order) {
  const { outcome, time, replaced = [] } = doubt.resolution;
  const status = STATUS_AFTER[outcome];
  const resolvedAt = Date.parse(time);
  // Deliveries repeat, and one can arrive after its own correction.
  if (!status || (doubt.id === order.resolved_doubt && resolvedAt <= order.resolved_at)) return;
  // A correction puts the order back to waiting, unless the gateway itself has shown that it is paid.
  const undone = replaced.map((earlier) => STATUS_AFTER[earlier.outcome]);
  const isWaiting = order.status === "waiting" || (undone.includes(order.status) && !order.payment_id);
  // Money that was taken pays the order, whichever try took it.
  if (status === "paid" || (isWaiting && isAboutLatestTry(doubt, order))) {
    await orders.update(order, { status, resolved_doubt: doubt.id, resolved_at: resolvedAt });
  } else if (status !== order.status) {
    console.warn(`order ${JSON.stringify(order.id)} stays ${order.status}, though a doubt was ${outcome}`);
  }
}

function isAboutLatestTry(doubt, order) {
  return Date.parse(doubt.last_ended ?? doubt.time) >= order.waiting_since;
}
