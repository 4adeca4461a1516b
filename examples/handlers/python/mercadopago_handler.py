"""This handler finds payments at Mercado Pago, for the route that `breakerd init mercadopago` writes."""

import os
from typing import Any

import mercadopago  # type: ignore[import-untyped]
from mercadopago.config import RequestOptions  # type: ignore[import-untyped]
from mercadopago.http import HttpClient  # type: ignore[import-untyped]
from reconcile import Payment
from server import serve

SIDECAR_URL = os.environ.get("SIDECAR_URL", "http://127.0.0.1:8480")


class ViaBreakerd(HttpClient):  # type: ignore[misc]
    def request(self, method: str, url: str, *arguments: Any, **options: Any) -> Any:
        url = SIDECAR_URL + url.removeprefix("https://api.mercadopago.com")
        return super().request(method, url, *arguments, **options)


def search_payments(reference: str, tenant: str | None) -> list[Payment]:
    # In a marketplace only the seller's own token finds the payment, so a missing token must be an error.
    token = os.environ[f"MERCADOPAGO_ACCESS_TOKEN_{tenant}" if tenant else "MERCADOPAGO_ACCESS_TOKEN"]
    options = RequestOptions(connection_timeout=8.0, max_retries=0)  # breakerd waits 10 s for an answer.
    reply = mercadopago.SDK(token, ViaBreakerd(), options).payment().search({"external_reference": reference})
    # The SDK returns a 503 as it would a result.
    reply.raise_for_status()
    found = reply["response"]
    if found["paging"]["total"] > len(found["results"]):
        raise LookupError("the search has more results than one page holds")
    return [payment(each) for each in found["results"]]


def payment(found: dict[str, Any]) -> Payment:
    payment_id, reference = str(found["id"]), found.get("external_reference")
    if found["status"] in ("approved", "authorized"):
        return Payment(payment_id, reference, "made")
    is_declined = found["status"] in ("rejected", "cancelled")
    # A decline as a duplicate suggests that another payment went through.
    is_duplicate = found.get("status_detail") == "cc_rejected_duplicated_payment"
    return Payment(payment_id, reference, "declined" if is_declined and not is_duplicate else "unknown")


if __name__ == "__main__":
    serve({"mercadopago_payment": search_payments})
