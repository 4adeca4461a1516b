"""This module puts Stripe's Python and Node SDKs behind one interface. Both have their own retries on."""

import signal
from contextlib import contextmanager

import stripe
from harness import TIMEOUT
from support import HERE, Driver, Localstripe, direct_session

RETRIES = 2


class SdkError(Exception):
    """An SDK raised this error. `kind` is the Python SDK's name for its class, and `body` is the `error` object."""

    def __init__(self, kind, status, body):
        super().__init__(kind, status, body)
        self.kind, self.status, self.body = kind, status, body
        self.code = body.get("code")


class PythonSdk:
    def __init__(self, address):
        stripe.enable_telemetry = False
        self._session = direct_session()
        self._client = stripe.StripeClient(
            Localstripe.KEY,
            base_addresses={"api": f"http://{address}"},
            max_network_retries=RETRIES,
            http_client=stripe.RequestsClient(timeout=TIMEOUT, session=self._session),
        )

    def call(self, resource, method, *arguments):
        try:
            return getattr(getattr(self._client.v1, resource), method)(*arguments).to_dict()
        except stripe.StripeError as error:
            body = error.error.to_dict() if error.error else {}
            raise SdkError(type(error).__name__, error.http_status, body) from error

    def close(self):
        self._session.close()


class NodeSdk(Driver):
    def __init__(self, address):
        super().__init__("node", HERE / "stripe_sdk.js", f"http://{address}", Localstripe.KEY, str(RETRIES))

    def call(self, resource, method, *arguments):
        first, *others = resource.split("_")
        camel_case = first + "".join(map(str.title, others))
        self.command(camel_case, method, arguments)
        reply = self.event()
        if error := reply.get("error"):
            raise SdkError(error["type"].removeprefix("Stripe"), error.get("status"), error["body"])
        return reply["value"]

    @contextmanager
    def paused(self):
        self.child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.child.send_signal(signal.SIGCONT)
