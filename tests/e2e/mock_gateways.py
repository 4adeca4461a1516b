"""What each gateway answers, as far as its SDK reads it, and a loopback server that plays those answers."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOST = "the gateway reads the request and closes the connection"
TOKEN_PATH = "/v1/oauth2/token"


@dataclass
class Gateway:
    heading: str  # in docs/sdks.md
    path: str
    key_header: str | None
    arguments: tuple  # of `charge`, after the payment's id
    answers: list  # of (the result that `charge` must give, status, body); the first of each result is the usual one

    def answer(self, result):
        return next(answer for expected, *answer in self.answers if expected == result)


def stripe_error(kind, code):
    return {"error": {"type": kind, "code": code, "message": code}}


STRIPE = Gateway(
    "Stripe",
    "/v1/payment_intents",
    "Idempotency-Key",
    (1205, "pm_card_visa"),
    [
        ("approved", 200, {"id": "pi_1", "object": "payment_intent", "status": "succeeded"}),
        ("pending", 200, {"id": "pi_1", "object": "payment_intent", "status": "requires_action"}),
        ("declined", 402, stripe_error("card_error", "card_declined")),
        ("invalid", 400, stripe_error("invalid_request_error", "parameter_missing")),
        ("unknown", 500, stripe_error("api_error", "internal")),
        ("unknown", 409, stripe_error("idempotency_error", "idempotency_key_in_use")),
        ("unknown", 400, stripe_error("idempotency_error", "other_parameters")),
    ],
)

ADYEN = Gateway(
    "Adyen",
    "/v72/payments",
    "Idempotency-Key",
    (1205, {"type": "scheme", "storedPaymentMethodId": "card"}),
    [
        ("approved", 200, {"pspReference": "P1", "resultCode": "Authorised"}),
        ("pending", 200, {"resultCode": "RedirectShopper"}),
        ("declined", 200, {"pspReference": "P1", "resultCode": "Refused", "refusalReason": "Not enough balance"}),
        ("invalid", 422, {"status": 422, "errorCode": "130", "errorType": "validation"}),
        ("unknown", 500, {"status": 500, "errorCode": "903", "errorType": "internal"}),
        ("unknown", 422, {"status": 422, "errorCode": "704", "errorType": "validation"}),
        ("unknown", 200, {"pspReference": "P1", "resultCode": "Error"}),
    ],
)


def braintree_transaction(status):
    return f"<transaction><id>t1</id><amount>12.05</amount><status>{status}</status></transaction>"


def braintree_error(transaction=""):
    errors = '<errors><errors type="array"/></errors>'
    return f"<api-error-response>{errors}<message>No</message>{transaction}</api-error-response>"


BRAINTREE = Gateway(
    "Braintree",
    "/merchants/made-up/transactions",
    None,
    (1205, "a-nonce"),
    [
        ("approved", 201, braintree_transaction("authorized")),
        ("declined", 422, braintree_error(braintree_transaction("processor_declined"))),
        ("invalid", 422, braintree_error()),
        ("invalid", 401, ""),
        ("unknown", 500, ""),
        ("unknown", 422, braintree_error(braintree_transaction("failed"))),
    ],
)

MERCADO_PAGO = Gateway(
    "Mercado Pago",
    "/v1/payments",
    "X-Idempotency-Key",
    (1205, {"token": "card", "payment_method_id": "visa", "installments": 1, "payer": {"email": "a@shop.example"}}),
    [
        ("approved", 201, {"id": 1, "status": "approved"}),
        ("pending", 201, {"id": 1, "status": "in_process"}),
        ("declined", 201, {"id": 1, "status": "rejected", "status_detail": "cc_rejected_insufficient_amount"}),
        ("invalid", 400, {"status": 400, "error": "bad_request", "cause": []}),
        ("unknown", 500, {"status": 500, "error": "internal_error", "cause": []}),
    ],
)


def paypal_order(status):
    return {"id": "O1", "purchase_units": [{"payments": {"captures": [{"id": "C1", "status": status}]}}]}


def paypal_error(issue):
    return {"name": "UNPROCESSABLE_ENTITY", "message": "No", "debug_id": "d1", "details": [{"issue": issue}]}


PAYPAL = Gateway(
    "PayPal",
    "/v2/checkout/orders/O1/capture",
    "PayPal-Request-Id",
    ("O1",),
    [
        ("approved", 201, paypal_order("COMPLETED")),
        ("pending", 201, paypal_order("PENDING")),
        ("declined", 422, paypal_error("INSTRUMENT_DECLINED")),
        ("declined", 201, paypal_order("DECLINED")),
        ("invalid", 422, paypal_error("ORDER_NOT_APPROVED")),
        ("unknown", 500, {"name": "INTERNAL_SERVER_ERROR", "message": "No", "debug_id": "d1"}),
        ("unknown", 422, paypal_error("ORDER_ALREADY_CAPTURED")),
    ],
)


class MockServer(ThreadingHTTPServer):
    """Keeps each request, and plays the next (status, body, *headers) in `script`. Token requests get `token`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests = [], []
        self.token = (200, {"access_token": "a-token", "token_type": "Bearer", "expires_in": 3600})
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == TOKEN_PATH:
            answer = self.server.token
        else:
            self.server.requests.append((self.path, self.headers))
            answer = self.server.script.pop(0)
        if answer == LOST:
            return
        status, body, *headers = answer
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(data))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.do_POST()
