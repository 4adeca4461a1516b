"""A charge goes through with no response, the circuit opens, and Stripe's SDK repeats the charge by itself."""

import hashlib

import pytest
from harness.process import wait_for
from stripe_sdks import NodeSdk, PythonSdk, SdkError


def failed_charge(sdk):
    with pytest.raises(SdkError) as raised:
        sdk.call("charges", "create", {"amount": 1200, "currency": "usd", "source": "tok_visa"})
    return raised.value.status, raised.value.code, raised.value.body["delivery"]


@pytest.mark.parametrize(("fault", "first_error"), [("hang", "timeout"), ("resets", "connection_lost")])
@pytest.mark.parametrize("sdk_class", [PythonSdk, NodeSdk], ids=["python", "node"])
def test_it_is_never_reported_as_not_sent(sdk_class, fault, first_error, simulator, start_sidecar, sandbox):
    # With keys ignored, the ledger would show a repeat that got through.
    simulator.set_faults(**{fault: 1}, after_charging=True, ignore_keys=True)
    sidecar = start_sidecar(f"""
        upstreams.gateway.url = "{simulator.url}"
        defaults.timeout = "2s"
        defaults.breaker = {{ consecutive_failures = 1, cooldown = "10m" }}
    """)
    sdk = sandbox.own(sdk_class(sidecar.address))

    assert failed_charge(sdk) == (503, "sent_before", "unknown")
    assert failed_charge(sdk) == (503, "circuit_open", "not_sent"), "another payment, with another key"

    for code in (first_error, "sent_before", "circuit_open"):
        assert sidecar.metric("breakerd_errors_total", code=code) == 1
    ledger = simulator.ledger()
    assert (ledger["calls"]["received"], ledger["totals"]["charges"]) == (1, 1)

    key_hash = hashlib.sha256(ledger["entries"][0]["idempotency_key"].encode()).hexdigest()[:16]
    warnings = wait_for(lambda: [line for line in sidecar.log() if "key_hash" in line], "the warning")
    assert [(line["level"], line["error"], line["key_hash"]) for line in warnings] == [("WARN", first_error, key_hash)]
