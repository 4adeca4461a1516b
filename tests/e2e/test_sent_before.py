"""A charge goes through unheard, the circuit opens, and Stripe's SDK repeats the charge by itself."""

import hashlib
from contextlib import closing

import pytest
from stripe_sdks import NodeSdk, PythonSdk, SdkError
from support import http, wait_for


def failed_charge(sdk):
    with pytest.raises(SdkError) as raised:
        sdk.call("charges", "create", {"amount": 1200, "currency": "usd", "source": "tok_visa"})
    return raised.value.status, raised.value.code, raised.value.body["delivery"]


@pytest.mark.parametrize(("fault", "first_error"), [("hang", "timeout"), ("resets", "connection_lost")])
@pytest.mark.parametrize("sdk_class", [PythonSdk, NodeSdk], ids=["python", "node"])
def test_it_is_never_reported_as_not_sent(sdk_class, fault, first_error, binary, spawn, start_sidecar, cleanup):
    simulator = spawn(binary, "simulate", "--listen", "127.0.0.1:0")
    simulator.wait_for(lambda: "\n" in simulator.stdout(), "the simulator's start")
    gateway = simulator.stdout().splitlines()[0].split()[-1]
    # With keys ignored, the ledger would show a repeat that got through.
    faults = {fault: 1, "after_charging": True, "ignore_keys": True}
    http("POST", f"{gateway}/_sim/faults", json=faults).raise_for_status()
    sidecar = start_sidecar(f"""
        upstreams.gateway.url = "{gateway}"
        defaults.timeout = "2s"
        defaults.breaker = {{ consecutive_failures = 1, cooldown = "10m" }}
    """)
    sdk = cleanup.enter_context(closing(sdk_class(sidecar.address)))

    assert failed_charge(sdk) == (503, "sent_before", "unknown")
    assert failed_charge(sdk) == (503, "circuit_open", "not_sent"), "another payment, with another key"

    for code in (first_error, "sent_before", "circuit_open"):
        assert sidecar.metric("breakerd_errors_total", code=code) == 1
    ledger = http("GET", f"{gateway}/_sim/ledger").json()
    assert (ledger["calls"]["received"], ledger["totals"]["charges"]) == (1, 1)

    key_hash = hashlib.sha256(ledger["entries"][0]["idempotency_key"].encode()).hexdigest()[:16]
    warnings = wait_for(lambda: [line for line in sidecar.log() if "key_hash" in line], "the warning")
    assert [(line["level"], line["error"], line["key_hash"]) for line in warnings] == [("WARN", first_error, key_hash)]
