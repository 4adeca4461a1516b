"""This handler finds payments at Stripe, for the routes that `breakerd init stripe` writes."""

import os
import re

import stripe
from reconcile import Payment
from server import serve

client = stripe.StripeClient(
    os.environ["STRIPE_SECRET_KEY"],
    base_addresses={"api": os.environ.get("SIDECAR_URL", "http://127.0.0.1:8480")},
    http_client=stripe.RequestsClient(timeout=8),  # breakerd waits 10 s for an answer.
    max_network_retries=0,
)


def query(reference: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", reference)
    return f'metadata["order_id"]:"{escaped}"'


def search_intents(reference: str, tenant: str | None) -> list[Payment]:
    found = client.v1.payment_intents.search({"query": query(reference)}, {"stripe_account": tenant})
    return [payment(each, getattr(each, "last_payment_error", None)) for each in found.auto_paging_iter()]


def search_charges(reference: str, tenant: str | None) -> list[Payment]:
    found = client.v1.charges.search({"query": query(reference)}, {"stripe_account": tenant})
    return [payment(each, getattr(each, "outcome", None)) for each in found.auto_paging_iter()]


def payment(found: stripe.PaymentIntent | stripe.Charge, detail: object) -> Payment:
    reference = getattr(found.metadata, "order_id", None)
    if found.status in ("succeeded", "requires_capture"):
        return Payment(found.id, reference, "made")
    # An intent that has never been tried requires a payment method too, but has no error.
    is_declined = found.status in ("failed", "canceled") or (found.status == "requires_payment_method" and detail)
    # A decline as a duplicate suggests that another payment went through.
    is_duplicate = "duplicate_transaction" in (getattr(detail, "decline_code", None), getattr(detail, "reason", None))
    return Payment(found.id, reference, "declined" if is_declined and not is_duplicate else "unknown")


if __name__ == "__main__":
    serve({"stripe_payment": search_intents, "stripe_charge": search_charges})
