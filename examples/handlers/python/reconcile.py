"""This module decides what to tell breakerd and what to do to the order. It is the same for every gateway."""

import logging
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

import orders

STATUS_AFTER = {"made": "paid", "declined": "declined", "not_made": "queued"}


class Payment(NamedTuple):
    id: str
    reference: str | None
    outcome: Literal["made", "declined", "unknown"]


Doubt = Mapping[str, Any]
# A search takes a reference and a tenant. It must raise an error unless it has the gateway's whole answer.
Search = Callable[[str, str | None], list[Payment]]


def reconcile(doubt: Doubt, searches: Mapping[str, Search]) -> dict[str, str]:
    # A refund or a capture may have its order's reference too, so only the route says what is in doubt.
    search = searches.get(doubt["route"])
    order = orders.read(doubt.get("reference"))
    if not search or not order:
        return {"outcome": "unknown", "note": "the handler doesn't know this route or this order"}
    if "resolution" in doubt:
        apply_resolution(doubt, order)
        return {}
    outcome, note = look_up(doubt, order, search)
    return {"outcome": outcome, "note": note}


def look_up(doubt: Doubt, order: orders.Order, search: Search) -> tuple[str, str]:
    if not is_about_latest_try(doubt, order):
        return "unknown", "the order has been tried again since"
    # A webhook may have come first. A decline is checked all the same, since its webhook may be for an earlier try.
    if order.status == "paid":
        return "made", order.payment_id or "the order is paid"
    try:
        # A search may ignore case, or match a longer reference.
        found = [payment for payment in search(order.id, doubt.get("tenant")) if payment.reference == order.id]
    except Exception as error:
        logging.exception("the search failed")
        return "unknown", f"the search failed with {type(error).__name__}"

    # Earlier tries' declines are left out by count, because two clocks can't tell tries that are a second apart.
    declines = [payment for payment in found if payment.outcome == "declined"][order.earlier_declines :]
    payments = [payment for payment in found if payment.outcome != "declined"] + declines
    if not payments:
        # The search may lag, so the order stays as it is until breakerd delivers this as a resolution.
        return "not_made", "the search found nothing"
    if len(payments) > 1:
        return "unknown", f"the search found {len(payments)} payments"
    (payment,) = payments
    if payment.outcome == "made":
        orders.update(order, status="paid", payment_id=payment.id)
        return "made", payment.id
    if payment.outcome == "declined":
        orders.update(order, status="declined")
        return "declined", "the gateway declined it"
    return "unknown", f"{payment.id} is neither paid nor declined"


def apply_resolution(doubt: Doubt, order: orders.Order) -> None:
    resolution = doubt["resolution"]
    status, time = STATUS_AFTER.get(resolution["outcome"]), milliseconds(resolution["time"])
    # Deliveries repeat, and one can arrive after its own correction.
    if not status or (doubt["id"] == order.resolved_doubt and time <= order.resolved_at):
        return
    # A correction puts the order back to waiting, unless the gateway itself has shown that it is paid.
    undone = [STATUS_AFTER.get(earlier["outcome"]) for earlier in resolution.get("replaced", [])]
    is_waiting = order.status == "waiting" or (order.status in undone and not order.payment_id)
    # Money that was taken pays the order, whichever try took it.
    if status == "paid" or (is_waiting and is_about_latest_try(doubt, order)):
        orders.update(order, status=status, resolved_doubt=doubt["id"], resolved_at=time)
    elif status != order.status:
        logging.warning("order %r stays %s, though a doubt was %s", order.id, order.status, resolution["outcome"])


def is_about_latest_try(doubt: Doubt, order: orders.Order) -> bool:
    return milliseconds(doubt.get("last_ended") or doubt["time"]) >= order.waiting_since


def milliseconds(time: str) -> int:
    return round(datetime.fromisoformat(time).timestamp() * 1000)
