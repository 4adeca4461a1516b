"""Tests Stripe's own SDKs through breakerd, on a gateway written by others."""

from contextlib import closing

import pytest
from harness.process import wait_for
from stripe_sdks import NodeSdk, PythonSdk, SdkError

GOOD_CARD = "4242424242424242"
DECLINED_CARD = "4000000000000341"
FAILURES_TO_OPEN = 3


@pytest.fixture
def sidecar(start_sidecar, localstripe):
    return start_sidecar(f"""
        [upstreams.gateway]
        url = "{localstripe.url}"

        [routes.charge]
        path = "/v1/charges"
        methods = ["POST"]

        [routes.charge.breaker]
        consecutive_failures = {FAILURES_TO_OPEN}
        cooldown = "2s"
    """)


@pytest.fixture(params=[PythonSdk, NodeSdk], ids=["python", "node"])
def sdk(request, sidecar):
    with closing(request.param(sidecar.address)) as sdk:
        yield sdk


def add_card(sdk, number):
    card = {"number": number, "exp_month": 12, "exp_year": 2099, "cvc": "123"}
    return sdk.call("payment_methods", "create", {"type": "card", "card": card})["id"]


def charge(sdk, card, cents):
    return sdk.call("charges", "create", {"amount": cents, "currency": "usd", "source": card})


def refused_charge(sdk, sidecar, card):
    """Makes a charge that breakerd must refuse, and returns the code that the SDK raised."""
    before = sidecar.metric("breakerd_errors_total")
    with pytest.raises(SdkError) as raised:
        charge(sdk, card, 666)
    error = raised.value
    assert (error.kind, error.status, error.body["delivery"]) == ("APIError", 503, "not_sent")
    requests = wait_for(lambda: sidecar.metric("breakerd_errors_total") - before, "the refusal to be counted")
    assert requests == 1, "the SDK retried a refusal"
    return error.code


def test_charges_and_a_refund_reach_the_gateway_once_each(sdk, localstripe):
    card = add_card(sdk, GOOD_CARD)
    charges = [charge(sdk, card, cents) for cents in (1000, 2000, 3000)]
    refund = sdk.call("refunds", "create", {"charge": charges[1]["id"], "amount": 500})

    assert [made["status"] for made in [*charges, refund]] == ["succeeded"] * 4
    assert sdk.call("charges", "retrieve", charges[1]["id"])["amount_refunded"] == 500
    assert sorted(made["amount"] for made in localstripe.ledger("charges")) == [1000, 2000, 3000]
    assert [made["id"] for made in localstripe.ledger("refunds")] == [refund["id"]]


def test_declines_stay_declines_and_leave_the_circuit_closed(sdk, sidecar):
    card = add_card(sdk, DECLINED_CARD)
    for _ in range(2 * FAILURES_TO_OPEN):
        with pytest.raises(SdkError) as raised:
            charge(sdk, card, 1000)
        assert (raised.value.kind, raised.value.status, raised.value.code) == ("CardError", 402, "card_declined")

    assert sidecar.state("charge") == "closed"
    assert sidecar.metric("breakerd_calls_total", outcome="failure") == 0


def test_an_outage_opens_the_circuit_and_the_recovery_closes_it(sdk, sidecar, localstripe):
    card = add_card(sdk, GOOD_CARD)
    assert charge(sdk, card, 1000)["status"] == "succeeded"

    localstripe.process.kill()
    for _ in range(FAILURES_TO_OPEN):
        assert sidecar.state("charge") == "closed"
        assert refused_charge(sdk, sidecar, card) == "connect_failed"
    assert sidecar.metric("breakerd_circuit_transitions_total", route="charge", to="open") == 1
    code = refused_charge(sdk, sidecar, card)
    # On a slow machine the cooldown may have run out, which makes that charge a probe; its failure reopens the circuit.
    if code == "connect_failed" and sidecar.metric("breakerd_circuit_transitions_total", to="half_open") == 1:
        code = refused_charge(sdk, sidecar, card)
    assert code == "circuit_open"

    localstripe.start()
    wait_for(lambda: sidecar.state("charge") == "half_open", "the cooldown to end")
    card = add_card(sdk, GOOD_CARD)
    amounts = list(range(2001, 2011))
    assert {charge(sdk, card, cents)["status"] for cents in amounts} == {"succeeded"}
    assert sidecar.state("charge") == "closed"
    assert sorted(made["amount"] for made in localstripe.ledger("charges")) == amounts
