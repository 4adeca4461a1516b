"""Tests Stripe's own SDKs across replicas and restarts. localstripe ignores keys, so its ledger shows every repeat."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import TIMEOUT
from harness.gateway import Playback, listen
from harness.process import wait_for
from harness.sidecar import Sidecar
from stripe_sdks import NodeSdk, PythonSdk, SdkError
from support import http


@pytest.fixture
def card(localstripe):
    card = {"number": "4242424242424242", "exp_month": 12, "exp_year": 2099, "cvc": "123"}
    with closing(PythonSdk(localstripe.address)) as sdk:
        return sdk.call("payment_methods", "create", {"type": "card", "card": card})["id"]


def charge(sdk, card, order, cents):
    key = {"idempotencyKey" if isinstance(sdk, NodeSdk) else "idempotency_key": order}
    return sdk.call("charges", "create", {"amount": cents, "currency": "usd", "source": card}, key)


def refusal(call):
    with pytest.raises(SdkError) as raised:
        call()
    return raised.value.status, raised.value.code, raised.value.body.get("delivery")


def charged(localstripe):
    return sorted(made["amount"] for made in localstripe.ledger("charges"))


@pytest.mark.parametrize("sdk_class", [PythonSdk, NodeSdk], ids=["python", "node"])
def test_an_order_redelivered_to_another_replica_makes_one_charge(
    sdk_class, card, localstripe, valkey, start_sidecar, sandbox
):
    config = f"""
        fleet = {{ url = "{valkey.url}", timeout = "5s" }}
        upstreams.gateway.url = "{localstripe.url}"
        routes.charge = {{ path = "/v1/charges", methods = ["POST"], repeats = "refuse" }}
    """
    replicas = [start_sidecar(config) for _ in range(2)]
    for replica in replicas:
        replica.wait_for_fleet()
    addresses = [replica.address for replica in replicas] + [localstripe.address]
    first, second, direct = (sandbox.own(sdk_class(address)) for address in addresses)

    assert charge(first, card, "A-1", 1000)["status"] == "succeeded"
    assert refusal(lambda: charge(second, card, "A-1", 1000)) == (409, "duplicate", "unknown")
    assert charge(second, card, "A-2", 2000)["status"] == "succeeded"
    assert charged(localstripe) == [1000, 2000]
    assert replicas[1].metric("breakerd_errors_total", code="duplicate") == 1, "the SDK retried a refusal"

    charge(direct, card, "A-1", 1000)
    assert charged(localstripe) == [1000, 1000, 2000], "without breakerd, the redelivery is charged"


def test_the_node_sdks_own_retry_after_a_kill_and_a_restart_ends_unknown(card, localstripe, binary, sandbox, tmp_path):
    address, gateway_port = sandbox.reserve_port().address, sandbox.reserve_port().port
    gateway = sandbox.own(Playback(listen(gateway_port)))
    gateway.is_paused = True
    env = {"BREAKERD_UPSTREAM": gateway.url, "XDG_STATE_HOME": tmp_path / "state"}

    killed = Sidecar.start(sandbox, binary, None, listen=address, env=env)
    threads = sandbox.enter_context(ThreadPoolExecutor())
    sdk = sandbox.own(NodeSdk(address))
    call = threads.submit(charge, sdk, card, "A-1", 1000)
    # localstripe books the charge, and its response never reaches the sidecar.
    (held,) = wait_for(lambda: gateway.requests, "the call")
    assert http(held.method, localstripe.url + held.path, headers=dict(held.headers), data=held.body).status_code == 200
    # Without the pause, the SDK could spend its retries before the restart on a slow machine.
    with sdk.paused():
        killed.kill_when_recorded(tmp_path / "state")
        # The gateway is unreachable from now on, so breakerd refuses the retry.
        gateway.close()
        restarted = Sidecar.start(sandbox, binary, None, listen=address, env=env)

    assert refusal(lambda: call.result(TIMEOUT)) == (503, "sent_before", "unknown")
    assert charged(localstripe) == [1000]
    assert [doubt["cause"] for doubt in restarted.doubts()] == ["sidecar_died"]
    status, _, delivery = refusal(lambda: charge(sdk, card, "A-2", 2000))
    assert (status, delivery) == (503, "not_sent"), "another payment, with another key"
